"""Fields computed from a weight matrix: dense, sparse, or of any other structure."""

import abc
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxnet.memories.digits import contract
from jaxnet.memories.engine.events import IntegerWeights, rounded_weights
from jaxnet.memories.fields import Fields, is_tie, sum_listed, take_rows
from jaxnet.memories.plan import Plan
from jaxnet.memories.random_table import random_words
from jaxnet.weights.base import AbstractWeights, Dense, Sparse


class MatrixFields(Fields):
    """The summary is the spins themselves, as floats of shape (N, B).

    `rows` starts with the block's neurons and with the summed magnitude of each one's weights.
    """

    trial_axis = -1

    def __init__(self, weights: Any, patterns: Any, count: Array, plan: Plan) -> None:
        self.weights, self.patterns, self.count, self.plan = weights, patterns, count, plan

    @abc.abstractmethod
    def within(self, rows: Any) -> Float[Array, "K K"]:
        """The weights among the block's own neurons."""

    def empty(self, trials: int) -> Array:
        return jnp.zeros((self.plan.size, trials))

    def add(self, summary: Array, rows: Any, change: Array) -> Array:
        return summary.at[rows[0]].add(change.T.astype(float), mode="drop", unique_indices=True)

    def as_integers(self, sums: Array, spins: Array) -> tuple[IntegerWeights, Array]:
        return rounded_weights(self.weights.as_matrix(), sums)

    def coupling(self, rows: Any) -> Array:
        return jnp.tril(self.within(rows), -1)

    def decide(self, sums: Array, rows: Any, spins: Array, barrier: Any) -> Array:
        return super().decide(jnp.where(is_tie(sums, rows[1]), 0, sums), rows, spins, barrier)

    def overlaps(self, summary: Array) -> Array:
        sums = contract(summary.T, jnp.asarray(self.patterns, float))
        stored = jnp.arange(sums.shape[-1]) < self.count
        return self.per_neuron(jnp.where(stored, sums, 0))

    def energy(self, summary: Array) -> Array:
        def block_energy(neurons: Array) -> Array:
            spins = summary.at[neurons].get(mode="fill", fill_value=0).T
            return -(spins * self.sums(summary, self.rows(neurons), spins)).sum(-1) / 2

        return lax.map(block_energy, self.plan.neurons()).sum(0)


class DenseFields(MatrixFields):
    def rows(self, neurons: Array) -> Any:
        weights = take_rows(self.weights.matrix, neurons, self.plan)
        return neurons, abs(weights).sum(1), weights

    def sums(self, summary: Array, rows: Any, spins: Array) -> Array:
        return contract(summary.T, rows[2])

    def within(self, rows: Any) -> Array:
        return rows[2].at[:, rows[0]].get(mode="clip")


class SparseFields(MatrixFields):
    """Each neuron's synapses, padded to the number that the best connected one has."""

    def __init__(self, most_inputs: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.most_inputs = most_inputs
        self.starts = jnp.searchsorted(self.weights.rows, jnp.arange(self.plan.padded_size + 1))

    def rows(self, neurons: Array) -> Any:
        matrix, synapses = self.weights, self.starts[neurons, None] + jnp.arange(self.most_inputs)
        real = synapses < self.starts[neurons + 1, None]
        weights = jnp.where(real, matrix.values.at[synapses].get(mode="clip"), 0)
        return neurons, abs(weights).sum(1), weights, matrix.columns.at[synapses].get(mode="clip")

    def sums(self, summary: Array, rows: Any, spins: Array) -> Array:
        _, _, weights, senders = rows
        return sum_listed(summary, senders, weights, self.plan)

    def within(self, rows: Any) -> Array:
        neurons, _, weights, senders = rows
        block = jnp.arange(len(neurons))
        place = jnp.full(self.plan.padded_size, len(neurons)).at[neurons].set(block)
        within = jnp.zeros((len(neurons), len(neurons)))
        return within.at[block[:, None], place[senders]].add(weights, mode="drop")


class ProductFields(MatrixFields):
    """Any structure, through its own product with whole states."""

    def __init__(self, weights: AbstractWeights, patterns: Any, count: Array, plan: Plan) -> None:
        super().__init__(weights, patterns, count, plan)
        self.multiply = weights.product(plan.batch)
        if isinstance(weights, Dense):
            self.magnitudes = abs(weights.matrix).sum(1)
        elif isinstance(weights, Sparse):
            self.magnitudes = jnp.zeros(plan.size).at[weights.rows].add(abs(weights.values))
        else:  # estimated from the response to a few random states
            bits = random_words(jnp.zeros(2, jnp.uint32), 0, jnp.arange(plan.size))[0]
            signs = jnp.where((bits >> jnp.arange(8, dtype=jnp.uint32)[:, None]) & 1, 1.0, -1.0)
            self.magnitudes = plan.size**0.5 * abs(self.multiply(signs)).mean(0)

    def rows(self, neurons: Array) -> Any:
        return neurons, self.magnitudes.at[neurons].get(mode="clip")

    def sums(self, summary: Array, rows: Any, spins: Array) -> Array:
        return self.multiply(summary.T).T.at[rows[0]].get(mode="clip").T

    def within(self, rows: Any) -> Array:
        alone = jnp.arange(self.plan.size)[:, None] == rows[0]
        return self.sums(alone.astype(float), rows, alone).T
