"""What the sweep asks of a memory: the fields on one block of neurons."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8, UInt32

from jaxnet.memories.digits import contract
from jaxnet.memories.plan import DEVICE_AXIS, Plan

Decide = Callable[[Array], Array]  # from a block's sums to its new spins


class Noise(NamedTuple):
    """The temperature, and two random words for each trial and neuron of a block."""

    temperature: Float[Array, ""]
    words: tuple[UInt32[Array, "B K"], UInt32[Array, "B K"]]

    def uniform(self, which: int) -> Float[Array, "B K"]:
        """Strictly between 0 and 1, and symmetric about one half."""
        dropped = 9 if self.temperature.dtype == jnp.float32 else 0
        kept = (self.words[which] >> dropped).astype(self.temperature.dtype)
        return (kept + 0.5) / 2.0 ** (32 - dropped)

    def logistic(self) -> Float[Array, "B K"]:
        """An energy gap g exceeds this with the Boltzmann probability 1 / (1 + exp(-g / T))."""
        uniform = self.uniform(0)
        return self.temperature * jnp.log(uniform / (1 - uniform))


class Fields(abc.ABC):
    """A memory, arranged for sweeping B trials through blocks of K neurons.

    A `summary` is whatever the fields are computed from, such as the overlaps; it is linear in the
    spins. `rows` is the memory's data for one block. Where `sums` are linear in the spins too,
    the effect of flips earlier in the same block can be added to them, through a `coupling`.
    """

    plan: Plan
    silent: int = -1
    trial_axis: ClassVar[int] = 0  # of the arrays in a summary

    def rows(self, neurons: Array) -> Any:
        return neurons

    @abc.abstractmethod
    def empty(self, trials: int) -> Any:
        """The summary of spins that are all zero."""

    @abc.abstractmethod
    def add(self, summary: Any, rows: Any, change: Int8[Array, "B K"]) -> Any:
        """The summary after adding `change` to the block's spins."""

    @abc.abstractmethod
    def sums(self, summary: Any, rows: Any, spins: Int8[Array, "B K"]) -> Array: ...

    def coupling(self, rows: Any) -> Any:
        """At [i, j], what neuron j adds to the sums of neuron i if it comes first, else zero."""
        return None

    def as_integers(self, sums: Array, spins: Array) -> tuple[Any, Array]:
        """Weights and sums for event-driven sweeps. Needed only if the costs name a `matrix`."""
        raise NotImplementedError

    @abc.abstractmethod
    def overlaps(self, summary: Any) -> Float[Array, "B P"]: ...

    @abc.abstractmethod
    def energy(self, summary: Any) -> Float[Array, " B"]: ...

    def per_neuron(self, sums: Array) -> Array:
        """sums / N. The compiler multiplies by 1 / N, which could leave a perfect match below 1."""
        return jnp.where(abs(sums) == self.plan.size, jnp.sign(sums), sums / self.plan.size)

    def update(self, summary: Any, rows: Any, old: Array, new: Array) -> Any:
        """The summary after the block's spins have gone from `old` to `new`."""
        return self.add(summary, rows, new - old)

    def catch_up(self, summary: Any, rows: Any) -> Any:
        """Do any work that `add` put off, just before the sums are needed."""
        return summary

    def in_order(self, summary: Any, rows: Any, coupling: Any, old: Array, decide: Decide) -> Array:
        """The block's spins after updating them one at a time.

        All are updated at once, given a guess at the flips before them, until the guess holds. Each
        depends only on earlier ones, so a round settles at least one more. A few rounds usually do.
        """
        if coupling is None:
            return self._flip_by_flip(summary, rows, old, decide)

        def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
            new = decide(sums + self.apply_coupling(coupling, state[0] - old))
            return new, jnp.any(new != state[0])

        sums = self.sums(summary, rows, old)
        guess = decide(sums)
        return lax.while_loop(lambda state: state[1], again, (guess, jnp.any(guess != old)))[0]

    def _flip_by_flip(self, summary: Any, rows: Any, old: Array, decide: Decide) -> Array:
        """Jump from each flip to the next, working out the fields afresh after it."""

        def next_flip(state: tuple[Array, Array]) -> tuple[Array, Array]:
            spins, reached = state
            new = decide(self.sums(self.add(summary, rows, spins - old), rows, old))
            flips = (new != old) & (places > reached)
            reached = jnp.where(flips, places, len(places)).min(-1, keepdims=True)
            return jnp.where(places == reached, new, spins), reached

        places = jnp.arange(old.shape[1])
        start = old, jnp.full((len(old), 1), -1, places.dtype)
        return lax.while_loop(lambda state: state[1].min() < places[-1], next_flip, start)[0]

    def apply_coupling(self, coupling: Array, change: Int8[Array, "B K"]) -> Array:
        """What a `change` in the block's spins adds to the sums of the neurons after them."""
        stacked = coupling.reshape(-1, change.shape[1])
        added = contract(change.astype(coupling.dtype), stacked)
        return added.reshape(len(change), *coupling.shape[:-1])

    def barrier(self, noise: Noise) -> Any:
        """The noise, as `decide` takes it. Flipping a +-1 spin crosses a gap of twice its field."""
        return noise.logistic() / (1 - self.silent)

    def decide(self, sums: Array, rows: Any, spins: Array, barrier: Any) -> Int8[Array, "B K"]:
        """The new spins, with no `barrier` at zero temperature. A tie keeps the spin."""
        excess = sums if barrier is None else sums - barrier
        return jnp.where(excess > 0, 1, jnp.where(excess < 0, self.silent, spins))


def sum_listed(table: Array, lists: Array, weights: Array | None, plan: Plan) -> Array:
    """For each of K lists, the weighted sum of the rows it names in an (n, B) table: (B, K)."""

    def terms(index: Array, weight: Array | None) -> Array:
        rows = table.at[index].get(mode="promise_in_bounds")
        return rows if weight is None else weight[..., None] * rows

    if plan.on_gpu:
        return terms(lists, weights).sum(1, dtype=table.dtype).T
    # A CPU would write out all the terms before adding them.
    zero = jnp.zeros((len(lists), table.shape[1]), table.dtype)
    entries = lists.T, None if weights is None else weights.T
    return lax.scan(lambda total, entry: (total + terms(*entry), None), zero, entries)[0].T


def take_rows(table: Array, neurons: Array, plan: Plan) -> Array:
    """Rows of a table with one for each neuron, fetched from the devices that hold them."""
    if not plan.split:
        return table.at[neurons].get(mode="clip")
    local = neurons - lax.axis_index(DEVICE_AXIS) * len(table)
    owned = (local >= 0) & (local < len(table))
    return lax.psum(jnp.where(owned[:, None], table.at[local].get(mode="clip"), 0), DEVICE_AXIS)


def is_tie(sums: Array, magnitudes: Array) -> Array:
    """Whether sums of terms with these total magnitudes are zero but for rounding."""
    return abs(sums) <= jnp.finfo(sums.dtype).eps * magnitudes
