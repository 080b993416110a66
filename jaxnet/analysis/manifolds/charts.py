"""The ways of getting from coordinates, (B, axes), to points of a manifold, (B, n), and back."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField
from jaxnet.core.checks import as_floats, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.precision import full_precision
from jaxnet.networks.coordinates import AbstractCoordinates
from jaxnet.numerics.deflation import dual
from jaxnet.numerics.interpolation import interpolate
from jaxnet.numerics.rotation import wrapped
from jaxnet.numerics.rows import Operator, dot, linearised


class Points(NamedTuple):
    """Points of a manifold, with what first-order theory needs at each."""

    states: Any  # (B, n)
    tangents: Any  # (axes, B, n), d state / d coordinate
    left: Any  # (axes, B, n), dual to the tangents, and blind to what decays
    flow: Any  # (B, axes), d coordinate / dt


class AbstractChart(eqx.Module):
    """Under `jit`, the parts of `points` that a caller leaves unused cost nothing."""

    field: FlatField
    failure: ClassVar[str]
    workspace: ClassVar[int] = 12  # states of memory for each point

    @abc.abstractmethod
    def points(self, coordinates: Array) -> tuple[Points, Array | None]:
        """The points, and where there is none, (B,), if that can happen."""

    @abc.abstractmethod
    def decode(self, rows: Array) -> Array: ...

    def jacobian(self, points: Points) -> Operator:
        return linearised(self.field.ready(len(points.states)), self.sloped(points))[1]

    def sloped(self, points: Points) -> Array:
        """The states at which the neurons' slopes are read."""
        return points.states


class Curve(AbstractChart):
    """A traced curve, interpolated between nodes at evenly spaced coordinates."""

    nodes: Points
    first: Array
    spacing: Array
    readout: AbstractCoordinates | None  # without one, a state decodes to the nearest point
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
            return self.readout.decode(self.field.activity(rows))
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


def as_coordinates(name: str, value: Any, axes: int) -> tuple[Any, tuple[int, ...]]:
    """Coordinates as rows, (B, axes), and the shape of their batch."""
    value = as_floats(name, value)
    if axes > 1 and value.shape[-1:] != (axes,):
        raise InputError(f"On a torus, `{name}` must have shape (..., {axes}), not {value.shape}.")
    rows = (np.asarray(value) if is_concrete(value) else value).reshape(-1, axes)
    return rows, value.shape[:-1] if axes > 1 else value.shape
