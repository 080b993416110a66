"""What `recall` asks of a binary memory."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxnet.core.checks import as_count, is_concrete, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.core.precision import accurate_products
from jaxnet.memories.fields import Fields
from jaxnet.memories.patterns import check_pattern_shape
from jaxnet.memories.plan import Costs, Plan


class AbstractMemory(eqx.Module):
    """A network of binary neurons that `recall` and `capacity` run.

    A subclass has a field `patterns`, (P, N), and defines `local_fields`. All else has a default.
    For neurons that are 0 or 1, set `silent = 0`.

    >>> class Strongest(jn.AbstractMemory):  # the nearest pattern alone pulls
    ...     patterns: jax.Array
    ...
    ...     def local_fields(self, state):
    ...         return self.patterns[jnp.argmax(self.patterns @ state)]
    >>> jn.recall(Strongest(jnp.array([[1, 1, 1], [1, -1, -1]])), [-1, 1, 1]).states.tolist()
    [1.0, 1.0, 1.0]
    """

    patterns: eqx.AbstractVar[Any]
    silent: ClassVar[int] = -1  # the state of a neuron that is not firing

    @property
    def size(self) -> int:
        """The number of neurons."""
        check_pattern_shape(np.shape(self.patterns))
        return np.shape(self.patterns)[1]

    @property
    def is_noisy(self) -> bool:
        """Whether updates are random even at zero temperature."""
        return False

    def local_fields(self, state: Float[Array, " N"]) -> Float[Array, " N"]:
        """The field h on each neuron. A neuron fires if it is positive, and stays if it is zero."""
        raise InputError(f"{type(self).__name__} must define `local_fields(self, state)`.")

    def state_overlaps(self, state: Float[Array, " N"]) -> Float[Array, " P"]:
        """The overlap with each pattern: by default `patterns @ state / N`."""
        return jnp.asarray(self.patterns, float) @ state / self.size

    def state_energy(self, state: Float[Array, " N"]) -> Float[Array, ""]:
        """By default `-state . h / 2`, which is right for symmetric, pairwise weights."""
        return -state @ self.local_fields(state) / 2

    def fields(self, plan: Plan) -> Fields:
        """The memory arranged for the engine. By default every flip works all fields out anew."""
        return _LocalFields(self, plan)

    def costs(self, ordered: bool, split: bool) -> Costs:
        """What the engine plans by, for updates in order or not, on one device or `split`."""
        return Costs((len(self.patterns), self.size), 4, self.size, block=self.size)

    def neuron_table(self) -> tuple[Any, int]:
        """The one large array that devices may share out, if any, and its axis of neurons."""
        return None, 0


class CountedMemory(AbstractMemory):
    """Stores the first `count` patterns. That is an array, so one program serves every load."""

    count: Int32[Array, ""]
    shape: tuple[int, int] = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The number of neurons."""
        return self.shape[1]


class _LocalFields(Fields):
    """The summary is the states themselves, as floats of shape (B, N)."""

    def __init__(self, memory: AbstractMemory, plan: Plan) -> None:
        self.memory, self.plan, self.silent = memory, plan, memory.silent

    def empty(self, trials: int) -> Array:
        return jnp.zeros((trials, self.plan.size))

    def add(self, summary: Array, rows: Array, change: Array) -> Array:
        return summary.at[:, rows].add(change.astype(float), mode="drop", unique_indices=True)

    def sums(self, summary: Array, rows: Array, spins: Array) -> Array:
        fields = _each(self.memory.local_fields, summary)
        if fields.shape != summary.shape:
            raise InputError(
                f"`local_fields` must return the shape {summary.shape[1:]}, not {fields.shape[1:]}."
            )
        return fields.at[:, rows].get(mode="clip")

    def overlaps(self, summary: Array) -> Array:
        return _each(self.memory.state_overlaps, summary)

    def energy(self, summary: Array) -> Array:
        return _each(self.memory.state_energy, summary)


def _each(function: Callable[[Array], Array], states: Array) -> Array:
    with accurate_products():
        return jax.vmap(function)(states)


def as_stored_count(count: Any, available: int) -> Int32[Array, ""]:
    """How many of the `available` patterns are stored: all of them by default."""
    if count is None:
        count = available
    if not is_concrete(count):
        if np.ndim(count) or not jnp.issubdtype(count.dtype, jnp.integer):
            raise InputError(f"`count` must be one integer, not {count}.")
        outside, message = (count < 1) | (count > available), f"`count` must be 1 to {available}"
        return refuse_if(count.astype(jnp.int32), outside, message)
    count = as_count("count", count.tolist() if isinstance(count, jax.Array) else count)
    if count > available:
        raise InputError(f"`count` is {count}, but only {available} patterns were given.")
    return jax.device_put(np.int32(count))
