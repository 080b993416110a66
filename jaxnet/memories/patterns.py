"""Binary patterns: drawing them, corrupting them, and checking a user's own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int8, PRNGKeyArray, UInt32

from jaxnet.core.checks import as_count, as_floats, as_key, is_concrete, readable, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.core.limits import free_bytes, require_memory
from jaxnet.memories.random_table import library_of, lowest, random_words, seed_of

TILE = 64  # one hash gives one neuron's value in this many patterns
_SMALL = 2**14  # NumPy is done with this many values long before JAX has compiled


class RandomPatterns(eqx.Module):
    """The patterns of `random_patterns`, made when they are needed instead of stored.

    A value depends only on the key, the pattern's index and the neuron's index, so a larger set
    extends a smaller one. Index it to make some of the patterns, such as those used as cues.

    >>> patterns = jn.RandomPatterns(jax.random.key(0), 140_000, 1_000_000)
    >>> patterns[:2].shape
    (2, 1000000)
    """

    seed: UInt32[Array, "2"]
    shape: tuple[int, int] = eqx.field(static=True)

    def __init__(self, key: PRNGKeyArray, count: int, size: int) -> None:
        self.shape = (as_count("count", count), as_count("size", size))
        self.seed = seed_of(as_key(key, "Drawing patterns"))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Float[Array, "... N"]:
        if isinstance(index, tuple):
            raise InputError("Index `RandomPatterns` by pattern only, as in `patterns[:3][:, 0]`.")
        count, size = self.shape
        if is_concrete(index):
            index = np.arange(count)[index]
        else:
            index = jnp.asarray(index)
            outside = (index < -count) | (index >= count)
            index = refuse_if(index % count, outside, f"There are only {count} patterns to index")
        require_memory(
            index.size * size * jnp.result_type(float).itemsize,
            f"An array of {index.size:,} patterns of {size:,} neurons",
            "Pass a `RandomPatterns` to `Hopfield` whole, and index only the cues.",
        )
        return _evaluate(_chosen, index.size * size, size, self.seed, index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    @jax.jit
    def as_bytes(self) -> Int8[Array, "P N"]:
        """All the patterns at once, at one hash for 64 values."""
        count, size = self.shape
        tiles = jnp.arange(-(-count // TILE))[:, None]
        words = jnp.stack(random_words(self.seed, jnp.arange(size), tiles), 1)
        bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[:, None]) & 1
        return lax.optimization_barrier((1 - 2 * bits.astype(jnp.int8)).reshape(-1, size)[:count])

    def bits(self, neurons: Array) -> UInt32[Array, "K words"]:
        """Those neurons' values in every pattern, 32 patterns to a word."""
        tiles = jnp.arange(-(-len(self) // TILE))
        words = random_words(self.seed, neurons[:, None], tiles)
        return jnp.stack(words, -1).reshape(len(neurons), -1)


def random_patterns(key: PRNGKeyArray, count: int, size: int) -> Float[Array, "count size"]:
    """Independent patterns whose entries are +1 or -1 with equal probability.

    They are floats, so that products such as `patterns @ patterns.T` can't overflow.

    >>> jn.random_patterns(jax.random.key(0), 3, 100).shape
    (3, 100)
    """
    return RandomPatterns(key, count, size)[:]


def corrupt(key: PRNGKeyArray, patterns: ArrayLike, fraction: ArrayLike) -> Array:
    """Flip exactly round(fraction N) neurons, chosen at random, in each +-1 pattern.

    `patterns` is (..., N), and `fraction` broadcasts with its batch axes. The result's overlap
    with the original is 1 - 2 fraction.

    >>> float(jn.corrupt(jax.random.key(0), jnp.ones(100), 0.15).sum())
    70.0
    """
    key, fraction = as_key(key, "Corrupting patterns"), as_floats("fraction", fraction)
    given: Any = patterns
    spins = as_spins("patterns", given[:] if isinstance(given, RandomPatterns) else given)
    fraction = refuse_if(
        fraction,
        abs(readable(fraction) - 0.5) > 0.5,
        "`fraction` must lie between 0 and 1",
        lambda: f", not {fraction}",
    )
    try:
        trials = math.prod(np.broadcast_shapes(spins.shape[:-1], fraction.shape))
    except ValueError:
        raise InputError(
            f"`fraction` of shape {fraction.shape} does not broadcast with the batch axes "
            f"{spins.shape[:-1]} of `patterns`."
        ) from None
    size = spins.shape[-1]
    return _evaluate(_flipped, trials * size, size, seed_of(key), spins, fraction)


def as_spins(name: str, value: Any, *, silent: int = -1) -> Any:
    """`value` as int8, checked to hold only 1 and `silent`. It is not moved to a device."""
    if not is_concrete(value):
        array = jnp.asarray(value)
    elif isinstance(value, jax.Array) and (value.committed or value.size > _SMALL):
        array = value
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"`{name}` must be a rectangular array: {error}") from None
    if array.dtype.kind in "OSUcmM" or array.ndim == 0 or array.shape[-1] == 0:
        raise InputError(f"`{name}` must be real numbers of shape (..., N), not {value!r:.60}.")
    if not is_concrete(array):
        spins, valid = _checked(array, silent)
        return refuse_if(spins, ~valid, f"`{name}` must hold only 1 and {silent}")
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        on_host = isinstance(array, np.ndarray)
        spins, valid = (_checked if on_host else _checked_on_device)(array, silent)
        if not valid:
            raise InputError(_spin_complaint(name, np.asarray(array), silent))
    return spins


def unpack(words: UInt32[Array, "K words"]) -> Int8[Array, "K 32*words"]:
    """The +-1 values that `RandomPatterns.bits` holds."""
    bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return (1 - 2 * bits.astype(jnp.int8)).reshape(len(words), -1)


def _evaluate(function: Callable, values: int, size: int, *arrays: Any) -> Array:
    """`function(size, *arrays)` as floats, by NumPy if it makes few values."""
    if values > _SMALL or not is_concrete(arrays):
        return _compiled(function, size, *arrays)
    return jax.device_put(function(size, *map(np.asarray, arrays)).astype(jnp.result_type(float)))


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: Callable, size: int, *arrays: Array) -> Array:
    return function(size, *arrays).astype(float)


def _chosen(size: int, seed: Any, index: Any) -> Any:
    def pattern(index: Any) -> Any:
        low, high = random_words(seed, xp.arange(size), index // TILE)
        bit = (xp.where(index % TILE < 32, low, high) >> (index % 32)) & 1
        return 1 - 2 * bit.astype(np.int8)

    xp, index = library_of(seed), index[..., None].astype(np.uint32)
    if index.size * size <= 2**22:
        return pattern(index)
    # A few at a time, since the words take several times the room of the result.
    chosen = lax.map(pattern, index.reshape(-1, 1), batch_size=max(1, 2**20 // size))
    return chosen.reshape(*index.shape[:-1], size)


def _flipped(size: int, seed: Any, spins: Any, fraction: Any) -> Any:
    xp, shape = library_of(seed), np.broadcast_shapes(spins.shape[:-1], fraction.shape)
    flips = xp.broadcast_to(xp.round(fraction * size).astype(np.int32), shape)[..., None]
    scores = random_words(seed, xp.arange(flips.size).reshape(flips.shape), xp.arange(size))[0]
    return xp.where(lowest(scores, flips), -spins, spins)


def _checked(array: Any, silent: int) -> tuple[Any, Any]:
    # The comparison with zero keeps an unsigned 255 from passing for -1.
    return array.astype(np.int8), ((array == 1) | ((array == silent) & (array <= 0))).all()


_checked_on_device = jax.jit(_checked, static_argnums=1)


def _spin_complaint(name: str, array: np.ndarray, silent: int) -> str:
    where = np.argwhere(~np.isin(array, (silent, 1)))[0]
    found = f"but holds {array[tuple(where)]} at index {where.tolist()}."
    if silent == 0:
        return f"`{name}` must hold only 0 and 1, {found} Convert +-1 values with `{name} > 0`."
    return (
        f"`{name}` must hold only +1 and -1, {found} Convert 0/1 values with "
        f"`2.0 * {name} - 1`, and grey levels with `np.where({name} > threshold, 1, -1)`."
    )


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


def with_stored_patterns(model: Any) -> Any:
    """`model` with the values of any `RandomPatterns` in their place."""

    def is_random(node: Any) -> bool:
        return isinstance(node, RandomPatterns)

    return jax.tree.map(lambda x: x.as_bytes() if is_random(x) else x, model, is_leaf=is_random)
