"""Random numbers addressed by position, so that none depends on what else is drawn.

These functions take NumPy arrays as well as JAX's, which spares small jobs a compilation.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxnet.core.hardware import on_cpu

_ROTATIONS = np.array([[13, 15, 26, 6], [17, 29, 16, 24]], np.uint32)
_PARITY = np.uint32(0x1BD11BDA)


def seed_of(key: PRNGKeyArray) -> UInt32[Array, "2"]:
    """A seed for `random_words`, from any kind of key."""
    return jax.random.key_data(key)[:2]


def generator_for(key: PRNGKeyArray) -> np.random.Generator:
    """NumPy's generator, seeded by a key that is not traced."""
    return np.random.default_rng(np.asarray(seed_of(key)))


def random_words(seed: Any, row: Any, column: Any) -> tuple[Any, Any]:
    """Two random words at each (row, column) of an endless table: Threefry-2x32, as JAX uses."""

    def four_rounds(words: tuple[Any, Any], constants: tuple[Any, ...]) -> tuple[Any, Any]:
        (low, high), (rotations, add_low, add_high) = words, constants
        for rotation in rotations:
            low = low + high
            high = ((high << rotation) | (high >> (32 - rotation))) ^ low
        return low + add_low, high + add_high

    xp, group = library_of(seed), np.arange(1, 6, dtype=np.uint32)
    keys = xp.stack([seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY])
    row, column = xp.broadcast_arrays(xp.asarray(row, np.uint32), xp.asarray(column, np.uint32))
    constants = _ROTATIONS[(group - 1) % 2], keys[group % 3], keys[(group + 1) % 3] + group
    # A GPU fuses all the rounds into one kernel; a CPU compiles a loop sooner.
    unroll = not on_cpu()
    return _fold(four_rounds, (row + keys[0], column + keys[1]), constants, unroll=unroll)


def lowest(scores: Any, count: Any) -> Any:
    """Mark the `count` lowest of (..., N) words, ties going to the first.

    The cut is found a bit at a time, which is faster than a sort.
    """

    def below(score: Any, position: Any) -> Any:
        return (scores < score) | ((scores == score) & (positions < position))

    def try_bit(cut: tuple[Any, Any], bit: tuple[Any, Any]) -> tuple[Any, Any]:
        fits = below(cut[0] | bit[0], cut[1] | bit[1]).sum(-1, np.int32, keepdims=True) <= count
        return cut[0] | bit[0] * fits, cut[1] | bit[1] * fits

    xp = library_of(scores)
    positions = xp.arange(scores.shape[-1], dtype=np.uint32)
    bits = [(1 << place, 0) for place in reversed(range(32))]
    bits += [(0, 1 << place) for place in reversed(range(len(positions).bit_length()))]
    zero = xp.zeros(count.shape, np.uint32)
    return below(*_fold(try_bit, (zero, zero), tuple(np.array(bits, np.uint32).T)))


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp


def _fold(
    step: Callable, state: tuple[Any, Any], steps: tuple[Any, ...], *, unroll: bool = False
) -> tuple[Any, Any]:
    if library_of(state[0]) is np:
        return functools.reduce(step, zip(*steps, strict=True), state)
    return lax.scan(lambda *args: (step(*args), None), state, steps, unroll=unroll)[0]
