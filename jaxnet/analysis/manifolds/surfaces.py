"""The surface that a batch of starts falls onto, sampled on a grid of two given coordinates.

Each node is simulated for a moment, and then slid along the surface back to its own coordinates.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField
from jaxnet.analysis.manifolds.charts import Axis, Interpolated, grid_of, interpolated
from jaxnet.analysis.manifolds.readouts import Readout, periods_of, read_out
from jaxnet.analysis.manifolds.relaxing import BATCH, Found, follow, no_manifold, relax_starts
from jaxnet.core.chunks import in_chunks
from jaxnet.core.errors import InputError
from jaxnet.core.precision import epsilon
from jaxnet.numerics.deflation import dual
from jaxnet.numerics.polylines import radius_of
from jaxnet.numerics.rotation import wrapped
from jaxnet.numerics.rows import combine, norm

_NODES = 32  # along each axis
_AIMING, _MOST_ROUNDS = 4, 150  # rounds before the tangents are good enough to slide along


def find_surface(
    field: FlatField, starts: np.ndarray, readout: Readout, max_slowness: float
) -> Found:
    """The slow surface that holds at least half of the starts, over the range that they span."""
    if field.size < 3:
        raise InputError("A surface needs a network of more than two variables.")
    for relaxed in relax_starts(field, starts, 2):
        relaxer, states = relaxed.relaxer, relaxed.states
        places, (periods, lows) = (
            read_out(readout, field, states),
            periods_of(readout, field, states),
        )
        finding = "Their two coordinates don't vary apart from each other."
        if (
            np.linalg.matrix_rank(
                (places - places.mean(axis=0)) / (np.ptp(places, axis=0) + 1e-30), 1e-3
            )
            < 2
        ):
            continue
        axes = list(map(_axis, places.T, periods, lows))
        targets = grid_of(axes)
        spans = np.array([axis.spacing for axis in axes])
        nearest = (
            np.square(wrapped(targets[:, None] - places, periods) / spans)
            .sum(axis=-1)
            .argmin(axis=1)
        )
        options = {
            "readout": readout,
            "periods": tuple(periods.tolist()),
            "stride": np.asarray(0.05 * relaxer.extent, states.dtype),
            "dt": np.asarray(relaxer.dt, states.dtype),
            "steps": np.asarray(relaxer.steps(1.5), np.int32),
        }
        rows = states[nearest], targets.astype(states.dtype)
        nodes, tangents, misses = in_chunks(_settled, field, *rows, like=range(BATCH), **options)
        finding = "No slow surface spans their coordinates."
        if not np.isfinite(tangents).all():
            continue
        points, gaps, slowness = relaxer.points(nodes, np.swapaxes(tangents, 0, 1))
        slowness[np.any(np.abs(misses) > 0.01 * spans, axis=1)] = np.inf
        holds, radius = slowness < max_slowness, radius_of(nodes)
        if holds.mean() <= 0.5:
            continue
        chart = interpolated(field, points, holds, axes, readout)
        strays, offs = (
            np.asarray(_distances(chart, relaxer.advance(rows, relaxer.steps(10)))) / radius
            for rows in (nodes, states)
        )
        if np.median(offs) < 0.05:
            speed = np.median(np.linalg.norm(relaxer.velocities(nodes), axis=1))
            gap, typical = float(gaps[holds].min()), float(speed / (relaxer.gap * radius))
            invariance, doubled = float(strays[holds].max()), np.zeros(len(nodes), bool)
            return Found(chart, gap, relaxer.rate, typical, invariance, doubled, not periods.all())
    raise no_manifold(len(starts), relaxed, finding)  # pyright: ignore[reportPossiblyUnboundVariable]


def _axis(values: np.ndarray, period: float, low: float) -> Axis:
    if period:
        return Axis(low + period / (2 * _NODES), period / _NODES, _NODES, True, period)
    return Axis(values.min(), np.ptp(values) / (_NODES - 1), _NODES, False, 0.0)


@eqx.filter_jit
def _settled(
    field: FlatField,
    states: Any,
    targets: Any,
    readout: Readout,
    periods: tuple[float, ...],
    stride: Any,
    dt: Any,
    steps: Any,
) -> tuple[Array, Array, Array]:
    """The nodes, their tangents, (B, 2, n), and how far they are from their `targets`."""
    flow = field.ready(3 * len(states))

    def measured(states: Array) -> tuple[Array, Array]:
        places, pull_back = jax.vjp(lambda rows: readout(field, rows), states)
        gauges = jax.vmap(lambda axis: pull_back(jnp.broadcast_to(axis, places.shape))[0])
        return wrapped(targets - places, np.array(periods)), gauges(jnp.eye(2))

    def play_round(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        before, tangents, rounds, _ = carry

        def moved(tangent: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda rows: follow(field, flow, rows, dt, steps), (before,), (tangent,))

        # Carried by the flow, any two directions come to span the slow ones.
        states, tangents = jax.vmap(moved, out_axes=(None, 0))(tangents)
        misses, gauges = measured(states)
        tangents = dual(tangents, gauges)
        slide = combine(misses.T[..., None], tangents) * (rounds >= _AIMING)
        states += slide * jnp.minimum(1, stride / norm(slide))
        return states, tangents, rounds + 1, norm(states - before).max() / stride

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return (carry[2] < 4 * _AIMING) | (carry[2] < _MOST_ROUNDS) & (carry[3] > 300 * epsilon())

    start = states, measured(states)[1], jnp.array(0), jnp.ones(())
    states, tangents, *_ = lax.while_loop(unfinished, play_round, start)
    return states, jnp.swapaxes(tangents, 0, 1), measured(states)[0]


@eqx.filter_jit
def _distances(chart: Interpolated, rows: Any) -> Array:
    """From the surface, or zero for rows that have passed its edges."""
    points, is_beyond = chart.points(chart.decode(rows))
    return jnp.where(False if is_beyond is None else is_beyond, 0, norm(rows - points.states)[:, 0])
