"""From an angle to a bump of activity, and back."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_count, as_floats, check_neurons, fail_if, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon
from jaxnet.networks.coordinates import grids_of, symmetric_grid
from jaxnet.networks.integrator import Integrator
from jaxnet.networks.rate import RateNetwork
from jaxnet.networks.staleness import drop_stale_programs
from jaxnet.numerics.deflation import dual, pinned, slow_directions
from jaxnet.numerics.relaxation import equilibrium, unrest
from jaxnet.numerics.rotation import Lattice, grid_positions, turned, turning
from jaxnet.numerics.rows import divide, dot, norm
from jaxnet.weights.prepared import prepared
from jaxnet.weights.products import project

# Following finer ripples of a travelling bump would take ever shorter steps.
HIGHEST_HARMONIC = 64

NO_BUMP = (
    "The network holds no bump at that angle: from a cue there, its activity died out, spread "
    "evenly, blew up or kept oscillating. Check its parameters, or watch a cue with `simulate`."
)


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


def bump(net: RateNetwork, angle: ArrayLike, *, map: int = 0) -> Array:
    """The settled state whose decoded angle is `angle`; in voltage form, the voltages.

    Where bumps drift or travel, as on a perturbed ring, it is the state as it passes that angle.

    Args:
        net: A ring, a torus or several maps. Without `positions`, neurons are evenly spaced.
        angle: Radians, (...), or (..., 2) on a torus.
        map: Which map, in a network that stores several.

    Returns:
        (..., N).

    >>> net = jn.ring(128)
    >>> states = jn.bump(net, jnp.array([0.0, 1.0]))
    >>> round(float(states.max()), 4), round(float(jn.decode_angle(states[1])), 4)
    (0.9754, 1.0)
    """
    layout = layout_of(net, map)
    angles, batch = as_coordinates("angle", angle, layout.axes)
    require_memory(
        (8 if layout.grid else 80) * len(angles) * net.size * angles.dtype.itemsize,
        f"Settling {len(angles):,} bumps of {net.size:,} neurons",
        "Ask for fewer angles at a time.",
    )
    drop_stale_programs(net, jax.ShapeDtypeStruct((net.size,), angles.dtype))
    states, failed = _bump(net, layout, angles, batch)
    return fail_if(states, failed, NO_BUMP)


class Layout(eqx.Module):
    """Where the neurons sit on one ring or torus."""

    positions: Array  # (axes, N)
    grid: Lattice | None = eqx.field(static=True)  # only if shifts along it are symmetries

    @property
    def axes(self) -> int:
        return len(self.positions)

    def decode(self, states: Array) -> Array:
        return _decode_angle(states, self.positions)

    def waves(self, angles: Array) -> tuple[Array, Array]:
        """The cosine and sine of each neuron's angle from `angles`, (axes, B, N)."""
        cos, sin = jnp.cos(self.positions)[:, None], jnp.sin(self.positions)[:, None]
        along, across = jnp.cos(angles).T[..., None], jnp.sin(angles).T[..., None]
        return cos * along + sin * across, sin * along - cos * across


def layout_of(net: Any, map: int = 0) -> Layout:
    if not isinstance(net, RateNetwork):
        raise InputError(
            f"Bumps are built in only for a `RateNetwork`, not for a {type(net).__name__}. "
            "`simulate` a cue to get one, and give `slow_manifold` such states as `starts`."
        )
    if isinstance(net, Integrator):
        raise InputError(
            "An integrator has no angle. Its states are `net.tuning_curves(position)`."
        )
    grid = next(filter(None, grids_of(net.weights)), (net.size,))
    even = grid_positions(grid, net.size)
    positions = even if net.positions is None else net.positions
    if known := is_concrete(positions):
        positions = np.asarray(positions)
    positions = positions.reshape(-1, net.size)
    # Each map gives every neuron an angle of its own; along a torus's axis they repeat.
    is_torus = len(positions) == 2 and (
        len(grid) == 2 or (known and 2 * len(np.unique(positions[0])) < net.size)
    )
    maps = positions[None] if is_torus else positions[:, None]
    if as_count("map", map, minimum=0) >= len(maps):
        raise InputError(f"`map` must be below the number of maps, {len(maps)}, not {map}.")
    positions = maps[map]
    in_order = positions.shape == even.shape and not (known and np.ptp(positions - even) > 1e-5)
    return Layout(as_floats("positions", positions), symmetric_grid(net) if in_order else None)


def as_coordinates(name: str, value: Any, axes: int) -> tuple[Any, tuple[int, ...]]:
    """Coordinates as rows, (B, axes), and the shape of their batch."""
    value = as_floats(name, value)
    if axes > 1 and value.shape[-1:] != (axes,):
        raise InputError(f"On a torus, `{name}` must have shape (..., {axes}), not {value.shape}.")
    rows = (np.asarray(value) if is_concrete(value) else value).reshape(-1, axes)
    return rows, value.shape[:-1] if axes > 1 else value.shape


def held_bumps(net: RateNetwork, layout: Layout, angles: Array) -> tuple[Array, Array, Array]:
    """The states (B, N) at `angles` (B, axes), rough tangents, and where there is no bump."""
    rate = 1 / net.tau.max()
    field = prepared(net, len(angles)).vector_field
    cosines, sines = layout.waves(angles)

    def hold(states: Array, tangents: Array, tolerance: float | Array) -> tuple[Array, Array]:
        gauges = dual(sines, tangents)

        def flow(states: Array) -> Array:
            return pinned(field(states), states, tangents, gauges, rate)

        states = equilibrium(flow, states, rate, tolerance)
        return states, unrest(flow(states), states, rate)

    def hold_and_aim(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        # The force that holds a drifting bump distorts it unless it acts along the manifold.
        states, error = hold(*carry, 4 * epsilon())
        jacobian = jax.linearize(field, states)[1]
        return (states, slow_directions(jacobian, carry[1], dual(sines, carry[1]), rate)), error

    if layout.grid:
        template, floor = _template(net, layout, layout.grid, rate)
        shifts = angles - lax.stop_gradient(layout.positions[:, 0])
        tangents = turned(turning(template, layout.grid, HIGHEST_HARMONIC), shifts, layout.grid)
        # On a smooth ring this takes no step. A kink or a coarse lattice leaves a little to settle.
        states = turned(template, shifts, layout.grid)
        states, error = hold(states, tangents, 16 * epsilon() + 2 * jnp.minimum(floor, 1e-4))
    else:
        cue = cue_states(net, layout, angles)
        (states, tangents), errors = lax.scan(hold_and_aim, (cue, sines * (cue > 0)), length=3)
        error = errors[-1]
    is_peaked = dot(cosines, states) > 1e-3 * jnp.abs(states).sum(axis=-1, keepdims=True)
    is_sizeable = (norm(states) > 1e-10) & (norm(states) < 1e15)
    found = is_peaked.all(axis=0) & is_sizeable & (error < 2000 * epsilon())
    return states, tangents, ~found[:, 0]


@eqx.filter_jit
def _bump(
    net: RateNetwork, layout: Layout, angles: Array, batch: tuple[int, ...]
) -> tuple[Array, Array]:
    states, _, failed = held_bumps(net, layout, angles)
    return states.reshape(*batch, net.size), failed


def _template(net: RateNetwork, layout: Layout, grid: Lattice, rate: Array) -> tuple[Array, Array]:
    """The bump centred on the first neuron, (1, N), and its unrest."""
    field = prepared(net).vector_field
    angles = lax.stop_gradient(layout.positions[:, :1].T)
    sines = layout.waves(angles)[1]

    def flow(state: Array) -> Array:
        # A bump that travels is at rest in the frame that turns with it.
        tangents = turning(state, grid, HIGHEST_HARMONIC)
        return pinned(field(state), state, tangents, dual(sines, tangents), rate)

    state = equilibrium(flow, cue_states(net, layout, angles), rate, 2 * epsilon())
    return state, lax.stop_gradient(unrest(flow(state), state, rate))


@eqx.filter_jit
def cue_states(net: RateNetwork, layout: Layout, angles: Any) -> Array:
    """Crude bumps at `angles`, (B, axes), from which the real ones grow."""
    cosines = layout.waves(angles)[0]
    # Voltages have no natural scale, and a cue that is too weak can fall silent.
    return jnp.maximum(cosines, 0).prod(axis=0) * (1 if net.form == "rate" else 100)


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
