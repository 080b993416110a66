"""The exponential of a matrix, on the host, from its products with vectors."""

from typing import Any

import numpy as np
import scipy.linalg

from jaxnet.numerics.lanczos import HostOperator, largest_singular, random_start


class Series:
    """Applies `exp(A t)` by Taylor series, over the longest spans on which they stay accurate."""

    def __init__(self, product: HostOperator, size: int, accuracy: float) -> None:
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
