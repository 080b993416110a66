"""Finding a network's slow manifold: from its symmetry, its positions, or a batch of starts."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import marginal_rate
from jaxnet.analysis.manifolds.bumps import NO_BUMP, Bumps, SymmetricBumps, bumps_of
from jaxnet.analysis.manifolds.charts import Points, rounding_floor
from jaxnet.analysis.manifolds.manifold import Manifold, resting_coordinates
from jaxnet.analysis.null_vectors import SLOWNESS
from jaxnet.core.checks import as_floats, as_number, fail_if
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import is_transformed, without_gradient
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.driven import driven
from jaxnet.numerics.arnoldi import rightmost
from jaxnet.numerics.deflation import bordered
from jaxnet.numerics.relaxation import relative_residual
from jaxnet.numerics.rotation import HIGHEST_HARMONIC, even_angles, rotated, wrapped
from jaxnet.numerics.rows import Operator, combine, norm, probe_like, unit

_NODES = 128
_NODES_PER_CELL = 24


def slow_manifold(
    net: Network,
    starts: PyTree | None = None,
    coordinates: Callable[[PyTree], Any] | None = None,
    *,
    input: Any = None,
    map: int = 0,
    max_slowness: float = SLOWNESS,
) -> Manifold:
    """The ring, line or surface that a network's states fall onto, with the flow along it.

    By default the coordinate is the network's own: the decoded angle if its neurons have
    `positions`, and the eye position for an `integrator`. Otherwise it is the distance along the
    curve, scaled to 2 pi if that closes. A bump that travels, however fast, gives a closed curve
    whose flow has no zero.

    Args:
        net: Any network.
        starts: States, (..., N) or a pytree, from which the network falls onto the manifold: a
            dozen or more, in any order, random or after different cues. By default they are the
            network's own or random. Without them, rings work under `jit`, `vmap` and `grad`.
        coordinates: Maps one state to its coordinate, such as the angle of a readout, or to two
            for a surface. One that jumps somewhere, as an angle does, is periodic.
        input: A constant input.
        map: Which map, in a network that stores several.
        max_slowness: A point counts as slow if the flow along the manifold changes at less than
            this share of the gap there. An open curve ends at its last slow point.

    Raises:
        SolveError: If there is no slow manifold, saying what the network does instead.

    >>> manifold = jn.slow_manifold(jn.ring(128))
    >>> manifold.closed, bool(manifold.is_continuum), round(float(manifold.gap), 3)
    (True, True, 0.765)
    """
    if as_number("max_slowness", max_slowness) >= 1:
        raise InputError(f"`max_slowness` must be below 1, not {max_slowness}.")
    network = as_network(net := driven(net, input))
    own = network.coordinates()
    is_ring = starts is None and coordinates is None and own is not None and own.closed
    if is_ring and not network.is_discrete and (manifold := _from_bumps(bumps_of(net, map))):
        return manifold
    if is_transformed():
        raise InputError("A search from starts can't be compiled: call it outside `jit`.")
    own = own and own.of_map(map, network.lattice)
    from jaxnet.analysis.manifolds.search import manifold_from_starts  # SciPy is slow to import

    manifold = manifold_from_starts(net, starts, coordinates, own, max_slowness)
    if is_ring and not manifold.closed:
        raise SolveError(
            "There is no slow manifold all the way round: the ring has broken into arcs and point "
            "attractors. `starts` finds an arc, and a larger `max_slowness` admits a rougher ring."
        )
    return manifold


class _Survey(NamedTuple):
    points: Points
    gap: Array
    floor: Array
    speed: Array
    is_rotatable: Array  # whether a rotation by part of a lattice cell is as good a solution
    is_uneven: Array  # whether its code breaks the symmetry that its numbers have
    failed: Any


def _from_bumps(chart: Bumps) -> Manifold | None:
    """None for a ring without symmetry, which is better traced unless that can't be done."""
    if not (chart.grid or chart.axes > 1 or is_transformed()):
        return None
    angles = even_angles(_NODES if chart.axes == 1 else 16)
    coordinates = angles if chart.axes == 1 else _pairs(angles)
    probes = np.zeros((1, chart.axes))
    if not chart.grid:
        probes = _scattered(8 if chart.axes == 1 else 9, chart.axes)
    survey = _survey(chart, as_floats("probes", probes))
    if not is_transformed() and survey.is_uneven:
        return _from_bumps(dataclasses.replace(chart, grid=()))
    uneven = "The network's code is not the same all round the ring. Call this outside `jit`."
    survey = fail_if(fail_if(survey, survey.is_uneven, uneven), survey.failed, NO_BUMP)
    gap = fail_if(
        survey.gap,
        survey.gap <= 0,
        "There is no slow manifold: the network has a bump, but it is unstable. See `spectrum`.",
    )
    stable, unstable, speed, best = None, None, survey.speed, chart
    if chart.grid and is_transformed():
        # The origin is a point of symmetry, where even a pinned bump has no flow.
        speed = jnp.maximum(
            speed, _survey(chart, as_floats("probes", _within_cell(chart.grid))).speed
        )
    elif chart.grid:
        zeros = [], []
        if survey.is_rotatable:
            best = SymmetricBumps(chart.field, chart.angles, chart.grid, survey.points)
        elif chart.axes == 1:
            zeros, speed = _lattice_points(chart, chart.grid[0], float(survey.floor))
        else:
            probes = _scattered(4, chart.axes) / np.array(chart.grid)
            speed = max(_survey(chart, as_floats("probes", [probe])).speed for probe in probes)
        if chart.axes == 1:
            stable, unstable = (as_floats("zeros", points) for points in zeros)
    coordinates, speed = as_floats("coordinates", coordinates), as_floats("speed", speed)
    return Manifold(
        coordinates,
        True,
        gap,
        speed,
        survey.floor,
        stable,
        unstable,
        best,
        chart.axes * (2 * np.pi,),
    )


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
    gap = _gap(operator, points, rate, travels=bool(chart.grid))
    is_rotatable = is_uneven = jnp.array(False)
    if grid := chart.grid:
        shift = jnp.asarray(_within_cell(grid))
        states, tangents = (rotated(vectors, shift, grid) for vectors in points[:2])
        error = relative_residual(chart.field(states) - combine(speeds, tangents), states, rate)
        is_rotatable = error.max() < max(32 * epsilon(), 1e-12)
        # A state with every mode in it, moved on by one cell along each axis.
        rough = points.states * (1 + 0.3 * probe_like(points.states))
        cell = 2 * np.pi / jnp.array([grid])
        mismatch = chart.field(rotated(rough, cell, grid)) - rotated(chart.field(rough), cell, grid)
        is_uneven = relative_residual(mismatch, rough, rate).max() > 300 * epsilon()
    gap = jnp.where(gap > marginal_rate(rate), gap, 0)
    floor, speed = rounding_floor(points, rate), jnp.abs(speeds).max()
    return _Survey(points, gap, floor, speed, is_rotatable, is_uneven, failed)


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


def _pairs(angles: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(angles, angles, indexing="ij"), axis=-1).reshape(-1, 2)
