"""Fields of the covariance rule for 0/1 patterns, from lists of each neuron's patterns."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxnet.memories.engine.digits import contract
from jaxnet.memories.engine.fields import Fields, Noise, sum_listed
from jaxnet.memories.engine.plan import Plan
from jaxnet.memories.sparse_coding import SparseMemory


class CovarianceFields(Fields):
    """The summary counts firing neurons: in each pattern, in all, and summed over the patterns.

    The sums are three such counts, all integers, so no result depends on the block size.
    """

    trial_axis = -1

    def __init__(self, memory: SparseMemory, plan: Plan) -> None:
        self.memory, self.plan = memory, plan

    def rows(self, neurons: Array) -> tuple[Int32[Array, "K width"], Int32[Array, " K"]]:
        members = self.memory.members.at[neurons].get(mode="clip")
        stored = members < self.memory.count
        return jnp.where(stored, members, self.memory.shape[0]), stored.sum(1, dtype=jnp.int32)

    def empty(self, trials: int) -> tuple[Array, Array, Array]:
        # The row past the last pattern stands for padding, and stays zero.
        each = jnp.zeros((self.memory.shape[0] + 1, trials), jnp.int32)
        return each, jnp.zeros(trials, jnp.int32), jnp.zeros(trials, jnp.int32)

    def add(self, summary: Any, rows: Any, change: Array) -> tuple[Array, Array, Array]:
        (each, firing, summed), (members, length) = summary, rows
        change = change.astype(jnp.int32)
        by_neuron = change.T

        def add_to(each: Array, patterns: Array) -> tuple[Array, None]:
            return each.at[patterns].add(by_neuron, mode="promise_in_bounds"), None

        # As in `sum_listed`, a CPU is faster taking the lists one entry at a time.
        each = (add_to if self.plan.on_gpu else partial(lax.scan, add_to))(each, members.T)[0]
        return (
            each.at[-1].set(0),
            firing + change.sum(1, dtype=jnp.int32),
            summed + change @ length,
        )

    def sums(self, summary: Any, rows: Any, spins: Array) -> Int32[Array, "B 3 K"]:
        (each, firing, summed), (members, length) = summary, rows
        shared = sum_listed(each, members, None, self.plan)
        own = spins * length  # left out, as J_ii = 0
        return jnp.stack([shared - own, firing[:, None] - spins, summed[:, None] - own], 1)

    def coupling(self, rows: Any) -> Array:
        members, length = rows
        neurons, total = jnp.arange(len(members))[:, None], self.memory.shape[0]
        dense = jnp.zeros((len(members), total), jnp.int8).at[neurons, members].set(1, mode="drop")
        terms = jnp.broadcast_arrays(contract(dense, dense), jnp.int32(1), length)
        exact_as_floats = members.size <= 2**24
        return jnp.tril(jnp.stack(terms), -1).astype(jnp.float32 if exact_as_floats else jnp.int32)

    def spill(self, coupling: Array, change: Array) -> Array:
        return super().spill(coupling, change).astype(jnp.int32)

    def barrier(self, noise: Noise) -> Array:
        background = self.memory.background
        if background is None:
            return noise.logistic()
        return jnp.where(noise.uniform(1) < background, -jnp.inf, noise.logistic())

    def decide(self, sums: Array, rows: Any, spins: Array, barrier: Any) -> Array:
        shared, firing, summed = sums.astype(float).swapaxes(0, 1)
        level, length = self.memory.coding_level, rows[1]
        field = shared - level * summed - level * firing * (length - level * self.memory.count)
        excess = field / self._norm() - self.memory.threshold
        return (excess > (0 if barrier is None else barrier)).astype(jnp.int8)

    def overlaps(self, summary: Any) -> Array:
        each, firing, _ = summary
        stored = jnp.arange(len(each) - 1) < self.memory.count
        centred = each[:-1].T - self.memory.coding_level * firing[:, None]
        return jnp.where(stored, centred, 0) / self._norm()

    def energy(self, summary: Any) -> Array:
        _, firing, summed = summary
        level, norm = self.memory.coding_level, self._norm()
        own = (1 - 2 * level) * summed + level**2 * self.memory.count * firing
        pairs = norm * (self.overlaps(summary) ** 2).sum(-1) - own / norm
        return self.memory.threshold * firing - pairs / 2

    def _norm(self) -> Array:
        return self.plan.size * self.memory.coding_level * (1 - self.memory.coding_level)
