"""What the searches for curves and surfaces share: relaxing a batch, and judging its modes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField, marginal_rate, rate_near
from jaxnet.analysis.manifolds.charts import Interpolated, Points
from jaxnet.analysis.null_vectors import leading_modes_at
from jaxnet.core.chunks import in_chunks
from jaxnet.core.errors import SolveError
from jaxnet.core.precision import epsilon
from jaxnet.networks.base import as_network
from jaxnet.numerics.deflation import dual
from jaxnet.numerics.polylines import radius_of
from jaxnet.numerics.rows import Flow, dot, linearised, norm, unit

BATCH = 64  # rows in each compiled call, so that one program serves starts and nodes alike
_STEP = 1.3  # in fastest time constants. The method is stable up to 1.7, at any frequency.
_STIFFEST = 3000  # the most steps that are spent on one time constant of the gap
# How long starts relax before each attempt. The first catches them before they gather in wells.
_STAGES = 30, 300, 3000


class Found(NamedTuple):
    chart: Interpolated
    gap: float
    rate: float
    slowness: float
    invariance: float
    doubled: np.ndarray  # for each node
    is_cut_short: bool = False
    is_slow: bool = True


class Relaxer(NamedTuple):
    """Simulates batches of states, on the scales that the starts have shown."""

    field: FlatField
    rate: float  # of the fastest mode
    gap: float  # typical of the slowest mode that leads off the manifold
    extent: float  # a length for the manifold

    @property
    def dt(self) -> float:
        return 1.0 if as_network(self.field.net).is_discrete else _STEP / self.rate

    def steps(self, relaxations: float) -> int:
        """As many as take so many time constants of the gap."""
        return math.ceil(relaxations * np.clip(1 / (self.gap * self.dt), 1, _STIFFEST))

    def advance(self, rows: np.ndarray, steps: int) -> np.ndarray:
        dt = np.asarray(self.dt, rows.dtype)
        return _by_batches(_advance, self.field, rows, dt=dt, steps=np.asarray(steps, np.int32))

    def velocities(self, rows: np.ndarray) -> np.ndarray:
        return _by_batches(_velocities, self.field, rows)

    def rated_at(self, rows: np.ndarray) -> "Relaxer":
        """With steps that are stable at `rows` too."""
        return self._replace(rate=max(self.rate, _rate_at(self.field, rows)))

    def points(self, states: np.ndarray, tangents: np.ndarray) -> tuple[Points, Any, Any]:
        """The `Points` for `tangents`, (axes, K, n), and the gap and the slowness at each.

        The slowness is how fast a step along the manifold changes, as a share of the gap.
        """
        stride = -(-len(states) // (2 * BATCH))
        values = modes_at(self.field, states[::stride], len(tangents))[1]
        gaps = -values[:, -1].real.repeat(stride)[: len(states)]
        settling = np.asarray(self.steps(1 - math.log(epsilon())), np.int32)
        options = {"dt": np.asarray(self.dt, states.dtype), "steps": settling}
        rows = states, np.swapaxes(tangents, 0, 1), gaps
        left, flow, slowness = _by_batches(_frames, self.field, *rows, **options)
        slowness[~(gaps > marginal_rate(self.rate))] = np.inf
        points = Points(states, tangents, np.swapaxes(left, 0, 1), flow)
        return points, _as_decay(self.field, gaps), slowness


class Relaxed(NamedTuple):
    relaxer: Relaxer
    states: np.ndarray  # the starts that aren't on a point attractor of their own
    directions: np.ndarray  # the slowest mode of each
    resting: int  # how many of all the starts have stopped


def relax_starts(field: FlatField, starts: np.ndarray, axes: int) -> Iterator[Relaxed]:
    """The starts after ever longer runs, until they are all at rest."""
    states = starts
    for steps in _STAGES:
        relaxer = Relaxer(field, _rate_at(field, states), 1, 1)
        for burst in np.diff([0, 2, 6, steps // 2, steps]).tolist():  # the rate changes at first
            states = _finite(relaxer.advance(states, burst), len(starts))
            relaxer = relaxer._replace(rate=max(_rate_at(field, states), relaxer.rate / 2))
        gaps = -modes_at(field, states[:BATCH], axes)[1][:, -1].real
        if np.mean(gaps > 0) < 0.25 and steps < _STAGES[-1]:
            continue  # they are still leaving an unstable state
        gap = np.median(_as_decay(field, gaps[gaps > 0])) if np.any(gaps > 0) else relaxer.rate
        relaxer = relaxer._replace(gap=float(gap))
        states = _finite(relaxer.advance(states, relaxer.steps(5)), len(starts))

        extent = max(2 * radius_of(states), np.linalg.norm(states, axis=1).max())
        relaxer = relaxer._replace(extent=float(max(extent, 0.1 * radius_of(starts)) or 1))
        directions, values = modes_at(field, states, axes)
        speeds = np.linalg.norm(relaxer.velocities(states), axis=1) / relaxer.extent
        is_resting = speeds < 1e-4 * relaxer.rate
        is_apart = is_resting & (values[:, axes - 1].real < 0.7 * values[:, axes].real)
        kept = ~is_apart | (np.sum(~is_apart) < 3)
        yield Relaxed(relaxer, states[kept], directions[kept], int(is_resting.sum()))
        if np.all(speeds < 100 * epsilon() * relaxer.rate):
            return


def no_manifold(starts: int, relaxed: Relaxed, finding: str) -> SolveError:
    return SolveError(
        f"There is no slow manifold: of {starts} starts, {relaxed.resting} came to rest, and "
        f"{starts - relaxed.resting} kept moving. {finding} `fixed_points` lists point "
        "attractors, and a larger `max_slowness` admits a rougher manifold."
    )


def follow(field: FlatField, flow: Flow, rows: Array, dt: Array, steps: Any) -> Array:
    """`steps` of `flow`: exact for a map, and else with the stability of third-order steps."""
    stages = 1 if as_network(field.net).is_discrete else 3

    def step(_: Array, rows: Array) -> Array:
        return lax.fori_loop(0, stages, lambda k, x: rows + dt / (stages - k) * flow(x), rows)

    return lax.fori_loop(0, steps, step, rows)


def modes_at(field: FlatField, rows: np.ndarray, axes: int) -> tuple[np.ndarray, np.ndarray]:
    """The slowest mode at each row, (B, n), and the `axes + 1` leading eigenvalues."""
    return _by_batches(_modes, field, rows, axes=axes)


def _by_batches(function: Any, field: FlatField, *rows: Any, **options: Any) -> Any:
    return in_chunks(function, field, *rows, like=range(BATCH), **options)


def _rate_at(field: FlatField, rows: np.ndarray) -> float:
    return float(rate_near(field, rows[np.linspace(0, len(rows) - 1, BATCH).astype(int)]))


def _as_decay(field: FlatField, gaps: np.ndarray) -> np.ndarray:
    """For a map, the rate of decay is the logarithm of the multiplier."""
    is_discrete = as_network(field.net).is_discrete
    return -np.log(np.maximum(np.abs(1 - gaps), 1e-3)) if is_discrete else gaps


def _finite(states: np.ndarray, count: int) -> np.ndarray:
    states = states[np.abs(states).max(axis=1) < 1e15]
    if 2 * len(states) < count:
        raise SolveError("There is no slow manifold: the network blows up from these starts.")
    return states


@eqx.filter_jit
def _advance(field: FlatField, rows: Any, dt: Any, steps: Any) -> Array:
    return follow(field, field.ready(len(rows)), rows, dt, steps)


@eqx.filter_jit
def _velocities(field: FlatField, rows: Any) -> Array:
    return field(rows)


@eqx.filter_jit
def _modes(field: FlatField, rows: Any, axes: int) -> tuple[Array, Array]:
    vectors, values, _ = leading_modes_at(field, rows, axes, most_restarts=12)
    return vectors[0], values.T


@eqx.filter_jit
def _frames(
    field: FlatField, states: Any, tangents: Any, gaps: Any, dt: Any, steps: Any
) -> tuple[Array, Array, Array]:
    tangents = jnp.swapaxes(tangents, 0, 1)
    velocity, jacobian, transpose = linearised(field.ready(len(states)), states)
    slowness = (norm(jax.vmap(jacobian)(tangents)) / norm(tangents)).max(axis=0)[:, 0] / gaps

    def power_step(_: Array, left: Array) -> Array:
        return unit(dual(follow(field, jax.vmap(transpose), left, dt, 1), tangents))

    square = dual(tangents, tangents)
    left = dual(lax.fori_loop(0, steps, power_step, square), tangents)
    # Without a gap the iteration finds another mode, and then only the tangent can be trusted.
    is_sound = (norm(left) * norm(tangents) < 100).all(axis=0) & (jnp.abs(slowness[:, None]) < 0.7)
    left = jnp.where(is_sound & (gaps[:, None] > 0), left, square)
    return jnp.swapaxes(left, 0, 1), dot(left, velocity)[..., 0].T, slowness
