"""Dense associative memories, whose energy is a higher power of the overlaps."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int8

from jaxnet.core.checks import as_count
from jaxnet.core.errors import InputError
from jaxnet.memories.base import CountedMemory, as_stored_count
from jaxnet.memories.fields import Fields
from jaxnet.memories.overlap_fields import Block, OverlapFields, overlap_costs
from jaxnet.memories.patterns import RandomPatterns, as_patterns
from jaxnet.memories.plan import Costs, Plan

HIGHEST_DEGREE = 32  # beyond it, powers of the overlaps leave the range of float32


class PolynomialMemory(CountedMemory):
    """A dense associative memory of +-1 patterns, shaped (P, N), with the energy

        E = -(N / k) sum_mu m_mu^k,    m_mu = (1/N) sum_i xi_i^mu s_i.

    At zero temperature each spin takes the sign of lower energy. Degree k = 2 moves as the Hebb
    rule does; capacity grows as N^(k - 1). `count` stores only the first patterns.

    >>> patterns = jn.random_patterns(jax.random.key(0), 100, 100)
    >>> out = jn.recall(jn.PolynomialMemory(patterns, degree=3), patterns[0])
    >>> float(out.overlaps[0])
    1.0
    """

    patterns: Int8[Array, "P N"] | RandomPatterns
    degree: int = eqx.field(static=True)

    def __init__(
        self, patterns: ArrayLike | RandomPatterns, degree: int = 3, *, count: Any = None
    ) -> None:
        self.degree = as_count("degree", degree, minimum=2)
        if self.degree > HIGHEST_DEGREE:
            raise InputError(f"`degree` must be at most {HIGHEST_DEGREE}, not {degree}.")
        self.patterns = as_patterns(patterns)
        self.shape = (self.patterns.shape[0], self.patterns.shape[1])
        self.count = as_stored_count(count, self.shape[0])

    def fields(self, plan: Plan) -> Fields:
        return _PolynomialFields(self, plan)

    def costs(self, ordered: bool, split: bool) -> Costs:
        return overlap_costs(self.patterns, 5)._replace(is_coupled=False)

    def neuron_table(self) -> tuple[Any, int]:
        return self.patterns, 1


class _PolynomialFields(OverlapFields):
    """Half the energy gap between a spin's two signs, under E = -sum M^k / (k N^(k-1)).

    It is (A xi - sum(B) s) / (2 k N^(k-1)), where A and M^k + B are the parts of (M + 2)^k that
    are odd and even in the 2. It is not linear in the spins, so it has no coupling.
    """

    def __init__(self, memory: PolynomialMemory, plan: Plan) -> None:
        super().__init__(memory.patterns, memory.count, plan)
        self.degree = memory.degree

    def sums(self, summary: Array, rows: Block, spins: Array) -> Float[Array, "B K"]:
        # A power of two scales exactly, so small cases keep their exact ties.
        largest = jnp.int32(self.plan.size)
        if self.plan.size**self.degree > 2**80:  # then small overlaps' powers would underflow
            largest = abs(summary).max(-1, keepdims=True)
        scale = (1 << (32 - lax.clz(largest + 1))).astype(float)
        overlap, step = summary / scale, 2 / scale
        power, odd, even = overlap, step, 0.0
        for _ in range(self.degree - 1):
            odd, even = overlap * odd + step * (power + even), overlap * even + step * odd
            power = overlap * power
        own = jnp.where(self.stored, even, 0).sum(-1, keepdims=True)
        gap = rows.to_neurons(odd) - own * spins
        # The floor keeps the sign of a field that would underflow.
        unit = scale * (scale / self.plan.size) ** (self.degree - 1) / (2 * self.degree)
        return gap * jnp.maximum(unit, 1e-20)

    def energy(self, summary: Array) -> Array:
        return -self.plan.size / self.degree * (self.overlaps(summary) ** self.degree).sum(-1)
