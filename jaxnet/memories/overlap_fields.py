"""Fields computed from the integer overlaps M = S xi^T, with no N x N matrix."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int8, Int32, UInt32

from jaxnet.memories.digits import contract, join, split
from jaxnet.memories.engine.bits import pack, sign_products
from jaxnet.memories.engine.events import IntegerWeights, hebb_weights
from jaxnet.memories.fields import Fields, Noise, take_rows
from jaxnet.memories.patterns import RandomPatterns, unpack
from jaxnet.memories.plan import Costs, Plan, padded_count


class Block(NamedTuple):
    """K neurons' values in every pattern, laid out in one way or both.

    A CPU multiplies either as fast, and transposes slowly. Tensor cores want the summed axis last.
    """

    by_neuron: Int8[Array, "K P"] | None
    by_pattern: Int8[Array, "P K"] | None
    bits: UInt32[Array, "words P"] | None = None  # 32 neurons to a word

    def to_neurons(self, values: Array) -> Array:
        """(..., P) -> (..., K)."""
        return _through(values, self.by_neuron, self.by_pattern)

    def to_patterns(self, values: Array) -> Array:
        """(..., K) -> (..., P)."""
        return _through(values, self.by_pattern, self.by_neuron)


def _through(values: Array, summed_last: Any, summed_first: Any) -> Array:
    if summed_last is None:
        return contract(values, summed_first.astype(values.dtype), 0)
    return contract(values, summed_last.astype(values.dtype))


class OverlapFields(Fields):
    """Keeps M up to date. Patterns that pad the count, or are not stored, are zero."""

    source: Array | RandomPatterns
    by_neuron: Array | None  # bytes or bits, where blocks aren't cut straight from the source

    def __init__(self, patterns: Array | RandomPatterns, count: Array, plan: Plan) -> None:
        self.plan, self.count, self.total = plan, count, len(patterns)
        source, by_neuron = patterns, None
        if not isinstance(source, RandomPatterns):
            extra_neurons = 0 if plan.split else plan.padded_size - plan.size
            source = jnp.pad(source, ((0, len(self.stored) - self.total), (0, extra_neurons)))
            by_neuron = source.T if plan.split or plan.update != "parallel" else None
        elif plan.keep_bits:
            by_neuron = lax.map(source.bits, plan.neurons()).reshape(plan.padded_size, -1)
        self.source, self.by_neuron = source, by_neuron

    @property
    def stored(self) -> Array:
        return jnp.arange(padded_count(self.total)) < self.count

    def rows(self, neurons: Array) -> Block:
        both = self.plan.on_gpu
        if self.by_neuron is not None:
            rows = take_rows(self.by_neuron, neurons, self.plan)
        elif isinstance(self.source, RandomPatterns):
            # The barrier keeps the compiler from hashing again for each bit.
            rows = lax.optimization_barrier(self.source.bits(neurons))
        else:
            columns = lax.dynamic_slice_in_dim(self.source, neurons[0], len(neurons), 1)
            columns = jnp.where(self.stored[:, None], columns, 0)
            return Block(columns.T if both else None, columns)
        rows = rows if rows.dtype == jnp.int8 else unpack(rows)[:, : len(self.stored)]
        rows = jnp.where(self.stored, rows, 0)
        return Block(rows, rows.T if both else None)

    def empty(self, trials: int) -> Int32[Array, "B P"]:
        return jnp.zeros((trials, len(self.stored)), jnp.int32)

    def add(self, summary: Array, rows: Block, change: Array) -> Array:
        return summary + rows.to_patterns(change)

    def overlaps(self, summary: Array) -> Array:
        return self.per_neuron(summary[:, : self.total].astype(float))


class HebbFields(OverlapFields):
    """The Hebb rule in exact integers: the sums are N h = M xi - P s."""

    @property
    def halving(self) -> int:
        """M has the parity of N, and half of it may need a digit fewer."""
        return 1 - self.plan.size % 2

    def sums(self, summary: Array, rows: Block, spins: Array) -> Int32[Array, "B K"]:
        size, shift = self.plan.size, self.halving
        products = rows.to_neurons(split(summary >> shift, size >> shift))
        return join(products, size * self.total, 1 << shift) - self.count * spins

    def coupling(self, rows: Block) -> Array:
        assert rows.by_neuron is not None
        weights = jnp.tril(rows.to_neurons(rows.by_neuron), -1)
        # One float product is faster than several digits, where it is as exact.
        if 2 * self.plan.block * self.total <= 2**24:
            if not self.plan.on_gpu:
                return weights.astype(jnp.float32)
            if self.total <= 2048:
                return weights.astype(jnp.float16)
        return split(weights, self.total)

    def apply_coupling(self, coupling: Array, change: Array) -> Array:
        products = super().apply_coupling(coupling, change)
        if coupling.dtype == jnp.int8:
            return join(products.swapaxes(0, 1), 2 * self.plan.block * self.total)
        return products.astype(jnp.int32)

    def as_integers(self, sums: Array, spins: Array) -> tuple[IntegerWeights, Array]:
        # Those weights keep their diagonal.
        patterns = jnp.asarray(self.source)[: self.total]
        return hebb_weights(patterns, self.count), sums + self.count * spins

    def barrier(self, noise: Noise) -> Array:
        return self.plan.size * super().barrier(noise)

    def energy(self, summary: Array) -> Array:
        size = self.plan.size
        return (self.count - (summary.astype(float) ** 2).sum(-1) / size) / 2


class RunningHebbFields(HebbFields):
    """For parallel updates of one whole block: keeps M xi too, and adds what has changed in M.

    M needs two or three digits, but its change in a step usually needs one.
    """

    def rows(self, neurons: Array) -> Block:
        block = super().rows(neurons)
        if self.plan.on_gpu:
            return block
        values, axis = (block.by_pattern, 1) if block.by_neuron is None else (block.by_neuron, 0)
        return block._replace(bits=pack(jnp.asarray(values), axis))

    def empty(self, trials: int) -> Any:
        overlaps = super().empty(trials)
        return overlaps, overlaps, jnp.zeros((trials, self.plan.size), jnp.int32)

    def add(self, summary: Any, rows: Block, change: Array) -> Any:
        return super().add(summary[0], rows, change), *summary[1:]

    def update(self, summary: Any, rows: Block, old: Array, new: Array) -> Any:
        if rows.bits is None:
            return super().update(summary, rows, old, new)
        overlaps = sign_products(pack(new, 1), rows.bits, self.plan.size)
        return jnp.where(self.stored, overlaps, 0), *summary[1:]

    def catch_up(self, summary: Any, rows: Block) -> Any:
        def add_digit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rest, weight, product = state
            digit = rest.astype(jnp.int8)
            return (rest - digit) >> 8, weight << 8, product + weight * rows.to_neurons(digit)

        overlaps, seen, product = summary
        start = (overlaps - seen) >> self.halving, jnp.int32(1 << self.halving), product
        return overlaps, overlaps, lax.while_loop(lambda state: state[0].any(), add_digit, start)[2]

    def sums(self, summary: Any, rows: Block, spins: Array) -> Array:
        return summary[2] - self.count * spins

    def overlaps(self, summary: Any) -> Array:
        return super().overlaps(summary[0])

    def energy(self, summary: Any) -> Array:
        return super().energy(summary[0])


def overlap_costs(patterns: Array | RandomPatterns, bytes_each: int) -> Costs:
    """For fields that touch so many bytes for each pattern and neuron."""
    (count, size), generated = patterns.shape, isinstance(patterns, RandomPatterns)
    row_bytes = bytes_each * padded_count(count)
    return Costs((count, size), row_bytes, count, is_symmetric=True, is_generated=generated)
