"""What every binary memory holds: its patterns, and how many of them are stored."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from jaxnet.core.checks import as_count, is_concrete, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.core.limits import free_bytes
from jaxnet.memories.patterns import RandomPatterns, as_spins


class Memory(eqx.Module):
    """A network of binary neurons that `recall` runs.

    Only the first `count` of its patterns are stored. Since `count` is an array, one compiled
    program serves every load.
    """

    count: Int32[Array, ""]
    shape: tuple[int, int] = eqx.field(static=True)
    silent: ClassVar[int] = -1  # the state of a neuron that is not firing

    @property
    def size(self) -> int:
        """The number of neurons."""
        return self.shape[1]


def as_patterns(patterns: Any) -> Any:
    """Checked +-1 patterns, on the device unless they are too large for it."""
    if isinstance(patterns, RandomPatterns):
        return patterns
    spins = as_spins("patterns", patterns)
    check_pattern_shape(spins.shape)
    if isinstance(spins, np.ndarray) and fits_one_device(spins):
        return jax.device_put(spins)
    return spins


def fits_one_device(patterns: np.ndarray | Array) -> bool:
    """Whether there is room for the patterns, and for the two copies that `recall` may arrange."""
    copies = 3 if isinstance(patterns, np.ndarray) else 2
    return patterns.nbytes < 2**24 or copies * patterns.nbytes < free_bytes()


def check_pattern_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise InputError(
            f"`patterns` must have shape (P, N), a row for each of at least one pattern, not "
            f"{shape}. Use `pattern[None]` for one, and `images.reshape(P, -1)` for images."
        )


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
