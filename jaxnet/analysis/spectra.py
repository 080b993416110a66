"""Eigenvalues of a network's Jacobian."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import (
    FlatField,
    dense_jacobian,
    flat_field,
    host_jacobian,
    require_dense,
)
from jaxnet.core.checks import as_count, fail_if
from jaxnet.core.errors import InputError
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import is_transformed
from jaxnet.networks.linear import is_linear


def spectrum(net: Any, state: PyTree, k: int | None = None) -> Array:
    """The eigenvalues of the Jacobian `d vector_field / d state`, largest real part first.

    They are rates, per unit time. The state need not be a fixed point. They are computed in
    float64, except under a JAX transformation.

    Args:
        net: Any module with `vector_field(state, input)`.
        state: (..., N), or a pytree of such arrays.
        k: How many to find. By default, all. For a large network a few need no matrix, unless
            the search for them fails or runs under a JAX transformation.

    Returns:
        Complex, (..., k), with repeated eigenvalues repeated.

    >>> net = jn.ring(128)
    >>> [round(abs(value), 3) for value in jn.spectrum(net, jn.bump(net, 0.0), k=3).tolist()]
    [0.0, 0.765, 0.903]
    """
    field, state = flat_field("state", net, state)
    count = field.size if k is None else as_count("k", k)
    if count > field.size:
        raise InputError(f"`k` can be at most the number of variables, {field.size}, not {k}.")
    remedy = "Ask for the leading few eigenvalues with `k`, outside `jit`."
    if is_transformed():
        require_dense(field, remedy)
        values, failed = _whole_spectra(field, state, count)
        return fail_if(values, failed, "The Jacobian is not finite at this state.")
    if field.size <= 8 * count:
        require_dense(field, remedy)
    values = [_host_spectrum(field, row, count) for row in field.pack(state)]
    return jnp.asarray(np.reshape(values, (*field.batch(state), count)), complex)


def _host_spectrum(field: FlatField, row: Array, count: int) -> np.ndarray:
    # These need SciPy, which is slow to import.
    from jaxnet.analysis.linearisation import linearize, rounding_of
    from jaxnet.numerics.eigenvalues import eigenvalues
    from jaxnet.numerics.leading import DENSE_SIZE, SMALL_SIZE, leading_spectrum

    if field.size <= max(SMALL_SIZE, 8 * count):
        return eigenvalues(host_jacobian(field, row) @ np.eye(field.size))[:count]
    if field.size > DENSE_SIZE and is_linear(field.net):  # its stored entries show its loops
        return linearize(field.net).leading(count).values[:count]
    rounding = rounding_of(field.net, field.size, epsilon())
    return leading_spectrum(host_jacobian(field, row), count, rounding).values[:count]


@eqx.filter_jit
def _whole_spectra(field: FlatField, states: PyTree, count: int) -> tuple[Array, Array]:
    def one(row: Array) -> Array:
        values = jnp.linalg.eigvals(dense_jacobian(field, row))
        return values[jnp.lexsort((-values.imag, -values.real))[:count]]

    values = jax.lax.map(one, field.pack(states))
    return values.reshape(*field.batch(states), count), ~jnp.isfinite(values).all()
