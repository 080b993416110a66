"""Diagonal and low-rank weights."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_entries
from jaxnet.core.errors import InputError
from jaxnet.core.precision import matmul
from jaxnet.weights.base import AbstractWeights
from jaxnet.weights.products import Product, thin_product


class Diagonal(AbstractWeights):
    """Self-connections only: `W[i, i] = values[i]`."""

    values: Array

    def __init__(self, values: ArrayLike) -> None:
        self.values = as_entries("values", values, 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-1], self.values.shape[-1]

    @property
    def T(self) -> "Diagonal":
        return self

    def product(self, trials: int) -> Product:
        return lambda rates: self.values * rates

    def scaled(self, factor: Array) -> "Diagonal":
        return Diagonal(factor * self.values)

    def merged(self, other: Any) -> "Diagonal | None":
        return Diagonal(self.values + other.values) if isinstance(other, Diagonal) else None

    def places(self) -> tuple[Any, Any]:
        return np.diag_indices(self.shape[0])[:2]

    def entries(self) -> Any:
        import scipy.sparse  # slow to import

        return scipy.sparse.diags_array(np.asarray(self.values, float), format="csr")

    def _matrix(self) -> Array:
        return jnp.diag(self.values)


class LowRank(AbstractWeights):
    """`W = left @ right.T`, from two factors of shape (N, R).

    >>> jn.LowRank([[1], [2]], [[3], [4]]).as_matrix().tolist()
    [[3.0, 4.0], [6.0, 8.0]]
    """

    left: Array
    right: Array

    def __init__(self, left: ArrayLike, right: ArrayLike) -> None:
        self.left, self.right = as_entries("left", left, 2), as_entries("right", right, 2)
        if self.left.shape[1] != self.right.shape[1]:
            raise InputError(
                "`left` and `right` must have shape (N, R) with the same rank R, "
                f"not {self.left.shape} and {self.right.shape}."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[-2], self.right.shape[-2]

    @property
    def T(self) -> "LowRank":
        return LowRank(self.right, self.left)

    def product(self, trials: int) -> Product:
        left, right = self.left.T, self.right.T
        return lambda rates: thin_product(rates, left, right)

    def scaled(self, factor: Array) -> "LowRank":
        return LowRank(factor * self.left, self.right)

    def merged(self, other: Any) -> "LowRank | None":
        if not isinstance(other, LowRank):
            return None
        return LowRank(jnp.hstack([self.left, other.left]), jnp.hstack([self.right, other.right]))

    def _matrix(self) -> Array:
        return matmul(self.left, self.right.T)
