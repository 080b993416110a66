"""The ways of getting from coordinates, (B, axes), to points of a manifold, (B, n), and back."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField
from jaxnet.analysis.manifolds.bumps import HIGHEST_HARMONIC, NO_BUMP, Layout, held_bumps
from jaxnet.core.precision import epsilon, full_precision
from jaxnet.numerics.deflation import bordered, dual
from jaxnet.numerics.gmres import solve
from jaxnet.numerics.interpolation import interpolate
from jaxnet.numerics.rotation import turned, turning
from jaxnet.numerics.rows import Operator, combine, divide, dot


class Points(NamedTuple):
    """Points of a manifold, with what first-order theory needs at each."""

    states: Any  # (B, n)
    tangents: Any  # (axes, B, n), d state / d coordinate
    left: Any  # (axes, B, n), dual to the tangents, and blind to what decays
    flow: Any  # (B, axes), d coordinate / dt


class AbstractChart(eqx.Module):
    """Under `jit`, the parts of `points` that a caller leaves unused cost nothing."""

    field: FlatField
    failure: ClassVar[str] = NO_BUMP
    workspace: ClassVar[int] = 12  # states of memory for each point

    @abc.abstractmethod
    def points(self, coordinates: Array) -> tuple[Points, Array | None]:
        """The points, and where there is none, (B,), if that can happen."""

    @abc.abstractmethod
    def decode(self, rows: Array) -> Array: ...

    def jacobian(self, points: Points) -> Operator:
        return self.field.ready(len(points.states)).linearised(self.sloped(points))[1]

    def sloped(self, points: Points) -> Array:
        """The states at which the neurons' slopes are read."""
        return points.states


class AbstractAngles(AbstractChart):
    """A chart whose coordinates are the angles decoded from the neurons' positions."""

    layout: Layout

    def decode(self, rows: Array) -> Array:
        return self.layout.decode(rows)

    def jacobian(self, points: Points) -> Operator:
        """On a symmetric ring, in the frame that turns with a travelling bump."""
        still, grid, speeds = super().jacobian(points), self.layout.grid, points.flow.T[..., None]
        if grid is None:
            return still
        return lambda rows: still(rows) - combine(speeds, turning(rows, grid, HIGHEST_HARMONIC))


class Bumps(AbstractAngles):
    """Any ring or torus whose neurons have positions. Each point is solved for when needed."""

    workspace: ClassVar[int] = 150

    def points(self, coordinates: Array) -> tuple[Points, Array]:
        states, rough, failed = held_bumps(self.field.net, self.layout, coordinates)
        cosines, sines = self.layout.waves(coordinates)
        gauges = divide(sines, dot(cosines, states))
        rough = dual(rough, gauges)
        velocity = self.field(states)
        jacobian = self.jacobian(Points(states, rough, gauges, dot(gauges, velocity)[..., 0].T))
        transpose = jax.linear_transpose(jacobian, states)
        rate, axes = 1 / self.field.net.tau.max(), len(rough)
        forward = jax.vmap(bordered(jacobian, rough, gauges, rate))
        backward = jax.vmap(bordered(lambda vectors: transpose(vectors)[0], gauges, rough, rate))

        def both(vectors: Array) -> Array:
            return jnp.concatenate([forward(vectors[:axes]), backward(vectors[axes:])])

        tangents, left = jnp.split(solve(both, -rate * jnp.concatenate([rough, gauges])), 2)
        left = dual(left, tangents)
        return Points(states, tangents, left, dot(left, velocity)[..., 0].T), failed

    def sloped(self, points: Points) -> Array:
        # At round angles neurons sit exactly on a kink, and rounding would pick their slopes.
        return points.states + 100 * epsilon() * points.tangents.sum(axis=0)


class Turned(AbstractAngles):
    """A ring or torus that is symmetric to rounding. Every point is a rotation of the origin."""

    origin: Points

    def points(self, coordinates: Array) -> tuple[Points, None]:
        assert self.layout.grid is not None
        states, tangents, left = (turned(v, coordinates, self.layout.grid) for v in self.origin[:3])
        flow = jnp.broadcast_to(self.origin.flow, coordinates.shape)
        return Points(states, tangents, left, flow), None


class Projection(eqx.Module):
    """A coordinate that is a weighted sum of the state, such as an eye position."""

    weights: Array

    def decode(self, rows: Array) -> Array:
        return dot(self.weights, rows)


class Curve(AbstractChart):
    """A traced curve, interpolated between nodes at evenly spaced coordinates."""

    nodes: Points
    first: Array
    spacing: Array
    readout: Layout | Projection | None  # without one, a state decodes to the nearest point
    closed: bool = eqx.field(static=True)
    failure: ClassVar[str] = (
        "A coordinate lies beyond the ends of the manifold, "
        "`manifold.coordinates[0]` and `manifold.coordinates[-1]`."
    )

    def points(self, coordinates: Array) -> tuple[Points, Array | None]:
        places = (coordinates[:, 0] - self.first) / self.spacing
        states, tangents, left, flow = (
            interpolate(values, places, self.closed)
            for values in (
                self.nodes.states,
                self.nodes.tangents[0],
                self.nodes.left[0],
                self.nodes.flow,
            )
        )
        points = Points(states, tangents[None], dual(left[None], tangents[None]), flow)
        beyond = (places < -1e-3) | (places > len(self.nodes.states) - 1 + 1e-3)
        return points, None if self.closed else beyond

    def decode(self, rows: Array) -> Array:
        if self.readout is not None:
            return self.readout.decode(rows)
        nodes = self.nodes.states
        # Centring keeps a large common offset from drowning the distances in rounding.
        centred, centre = nodes - nodes.mean(axis=0), nodes.mean(axis=0)
        overlaps = jnp.matmul(rows - centre, centred.T, precision=full_precision())
        nearest = jnp.argmax(2 * overlaps - dot(centred, centred).T, axis=1)

        def slide(coordinates: Array, _: None) -> tuple[Array, None]:
            points = self.points(coordinates)[0]
            shift = dot(dual(points.tangents, points.tangents)[0], rows - points.states)
            coordinates += jnp.clip(shift, -self.spacing, self.spacing)
            last = self.first + (len(nodes) - 1) * self.spacing
            return coordinates if self.closed else jnp.clip(coordinates, self.first, last), None

        coordinates = lax.scan(slide, self.first + nearest[:, None] * self.spacing, length=5)[0]
        return wrapped(coordinates) if self.closed else coordinates


def wrapped(angles: Any) -> Any:
    """Angles brought between -pi and pi. Small ones keep all their digits."""
    return angles - 2 * np.pi * (angles / (2 * np.pi)).round()


def even_angles(count: int) -> np.ndarray:
    """Angles round the circle, in the range that decoding gives, but clear of its ends."""
    return (np.arange(count) + 0.5) * (2 * np.pi / count) - np.pi
