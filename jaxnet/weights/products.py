"""Products of weights with rates, each in the form that is fastest on its device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxnet.core.hardware import on_cpu, on_gpu
from jaxnet.core.precision import full_precision, matmul
from jaxnet.numerics.rows import total

Product = Callable[[Array], Array]
ONCE = 0  # in place of a number of trials, for a product used too seldom to repay any set-up

# float16 has 11 significant bits, so the low half starts this far below the high one.
_HALF_SHIFT = 2.0**11
_FEW_MODES = 5
_SUMMED_AT_ONCE = 256


def project(rates: Array, modes: Array) -> Array:
    """`modes @ r`, for `modes` of shape (R, N), accurate however large N is.

    A CPU keeps one running sum, which in float32 loses two digits of a mean over 10,000 neurons.
    """
    *batch, size = rates.shape
    if size <= 4 * _SUMMED_AT_ONCE:
        return _multiply(rates, modes)
    whole = size - size % _SUMMED_AT_ONCE
    parts = jnp.einsum(
        "...pn,rpn->p...r",
        rates[..., :whole].reshape(*batch, -1, _SUMMED_AT_ONCE),
        modes[:, :whole].reshape(len(modes), -1, _SUMMED_AT_ONCE),
        precision=full_precision(),
    )
    return parts.sum(axis=0) + _multiply(rates[..., whole:], modes[:, whole:])


@jax.jit
def thin_product(rates: Array, left: Array, right: Array) -> Array:
    """`left.T @ right @ r`, for factors of shape (R, N). The fused kernel knows it by name."""
    if len(left) > _FEW_MODES:
        return matmul(project(rates, right), left)
    # Written as sums, a few modes fuse with the work around them. A CPU prefers one product.
    if on_cpu():
        amplitudes = jnp.unstack(project(rates, right), axis=-1)
    else:
        amplitudes = [(rates * mode).sum(axis=-1) for mode in right]
    return total(size[..., None] * mode for size, mode in zip(amplitudes, left, strict=True))


def dense_product(matrix: Array, trials: int) -> Product:
    """`r -> matrix @ r` over the last axis of `r`."""
    arithmetic_bound = trials >= 64 and matrix.size >= 2**20
    if arithmetic_bound and matrix.dtype == jnp.float32 and on_gpu():
        return product_from_halves(matrix)
    if trials > 1 and on_cpu():
        # A CPU is up to twice as fast with the transpose in memory; XLA would fold it away.
        transposed = lax.optimization_barrier(matrix.T)
        return lambda rates: matmul(rates, transposed)
    return lambda rates: _multiply(rates, matrix)


def _multiply(rates: Array, matrix: Array) -> Array:
    if rates.ndim > 1 and 0 < rates.size == rates.shape[-1]:
        # A CPU is faster with a true vector, unless XLA fuses the reshape into the product.
        vector = lax.optimization_barrier(rates.ravel())
        return lax.optimization_barrier(matmul(matrix, vector)).reshape(*rates.shape[:-1], -1)
    if rates.ndim == 1:
        return matmul(matrix, rates)
    return jnp.einsum("...j,ij->...i", rates, matrix, precision=full_precision())


def product_from_halves(matrix: Array) -> Product:
    """A float32 product from three float16 ones, which tensor cores do far faster."""
    high, low, scale = _halves(lax.stop_gradient(matrix))
    halves = high, jnp.concatenate([high, low], axis=-1), scale[:, 0]
    return lambda rates: _multiply_halves(rates, matrix, halves)


def _halves(rows: Array) -> tuple[Array, Array, Array]:
    """Split so that `rows = scale * (high + low / 2**11)`, each row within float16's range."""
    exponent = jnp.frexp(jnp.abs(rows).max(axis=-1, keepdims=True))[1]
    # A power of two, built from its bits, so that scaling rounds nothing.
    scale = lax.bitcast_convert_type((jnp.maximum(exponent - 14, -126) + 127) << 23, jnp.float32)
    rows = rows / scale
    high = lax.reduce_precision(rows, exponent_bits=5, mantissa_bits=10)
    return high.astype(jnp.float16), ((rows - high) * _HALF_SHIFT).astype(jnp.float16), scale


@jax.custom_jvp
def _multiply_halves(rates: Array, matrix: Array, halves: tuple[Array, Array, Array]) -> Array:
    def multiply(a: Array, b: Array) -> Array:
        return jnp.einsum("...j,ij->...i", a, b, preferred_element_type=jnp.float32)

    matrix_high, matrix_both, matrix_scale = halves
    high, low, scale = _halves(rates)
    cross_terms = multiply(jnp.concatenate([low, high], axis=-1), matrix_both)
    return (multiply(high, matrix_high) + cross_terms / _HALF_SHIFT) * scale * matrix_scale


# Splitting isn't linear, so derivatives take the plain product.
_multiply_halves.defjvps(
    lambda tangent, _, rates, matrix, halves: matmul(tangent, matrix.T),
    lambda tangent, _, rates, matrix, halves: matmul(rates, tangent.T),
    None,
)
