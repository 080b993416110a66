"""Finding a network's slow manifold: from its symmetry, its positions, or a batch of starts."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import FlatField, flat_field, marginal_rate
from jaxnet.analysis.manifolds.bumps import HIGHEST_HARMONIC, NO_BUMP, Layout, cue_states, layout_of
from jaxnet.analysis.manifolds.charts import Bumps, Points, Projection, Turned, even_angles, wrapped
from jaxnet.analysis.manifolds.manifold import Manifold, resting_coordinates
from jaxnet.analysis.null_vectors import SLOWNESS
from jaxnet.core.checks import as_floats, as_number, fail_if
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import is_transformed, without_gradient
from jaxnet.networks.coordinates import grids_of
from jaxnet.networks.integrator import Integrator
from jaxnet.networks.rate import RateNetwork
from jaxnet.networks.staleness import drop_stale_programs
from jaxnet.numerics.arnoldi import rightmost
from jaxnet.numerics.deflation import bordered
from jaxnet.numerics.relaxation import unrest
from jaxnet.numerics.rotation import turned
from jaxnet.numerics.rows import Operator, combine, norm, probe_like, unit

_NODES = 128
_NODES_PER_CELL = 24


def slow_manifold(
    net: Any, starts: PyTree | None = None, *, map: int = 0, max_slowness: float = SLOWNESS
) -> Manifold:
    """The ring, line or torus that a network's states fall onto, with the flow along it.

    The coordinate is the decoded angle if the neurons have `positions`, and the eye position for
    an `integrator`. Otherwise it is the distance along the curve, scaled to 2 pi if that closes.
    A bump that travels, however fast, gives a closed curve whose flow has no zero.

    Args:
        net: Any module with `vector_field(state, input)`.
        starts: States, (..., N) or a pytree, from which the network falls onto the manifold: a
            dozen random ones, or states after different cues. They find curves only. Built-in
            networks don't need them, and without them rings work under `jit`, `vmap` and `grad`.
        map: Which map, in a network that stores several.
        max_slowness: A traced curve ends where the rate of its own mode passes this share of the
            rate of the next.

    Raises:
        SolveError: If there is no slow manifold, saying what the network does instead.

    >>> manifold = jn.slow_manifold(jn.ring(128))
    >>> manifold.closed, bool(manifold.is_continuum), round(float(manifold.gap), 3)
    (True, True, 0.765)
    """
    if as_number("max_slowness", max_slowness) >= 1:
        raise InputError(f"`max_slowness` must be below 1, not {max_slowness}.")
    is_ring = isinstance(net, RateNetwork) and (
        net.positions is not None or any(grids_of(net.weights))
    )
    layout = layout_of(net, map) if is_ring else None
    if layout and starts is None and (layout.grid or layout.axes > 1 or is_transformed()):
        drop_stale_programs(net, jax.ShapeDtypeStruct((net.size,), layout.positions.dtype))
        return _from_bumps(Bumps(FlatField(net, jax.tree.structure(0), ((net.size,),)), layout))
    if is_transformed():
        raise InputError("Tracing a curve can't be compiled: call `slow_manifold` outside `jit`.")
    if starts is not None:
        readout = layout if layout and layout.axes == 1 else None
        return _traced(net, starts, readout, max_slowness)
    if isinstance(net, Integrator):
        return _traced(net, net.tuning_curves(np.linspace(-1, 1, 16)), None, max_slowness)
    if layout is None:
        raise InputError(
            "This network's neurons have no `positions`, so `slow_manifold` needs `starts`: a "
            "dozen or more states, random or cued, of shape (count, N)."
        )
    manifold = _traced(net, cue_states(net, layout, even_angles(16)[:, None]), layout, max_slowness)
    if not manifold.closed:
        raise SolveError(
            "There is no slow manifold all the way round: the ring has broken into arcs and point "
            "attractors. `starts` finds an arc, and a larger `max_slowness` admits a rougher ring."
        )
    return manifold


def _traced(net: Any, starts: PyTree, layout: Layout | None, max_slowness: float) -> Manifold:
    from jaxnet.analysis.manifolds.curves import (
        find_curve,
    )  # it needs SciPy, which is slow to import

    field, starts = flat_field("starts", net, starts)
    if field.size == 1:
        raise InputError(
            "A network of one variable has no faster modes: its flow is `vector_field`."
        )
    readout = Projection(net.decoder) if isinstance(net, Integrator) else layout
    found = find_curve(field, np.asarray(field.pack(starts)), readout, _NODES, max_slowness)
    curve, nodes = found.curve, jax.device_get(found.curve.nodes)
    coordinates = float(curve.first) + float(curve.spacing) * np.arange(_NODES)
    floor = _floor(nodes, found.rate)
    zeros = resting_coordinates(coordinates, nodes.flow[:, 0], curve.closed, float(floor))
    numbers = coordinates, found.gap, np.abs(nodes.flow).max(), floor, *zeros
    sample, gap, speed, floor, stable, unstable = (as_floats("manifold", x) for x in numbers)
    return Manifold(sample, curve.closed, gap, speed, floor, stable, unstable, curve, found.is_slow)


class _Survey(NamedTuple):
    points: Points
    gap: Array
    floor: Array
    speed: Array
    is_turnable: Array  # whether a rotation by part of a lattice cell is as good a solution
    failed: Array


def _from_bumps(chart: Bumps) -> Manifold:
    layout = chart.layout
    angles = even_angles(_NODES if layout.axes == 1 else 16)
    coordinates = angles if layout.axes == 1 else _pairs(angles)
    probes = np.zeros((1, layout.axes))
    if layout.grid is None:
        probes = _scattered(8 if layout.axes == 1 else 9, layout.axes)
    survey = _survey(chart, as_floats("probes", probes))
    survey = fail_if(survey, survey.failed, NO_BUMP)
    gap = fail_if(
        survey.gap,
        survey.gap <= 0,
        "There is no slow manifold: the network has a bump, but it is unstable. See `spectrum`.",
    )
    stable, unstable, speed, best = None, None, survey.speed, chart
    if layout.grid and is_transformed():
        # The origin is a point of symmetry, where even a pinned bump has no flow.
        speed = jnp.maximum(
            speed, _survey(chart, as_floats("probes", _within_cell(layout.grid))).speed
        )
    elif layout.grid:
        zeros = [], []
        if survey.is_turnable:
            best = Turned(chart.field, layout, survey.points)
        elif layout.axes == 1:
            zeros, speed = _lattice_points(chart, layout.grid[0], float(survey.floor))
        else:
            probes = _scattered(4, layout.axes) / np.array(layout.grid)
            speed = max(_survey(chart, as_floats("probes", [probe])).speed for probe in probes)
        if layout.axes == 1:
            stable, unstable = (as_floats("zeros", points) for points in zeros)
    coordinates, speed = as_floats("coordinates", coordinates), as_floats("speed", speed)
    return Manifold(coordinates, True, gap, speed, survey.floor, stable, unstable, best)


def _scattered(count: int, axes: int) -> np.ndarray:
    """Well-spread angles, (count, axes), that no lattice shares: flow is zero at its symmetries."""
    # Steps of the golden ratio, or in two dimensions of the plastic number, never fall into step.
    steps = (1.618033988749895, 1.324717957244746)[axes - 1] ** -np.arange(1.0, axes + 1)
    return wrapped(2 * np.pi * np.arange(1, count + 1)[:, None] * steps)


def _within_cell(grid: tuple[int, ...]) -> np.ndarray:
    """A point between lattice points and their midpoints, near which pinning is strongest."""
    return 2 * np.pi * 0.3 / np.array([grid])


def _lattice_points(chart: Bumps, cells: int, floor: float) -> tuple[tuple[Any, ...], float]:
    """Where a kink or a coarse lattice pins the bump, alike in every cell, and the top speed."""
    phases = even_angles(_NODES_PER_CELL)
    surveys = (_survey(chart, as_floats("angle", [[phase / cells]])) for phase in phases)
    flow = np.array([survey.points.flow.item() for survey in surveys])
    zeros = resting_coordinates(phases, flow, True, floor)
    turns = 2 * np.pi * np.arange(cells)[:, None]
    return tuple(np.sort(wrapped((z + turns) / cells), axis=None) for z in zeros), np.abs(
        flow
    ).max()


@eqx.filter_jit
def _survey(chart: Bumps, coordinates: Array) -> _Survey:
    chart = without_gradient(chart)
    points, failed = chart.points(coordinates)
    speeds, rate = points.flow.T[..., None], chart.field.rate(points.states)
    operator = bordered(chart.jacobian(points), points.tangents, points.left, 2 * rate)
    gap = _gap(operator, points, rate, travels=chart.layout.grid is not None)
    is_turnable = jnp.array(False)
    if grid := chart.layout.grid:
        shift = jnp.asarray(_within_cell(grid))
        states, tangents = (turned(vectors, shift, grid) for vectors in points[:2])
        error = unrest(chart.field(states) - combine(speeds, tangents), states, rate)
        is_turnable = error.max() < max(32 * epsilon(), 1e-12)
    gap = jnp.where(gap > marginal_rate(rate), gap, 0)
    return _Survey(points, gap, _floor(points, rate), jnp.abs(speeds).max(), is_turnable, failed)


def _gap(operator: Operator, points: Points, rate: Array, *, travels: bool) -> Array:
    """The slowest decay. Ripples sweeping past a travelling bump would hide it from Arnoldi."""
    ripple = travels * HIGHEST_HARMONIC * jnp.abs(points.flow).sum(axis=1).max()
    dt = 1 / (ripple + 2 * rate)
    steps = jnp.where(ripple > rate, 25 / (rate * dt), 0).astype(int)

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        vector, growth = carry
        after = lax.fori_loop(0, 3, lambda k, v: vector + dt / (3 - k) * operator(v), vector)
        return unit(after), growth + (index >= steps) * jnp.log(norm(after))

    start = probe_like(points.states), jnp.zeros_like(points.states[:, :1])
    watched = lax.fori_loop(0, 2 * steps, step, start)[1].max() / (steps * dt)
    return -jnp.where(steps > 0, watched, rightmost(operator, points.states, 1e-3).value.real.max())


@jax.jit
def _floor(points: Points, rate: Any) -> Array:
    """The flow that rounding of the velocity can fake."""
    return max(4 * epsilon(), 1e-11) * rate * jnp.max(norm(points.left) * norm(points.states))


def _pairs(angles: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(angles, angles, indexing="ij"), axis=-1).reshape(-1, 2)
