"""Exact sums of products of signs, by counting the bits in which they differ.

On a CPU this is several times faster than an int8 product, with or without instructions for one.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike, Int, Int8, UInt32

# More words in one pass than this take longer to compile, and fall out of the cache.
_WORDS_A_PASS = 24


def pack(signs: Int8[Array, "..."], axis: int) -> UInt32[Array, "words K"]:
    """One bit for each negative entry of a matrix, 32 entries along `axis` to a word."""
    padding = [(0, -length % 32 * (index == axis)) for index, length in enumerate(signs.shape)]
    # Entries far apart share a word, so that neighbours fill a vector of words together.
    parts = jnp.pad(signs, padding).reshape(*signs.shape[:axis], 32, -1, *signs.shape[axis + 1 :])
    places = jnp.arange(32, dtype=jnp.uint32).reshape(32, *[1] * (2 - axis))
    # As a sum, which no version of XLA would fuse into the products and so work out many times.
    words = ((parts < 0).astype(jnp.uint32) << places).sum(axis, jnp.uint32)
    # Flattened, or XLA would only relabel the axes, and read the words far apart ever after.
    return lax.optimization_barrier(words.T.ravel()).reshape(words.T.shape) if axis else words


def sign_products(
    left: UInt32[Array, "words I"],
    right: UInt32[Array, "words J"],
    terms: Int[Array, "..."] | int,
    dtype: DTypeLike = jnp.int32,
) -> Int[Array, "I J"]:
    """The dot product of each pair of packed columns, which hold `terms` signs each."""

    def count(total: Array, left: Array, right: Array) -> Array:
        counts = (lax.population_count(a[:, None] ^ b) for a, b in zip(left, right, strict=True))
        return total - 2 * functools.reduce(jnp.add, counts).astype(dtype)

    passes, start = -(-len(left) // _WORDS_A_PASS), jnp.asarray(terms, dtype)
    if passes == 1:
        return count(start, left, right)

    def one_pass(state: tuple[Array, ...], ahead: tuple[Array, Array]) -> tuple[tuple, None]:
        # Each pass's words are fetched a turn ahead: XLA doesn't vectorise a count that slices.
        return (count(*state), *ahead), None

    padding = (0, -len(left) % passes), (0, 0)
    left, right = (jnp.pad(x, padding).reshape(passes, -1, x.shape[1]) for x in (left, right))
    state = jnp.broadcast_to(start, (left.shape[2], right.shape[2])), left[-1], right[-1]
    return lax.scan(one_pass, state, (left, right))[0][0]
