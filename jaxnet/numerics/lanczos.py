"""The largest eigenvalue of a Hermitian matrix, and the norm of any, from products alone."""

from collections.abc import Callable

import numpy as np

from jaxnet.core.errors import SolveError

HostOperator = Callable[[np.ndarray], np.ndarray]


def random_start(size: int, count: int = 1) -> np.ndarray:
    """The same at every call, so that results are too."""
    return np.random.default_rng(0).standard_normal((size, count))


def largest_eigenvalue(
    product: HostOperator, start: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Lanczos iteration on many Hermitian matrices at once, one for each column of `start`.

    Returns each largest eigenvalue, infinite if it overflowed, and the first column's vector.
    `tolerance` bounds the relative residual; the error in the value is about its square.
    """
    size, count = start.shape
    current, previous, length = start / _lengths(start), 0, np.zeros(count)
    basis, diagonal, beside = [], [], []
    overflowed, next_check = np.zeros(count, bool), 6
    for step in range(1, 1000):
        basis.append(current[:, 0].copy())
        with np.errstate(all="ignore"):
            image = product(current) - length * previous
            diagonal.append(np.einsum("nc,nc->c", current.conj(), image).real)
            image -= diagonal[-1] * current
            # Steps taken after convergence would repeat directions, and spoil the vector.
            for _ in range(2 * (count == 1 and step < 12)):
                image[:, 0] -= np.conj(basis) @ image[:, 0] @ basis
            length = _lengths(image)
        if not (finite := np.isfinite(length)).all():
            overflowed |= ~finite
            image[:, ~finite] = diagonal[-1][~finite] = length[~finite] = 0
        beside.append(length)

        exhausted = step == size or np.all(length <= 1e-14 * np.abs(diagonal).max(axis=0))
        # An outlier takes a few steps to show, and checks cost more as the steps add up.
        if exhausted or step == next_check:
            next_check += 1 + step // 12
            values, weights = _ritz(np.transpose(diagonal), np.transpose(beside))
            residuals = np.abs(weights[:, -1]) * length
            # In a crowd of nearly equal eigenvalues, any mixture of their vectors will do.
            allowed = tolerance if step < 200 else max(tolerance, 1e-3)
            if np.all(overflowed | (residuals <= allowed * np.abs(values).max(axis=1))):
                vector = weights[0] @ np.array(basis)
                return np.where(overflowed, np.inf, values[:, -1]), vector / (_lengths(vector) or 1)
        previous, current = current, image / np.where(length > 0, length, 1)
    raise SolveError("The Lanczos iteration for a matrix norm did not converge.")


def largest_singular(
    forward: HostOperator, backward: HostOperator, start: np.ndarray, tolerance: float
) -> tuple[float, np.ndarray]:
    """The 2-norm of a matrix and the vector it stretches most, from it and its transpose."""
    (square,), vector = largest_eigenvalue(lambda x: backward(forward(x)), start, tolerance)
    return float(np.sqrt(max(square, 0))), vector


def _lengths(columns: np.ndarray) -> np.ndarray:
    return np.linalg.norm(columns, axis=0)


def _ritz(diagonal: np.ndarray, beside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of each tridiagonal matrix, and the vector of the largest."""
    count, size = diagonal.shape
    matrices, index = np.zeros((count, size, size)), np.arange(size)
    matrices[:, index, index], matrices[:, index[1:], index[:-1]] = diagonal, beside[:, :-1]
    values, vectors = np.linalg.eigh(matrices)
    return values, vectors[:, :, -1]
