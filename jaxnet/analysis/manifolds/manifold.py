"""A slow manifold: its points, its coordinates and its flow."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxnet.analysis.manifolds.charts import AbstractChart, Points, as_coordinates
from jaxnet.core.checks import fail_if
from jaxnet.core.limits import require_memory
from jaxnet.core.results import Result
from jaxnet.networks.states import as_states
from jaxnet.numerics.interpolation import zero_crossings
from jaxnet.numerics.rotation import wrapped


class Frame(Result):
    """A manifold's points, with what first-order theory needs. A torus adds an axis of 2.

    Attributes:
        states: (..., N).
        tangents: (..., N), `d state / d coordinate`.
        left: (..., N), the left null vectors, scaled so that `left . tangents = 1`. A small kick
            `d` moves the coordinate by `left . d`.
    """

    states: PyTree
    tangents: PyTree
    left: PyTree


class Manifold(Result):
    """What `slow_manifold` returns. It passes through `jit`, and its methods have gradients.

    Attributes:
        coordinates: (K,), or (K, 2) on a surface: an even sample, which `states` and `flow` share.
        closed: True for a ring or torus. An open manifold runs from `coordinates[0]` to
            `coordinates[-1]`.
        gap: The slowest rate at which states fall back onto it, where `theory_holds`.
        speed: The largest magnitude of the flow, at the points sampled.
        floor: The flow below which nothing can be told from rounding.
        stable: The coordinates of the points that memories drift to. It is empty on a continuum
            and where the flow goes round, and None on a surface or under a JAX transformation.
        unstable: Those of the points between them.
        slowness: How far a typical state moves along it, over its radius, in the time that states
            typically take to fall onto it. It is zero on a continuum.
        invariance: The furthest that a point strays from it in `10 / gap`, over its radius.
            This and `slowness` are measured if it was found from starts, and are else None.
        doubled: (M, 2), the first and last coordinate of each stretch that it passes twice.
        is_cut_short: Whether it goes on beyond the part that was sampled.
        periods: Of each coordinate along which it closes, such as 2 pi; else zero.
    """

    coordinates: Array
    closed: bool = eqx.field(static=True)
    gap: Array
    speed: Array
    floor: Array
    stable: Array | None
    unstable: Array | None
    _chart: AbstractChart
    periods: tuple[float, ...] = eqx.field(static=True)
    slowness: Array | None = None
    invariance: Array | None = None
    doubled: Any = dataclasses.field(default_factory=lambda: np.zeros((0, 2), np.float32))
    is_cut_short: bool = eqx.field(static=True, default=False)
    _is_slow: bool = eqx.field(static=True, default=True)

    @property
    def net(self) -> Any:
        """The network, with any constant `input` built in."""
        return self._chart.field.net

    @property
    def axes(self) -> int:
        """1 for a curve, 2 for a torus or another surface."""
        return len(self.periods)

    @property
    def is_continuum(self) -> Array:
        """Whether every point is a fixed point, as far as rounding can tell."""
        return self.speed <= self.floor

    @property
    def states(self) -> PyTree:
        """(K, N), the states at `coordinates`."""
        return self.at(self.coordinates)

    @property
    def flow(self) -> Array:
        """(K,) or (K, 2), `d coordinate / dt` at `coordinates`."""
        return evaluate(self, self.coordinates, _flow)

    def at(self, coordinates: ArrayLike) -> PyTree:
        """The states at any coordinates: (...) or (..., 2) -> (..., N)."""
        return evaluate(self, coordinates, _states)

    def frame(self, coordinates: ArrayLike) -> Frame:
        """The states, tangents and left null vectors at any coordinates."""
        return evaluate(self, coordinates, _frame)

    def decode(self, states: PyTree) -> Array:
        """The coordinates of states on or near the manifold: (..., N) -> (...) or (..., 2)."""
        return _decode(self._chart, as_states("states", self.net, states)[0])

    def separation(self, coordinates: Any, others: Any) -> Any:
        """`coordinates - others`, by the shorter way round if the manifold is closed."""
        return wrapped(coordinates - others, np.squeeze(self.periods))

    def theory_holds(self, coordinates: ArrayLike) -> Array:
        """Whether `drift` and `diffusion` can be trusted: not where there is no clear gap."""
        rows, batch = as_coordinates("coordinates", coordinates, self.axes)
        return _theory_holds(self._chart, rows).reshape(batch) & self._is_slow


def evaluate(
    manifold: Manifold, coordinates: Any, function: Callable[..., Any], *extras: Any
) -> Any:
    """`function(chart, points, *extras)` in one compiled call, with the batch axes restored."""
    chart = manifold._chart
    rows, batch = as_coordinates("coordinates", coordinates, manifold.axes)
    require_memory(
        chart.workspace * math.prod(rows.shape) * chart.field.size * rows.dtype.itemsize,
        f"Evaluating {len(rows):,} points of {chart.field.size:,} variables",
        "Pass fewer coordinates at a time.",
    )
    result, failed = _evaluate(chart, rows, batch, function, extras)
    return result if failed is None else fail_if(result, failed, chart.failure)


def per_axis(values: Array) -> Array:
    """(B, axes, ...) without the axis of coordinates if there is only one."""
    return values[:, 0] if values.shape[1] == 1 else values


def resting_coordinates(
    coordinates: np.ndarray, flow: np.ndarray, closed: bool, floor: float
) -> tuple[np.ndarray, np.ndarray]:
    """The stable and unstable zeros of a flow that is sampled at even coordinates."""

    def located(places: np.ndarray) -> np.ndarray:
        places = (places + 0.5) % len(coordinates) - 0.5
        return np.sort(coordinates[0] + places * np.ptp(coordinates) / (len(coordinates) - 1))

    falling, rising = zero_crossings(flow, closed, floor)
    return located(falling), located(rising)


@eqx.filter_jit
def _evaluate(
    chart: AbstractChart,
    rows: Array,
    batch: tuple[int, ...],
    function: Callable[..., Any],
    extras: tuple[Any, ...],
) -> tuple[Any, Array | None]:
    points, failed = chart.points(rows)
    result = function(chart, points, *extras)
    return jax.tree.map(lambda part: part.reshape(batch + part.shape[1:]), result), failed


@eqx.filter_jit
def _theory_holds(chart: AbstractChart, rows: Array) -> Array:
    return chart.theory_holds(rows)


@eqx.filter_jit
def _decode(chart: AbstractChart, states: PyTree) -> Array:
    coordinates = per_axis(chart.decode(chart.field.pack(states)))
    return coordinates.reshape(chart.field.batch(states) + coordinates.shape[1:])


def _states(chart: AbstractChart, points: Points) -> PyTree:
    return chart.field.unpack(points.states)


def _flow(chart: AbstractChart, points: Points) -> Array:
    return per_axis(points.flow)


def _frame(chart: AbstractChart, points: Points) -> Frame:
    vectors = (per_axis(jnp.swapaxes(v, 0, 1)) for v in (points.tangents, points.left))
    return Frame(*map(chart.field.unpack, (points.states, *vectors)))
