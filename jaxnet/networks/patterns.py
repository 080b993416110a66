"""Binary patterns: drawing them, corrupting them, and checking a user's own."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_2x32
from jaxtyping import Array, ArrayLike, Bool, Float, Int8, PRNGKeyArray, UInt32

from jaxnet.checks import as_count, as_floats, as_key, is_concrete
from jaxnet.errors import InputError
from jaxnet.limits import require_memory

TILE = 64  # one hash gives one neuron's value in this many patterns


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
        if is_concrete(index):
            index = np.arange(len(self))[index]
        require_memory(
            np.size(index) * self.shape[1] * jnp.result_type(float).itemsize,
            f"An array of {np.size(index):,} patterns of {self.shape[1]:,} neurons",
            "Pass a `RandomPatterns` to `Hopfield` whole, and index only the cues.",
        )
        return _chosen_patterns(self, index)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def bits(self, neurons: Array) -> UInt32[Array, "K words"]:
        """Those neurons' values in every pattern, 32 patterns to a word."""
        tiles = jnp.arange(-(-len(self) // TILE))
        words = random_words(self.seed, neurons[:, None], tiles)
        return jnp.moveaxis(words, 0, -1).reshape(len(neurons), -1)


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
    spins = as_spins("patterns", patterns[:] if isinstance(patterns, RandomPatterns) else patterns)
    if is_concrete(fraction) and np.any(abs(np.asarray(fraction) - 0.5) > 0.5):
        raise InputError(f"`fraction` must lie between 0 and 1, not {fraction}.")
    try:
        np.broadcast_shapes(spins.shape[:-1], fraction.shape)
    except ValueError:
        raise InputError(
            f"`fraction` of shape {fraction.shape} does not broadcast with the batch axes "
            f"{spins.shape[:-1]} of `patterns`."
        ) from None
    return _flipped(key, spins, fraction)


def as_spins(name: str, value: Any, *, silent: int = -1) -> Any:
    """`value` as int8, checked to hold only 1 and `silent`. It is not moved to a device."""
    if not is_concrete(value):
        array = jnp.asarray(value)
    elif isinstance(value, jax.Array) and (value.committed or value.size > 2**14):
        array = value  # a small one is checked sooner on the host, with nothing to compile
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"`{name}` must be a rectangular array: {error}") from None
    if array.dtype.kind in "OSUcmM" or array.ndim == 0 or array.shape[-1] == 0:
        raise InputError(f"`{name}` must be real numbers of shape (..., N), not {value!r:.60}.")
    if not is_concrete(array):
        return array.astype(jnp.int8)
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        on_host = isinstance(array, np.ndarray)
        spins, valid = (_checked if on_host else _checked_on_device)(array, silent)
        if not valid:
            raise InputError(_spin_complaint(name, np.asarray(array), silent))
    return spins


def seed_of(key: PRNGKeyArray) -> UInt32[Array, "2"]:
    """A seed for `random_words`, from any kind of key."""
    return jax.random.key_data(key)[:2]


def random_words(seed: Array, row: ArrayLike, column: ArrayLike) -> UInt32[Array, "2 ..."]:
    """Two random words at each (row, column) of an endless table, whatever else is asked for."""
    return threefry_2x32(seed, jnp.stack(jnp.broadcast_arrays(row, column)).astype(jnp.uint32))


def unpack(words: UInt32[Array, "K words"]) -> Int8[Array, "K 32*words"]:
    """The +-1 values that `RandomPatterns.bits` holds."""
    bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return (1 - 2 * bits.astype(jnp.int8)).reshape(len(words), -1)


@jax.jit
def _chosen_patterns(patterns: RandomPatterns, index: Array) -> Array:
    count, size = patterns.shape
    index = (index % count).astype(jnp.uint32)

    def pattern(index: Array) -> Array:
        low, high = random_words(patterns.seed, jnp.arange(size), index // TILE)
        bit = (jnp.where(index % TILE < 32, low, high) >> (index % 32)) & 1
        return 1 - 2 * bit.astype(float)

    chosen = lax.map(pattern, index.ravel(), batch_size=max(1, 2**20 // size))
    return chosen.reshape(*index.shape, size)


@jax.jit
def _flipped(key: PRNGKeyArray, spins: Array, fraction: Array) -> Array:
    size = spins.shape[-1]
    shape = (*jnp.broadcast_shapes(spins.shape[:-1], fraction.shape), size)
    flips = jnp.broadcast_to(jnp.round(fraction * size).astype(jnp.int32), shape[:-1])
    rows = jnp.arange(flips.size).reshape(*flips.shape, 1)
    scores = random_words(seed_of(key), rows, jnp.arange(size))[0]
    return jnp.where(_lowest(scores, flips[..., None]), -spins, spins).astype(float)


def _lowest(scores: UInt32[Array, "... N"], count: Array) -> Bool[Array, "... N"]:
    """Mark the `count` lowest scores, ties going to the first. Bisection is faster than a sort."""

    def below(score: Array, index: Array) -> Array:
        return (scores < score) | ((scores == score) & (positions < index))

    def settle_bit(place: Array, cut: tuple[Array, Array]) -> tuple[Array, Array]:
        shift = 31 + index_bits - place
        bit = jnp.uint32(1) << (shift - index_bits * (place < 32)).astype(jnp.uint32)
        raised = (cut[0] | bit * (place < 32), cut[1] | bit * (place >= 32))
        fits = below(*raised).sum(-1, keepdims=True, dtype=jnp.int32) <= count
        return jnp.where(fits, raised[0], cut[0]), jnp.where(fits, raised[1], cut[1])

    positions = jnp.arange(scores.shape[-1], dtype=jnp.uint32)
    index_bits = len(positions).bit_length()
    zero = jnp.zeros(count.shape, jnp.uint32)
    return below(*lax.fori_loop(0, 32 + index_bits, settle_bit, (zero, zero)))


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
