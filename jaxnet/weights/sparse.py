"""Weights kept as a list of synapses."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.core.checks import as_entries, as_floats
from jaxnet.core.errors import InputError
from jaxnet.core.hardware import on_cpu
from jaxnet.numerics.rows import total
from jaxnet.weights.base import ONCE, AbstractWeights, Product
from jaxnet.weights.products import dense_product


class Sparse(AbstractWeights):
    """A matrix kept as its synapses: `W[rows[k], columns[k]] = values[k]`, in order of rows.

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
        self.rows, self.columns = (jnp.asarray(np.int32(index)) for index in entries.coords)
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
        height, width = self.shape
        if trials != ONCE and height * width <= 10 * self.values.size:
            return dense_product(self._matrix(), trials)  # barely larger, and much faster
        bounds = jnp.append(0, jnp.bincount(self.rows, length=height).cumsum()).astype(jnp.int32)
        if trials == ONCE or self.values.size < 4 * height:
            bundles = self.values[None], self.columns[None], self.rows
        else:
            bundles = self._bundles(bounds)

        def multiply(rates: Array) -> Array:
            batch = rates.reshape(-1, width)
            if len(batch) > 1 and self.values.size and on_cpu():
                from jax.experimental.sparse import BCSR  # slow to import

                # Reads each synapse once for all the trials.
                received = (BCSR((self.values, self.columns, bounds), shape=self.shape) @ batch.T).T
            elif len(batch) > 1 and self.values.size:
                # On a GPU, BCSR would work out each synapse's row again in every product.
                arriving = self.values[:, None] * _gathered(batch.T, self.columns)
                received = jax.ops.segment_sum(
                    arriving, self.rows, height, indices_are_sorted=True
                ).T
            else:
                received = jax.vmap(lambda one: _multiply_bundles(*bundles, one, height))(batch)
            return received.reshape(*rates.shape[:-1], height)

        return multiply

    def scaled(self, factor: Array) -> "Sparse":
        return eqx.tree_at(lambda weights: weights.values, self, factor * self.values)

    def _matrix(self) -> Array:
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)

    def _bundles(self, bounds: Array) -> tuple[Array, Array, Array]:
        """Each row's synapses in bundles of one size, padded with zeros, and each bundle's row.

        Adding into rows is the slow part of a product, and this does it once for each bundle.
        """
        height = self.shape[0]
        size = min(self.values.size // (2 * height), 16)
        counts = -(-jnp.diff(bounds) // size)
        most = self.values.size // size + height
        rows = jnp.repeat(jnp.arange(height), counts, total_repeat_length=most)
        within_row = jnp.arange(most) - (counts.cumsum() - counts)[rows]
        synapses = bounds[rows] + size * within_row + jnp.arange(size)[:, None]
        values = jnp.where(synapses < bounds[rows + 1], self.values[synapses], 0)
        return values, self.columns[synapses], rows


def _gathered(rates: Array, senders: Array) -> Array:
    return jnp.asarray(rates).at[senders].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _multiply_bundles(
    values: Array, columns: Array, rows: Array, rates: Array, height: int
) -> Array:
    arriving = total(
        weights * _gathered(rates, senders)
        for weights, senders in zip(values, columns, strict=True)
    )
    return jax.ops.segment_sum(arriving, rows, height, indices_are_sorted=True)
