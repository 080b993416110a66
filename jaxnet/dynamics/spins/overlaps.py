"""Fields computed from the integer overlaps M = S xi^T, with no N x N matrix."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8, Int32

from jaxnet.dynamics.spins.digits import contract, join, split
from jaxnet.dynamics.spins.fields import Fields, Noise, take_rows
from jaxnet.dynamics.spins.plan import Plan, padded_count
from jaxnet.networks.hopfield import Hopfield
from jaxnet.networks.patterns import RandomPatterns, unpack
from jaxnet.networks.polynomial import PolynomialMemory


class OverlapFields(Fields):
    """Keeps M up to date. Patterns that pad the count, or are not stored, are zero."""

    table: Array | RandomPatterns  # a row of bytes or of bits for each neuron, or their source
    count: Array
    total: int

    def __init__(self, memory: Hopfield | PolynomialMemory, plan: Plan) -> None:
        self.plan, self.count, self.total = plan, memory.count, memory.shape[0]
        if not isinstance(memory.patterns, RandomPatterns):
            padding = padded_count(self.total) - self.total
            self.table = jnp.pad(memory.patterns, ((0, padding), (0, 0))).T
        elif plan.keep_bits:
            bits, blocks = memory.patterns.bits, plan.neurons()
            self.table = lax.map(bits, blocks).reshape(plan.padded_size, -1)
        else:
            self.table = memory.patterns

    @property
    def stored(self) -> Array:
        return jnp.arange(padded_count(self.total)) < self.count

    def rows(self, neurons: Array) -> tuple[Int8[Array, "K P"], Int8[Array, "P K"] | None]:
        if isinstance(self.table, RandomPatterns):
            # The barrier keeps the compiler from hashing again for each bit.
            rows = lax.optimization_barrier(self.table.bits(neurons))
        else:
            rows = take_rows(self.table, neurons, self.plan)
        rows = rows if rows.dtype == jnp.int8 else unpack(rows)[:, : len(self.stored)]
        rows = jnp.where(self.stored, rows, 0)
        # Tensor cores want the summed axis last in both factors.
        return rows, rows.T if self.plan.on_gpu else None

    def empty(self, trials: int) -> Int32[Array, "B P"]:
        return jnp.zeros((trials, padded_count(self.total)), jnp.int32)

    def add(self, summary: Array, rows: Any, change: Array) -> Array:
        return summary + contract(change, rows[0].T if rows[1] is None else rows[1])

    def overlaps(self, summary: Array) -> Array:
        return summary[:, : self.total].astype(float) / self.plan.size


class HebbFields(OverlapFields):
    """The Hebb rule in exact integers: the sums are N h = M xi - P s."""

    def sums(self, summary: Array, rows: Any, spins: Array) -> Int32[Array, "B K"]:
        size = self.plan.size
        halve = 1 - size % 2  # M has the parity of N, and half of it may need a digit fewer
        products = contract(split(summary >> halve, size >> halve), rows[0])
        return join(products, size * self.total, 1 + halve) - self.count * spins

    def coupling(self, rows: Any) -> Array:
        weights = jnp.tril(contract(rows[0], rows[0]), -1)
        # One float product is faster than several digits, where it is as exact.
        if 2 * self.plan.block * self.total <= 2**24:
            if not self.plan.on_gpu:
                return weights.astype(jnp.float32)
            if self.total <= 2048:
                return weights.astype(jnp.float16)
        return split(weights, self.total)

    def spill(self, coupling: Array, change: Array) -> Array:
        products = super().spill(coupling, change)
        if coupling.dtype == jnp.int8:
            return join(products.swapaxes(0, 1), 2 * self.plan.block * self.total)
        return products.astype(jnp.int32)

    def barrier(self, noise: Noise) -> Array:
        return self.plan.size * super().barrier(noise)

    def energy(self, summary: Array) -> Array:
        size = self.plan.size
        return (self.count - (summary.astype(float) ** 2).sum(-1) / size) / 2


class PolynomialFields(OverlapFields):
    """Half the energy gap between a spin's two signs, under E = -sum M^k / (k N^(k-1)).

    It is (A xi - sum(B) s) / (2 k N^(k-1)), where A and M^k + B are the parts of (M + 2)^k that
    are odd and even in the 2. It is not linear in the spins, so ordered blocks hold one neuron.
    """

    degree: int

    def __init__(self, memory: PolynomialMemory, plan: Plan) -> None:
        super().__init__(memory, plan)
        self.degree = memory.degree

    def sums(self, summary: Array, rows: Any, spins: Array) -> Float[Array, "B K"]:
        # A power of two scales exactly, so small cases keep their exact ties.
        scale = (1 << (32 - lax.clz(abs(summary).max(-1, keepdims=True) + 1))).astype(float)
        overlap, step = summary / scale, 2 / scale
        power, odd, even = overlap, step, 0.0
        for _ in range(self.degree - 1):
            odd, even = overlap * odd + step * (power + even), overlap * even + step * odd
            power = overlap * power
        own = jnp.where(self.stored, even, 0).sum(-1, keepdims=True)
        gap = contract(odd, rows[0].astype(float)) - own * spins
        # The floor keeps the sign of a field that would underflow.
        unit = scale * (scale / self.plan.size) ** (self.degree - 1) / (2 * self.degree)
        return gap * jnp.maximum(unit, 1e-20)

    def coupling(self, rows: Any) -> Array:
        return jnp.zeros((1, 1))

    def energy(self, summary: Array) -> Array:
        return -self.plan.size / self.degree * (self.overlaps(summary) ** self.degree).sum(-1)
