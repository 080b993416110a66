"""Eigenvalues of a network's Jacobian."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.krylov import epsilon
from jaxnet.analysis.linearisation import (
    FlatField,
    dense_jacobian,
    flat_field,
    host_jacobian,
    require_dense,
)
from jaxnet.checks import as_count, fail_if
from jaxnet.dynamics.tracing import is_transformed
from jaxnet.errors import InputError
from jaxnet.limits import require_memory

HostOperator = Callable[[np.ndarray], np.ndarray]
Search = Callable[[HostOperator, np.ndarray, int, float, float], tuple[np.ndarray, np.ndarray]]

# Up to this size the whole spectrum costs less than a few eigenvalues do.
_DENSE_SIZE = 200


def spectrum(net: Any, state: PyTree, k: int | None = None) -> Array:
    """The eigenvalues of the Jacobian `d vector_field / d state`, largest real part first.

    They are rates, per unit time. The state need not be a fixed point.

    Args:
        net: Any module with `vector_field(state, input)`.
        state: (..., N), or a pytree of such arrays.
        k: How many to find. For a large network this builds no matrix, except under a JAX
            transformation. By default, all.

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
    if field.size <= max(_DENSE_SIZE, 8 * count) or is_transformed():
        require_dense(field, "Ask for the leading few eigenvalues with `k`, outside `jit`.")
        values, failed = _whole_spectra(field, state, count)
        return fail_if(values, failed, "The Jacobian is not finite at this state.")
    values = [
        leading_modes(host_jacobian(field, row), field.size, count)[0] for row in field.pack(state)
    ]
    return jnp.asarray(np.reshape(values, (*field.batch(state), count)), complex)


def leading_modes(
    product: HostOperator,
    size: int,
    k: int,
    tolerance: float | None = None,
    search: Search | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The `k` rightmost eigenvalues of a real operator, (k,), and unit eigenvectors, (size, k).

    A Krylov method sees only one copy of a repeated eigenvalue, and symmetric networks have many.
    So the search is repeated, with the modes found so far removed, until it finds none that leads.
    """
    import scipy.linalg  # slow to import, and small networks never need it

    require_memory(
        8 * size * (12 * k + 80), f"Finding {k:,} modes of {size:,} variables", "Ask for fewer."
    )
    tolerance, search = tolerance or max(epsilon() / 8, 1e-13), search or _arpack
    random = np.random.default_rng(0)
    probe = random.normal(size=size)
    for _ in range(5):
        probe = product(probe / (np.linalg.norm(probe) or 1))
    scale = float(np.linalg.norm(probe)) or 1.0

    basis, images = np.zeros((size, 0)), np.zeros((size, 0))
    values, mixtures = np.full(k, -np.inf, complex), np.zeros((0, k))
    for _ in range(k + 1):
        parked = min(values[k - 1].real, 0) - scale if basis.size else 0.0
        rest = _without(product, basis, parked)
        start = random.normal(size=size)
        # Looking is far cheaper than converging, and usually shows that nothing was missed.
        if basis.size:
            rough = np.real(search(rest, start, 1, scale, max(tolerance, 1e-3))[0]).max()
            if rough <= values[k - 1].real + 10 * tolerance * scale:
                break
        found = search(rest, start, k, scale, tolerance)[1]
        new = scipy.linalg.orth(np.hstack([np.real(found), np.imag(found)]), rcond=1e-10)
        new = scipy.linalg.orth(new - basis @ (basis.T @ new), rcond=1e-6)
        basis = np.hstack([basis, new])
        images = np.column_stack([images, *map(product, new.T)])
        values, mixtures = np.linalg.eig(basis.T @ images)
        order = np.lexsort((-np.imag(values), -np.real(values)))[:k]
        values, mixtures = values[order].astype(complex), mixtures[:, order]
    return values, basis @ mixtures


def _without(product: HostOperator, basis: np.ndarray, parked: float) -> HostOperator:
    """The operator with the eigenvalues of an invariant subspace moved to `parked`."""

    def deflated(vector: np.ndarray) -> np.ndarray:
        inside = basis.T @ vector
        image = product(vector - basis @ inside)
        return image + basis @ (parked * inside - basis.T @ image)

    return deflated if basis.size else product


def _arpack(
    product: HostOperator, start: np.ndarray, k: int, scale: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    from scipy.sparse import linalg

    from jaxnet.analysis.linear.operators import slowest_by_decay

    # ARPACK's tolerance is relative to each eigenvalue, so a null mode must be moved off zero.
    shift, size = 3 * scale, len(start)
    arpack: Any = linalg
    shifted = arpack.LinearOperator((size, size), lambda v: product(v) + shift * v, dtype=float)
    options = {"ncv": min(size, 3 * k + 30), "tol": tolerance, "maxiter": 25}
    try:
        values, vectors = arpack.eigs(shifted, k, which="LR", v0=start, **options)
    except linalg.ArpackError:
        # Slow progress means a crowded edge, where going on would be slow and could miss modes.
        return slowest_by_decay(product, start, k, scale, tolerance)
    return values - shift, vectors


@eqx.filter_jit
def _whole_spectra(field: FlatField, states: PyTree, count: int) -> tuple[Array, Array]:
    def one(row: Array) -> Array:
        values = jnp.linalg.eigvals(dense_jacobian(field, row))
        return values[jnp.lexsort((-values.imag, -values.real))[:count]]

    values = jax.lax.map(one, field.pack(states))
    return values.reshape(*field.batch(states), count), ~jnp.isfinite(values).all()
