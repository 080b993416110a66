"""Bumps of activity on a ring or torus, each settled at its own angle."""

import itertools
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import GetAttrKey
from jaxtyping import Array, ArrayLike, PyTree

from jaxnet.analysis.field import FlatField, own_field
from jaxnet.analysis.manifolds.charts import AbstractChart, Points, as_coordinates
from jaxnet.core.checks import fail_if, is_concrete, readable
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import without_gradient
from jaxnet.networks.base import Network, angles_of, as_network
from jaxnet.networks.coordinates import Angles
from jaxnet.networks.driven import driven
from jaxnet.numerics.deflation import bordered, dual, pinned, slow_directions
from jaxnet.numerics.gmres import solve
from jaxnet.numerics.relaxation import equilibrium, relative_residual, relax
from jaxnet.numerics.rotation import (
    HIGHEST_HARMONIC,
    Lattice,
    grid_positions,
    rotated,
    rotation_slopes,
)
from jaxnet.numerics.rows import Operator, combine, divide, dot, norm
from jaxnet.weights.base import is_weights

NO_BUMP = (
    "The network holds no bump at that angle: from a cue there, its activity died out, spread "
    "evenly, blew up or kept oscillating. Check its parameters, or watch a cue with `simulate`."
)


def bump(net: Network, angle: ArrayLike, *, input: Any = None, map: int = 0) -> PyTree:
    """The settled state whose decoded angle is `angle`; in voltage form, the voltages.

    Where bumps drift or travel, as on a perturbed ring, it is the state as it passes that angle.

    Args:
        net: A ring, a torus or several maps. Without `positions`, neurons are evenly spaced.
        angle: Radians, (...), or (..., 2) on a torus.
        input: A constant input.
        map: Which map, in a network that stores several.

    Returns:
        (..., N), or a pytree of such arrays.

    >>> net = jn.ring(128)
    >>> states = jn.bump(net, jnp.array([0.0, 1.0]))
    >>> round(float(states.max()), 4), round(float(jn.decode_angle(states[1])), 4)
    (0.9754, 1.0)
    """
    chart = bumps_of(driven(net, input), map)
    angles, batch = as_coordinates("angle", angle, chart.axes)
    require_memory(
        (8 if chart.grid else 80) * len(angles) * chart.field.size * angles.dtype.itemsize,
        f"Settling {len(angles):,} bumps of {chart.field.size:,} neurons",
        "Ask for fewer angles at a time.",
    )
    return fail_if(*_bump(chart, angles, batch), NO_BUMP)


class Bumps(AbstractChart):
    """Any ring or torus whose neurons have positions. Each point is solved for when needed."""

    angles: Angles
    grid: Lattice = eqx.field(static=True)  # only if shifts along it are symmetries
    failure: ClassVar[str] = NO_BUMP
    workspace: ClassVar[int] = 150

    @property
    def axes(self) -> int:
        return self.angles.shape[0]

    def decode(self, rows: Array) -> Array:
        return self.angles.decode(self.field.activity(rows))

    def jacobian(self, points: Points) -> Operator:
        """On a symmetric ring, in the frame that turns with a travelling bump."""
        still, grid, speeds = super().jacobian(points), self.grid, points.flow.T[..., None]
        if not grid:
            return still
        return lambda rows: (
            still(rows) - combine(speeds, rotation_slopes(rows, grid, HIGHEST_HARMONIC))
        )

    def sloped(self, points: Points) -> Array:
        # At round angles neurons sit exactly on a kink, and rounding would pick their slopes.
        return points.states + 100 * epsilon() * points.tangents.sum(axis=0)

    def points(self, coordinates: Array) -> tuple[Points, Array | None]:
        states, rough, failed = self.settled(coordinates)
        cosines, sines = self._waves(coordinates)
        gauges = divide(sines, dot(cosines, states))
        rough = dual(rough, gauges)
        velocity = self.field(states)
        jacobian = self.jacobian(Points(states, rough, gauges, dot(gauges, velocity)[..., 0].T))
        transpose, rate = jax.linear_transpose(jacobian, states), self._rate(states)
        forward = jax.vmap(bordered(jacobian, rough, gauges, rate))
        backward = jax.vmap(bordered(lambda vectors: transpose(vectors)[0], gauges, rough, rate))

        def both(vectors: Array) -> Array:
            return jnp.concatenate([forward(vectors[: self.axes]), backward(vectors[self.axes :])])

        tangents, left = jnp.split(solve(both, -rate * jnp.concatenate([rough, gauges])), 2)
        left = dual(left, tangents)
        return Points(states, tangents, left, dot(left, velocity)[..., 0].T), failed

    def settled(self, angles: Array) -> tuple[Array, Array, Array]:
        """The states (B, n) at `angles` (B, axes), rough tangents, and where there is no bump."""
        field, grid, (cosines, sines) = (
            self.field.ready(len(angles)),
            self.grid,
            self._waves(angles),
        )
        first = lax.stop_gradient(self.angles.positions[..., 0].reshape(1, -1))
        cue = self._cued(first if grid else angles)
        rate = self._rate(cue)

        def hold(states: Array, tangents: Array, tolerance: float | Array) -> tuple[Array, Array]:
            gauges = dual(sines, tangents)

            def flow(states: Array) -> Array:
                return pinned(field(states), states, tangents, gauges, rate)

            states = equilibrium(flow, states, rate, tolerance)
            return states, relative_residual(flow(states), states, rate)

        def hold_and_aim(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            # The force that holds a drifting bump distorts it unless it acts along the manifold.
            states, error = hold(*carry, 4 * epsilon())
            jacobian = jax.linearize(field, states)[1]
            return (states, slow_directions(jacobian, carry[1], dual(sines, carry[1]), rate)), error

        if grid:
            template, floor = self._template(cue, first, rate)
            tangents = rotated(
                rotation_slopes(template, grid, HIGHEST_HARMONIC), angles - first, grid
            )
            # On a smooth ring this takes no step. A kink or a coarse lattice leaves some to settle.
            states = rotated(template, angles - first, grid)
            states, error = hold(states, tangents, 16 * epsilon() + 2 * jnp.minimum(floor, 1e-4))
        else:
            start = cue, sines * (cosines > 0).all(axis=0)
            (states, tangents), errors = lax.scan(hold_and_aim, start, length=3)
            error = errors[-1]
        return states, tangents, ~(self._is_bump(states, angles) & (error < 2000 * epsilon()))[:, 0]

    def _template(self, cue: Array, angles: Array, rate: Array) -> tuple[Array, Array]:
        """The bump at one angle, (1, n), and its relative residual."""
        field, sines = self.field.ready(1), self._waves(angles)[1]

        def flow(state: Array) -> Array:
            # A bump that travels is at rest in the frame that turns with it.
            tangents = rotation_slopes(state, self.grid, HIGHEST_HARMONIC)
            return pinned(field(state), state, tangents, dual(sines, tangents), rate)

        state = equilibrium(flow, cue, rate, 2 * epsilon())
        return state, lax.stop_gradient(relative_residual(flow(state), state, rate))

    def _cued(self, angles: Array) -> Array:
        """Crude bumps, from which the real ones grow."""
        field, angles = without_gradient((self.field, angles))
        crude = field.with_activity(lax.stop_gradient(self.angles.crude_bumps(angles)))
        if field.size == self.angles.shape[1]:
            return crude
        # Slow variables would remember a crude bump, so where it can, the activity settles first.
        moves = field.lift(jnp.ones(self.angles.shape[1]))
        alone = relax(lambda rows: moves * field(rows), crude, field.rate(crude), 1e-3, 200)
        states = jnp.where(self._is_bump(alone, angles), alone, crude)
        # A skew lets a bump that can't stay still start to travel.
        return states * (1 + 0.1 * lax.stop_gradient(self._waves(angles)[1][0]))

    def _is_bump(self, states: Array, angles: Array) -> Array:
        activity = self.field.activity(states)
        peaks, size = dot(self.angles.waves(angles)[0], activity), norm(activity)
        is_peaked = peaks > 1e-3 * jnp.abs(activity).sum(axis=-1, keepdims=True)
        return is_peaked.all(axis=0) & (size > 1e-10) & (size < 1e15)

    def _waves(self, angles: Array) -> tuple[Array, ...]:
        return tuple(map(self.field.lift, self.angles.waves(angles)))

    def _rate(self, states: Array) -> Array:
        taus = jax.tree.leaves(as_network(self.field.net).time_constants())
        return 1 / jnp.stack(list(map(jnp.max, taus))).max() if taus else self.field.rate(states)


class SymmetricBumps(Bumps):
    """A ring or torus that is symmetric to rounding. Every point is a rotation of the origin."""

    origin: Points
    workspace: ClassVar[int] = AbstractChart.workspace

    def points(self, coordinates: Array) -> tuple[Points, None]:
        states, tangents, left = (rotated(v, coordinates, self.grid) for v in self.origin[:3])
        flow = jnp.broadcast_to(self.origin.flow, coordinates.shape)
        return Points(states, tangents, left, flow), None

    def sloped(self, points: Points) -> Array:
        return points.states  # a network with a kink is not symmetric to rounding


def bumps_of(net: Network, map: int) -> Bumps:
    lattice = as_network(net).lattice
    angles = angles_of(net).of_map(map, lattice)
    field = own_field(net, angles.shape[1])
    return Bumps(field, angles, lattice if _looks_symmetric(field, angles, lattice) else ())


def _looks_symmetric(field: FlatField, angles: Angles, lattice: Lattice) -> bool:
    """Whether shifts along `lattice` leave every number in the network as it is."""
    cells, positions = math.prod(lattice), angles.positions
    if not lattice or any(len(shape) != 1 or shape[0] % cells for shape in field.shapes):
        return False
    even = grid_positions(lattice, angles.shape[1])
    if even.shape != angles.shape or (
        is_concrete(positions) and np.ptp(readable(positions) - even) > 1e-5
    ):
        return False

    def is_uniform(path: Any, node: Any) -> bool:
        if is_weights(node):
            return set(node.lattices()) == {lattice}
        if not eqx.is_array(node) or node.size == 1 or path[-1] == GetAttrKey("positions"):
            return True
        is_known = is_concrete(node) and node.ndim == 1 and node.size % cells == 0
        return is_known and not np.ptp(np.asarray(node, float).reshape(-1, cells), axis=1).any()

    return all(itertools.starmap(is_uniform, jax.tree.leaves_with_path(field.net, is_weights)))


@eqx.filter_jit
def _bump(chart: Bumps, angles: Array, batch: tuple[int, ...]) -> tuple[PyTree, Array]:
    states, _, failed = chart.settled(angles)
    return chart.field.unpack(states.reshape(*batch, chart.field.size)), failed
