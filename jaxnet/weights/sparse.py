"""Products with weights that are kept as a list of synapses, in order of rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.core.hardware import on_cpu
from jaxnet.numerics.rows import total
from jaxnet.weights.products import ONCE, Product


def sparse_product(
    values: Array, rows: Array, columns: Array, shape: tuple[int, int], trials: int
) -> Product:
    height, width = shape
    bounds = jnp.append(0, jnp.bincount(rows, length=height).cumsum()).astype(jnp.int32)
    bundles = values[None], columns[None], rows
    if trials != ONCE and values.size >= 4 * height:
        bundles = _bundles(values, columns, bounds)

    def multiply(rates: Array) -> Array:
        batch = rates.reshape(-1, width)
        if len(batch) > 1 and values.size and on_cpu():
            from jax.experimental.sparse import BCSR  # slow to import

            # Reads each synapse once for all the trials.
            received = (BCSR((values, columns, bounds), shape=shape) @ batch.T).T
        elif len(batch) > 1 and values.size:
            # On a GPU, BCSR would work out each synapse's row again in every product.
            arriving = values[:, None] * _gathered(batch.T, columns)
            received = jax.ops.segment_sum(arriving, rows, height, indices_are_sorted=True).T
        else:
            received = jax.vmap(lambda one: _multiply_bundles(*bundles, one, height))(batch)
        return received.reshape(*rates.shape[:-1], height)

    return multiply


def _bundles(values: Array, columns: Array, bounds: Array) -> tuple[Array, Array, Array]:
    """Each row's synapses in bundles of one size, padded with zeros, and each bundle's row.

    Adding into rows is the slow part of a product, and this does it once for each bundle.
    """
    height = len(bounds) - 1
    size = min(values.size // (2 * height), 16)
    counts, most = -(-jnp.diff(bounds) // size), values.size // size + height
    rows = jnp.repeat(jnp.arange(height), counts, total_repeat_length=most)
    within_row = jnp.arange(most) - (counts.cumsum() - counts)[rows]
    synapses = bounds[rows] + size * within_row + jnp.arange(size)[:, None]
    return jnp.where(synapses < bounds[rows + 1], values[synapses], 0), columns[synapses], rows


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
