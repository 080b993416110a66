"""Eigenvalues of a network's Jacobian."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import FlatField, dense_jacobian, flat_field
from jaxnet.analysis.linearisation import Linearisation, host_jacobian, rounding_of
from jaxnet.core.checks import as_count, fail_if
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import is_transformed, on_host
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.driven import driven
from jaxnet.numerics.eigenvalues import eigenvalues


def spectrum(net: Network, state: PyTree, k: int | None = None, *, input: Any = None) -> Array:
    """The eigenvalues of the Jacobian `d vector_field / d state`, largest real part first.

    They are rates, per unit time. The state need not be a fixed point. They are computed in
    float64. For a `Discrete` map they are its multipliers, largest in magnitude first.

    Args:
        net: Any module with `vector_field(state, input)`.
        state: (..., N), or a pytree of such arrays.
        k: How many to find. By default, all. For a large network a few need no matrix, unless
            the search for them fails or runs under a JAX transformation.
        input: A constant input.

    Returns:
        Complex, (..., k), with repeated eigenvalues repeated.

    >>> net = jn.ring(128)
    >>> [round(abs(value), 3) for value in jn.spectrum(net, jn.bump(net, 0.0), k=3).tolist()]
    [0.0, 0.765, 0.903]
    """
    net = net if as_network(net).is_linear else driven(net, input)
    if as_network(net).is_discrete:
        values = 1 + _spectrum(net, state, None)
        order = jnp.argsort(-jnp.abs(values), axis=-1)[..., : k and as_count("k", k)]
        return jnp.take_along_axis(values, order, axis=-1)
    return _spectrum(net, state, k)


def _spectrum(net: Network, state: PyTree, k: int | None) -> Array:
    field, state = flat_field("state", net, state)
    count = field.size if k is None else as_count("k", k)
    if count > field.size:
        raise InputError(f"`k` can be at most the number of variables, {field.size}, not {k}.")
    if is_transformed() or field.size <= 8 * count:
        require_memory(
            6 * field.size**2 * jnp.result_type(float).itemsize,
            f"The whole Jacobian of {field.size:,} variables",
            "Ask for the leading few eigenvalues with `k`, outside `jit`.",
        )
    if is_transformed():
        values = _traced_spectra(field, state)[..., :count]
        return fail_if(values, ~jnp.isfinite(values), "The Jacobian is not finite at this state.")
    rounding = rounding_of(as_network(net), field.size, epsilon())
    systems = (Linearisation(host_jacobian(field, row), rounding) for row in field.pack(state))
    values = [system.leading_values(count) for system in systems]
    return jnp.asarray(np.reshape(values, (*field.batch(state), count)), complex)


@eqx.filter_jit
def _traced_spectra(field: FlatField, states: PyTree) -> Array:
    values = jax.lax.map(lambda row: _eigenvalues(dense_jacobian(field, row)), field.pack(states))
    return values.reshape(*field.batch(states), field.size)


@jax.custom_jvp
def _eigenvalues(matrix: Array) -> Array:
    """Balanced and in float64, as outside `jit`. JAX's own would scatter those of a long chain."""

    def exact(matrix: np.ndarray) -> np.ndarray:
        return (
            eigenvalues(matrix.astype(float)) if np.isfinite(matrix).all() else np.nan * matrix[0]
        )

    return on_host(exact, matrix[0] + 0j, matrix)


@_eigenvalues.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def pairing(distances: np.ndarray) -> np.ndarray:
        from scipy.optimize import linear_sum_assignment  # slow to import

        return linear_sum_assignment(np.nan_to_num(distances))[1]

    values, (rough, slopes) = _eigenvalues(*primals), jax.jvp(jnp.linalg.eigvals, primals, tangents)
    order = on_host(pairing, jnp.zeros(len(values), jnp.int32), jnp.abs(values[:, None] - rough))
    return values, slopes[order]
