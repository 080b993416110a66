"""What a network's activity stands for: angles on a ring or torus, or a place on a line."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_count, as_entries, as_floats, check_neurons, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.numerics.rotation import Lattice, even_angles
from jaxnet.numerics.rows import divide, dot
from jaxnet.weights.products import project


class AbstractCoordinates(eqx.Module):
    """Coordinates are (B, axes), and activities (B, N)."""

    closed: ClassVar[bool]  # whether they have a period of 2 pi

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """(axes, N)."""

    @abc.abstractmethod
    def decode(self, activity: Array) -> Array: ...

    @abc.abstractmethod
    def gauges(self, activity: Array) -> Array:
        """The directions, (axes, B, N), in which each coordinate rises."""

    @abc.abstractmethod
    def starts(self) -> Array:
        """Some activities from which the network falls onto different parts of its manifold."""

    def of_map(self, map: int, lattice: Lattice) -> "AbstractCoordinates":
        """Those of one map, for a network that stores several."""
        return self

    def as_angles(self) -> "Angles":
        raise InputError("A line has no angle. An integrator's states are `net.tuning_curves(x)`.")


class Line(AbstractCoordinates):
    """A coordinate `decoder . activity`, such as an eye position.

    Attributes:
        decoder: (N,).
        samples: (K, N), a dozen or so activities along the line.
    """

    decoder: Array
    samples: Array
    closed: ClassVar[bool] = False

    def __init__(self, decoder: ArrayLike, samples: ArrayLike) -> None:
        self.decoder = as_entries("decoder", decoder, 1)
        self.samples = as_entries("samples", samples, 2)
        check_neurons("samples", self.samples, len(self.decoder))

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.decoder)

    def decode(self, activity: Array) -> Array:
        return dot(self.decoder, activity)

    def gauges(self, activity: Array) -> Array:
        return jnp.broadcast_to(self.decoder, (1, *activity.shape))

    def starts(self) -> Array:
        return self.samples


class Angles(AbstractCoordinates):
    """Coordinates that are the angles of population vectors.

    Attributes:
        positions: Each neuron's preferred angle: (N,), or one row for each map or axis of a torus.
        height: The peak of the crude bump from which a real one grows.
    """

    positions: Array
    height: float = eqx.field(static=True)
    closed: ClassVar[bool] = True

    def __init__(self, positions: ArrayLike, height: float = 1.0) -> None:
        self.positions, self.height = as_entries("positions", positions, 1, 2), height

    @property
    def shape(self) -> tuple[int, int]:
        return self.positions.size // self.positions.shape[-1], self.positions.shape[-1]

    def decode(self, activity: Array) -> Array:
        return _decode_angle(activity, self.positions.reshape(self.shape))

    def gauges(self, activity: Array) -> Array:
        # Each is as long as its population vector, so the map that is active outweighs the rest.
        cos, sin = self.waves(jnp.zeros((1, self.shape[0])))
        return dot(cos, activity) * sin - dot(sin, activity) * cos

    def starts(self) -> Array:
        axes = self.shape[0]
        grid = np.meshgrid(*axes * [even_angles(16 if axes == 1 else 6)])
        return self.crude_bumps(np.stack(grid, axis=-1).reshape(-1, axes))

    def of_map(self, map: int, lattice: Lattice) -> "Angles":
        known, (rows, size) = is_concrete(self.positions), self.shape
        if rows == 1 and map == 0:
            return self
        positions = (np.asarray(self.positions) if known else self.positions).reshape(rows, size)
        # Each map gives every neuron an angle of its own; along a torus's axis they repeat.
        is_torus = rows == 2 and (
            len(lattice) == 2 or (known and 2 * len(np.unique(positions[0])) < size)
        )
        maps = positions[None] if is_torus else positions[:, None]
        if as_count("map", map, minimum=0) >= len(maps):
            raise InputError(f"`map` must be below the number of maps, {len(maps)}, not {map}.")
        return Angles(maps[map], self.height)

    def as_angles(self) -> "Angles":
        return self

    def waves(self, angles: Any) -> tuple[Array, Array]:
        """The cosine and sine of each neuron's angle from `angles`, (axes, B, N)."""
        positions = self.positions.reshape(self.shape)[:, None]
        cos, sin = jnp.cos(positions), jnp.sin(positions)
        along, across = jnp.cos(angles).T[..., None], jnp.sin(angles).T[..., None]
        return cos * along + sin * across, sin * along - cos * across

    def crude_bumps(self, angles: Any) -> Array:
        return self.height * jnp.maximum(self.waves(angles)[0], 0).prod(axis=0)


def decode_angle(states: ArrayLike, positions: ArrayLike | None = None) -> Array:
    """The angle of the population vector, `arg sum_j states[j] exp(i positions[j])`.

    Args:
        states: (..., N).
        positions: Preferred angles, (N,) or one row for each map or axis, as in `net.positions`.
            By default they are evenly spaced from 0.

    Returns:
        Angles from -pi to pi, of shape (...) or (..., rows). `jnp.unwrap` joins them up in time.

    >>> round(float(jn.decode_angle(jnp.array([0.0, 1.0, 0.0, 0.0]))), 4)
    1.5708
    """
    return _decode_angle(*_as_population(states, positions))


def order_parameter(rates: ArrayLike, positions: ArrayLike | None = None) -> Array:
    """How much `rates` look like a bump: `|sum_j r_j exp(i positions[j])| / sum_j |r_j|`.

    It is 0 for even activity and 1 for one active neuron. Shapes are as in `decode_angle`, so the
    positions of several maps give one value for each.

    >>> round(float(jn.order_parameter(jn.bump(jn.ring(128), 0.0))), 3)
    0.884
    """
    return _order_parameter(*_as_population(rates, positions))


def _as_population(states: Any, positions: Any) -> tuple[Array, Array | None]:
    if not isinstance(states, jax.Array):
        states = as_floats("states", states)
    if states.ndim == 0:
        raise InputError("`states` must have shape (..., N), one value per neuron, not ().")
    if positions is not None:
        positions = as_floats("positions", positions)
        if positions.ndim not in (1, 2):
            raise InputError(f"`positions` must be (N,) or (rows, N), not {positions.shape}.")
        check_neurons("states", states, positions.shape[-1])
    return states, positions


def _population_vector(states: Array, positions: Array | None) -> tuple[Array, Array]:
    size = states.shape[-1]
    angles = jnp.arange(size) * (2 * np.pi / size) if positions is None else positions
    waves = jnp.stack([jnp.cos(angles), jnp.sin(angles)])
    vector = project(states, waves.reshape(-1, size)).reshape(states.shape[:-1] + waves.shape[:-1])
    x, y = jnp.moveaxis(vector, states.ndim - 1, 0)
    return x, y


@jax.jit
def _decode_angle(states: Array, positions: Array | None) -> Array:
    x, y = _population_vector(states, positions)
    return jnp.arctan2(y, x)


@jax.jit
def _order_parameter(rates: Array, positions: Array | None) -> Array:
    length = jnp.hypot(*_population_vector(rates, positions))
    per_map = positions is not None and positions.ndim == 2
    return divide(length, jnp.abs(rates).sum(axis=-1, keepdims=per_map))
