"""Norms and exponentials of matrices that are known only by their products with vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from jaxnet.errors import SolveError

Product = Callable[[np.ndarray], np.ndarray]


def random_start(size: int, count: int = 1) -> np.ndarray:
    """The same at every call, so that results are too."""
    return np.random.default_rng(0).standard_normal((size, count))


def largest_eigenvalue(
    product: Product, start: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Lanczos iteration on many Hermitian matrices at once, one for each column of `start`.

    Returns each largest eigenvalue, infinite if it overflowed, and the first column's vector.
    `tolerance` bounds the relative residual; the error in the value is about its square.
    """
    size, count = start.shape
    current, previous, length = start / _lengths(start), 0, np.zeros(count)
    basis, diagonal, beside = [], [], []
    overflowed = np.zeros(count, bool)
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
        if exhausted or (step >= 6 and step % (1 + step // 12) == 0):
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
    forward: Product, backward: Product, start: np.ndarray, tolerance: float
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


class Exponential:
    """Applies `exp(A t)`, or its transpose, to the columns of an array.

    A dense `A` is exponentiated once, over a short `step`, and squared as often as needed. Any
    other goes through Taylor series, over the longest spans on which they keep their accuracy.
    """

    def __init__(self, operator: Any) -> None:
        self._operators = operator, operator.T
        self.dense = isinstance(operator, np.ndarray)
        probe = random_start(operator.shape[0])
        forward, backward = (side.__matmul__ for side in self._operators)
        self.step = 0.25 / (largest_singular(forward, backward, probe, 0.05)[0] or 1)
        # Taking out the mean leak centres the spectrum, which shortens the series.
        self._leak = 0.0 if self.dense else np.vdot(probe, forward(probe)) / np.vdot(probe, probe)
        self._accuracy = 1e-15 if self.dense else 1e-7
        self._span = np.inf
        self._squares = [scipy.linalg.expm(self.step * operator)] if self.dense else []

    def __call__(self, time: float, columns: np.ndarray, transposed: bool = False) -> np.ndarray:
        if self.dense:
            steps, time = divmod(time, self.step)
            for level in range(int(steps).bit_length()):
                if level == len(self._squares):
                    self._squares.append(self._squares[-1] @ self._squares[-1])
                if int(steps) >> level & 1:
                    square = self._squares[level]
                    columns = (square.T if transposed else square) @ columns
        while time > 0:
            span = min(time, self._span)
            if (result := self._series(span, columns, transposed)) is None:
                self._span = span / 2
            else:
                columns, time = result, time - span
        return columns

    def _series(self, time: float, columns: np.ndarray, transposed: bool) -> np.ndarray | None:
        """None if the terms are too many, or cancel too much."""
        largest = np.linalg.norm(columns)
        if not 0 < largest < np.inf:
            return columns
        total, term = columns.copy(), columns
        for order in range(1, 150):
            image = self._operators[transposed] @ term
            image -= self._leak * term
            image *= time / order
            total += (term := image)
            size, whole = np.linalg.norm(term), np.linalg.norm(total)
            if not whole < np.inf:
                return None
            largest = max(largest, size)
            if size <= self._accuracy * whole:
                return np.exp(self._leak * time) * total if largest < 1e6 * whole else None
        return None
