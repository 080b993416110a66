"""How one trial's neurons lie in the registers of one warpgroup, and what that makes cheap."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxnet.simulation.fused.program import Unsupported
from jaxnet.weights.circulant import waves

THREADS = 128
_MODES = 16  # the narrowest tensor-core product
_TILE_ROWS = 64

Loader = Callable[[Callable[[], Any]], Callable[[], Any]]  # loads now, or again at each use


class Strided:
    """Neurons dealt out to the threads in turn: enough for elementwise work and sums."""

    scratch: tuple[Any, ...] = ()
    tables: tuple[Array, ...] = ()
    # In arrays over neurons: what a product works in, and its tables that registers may hold.
    working_arrays = 0
    table_arrays = 0

    def __init__(self, size: int) -> None:
        if size % THREADS:
            raise Unsupported(f"a size that is no multiple of {THREADS}")
        self.shape: Any = (size,)
        vector = next(count for count in (4, 2, 1) if size % (count * THREADS) == 0)
        self.layout: Any = plgpu.Layout.WG_STRIDED(self.shape, vec_size=vector)

    def load(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def total(self, values: Array) -> Array:
        return values.sum()

    def harmonic_products(self, loader: Loader, *refs: Any) -> list[Callable[[Array], Array]]:
        return []


class Tiled(Strided):
    """A ring in rows of 16, so that each angle is its row's plus its column's.

    A product with up to 16 harmonics is then two small tensor-core products, each made accurate
    by splitting its factors into float16 halves.
    """

    def __init__(self, size: int, harmonics: list[Array]) -> None:
        if size % (_TILE_ROWS * _MODES) or max(map(len, harmonics)) > _MODES:
            raise Unsupported("a ring that doesn't fill tensor-core tiles")
        self.shape, self.layout = (size // _MODES, _MODES), plgpu.Layout.WGMMA
        across = waves(size, _MODES, np.arange(_MODES))
        down = waves(size, _MODES, np.arange(0, size, _MODES)).T
        matrices = across.real.T, across.imag.T, across.real, across.imag
        columns = np.stack([half for matrix in matrices for half in _halves(matrix)])
        series = jnp.stack([jnp.pad(part, (0, _MODES - len(part))) for part in harmonics])
        sizes = jnp.maximum(jnp.abs(series).max(axis=1), 1e-30)
        rows = jnp.concatenate([down[None], (series / sizes[:, None])[:, None] * down])
        self.working_arrays, self.table_arrays = 3, 2 * len(rows)
        self.tables = jnp.asarray(columns), rows.real, rows.imag, sizes
        swizzled = plgpu.TilingTransform((8, 16)), plgpu.SwizzleTransform(32)  # pyright: ignore[reportAbstractUsage]
        self.scratch = plgpu.SMEM(columns.shape, jnp.float16, transforms=swizzled), plgpu.Barrier()

    def total(self, values: Array) -> Array:
        return self._summed(self._summed(values, axis=1), axis=0)

    def harmonic_products(self, loader: Loader, *refs: Any) -> list[Callable[[Array], Array]]:
        columns, real, imaginary, sizes, shared, barrier = refs
        plgpu.copy_gmem_to_smem(columns, shared, barrier)
        plgpu.barrier_wait(barrier)

        def row_waves(index: int) -> Callable[[], tuple[Array, Array]]:
            return loader(lambda: (self.load(real.at[index]), self.load(imaginary.at[index])))

        plain = row_waves(0)

        def multiply(*terms: tuple[Array, int]) -> Array:
            def accumulate(accumulator: Any) -> Array:
                for values, matrix in terms:
                    high, low = _halves(values)
                    for half, other_half in ((low, 0), (high, 1), (high, 0)):
                        plgpu.wgmma(accumulator, half, shared.at[2 * matrix + other_half])
                return accumulator[...]

            return pl.run_scoped(accumulate, plgpu.ACC(self.shape, jnp.float32))

        def product(index: int) -> Callable[[Array], Array]:
            weighted, size = row_waves(index + 1), sizes[index]

            def apply(rates: Array) -> Array:
                # No mode exceeds the sum of magnitudes, so this keeps them all in float16's range.
                unit = jnp.maximum(self.total(jnp.abs(rates)), 1e-30) * 2.0**-14
                rates = rates / unit
                by_cos, by_sin = multiply((rates, 0)), multiply((rates, 1))
                cos, sin = plain()
                even = self._summed(by_cos * cos - by_sin * sin, axis=0)
                odd = self._summed(by_cos * sin + by_sin * cos, axis=0)
                weighted_cos, weighted_sin = weighted()
                to_cos = even * weighted_cos + odd * weighted_sin
                to_sin = odd * weighted_cos - even * weighted_sin
                return multiply((to_cos, 2), (to_sin, 3)) * (unit * size)

            return apply

        return [product(index) for index in range(sizes.shape[0])]

    def _summed(self, values: Array, axis: int) -> Array:
        spread = lax.broadcast_in_dim(values.sum(axis), self.shape, (1 - axis,))
        return plgpu.layout_cast(spread, self.layout)


def _halves(values: Any) -> tuple[Any, Any]:
    high = values.astype(np.float16)
    return high, (values - high.astype(values.dtype)).astype(np.float16)
