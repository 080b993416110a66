"""One sweep over all neurons, and the way to make it that suits any memory: a block at a time."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int8, Int32, PRNGKeyArray

from jaxnet.memories.fields import Fields, Noise
from jaxnet.memories.plan import Plan
from jaxnet.memories.random_table import random_words, seed_of


class AbstractSweep(abc.ABC):
    """Random numbers depend on the key, the sweep, the trial and the neuron alone."""

    plan: Plan
    key: PRNGKeyArray | None
    temperature: Array | None = None  # None where there is no noise
    trial_axis: int = 0  # of the arrays in a summary

    @abc.abstractmethod
    def __call__(
        self, number: Array, spins: Array, summary: Any, trials: Array, moving: Bool[Array, " B"]
    ) -> tuple[Int8[Array, "B N"], Any]:
        """Sweep `number` of the trials with these indices. Those not `moving` stay as they are."""

    def random_order(self, number: Array) -> Int32[Array, " N"]:
        return jax.random.permutation(self._key(0, number), self.plan.size).astype(jnp.int32)

    def _key(self, purpose: int, number: Array) -> PRNGKeyArray:
        assert self.key is not None
        return jax.random.fold_in(jax.random.fold_in(self.key, purpose), number)


class BlockSweep(AbstractSweep):
    """Works out the fields of each block of neurons by matrix products, for all trials at once."""

    def __init__(self, fields: Fields, temperature: Array | None, key: PRNGKeyArray | None) -> None:
        self.fields, self.temperature, self.key = fields, temperature, key
        self.plan, self.trial_axis = fields.plan, fields.trial_axis
        self.kept = None  # or the rows and coupling of every block
        if fields.plan.keep_blocks:
            self.kept = lax.map(lambda block: _block_data(fields, block), fields.plan.neurons())

    def summarise(self, spins: Int8[Array, "B N"]) -> Any:
        """The summary of these spins, which are zero past the last neuron."""

        def add_block(summary: Any, block: Any) -> tuple[Any, None]:
            neurons, kept, spins = block
            rows = self.fields.rows(neurons) if kept is None else kept[0]
            return self.fields.update(summary, rows, jnp.zeros_like(spins), spins), None

        blocks = self.plan.neurons(), self.kept, self.plan.in_blocks(spins)
        return _scan(add_block, self.fields.empty(len(spins)), blocks)[0]

    def __call__(
        self, number: Array, spins: Array, summary: Any, trials: Array, moving: Bool[Array, " B"]
    ) -> tuple[Int8[Array, "B N"], Any]:
        fields, plan = self.fields, self.plan
        order = jnp.arange(plan.padded_size)
        if plan.update == "random":
            order = order.at[: plan.size].set(self.random_order(number))
            spins = spins[:, order]
        seed = None if self.temperature is None else seed_of(self._key(1, number))

        def update_block(running: Any, block: Any) -> tuple[Any, Array]:
            neurons, kept, old = block
            rows, coupling = _block_data(fields, neurons) if kept is None else kept
            barrier = self._barrier(seed, trials, neurons)
            free = moving[:, None] & (neurons < plan.size)

            def decide(sums: Array) -> Array:
                return jnp.where(free, fields.decide(sums, rows, old, barrier), old)

            running = fields.catch_up(running, rows)
            if plan.update != "parallel":
                new = fields.in_order(running, rows, coupling, old, decide)
            else:
                start = running if plan.block == plan.size else summary
                new = decide(fields.sums(start, rows, old))
            return fields.update(running, rows, old, new), new

        blocks = plan.in_blocks(order), self.kept, plan.in_blocks(spins)
        updated, spins = _scan(update_block, summary, blocks)
        spins = spins.swapaxes(0, 1).reshape(len(trials), -1)
        if plan.update == "random":
            spins = spins[:, jnp.empty_like(order).at[order].set(jnp.arange(len(order)))]
        return spins, updated

    def _barrier(self, seed: Array | None, trials: Array, neurons: Array) -> Any:
        if seed is None or self.temperature is None:
            return None
        words = random_words(seed, trials[:, None], neurons)
        return self.fields.barrier(Noise(self.temperature, words))


def _block_data(fields: Fields, neurons: Array) -> tuple[Any, Array | None]:
    rows = fields.rows(neurons)
    return rows, None if fields.plan.update == "parallel" else fields.coupling(rows)


def _scan(step: Any, start: Any, blocks: Any) -> tuple[Any, Any]:
    """A scan over blocks, with no loop and no copy of the block where there is only one."""
    return lax.scan(step, start, blocks, unroll=len(blocks[0]) == 1)
