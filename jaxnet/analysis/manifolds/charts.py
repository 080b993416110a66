"""The ways of getting from coordinates, (B, axes), to points of a manifold, (B, n), and back."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField
from jaxnet.analysis.manifolds.readouts import Readout
from jaxnet.core.checks import as_floats, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.precision import epsilon, full_precision
from jaxnet.numerics.deflation import dual
from jaxnet.numerics.interpolation import interpolate_grid
from jaxnet.numerics.rotation import wrapped
from jaxnet.numerics.rows import Operator, dot, linearised, norm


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

    def theory_holds(self, coordinates: Array) -> Array:
        """Whether the manifold is slow enough at each point for first-order theory."""
        return jnp.ones(len(coordinates), bool)

    def jacobian(self, points: Points) -> Operator:
        return linearised(self.field.ready(len(points.states)), self.sloped(points))[1]

    def sloped(self, points: Points) -> Array:
        """The states at which the neurons' slopes are read."""
        return points.states


class Axis(NamedTuple):
    """Evenly spaced values of one coordinate."""

    first: float
    spacing: float
    size: int
    closed: bool
    period: float  # zero if it has none. An arc of a ring has one, but is not closed.

    @property
    def coordinates(self) -> np.ndarray:
        return self.first + self.spacing * np.arange(self.size)


class Interpolated(AbstractChart):
    """A curve or surface that was found from starts, between nodes on an even grid."""

    nodes: Points
    holds: Array  # whether first-order theory does, at each node
    first: Array
    spacing: Array
    readout: Readout | None  # without one, a state decodes to the nearest point
    shape: tuple[int, ...] = eqx.field(static=True)
    closed: tuple[bool, ...] = eqx.field(static=True)
    periods: tuple[float, ...] = eqx.field(static=True)
    failure: ClassVar[str] = (
        "A coordinate lies beyond the ends of the manifold, "
        "`manifold.coordinates[0]` and `manifold.coordinates[-1]`."
    )

    def points(self, coordinates: Array) -> tuple[Points, Array | None]:
        places = self._places(coordinates)

        def between(values: Array) -> Array:
            return interpolate_grid(values.reshape(*self.shape, -1), places, self.closed)

        tangents, left = map(jax.vmap(between), (self.nodes.tangents, self.nodes.left))
        states, flow = between(self.nodes.states), between(self.nodes.flow)
        beyond = (places < -1e-3) | (places > np.array(self.shape) - 1 + 1e-3)
        beyond = None if all(self.closed) else (beyond & ~np.array(self.closed)).any(axis=1)
        return Points(states, tangents, dual(left, tangents), flow), beyond

    def theory_holds(self, coordinates: Array) -> Array:
        nearest = jnp.round(self._places(coordinates)).astype(int) % np.array(self.shape)
        return self.holds.reshape(self.shape)[tuple(nearest.T)]

    def decode(self, rows: Array) -> Array:
        if self.readout is not None:
            return self._in_range(self.readout(self.field, rows))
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
            return coordinates if self.closed[0] else jnp.clip(coordinates, self.first, last), None

        start = self.first + nearest[:, None] * self.spacing
        return self._in_range(lax.scan(slide, start, length=5)[0])

    def _in_range(self, coordinates: Array) -> Array:
        offsets = coordinates - (self.first + self.spacing * (jnp.array(self.shape) - 1) / 2)
        return coordinates - (offsets - wrapped(offsets, np.array(self.periods)))

    def _places(self, coordinates: Array) -> Array:
        return (self._in_range(coordinates) - self.first) / self.spacing


def interpolated(
    field: FlatField, nodes: Points, holds: Any, axes: Sequence[Axis], readout: Readout | None
) -> Interpolated:
    first, spacing, shape, closed, periods = zip(*axes, strict=True)
    first, spacing = (np.asarray(values, nodes.states.dtype) for values in (first, spacing))
    arrays: tuple[Points, Array, Array, Array] = jax.device_put((nodes, holds, first, spacing))
    return Interpolated(field, *arrays, readout, shape, closed, tuple(map(float, periods)))


def grid_of(axes: Sequence[Axis]) -> np.ndarray:
    """Every node's coordinates, (K, axes)."""
    grids = np.meshgrid(*(axis.coordinates for axis in axes), indexing="ij")
    return np.stack(grids, axis=-1).reshape(-1, len(axes))


def as_coordinates(name: str, value: Any, axes: int) -> tuple[Any, tuple[int, ...]]:
    """Coordinates as rows, (B, axes), and the shape of their batch."""
    value = as_floats(name, value)
    if axes > 1 and value.shape[-1:] != (axes,):
        raise InputError(
            f"On a torus or surface, `{name}` must have shape (..., {axes}), not {value.shape}."
        )
    rows = (np.asarray(value) if is_concrete(value) else value).reshape(-1, axes)
    return rows, value.shape[:-1] if axes > 1 else value.shape


@jax.jit
def rounding_floor(points: Points, rate: Any) -> Array:
    """The flow that rounding of the velocity can fake."""
    return max(4 * epsilon(), 1e-11) * rate * jnp.max(norm(points.left) * norm(points.states))
