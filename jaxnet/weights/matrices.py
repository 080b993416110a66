"""Weights given by their entries or their factors."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_entries
from jaxnet.core.errors import InputError
from jaxnet.core.precision import matmul
from jaxnet.weights.base import AbstractWeights, Product
from jaxnet.weights.products import dense_product, thin_product
from jaxnet.weights.sparse import Sparse


def as_weights(weights: Any) -> AbstractWeights:
    """Wrap a plain array or a SciPy sparse matrix; leave a weight structure as it is."""
    if isinstance(weights, AbstractWeights):
        return weights
    return Sparse(weights) if hasattr(weights, "tocoo") else Dense(weights)


class Dense(AbstractWeights):
    """Any matrix, with `matrix[i, j]` the weight from neuron j to neuron i.

    >>> jn.Dense([[0, 2], [0, 0]]).apply(jnp.array([0, 1])).tolist()
    [2.0, 0.0]
    """

    matrix: Array

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_entries("weights", matrix, 2)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def T(self) -> "Dense":
        return Dense(self.matrix.T)

    def product(self, trials: int) -> Product:
        return dense_product(self.matrix, trials)

    def scaled(self, factor: Array) -> "Dense":
        return Dense(factor * self.matrix)

    def merged(self, other: Any) -> "Dense | None":
        return Dense(self.matrix + other.matrix) if isinstance(other, Dense) else None

    def _matrix(self) -> Array:
        return self.matrix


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
