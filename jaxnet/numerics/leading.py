"""The few rightmost eigenvalues of one large matrix, on the host, and a check that they hold."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.linalg
from scipy.sparse import linalg

from jaxnet.core.devices import few_threads
from jaxnet.core.errors import SolveError
from jaxnet.core.limits import require_memory
from jaxnet.numerics.eigenvalues import rightmost_first
from jaxnet.numerics.exponential import Series
from jaxnet.numerics.lanczos import HostOperator, random_start
from jaxnet.numerics.power import largest_growth
from jaxnet.numerics.stability import Rounding, Spectrum, mode_margins, row_rates

EigenSearch = Callable[[HostOperator, np.ndarray, int, float, float], tuple[np.ndarray, np.ndarray]]

# Above this size, whatever can be found from products with a matrix is found that way.
DENSE_SIZE = 2000
LARGEST_DECOMPOSED = 8000
# Up to this size the whole spectrum costs less than a few eigenvalues do.
SMALL_SIZE = 200

_TOLERANCE = 1e-10


class Leading(NamedTuple):
    spectrum: Spectrum
    vectors: np.ndarray  # (size, k), of unit length


def require_decomposable(size: int, failure: SolveError) -> None:
    """After a search has failed, refuse unless the whole matrix can take its place."""
    if size > LARGEST_DECOMPOSED:
        raise SolveError(
            f"{failure} Finding all the eigenvalues instead is limited to "
            f"{LARGEST_DECOMPOSED:,} variables, so analyse a smaller network."
        ) from None
    require_memory(
        100 * size**2, f"Decomposing {size:,} variables", "Use a smaller network.", host=True
    )


@few_threads
def checked_modes(operator: Any, k: int, rounding: Rounding) -> Leading:
    """`leading_modes`, if the transpose has the same ones. Ill-conditioned ones differ there."""
    size, scale = operator.shape[0], typical_rate(operator)
    values, right = leading_modes(operator, k)
    start = (right.real + right.imag) @ np.random.default_rng(0).uniform(1, 2, k)
    start += 1e-6 * np.random.default_rng(1).normal(size=size)
    again, left = _search_for(operator)(operator.T.__matmul__, start, k, scale, _TOLERANCE)
    distances = np.abs(values.real[:, None] - again.real)
    distances += np.abs(np.abs(values.imag)[:, None] - np.abs(again.imag))
    errors, left = distances.min(axis=1), left[:, distances.argmin(axis=1)]
    if errors.max() > 1e-4 * scale:
        raise SolveError("The slowest modes are too sensitive to rounding for a search to find.")
    rates = row_rates(operator.__matmul__, (size,))
    margins = mode_margins(right.T, left.T, rates, rounding) + 10 * errors + _TOLERANCE * scale
    return Leading(Spectrum(values, margins), right)


def typical_rate(operator: Any) -> float:
    """Roughly the largest eigenvalue's magnitude."""
    return largest_growth(operator.__matmul__, random_start(operator.shape[0])[:, 0]) or 1.0


def leading_modes(operator: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` rightmost eigenvalues of a real operator, (k,), and unit eigenvectors, (size, k).

    A Krylov method sees only one copy of a repeated eigenvalue, and symmetric networks have many.
    So the search is repeated, with the modes found so far removed, until it finds none that leads.
    """
    product, size, search = operator.__matmul__, operator.shape[0], _search_for(operator)
    require_memory(
        8 * size * (12 * k + 80),
        f"Finding {k:,} modes of {size:,} variables",
        "Ask for fewer.",
        host=True,
    )
    random, scale = np.random.default_rng(0), typical_rate(operator)
    basis, images = np.zeros((size, 0)), np.zeros((size, 0))
    values, mixtures = np.full(k, -np.inf, complex), np.zeros((0, k))
    for _ in range(k + 1):
        parked = min(values[k - 1].real, 0) - scale if basis.size else 0.0
        rest = _without(product, basis, parked)
        start = random.normal(size=size)
        # Looking is far cheaper than converging, and usually shows that nothing was missed.
        if basis.size:
            rough = np.real(search(rest, start, 1, scale, 1e-3)[0]).max()
            if rough <= values[k - 1].real + 1e-8 * scale:
                break
        found = search(rest, start, k, scale, _TOLERANCE)[1]
        new = scipy.linalg.orth(np.hstack([np.real(found), np.imag(found)]), rcond=1e-10)
        new = scipy.linalg.orth(new - basis @ (basis.T @ new), rcond=1e-6)
        basis = np.hstack([basis, new])
        if basis.shape[1] < k:
            raise SolveError("The slowest modes are too nearly parallel for a search to find.")
        images = np.column_stack([images, *map(product, new.T)])
        values, mixtures = np.linalg.eig(basis.T @ images)
        order = rightmost_first(values)[:k]
        values, mixtures = values[order].astype(complex), mixtures[:, order]
    return values, basis @ mixtures


def _without(product: HostOperator, basis: np.ndarray, parked: float) -> HostOperator:
    """The operator with the eigenvalues of an invariant subspace moved to `parked`."""

    def deflated(vector: np.ndarray) -> np.ndarray:
        inside = basis.T @ vector
        image = product(vector - basis @ inside)
        return image + basis @ (parked * inside - basis.T @ image)

    return deflated if basis.size else product


def _search_for(operator: Any) -> EigenSearch:
    if operator.shape[0] <= DENSE_SIZE:
        return _arpack  # if that fails, all the eigenvalues cost less than a second try
    # Large stored weights are nearly always random, and so have a crowded edge.
    return _arpack_or_decay if isinstance(operator, linalg.LinearOperator) else _by_decay


def _arpack(
    product: HostOperator, start: np.ndarray, k: int, scale: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    # ARPACK's tolerance is relative to each eigenvalue, so a null mode must be moved off zero.
    shift, size = 3 * scale, len(start)
    arpack: Any = linalg
    shifted = arpack.LinearOperator((size, size), lambda v: product(v) + shift * v, dtype=float)
    options = {"ncv": min(size, 3 * k + 30), "tol": tolerance, "maxiter": 30}
    try:
        values, vectors = arpack.eigs(shifted, k, which="LR", v0=start, **options)
    except linalg.ArpackError as error:
        # Slow progress means a crowded edge, where going on would be slow and could miss modes.
        raise SolveError(f"The slowest modes did not converge ({error}).") from None
    return values - shift, vectors


def _arpack_or_decay(*problem: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        return _arpack(*problem)
    except SolveError:
        return _by_decay(*problem)


def _by_decay(
    product: HostOperator, start: np.ndarray, k: int, scale: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The `k` rightmost eigenvalues of `A` and their vectors, as the largest of `exp(A t)`.

    Decay spreads out a crowded edge of the spectrum, where a search on `A` is slow and misses some.
    """
    size, time = len(start), 60 / scale
    series, arpack = Series(product, size, tolerance), cast(Any, linalg)
    # Going on for longer would cost more than finding all the eigenvalues does.
    most = int(np.clip((size / 800) ** 2, 10, 100))
    while True:
        decay = arpack.LinearOperator((size, size), functools.partial(series, time), dtype=float)
        options = {"ncv": min(size, 2 * k + 20), "tol": tolerance * time * scale, "maxiter": most}
        try:
            factors, vectors = arpack.eigs(decay, k, v0=start, **options)
        except linalg.ArpackError as error:
            raise SolveError(f"The slowest modes did not converge ({error}).") from None
        if np.abs(factors).min() > 1e-3 * np.abs(factors).max() or time * scale < 1:
            images = [product(vector.real) + 1j * product(vector.imag) for vector in vectors.T]
            return np.einsum("nk,kn->k", vectors.conj(), images), vectors
        time /= 3  # the faster of these modes were lost in the error of the slowest
