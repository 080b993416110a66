"""The coordinates of a manifold that is found from starts: the network's own, or a user's."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import FlatField
from jaxnet.core.errors import InputError
from jaxnet.core.functions import as_module
from jaxnet.core.precision import accurate_products
from jaxnet.core.staleness import drop_stale_programs
from jaxnet.networks.coordinates import AbstractCoordinates


class Readout(eqx.Module):
    """From rows of states, (B, n), to coordinates, (B, axes)."""

    own: AbstractCoordinates | None
    function: Callable[[PyTree], Any] | None
    axes: int = eqx.field(static=True)

    def __call__(self, field: FlatField, rows: Array) -> Array:
        if self.own is not None:
            return self.own.decode(field.activity(rows))
        return jax.vmap(lambda row: _read(self.function, field.unpack(row)))(rows)


def as_readout(field: FlatField, coordinates: Any) -> Readout:
    if isinstance(coordinates, AbstractCoordinates):
        return Readout(coordinates, None, coordinates.shape[0])
    if not callable(coordinates):
        raise InputError(f"`coordinates` must be a function of one state, not {coordinates!r:.60}.")
    drop_stale_programs(coordinates, _read, lambda: [field.example()])
    (axes,) = jax.eval_shape(lambda state: _read(coordinates, state), field.example()).shape
    if axes not in (1, 2):
        raise InputError(f"`coordinates` must give one number or two, not {axes}.")
    return Readout(None, as_module(coordinates), axes)


def read_out(readout: Readout, field: FlatField, rows: np.ndarray) -> np.ndarray:
    return np.asarray(_read_rows(readout, field, rows), float)


def periods_of(readout: Readout, field: FlatField, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each coordinate's period, or zero, and its least value: an angle jumps somewhere.

    Chords between the `rows` are halved towards their larger change, until only a jump is left.
    """
    periods, lows, values = [], [], read_out(readout, field, rows)
    for axis, spread in enumerate(np.ptp(values, axis=0)):
        near, far = rows, rows[np.random.default_rng(0).permutation(len(rows))]
        ends = np.zeros((2, len(rows)))
        for _ in range(20):
            middle = (near + far) / 2
            first, half, last = (read_out(readout, field, x)[:, axis] for x in (near, middle, far))
            is_first = (np.abs(half - first) > np.abs(last - half))[:, None]
            near, far = np.where(is_first, near, middle), np.where(is_first, middle, far)
            ends = np.nan_to_num(np.sort([first, last], axis=0))
        low, high = ends[:, np.diff(ends, axis=0).argmax()]
        period = (high - low) * (high - low > 0.9 * spread > 0)
        # Usual periods are whole numbers, or whole numbers of pi.
        exact = (unit * round(period / unit) for unit in (np.pi, 1))
        periods.append(next((p for p in exact if abs(p - period) <= 1e-4 * period), period))
        lows.append(periods[-1] / 2 * np.round(2 * low / (period or 1), 3))
    return np.array(periods), np.array(lows)


def _read(function: Any, state: PyTree) -> Array:
    with accurate_products():
        return jnp.ravel(jnp.asarray(function(state), float))


@eqx.filter_jit
def _read_rows(readout: Readout, field: FlatField, rows: Any) -> Array:
    return readout(field, rows)
