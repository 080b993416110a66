"""From a batch of starts to the one curve that they fall onto."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array
from scipy.interpolate import CubicSpline
from scipy.spatial.distance import cdist

from jaxnet.analysis.field import FlatField, rate_near, run_on, velocities
from jaxnet.analysis.manifolds.charts import Curve, Points
from jaxnet.analysis.manifolds.continuation import Trace, Tracer, correct, next_mode
from jaxnet.analysis.manifolds.orbits import closed_orbit
from jaxnet.core.chunks import in_chunks
from jaxnet.core.errors import SolveError
from jaxnet.core.precision import epsilon
from jaxnet.networks.coordinates import AbstractCoordinates
from jaxnet.numerics.interpolation import interpolate
from jaxnet.numerics.rotation import even_angles, wrapped
from jaxnet.simulation.simulate import simulate

Readout = AbstractCoordinates | None

_MOST_SEEDS = 12
# Between a curve and its slowest mode, in radians. Beyond it the flow is too fast to call slow.
_MOST_TILT = 0.02


class Found(NamedTuple):
    curve: Curve
    gap: float
    rate: float
    is_slow: bool


def find_curve(
    field: FlatField, starts: np.ndarray, readout: Readout, nodes: int, max_slowness: float
) -> Found:
    """Relax `starts`, for longer each time, until most of them lie on one curve."""
    states, most, resting = starts, 0, 0
    for stage in ("briefly", "faithfully", "at length"):
        states = _relaxed(field, states, stage)
        extent = max(_extent(states), 0.1 * _extent(starts)) or 1.0
        reach = max(2.5 * extent, 1.5 * _extent(starts))
        rate = np.asarray(rate_near(field, states))
        tracer = Tracer(field, rate, states.mean(axis=0), extent, reach, max_slowness)
        trace, held = _best_trace(tracer, states, shortest=0.1 * min(extent, _spread(starts)))
        found, may_circle, most = None, stage == "faithfully", max(most, held)
        if trace is not None and 2 * held >= len(states):
            found, may_circle = _slow_curve(tracer, trace, readout, nodes)
        speeds = np.linalg.norm(velocities(field, states), axis=1) / (rate * extent)
        if may_circle and np.median(speeds) > 1e-4:
            found = _orbit(tracer, states, speeds, readout, nodes) or found
        if found is not None:
            return found
        resting = resting if stage == "at length" else np.sum(speeds < 1e-4)
        if np.all(speeds < 100 * epsilon()):
            break
    raise SolveError(
        f"There is no slow manifold: of {len(states)} starts, {resting} came to rest, "
        f"{len(states) - resting} kept moving, and at most {most} lay on one slow curve. "
        "`fixed_points` lists point attractors, and a larger `max_slowness` admits a rougher curve."
    )


def _relaxed(field: FlatField, states: np.ndarray, stage: str) -> np.ndarray:
    # Relaxation is cheap, but it damps a weak oscillation, so one stage is a true simulation.
    if stage == "faithfully":
        duration = 1000 / float(rate_near(field, states))
        run = simulate(field.net, field.unpack(states), duration, times=[duration], throw=False)
        states = np.where(np.asarray(run.ok)[:, None], field.pack(run.final), np.nan)
    else:
        states = in_chunks(
            run_on, field, states, steps=np.array(60 if stage == "briefly" else 3000)
        )
    if not np.abs(states).max() < 1e15:
        raise SolveError("There is no slow manifold: the network blows up from these starts.")
    return states


def _spread(states: np.ndarray) -> float:
    return 2 * float(np.linalg.norm(states - states.mean(axis=0), axis=1).max())


def _extent(states: np.ndarray) -> float:
    return max(_spread(states), float(np.linalg.norm(states, axis=1).max()))


def _held(curve: np.ndarray, states: np.ndarray, reach: float) -> np.ndarray:
    return cdist(states, curve).min(axis=1) < reach


def _best_trace(tracer: Tracer, states: np.ndarray, shortest: float) -> tuple[Trace | None, int]:
    """The curve that holds most of `states`, and how many. A gap at one state proves nothing."""
    best, most, untried = None, 0, np.ones(len(states), bool)
    order = np.random.default_rng(0).permutation(len(states))
    for _ in range(_MOST_SEEDS):
        if 2 * most >= len(states) or not untried.any():
            break
        seed = states[order[untried[order]][:1]]
        trace = tracer.trace(seed)
        untried &= ~_held(seed, states, 0.1 * tracer.longest_step)
        if trace is not None and len(trace.states) > 4 and trace.length > shortest:
            held = _held(trace.states, states, 0.7 * tracer.longest_step)
            untried &= ~held
            best, most = (trace, int(held.sum())) if held.sum() > most else (best, most)
    return best, most


def _slow_curve(
    tracer: Tracer, trace: Trace, readout: Readout, nodes: int
) -> tuple[Found | None, bool]:
    """The traced curve at even nodes, and whether its flow may be part of a faster orbit."""
    field, rate = tracer.field, tracer.rate
    coordinates, guesses, headings, readout = _resampled(field, trace, readout, nodes)
    gauges = headings
    if readout is not None:
        guesses, gauges = jax.device_get(_levelled(field, readout, coordinates, guesses, headings))
    # For a small network, using the tracer's compiled code again beats compiling for a batch.
    like = guesses[:1] if field.size <= 512 else None
    options = {"like": like, "rate": rate}
    tolerance = np.asarray(0.1 * epsilon() ** 0.5, guesses.dtype)
    exact = in_chunks(
        correct, field, guesses, headings, gauges, guesses, tolerance=tolerance, **options
    )
    if not np.linalg.norm(exact.states - guesses, axis=1).max() < tracer.longest_step:
        return None, True
    gap = -in_chunks(next_mode, field, exact.states, exact.right, **options).value.real.max()
    curve = _curve(field, coordinates, exact.states, exact.left, readout, trace.closed)

    tangents, flow = np.asarray(curve.nodes.tangents[0]), np.asarray(curve.nodes.flow)
    aligned = np.sum(tangents * exact.right, axis=1) / np.linalg.norm(tangents, axis=1)
    is_one_way = abs(np.sign(flow).sum()) == nodes
    may_circle = is_one_way and (not trace.closed or aligned.min() < np.cos(_MOST_TILT))
    return Found(curve, gap, float(rate), is_slow=True), bool(may_circle)


def _orbit(
    tracer: Tracer, states: np.ndarray, speeds: np.ndarray, readout: Readout, nodes: int
) -> Found | None:
    # The caller has seen that most states are moving, so a typical one is followed.
    orbit = closed_orbit(tracer.field, states[np.argsort(speeds)[len(speeds) // 2]], tracer.extent)
    if orbit is None:
        return None
    trace = Trace(orbit.states, True)
    coordinates, states, headings, readout = _resampled(tracer.field, trace, readout, nodes)
    curve = _curve(tracer.field, coordinates, states, headings, readout, closed=True)
    return Found(curve, orbit.gap, float(tracer.rate), is_slow=False)


@eqx.filter_jit
def _levelled(
    field: FlatField, readout: AbstractCoordinates, coordinates: Any, states: Any, tangents: Any
) -> tuple[Array, Array]:
    """`states` slid to where they decode to `coordinates`, and the gauges that keep them there."""
    misses = coordinates[:, None] - readout.decode(field.activity(states))
    states += (wrapped(misses) if readout.closed else misses) * tangents
    return states, field.lift(readout.gauges(field.activity(states)))[0]


def _resampled(
    field: FlatField, trace: Trace, readout: Readout, nodes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Readout]:
    """Even coordinates, the states and tangents there, and the readout if it can serve."""
    states = np.concatenate([trace.states, trace.states[:1]]) if trace.closed else trace.states
    along = np.r_[0, np.linalg.norm(np.diff(states, axis=0), axis=1).cumsum(dtype=float)]
    along = along * (2 * np.pi / along[-1]) if trace.closed else along
    if readout is not None and readout.closed == trace.closed:
        read = np.asarray(readout.decode(field.activity(jax.device_put(states))), float)[:, 0]
        read = np.unwrap(read) if trace.closed else read
        steps = np.diff(read) * np.sign(read[-1] - read[0])
        if steps.min() > 0 and (not trace.closed or steps.sum() < 3 * np.pi):
            order = np.argsort(read)
            along, states = read[order], states[order]
        else:
            readout = None
    else:
        readout = None
    spline = CubicSpline(along, states, bc_type="periodic" if trace.closed else "not-a-knot")
    coordinates = even_angles(nodes) if trace.closed else np.linspace(along[0], along[-1], nodes)
    sampled, tangents = (spline(coordinates, order).astype(states.dtype) for order in (0, 1))
    return coordinates, sampled, tangents, readout


def _curve(
    field: FlatField,
    coordinates: np.ndarray,
    states: np.ndarray,
    left: np.ndarray,
    readout: Readout,
    closed: bool,
) -> Curve:
    spacing, places = coordinates[1] - coordinates[0], np.arange(len(states), dtype=float)
    tangents = interpolate(states.astype(float), places, closed, slope=True, xp=np) / spacing
    left = left / np.sum(left * tangents, axis=1, keepdims=True)
    flow = np.sum(left * np.asarray(velocities(field, states)), axis=1, keepdims=True)
    first, spacing, *nodes = (
        jax.device_put(np.asarray(part, states.dtype))
        for part in (coordinates[0], spacing, states, tangents[None], left[None], flow)
    )
    return Curve(field, Points(*nodes), first, spacing, readout, closed)
