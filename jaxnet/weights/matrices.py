"""Weights given by their entries or their factors."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.checks import as_floats
from jaxnet.errors import InputError
from jaxnet.weights.base import AbstractWeights, Product
from jaxnet.weights.products import dense_product, matmul, thin_product


def as_weights(weights: Any) -> AbstractWeights:
    """Wrap a plain array or a SciPy sparse matrix; leave a weight structure as it is."""
    if isinstance(weights, AbstractWeights):
        return weights
    return Sparse(weights) if hasattr(weights, "tocoo") else Dense(weights)


def as_entries(name: str, value: Any, *dimensions: int) -> Array:
    """A finite, non-empty array with one of the given numbers of axes."""
    array = as_floats(name, value)
    if array.ndim not in dimensions or array.size == 0:
        wanted = " or ".join(f"{count}-D" for count in dimensions)
        raise InputError(
            f"`{name}` must be a non-empty {wanted} array, not one of shape {array.shape}. "
            "For a batch of networks, use `jax.vmap`."
        )
    return array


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


class Sparse(AbstractWeights):
    """A matrix kept as its synapses: `W[rows[k], columns[k]] = values[k]`.

    Takes a SciPy sparse matrix or a concrete array. Only `values` has a gradient, so training
    keeps the wiring.
    """

    values: Array
    rows: Array
    columns: Array
    dimensions: tuple[int, int] = eqx.field(static=True)

    def __init__(self, matrix: Any) -> None:
        import scipy.sparse  # slow to import, and most programs never need it

        if not hasattr(matrix, "tocoo"):
            matrix = np.asarray(as_entries("weights", matrix, 2))
        if matrix.ndim != 2 or 0 in matrix.shape:
            raise InputError(f"`weights` must be a non-empty matrix, not of shape {matrix.shape}.")
        # Widening first keeps repeated entries of a narrow integer type from overflowing.
        compressed = scipy.sparse.csr_array(matrix.astype(np.result_type(matrix.dtype, float)))
        compressed.sum_duplicates()
        entries = compressed.tocoo()
        self.values = as_floats("weights", entries.data)
        self.rows, self.columns = (jnp.asarray(index, jnp.int32) for index in entries.coords)
        self.dimensions = int(matrix.shape[0]), int(matrix.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimensions

    @property
    def T(self) -> "Sparse":
        order = jnp.argsort(self.columns, stable=True)
        transposed = object.__new__(Sparse)  # __init__ needs concrete values
        vars(transposed).update(
            values=self.values[order],
            rows=self.columns[order],
            columns=self.rows[order],
            dimensions=self.dimensions[::-1],
        )
        return transposed

    def product(self, trials: int) -> Product:
        from jax.experimental.sparse import BCSR  # slow to import

        (height, width), rows = self.shape, self.rows
        starts = jnp.append(0, jnp.bincount(rows, length=height).cumsum()).astype(rows.dtype)
        compressed = BCSR((self.values, self.columns, starts), shape=self.shape)

        def multiply(rates: Array) -> Array:
            batch = rates.reshape(-1, width)
            if len(batch) > 1 and self.values.size:
                # Reads each synapse once for all trials, and is ten times faster for it.
                received = (compressed @ batch.T).T
            else:
                arriving = self.values[:, None] * batch.T[self.columns]
                received = jax.ops.segment_sum(arriving, rows, height, indices_are_sorted=True).T
            return received.reshape(*rates.shape[:-1], height)

        return multiply

    def scaled(self, factor: Array) -> "Sparse":
        return eqx.tree_at(lambda weights: weights.values, self, factor * self.values)

    def _matrix(self) -> Array:
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)
