"""Weights that depend only on the distance around a ring or torus."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_count, as_entries, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.precision import matmul
from jaxnet.numerics.rotation import Lattice
from jaxnet.weights.base import AbstractWeights
from jaxnet.weights.products import Product, thin_product

# A series takes one of a few lengths, so that a new kernel seldom recompiles. Beyond the longest,
# an FFT is cheaper than two thin products.
_SERIES_LENGTHS = (2, 13, 16, 25)
# Longer rings are cut into rows.
_LONGEST_WAVES = 2**14
_ROW = 2**10


class Circulant(AbstractWeights):
    """`W[i, j] = kernel[(i - j) % N]`, applied by FFT.

    A 2-D kernel makes a torus, whose neurons are numbered row by row.

    >>> jn.Circulant([0, 1, 0]).as_matrix().tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """

    kernel: Array
    grid: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, kernel: ArrayLike) -> None:
        self.kernel = as_entries("kernel", kernel, 1, 2)
        self.grid = self.kernel.shape

    @property
    def shape(self) -> tuple[int, int]:
        size = int(np.prod(self.grid))
        return size, size

    @property
    def T(self) -> "Circulant":
        return Circulant(jnp.roll(jnp.flip(self.kernel), 1, tuple(range(len(self.grid)))))

    def product(self, trials: int) -> Product:
        spectrum, axes = jnp.fft.rfftn(self.kernel), tuple(range(-len(self.grid), 0))

        def convolve(rates: Array) -> Array:
            modes = jnp.fft.rfftn(rates.reshape(rates.shape[:-1] + self.grid), axes=axes)
            return jnp.fft.irfftn(modes * spectrum, self.grid, axes).reshape(rates.shape)

        return convolve

    def scaled(self, factor: Array) -> "Circulant":
        return Circulant(factor * self.kernel)

    def merged(self, other: Any) -> "Circulant | None":
        if isinstance(other, Circulant | Harmonics) and other.grid == self.grid:
            return Circulant(self.kernel + other.kernel)
        return None

    def slopes(self) -> tuple["Circulant", ...]:
        spectrum = jnp.fft.fftn(self.kernel)
        numbers = np.ix_(*(np.fft.fftfreq(size, 1 / size) for size in self.grid))
        return tuple(Circulant(jnp.fft.ifftn(1j * number * spectrum).real) for number in numbers)

    def lattices(self) -> list[Lattice]:
        return [self.grid]

    def places(self) -> tuple[Any, Any]:
        return np.arange(self.shape[0]).reshape(self.grid), np.zeros(self.grid, int)

    def _matrix(self) -> Array:
        coordinates = jnp.unravel_index(jnp.arange(self.shape[0]), self.grid)
        # Negative indices wrap, which is the modulus.
        return self.kernel[tuple(along[:, None] - along for along in coordinates)]


class Harmonics(AbstractWeights):
    """A ring's weights as a short Fourier series, applied by two thin products.

        W[i, j] = sum over k of  cosines[k] cos(k d) + sines[k] sin(k d),   d = 2 pi (i - j) / size

    The built-in rings use it. Gradients reach these coefficients; to train every entry of the
    kernel, use `Circulant(weights.kernel)`.

    >>> jn.Harmonics(4, [1, 2]).kernel.round().tolist()
    [3.0, 1.0, -1.0, 1.0]
    """

    cosines: Array
    sines: Array
    size: int = eqx.field(static=True)

    def __init__(self, size: int, cosines: Any, sines: Any = None) -> None:
        self.size = as_count("size", size)
        self.cosines = as_entries("cosines", cosines, 1)
        self.sines = as_entries("sines", np.zeros(len(self.cosines)) if sines is None else sines, 1)
        if self.sines.shape != self.cosines.shape:
            raise InputError(
                "`cosines` and `sines` must have the same length, "
                f"not {len(self.cosines)} and {len(self.sines)}."
            )

    @property
    def grid(self) -> tuple[int]:
        return (self.size,)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def kernel(self) -> Array:
        """The first column of the matrix, as `Circulant` takes it."""
        return self.apply(jnp.arange(self.size) == 0)

    @property
    def T(self) -> "Harmonics":
        return Harmonics(self.size, self.cosines, -self.sines)

    def product(self, trials: int) -> Product:
        if self.size > _LONGEST_WAVES:
            return lambda rates: _tiled_product(rates, self.cosines, self.sines)
        factors = _factors(self.size, self.cosines, self.sines)
        return lambda rates: harmonic_product(rates, *factors, self.cosines, self.sines)

    def scaled(self, factor: Array) -> "Harmonics":
        return Harmonics(self.size, factor * self.cosines, factor * self.sines)

    def merged(self, other: Any) -> "Harmonics | None":
        if not isinstance(other, Harmonics) or len(other.cosines) > len(self.cosines):
            return None
        shared = slice(len(other.cosines))
        cosines = self.cosines.at[shared].add(other.cosines)
        return Harmonics(self.size, cosines, self.sines.at[shared].add(other.sines))

    def slopes(self) -> tuple["Harmonics"]:
        numbers = np.arange(len(self.cosines))
        return (Harmonics(self.size, numbers * self.sines, -numbers * self.cosines),)

    def lattices(self) -> list[Lattice]:
        return [self.grid]

    def _matrix(self) -> Array:
        return Circulant(self.kernel)._matrix()


def cheapest_circulant(kernel: Any) -> Circulant | Harmonics:
    """The cheapest form of a ring's kernel that is exact to rounding.

    A traced kernel keeps all its modes, since dropped ones would have no gradient.
    """
    if not is_concrete(kernel) or np.ndim(kernel) != 1:
        return Circulant(kernel)
    size = len(kernel)
    spectrum = np.fft.rfft(np.asarray(kernel, np.float64))
    magnitudes = np.abs(spectrum)
    rounding = 2 * jnp.finfo(jnp.result_type(float)).eps * magnitudes.max()
    highest = np.flatnonzero(magnitudes > rounding).max(initial=0)
    if highest >= _SERIES_LENGTHS[-1] or 2 * highest >= size:
        return Circulant(kernel)
    series = spectrum[: highest + 1] * np.where(np.arange(highest + 1), 2, 1) / size
    sines = np.where(np.abs(spectrum.imag[: highest + 1]) > rounding, -series.imag, 0)
    padding = 0, min(length for length in _SERIES_LENGTHS if length > highest) - len(series)
    return Harmonics(size, np.pad(series.real, padding), np.pad(sines, padding))


def with_cheapest_circulants(model: Any) -> Any:
    """`model` with each `Circulant` in it replaced by its cheapest form."""

    def cheapest(node: Any) -> Any:
        return cheapest_circulant(node.kernel) if isinstance(node, Circulant) else node

    return jax.tree.map(cheapest, model, is_leaf=lambda node: isinstance(node, Circulant))


@jax.jit
def harmonic_product(
    rates: Array, left: Array, right: Array, cosines: Array, sines: Array
) -> Array:
    """A thin product that also carries its coefficients, for the fused kernel to find by name."""
    return thin_product(rates, left, right)


def waves(size: int, count: int, positions: np.ndarray) -> np.ndarray:
    """`exp(i k x)` for the first `count` wave numbers k, at some of a ring's `size` positions."""
    return np.exp(2j * np.pi / size * np.outer(np.arange(count), positions))


def _factors(size: int, cosines: Array, sines: Array) -> tuple[Array, Array]:
    """The weights as a low-rank pair, by the formulas for the cosine and sine of a difference."""
    table = waves(size, len(cosines), np.arange(size))
    cos, sin = (jnp.asarray(part, cosines.dtype) for part in (table.real, table.imag))
    a, b = cosines[:, None], sines[:, None]
    return jnp.vstack([a * cos + b * sin, (a * sin - b * cos)[1:]]), jnp.vstack([cos, sin[1:]])


def _tiled_product(rates: Array, cosines: Array, sines: Array) -> Array:
    """Lay a long ring out in rows, so that each angle is its row's plus its column's.

    The tables of waves then stay small, and so do the sums, which keeps them accurate.
    """
    *batch, size = rates.shape
    across = waves(size, len(cosines), np.arange(_ROW))
    across = jnp.asarray(np.vstack([across.real, -across.imag]), rates.dtype)
    down = jnp.asarray(waves(size, len(cosines), np.arange(0, size, _ROW)).T)
    padded = jnp.pad(rates, [(0, 0)] * len(batch) + [(0, -size % _ROW)])
    by_row = jax.lax.complex(*jnp.split(matmul(padded.reshape(*batch, -1, _ROW), across.T), 2, -1))
    modes = (by_row * down.conj()).sum(axis=-2, keepdims=True) * (cosines - 1j * sines) * down
    received = matmul(jnp.concatenate([modes.real, modes.imag], axis=-1), across)
    return received.reshape(*batch, -1)[..., :size]
