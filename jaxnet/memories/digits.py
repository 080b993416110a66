"""Exact products of large integers with signs, from int8 matrix products.

An integer is written in base 256 with digits from -128 to 127. The digits are stacked and
multiplied at once, on tensor cores where there are any, and the products are recombined.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int8, Int32

from jaxnet.core.precision import full_precision

SATURATION = 2**30  # leaves int32 room for the changes made within one block


def contract(left: Array, right: Array, axis: int = 1) -> Array:
    """Sum the last axis of `left` against an `axis` of the matrix `right`, in 32 bits or more.

    Naming the axis is faster than transposing, which hides an int8 product from the CPU's library.
    """
    floating = jnp.issubdtype(left.dtype, jnp.floating)
    flat = lax.dot_general(
        left.reshape(-1, left.shape[-1]),
        right,
        (((1,), (axis,)), ((), ())),
        precision=full_precision() if left.dtype.itemsize > 2 else None,
        preferred_element_type=jnp.promote_types(
            left.dtype, jnp.float32 if floating else jnp.int32
        ),
    )
    return flat.reshape(*left.shape[:-1], -1)


def split(values: Int32[Array, "..."], bound: int) -> Int8[Array, "digits ..."]:
    """The digits, lowest first, of integers whose magnitude is at most `bound`."""
    count = next(n for n in range(1, 5) if bound <= 127 * (256**n - 1) // 255)
    offset = jnp.uint32(128 * (256**count - 1) // 255)
    shifted = values.astype(jnp.uint32) + offset
    digits = [((shifted >> 8 * place) & 255).astype(jnp.int32) - 128 for place in range(count)]
    return jnp.stack([digit.astype(jnp.int8) for digit in digits])


def join(products: Int32[Array, "digits ..."], bound: int, scale: int = 1) -> Int32[Array, "..."]:
    """`scale` times the number with these digits, which is at most `bound` in magnitude.

    Exact up to `SATURATION`, and held there beyond it, so that the sign is always right.
    """

    def total(terms: Array) -> Array:
        return sum((terms[n] * 256**n for n in range(1, len(terms))), terms[0]) * scale

    exact = total(products)  # wraps around on overflow
    if bound < SATURATION:
        return exact
    rough = total(products.astype(jnp.float32))
    return jnp.where(abs(rough) < SATURATION, exact, jnp.where(rough > 0, SATURATION, -SATURATION))
