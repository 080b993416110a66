"""Norms and exponentials of matrices that are known only by their products with vectors."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import scipy.linalg
from scipy.sparse import linalg
from threadpoolctl import ThreadpoolController

from jaxnet.errors import SolveError

P = ParamSpec("P")
T = TypeVar("T")
Product = Callable[[np.ndarray], np.ndarray]


def few_threads(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with BLAS on at most a quarter of the cores.

    BLAS threads spin while they wait for each other. Over thousands of short products that makes
    a job several times slower whenever anything else is running.
    """

    @functools.wraps(function)
    def limited(*args: P.args, **kwargs: P.kwargs) -> T:
        blas = _blas()
        allowed = [max(1, (os.cpu_count() or 1) // 4), *(lib["num_threads"] for lib in blas.info())]
        with blas.limit(limits=min(allowed)):
            return function(*args, **kwargs)

    return limited


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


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


class Series:
    """Applies `exp(A t)` by Taylor series, over the longest spans on which they stay accurate."""

    def __init__(self, product: Product, size: int, accuracy: float) -> None:
        self._product, self._accuracy, self._span = product, accuracy, np.inf
        # Taking out the typical leak centres the spectrum, which shortens the series. Random
        # signs show the diagonal through noise; a guess that is mostly noise would lengthen it.
        signs = np.sign(random_start(size)[:, 0])
        low, leak, high = np.percentile(signs * product(signs), [25, 50, 75])
        self._leak = leak if abs(leak) * size**0.5 > 3 * (high - low) else 0.0

    def __call__(self, time: float, columns: np.ndarray) -> np.ndarray:
        while time > 0:
            span = min(time, self._span)
            if (result := self._sum(span, columns)) is None:
                self._span = span / 2
            else:
                columns, time = result, time - span
        return columns

    def _sum(self, time: float, columns: np.ndarray) -> np.ndarray | None:
        """None if the terms are too many, or cancel too much."""
        largest = np.linalg.norm(columns)
        if not 0 < largest < np.inf:
            return columns
        total, term = columns.copy(), columns
        for order in range(1, 150):
            term = (self._product(term) - self._leak * term) * (time / order)
            total += term
            size, whole = np.linalg.norm(term), np.linalg.norm(total)
            if not whole < np.inf:
                return None
            largest = max(largest, size)
            if size <= self._accuracy * whole:
                return np.exp(self._leak * time) * total if largest < 1e6 * whole else None
        return None


class Exponential:
    """Applies `exp(A t)`, or its transpose, to the columns of an array.

    A dense `A` is exponentiated once, over a short `step`, and squared as often as needed.
    """

    def __init__(self, operator: Any) -> None:
        size, products = operator.shape[0], (operator.__matmul__, operator.T.__matmul__)
        self.dense = isinstance(operator, np.ndarray)
        self.step = 0.25 / (largest_singular(*products, random_start(size), 0.05)[0] or 1)
        self._series = [
            Series(product, size, 1e-15 if self.dense else 1e-7) for product in products
        ]
        self._squares = [scipy.linalg.expm(self.step * operator)] if self.dense else []

    def __call__(self, time: float, columns: np.ndarray, transposed: bool = False) -> np.ndarray:
        steps, rest = divmod(time, self.step) if self.dense else (0, time)
        for level in range((steps := int(steps)).bit_length()):
            if level == len(self._squares):
                self._squares.append(self._squares[-1] @ self._squares[-1])
            if steps >> level & 1:
                columns = (self._squares[level].T if transposed else self._squares[level]) @ columns
        return self._series[transposed](rest, columns)


@few_threads
def slowest_by_decay(
    product: Product, start: np.ndarray, k: int, scale: float, tolerance: float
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
