"""Any network as a vector field on rows of numbers, and its Jacobian."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.core.errors import InputError
from jaxnet.core.precision import accurate_products, epsilon
from jaxnet.networks.base import Network, as_network, example_state
from jaxnet.networks.coordinates import AbstractCoordinates
from jaxnet.networks.states import StateShapes, as_states
from jaxnet.numerics.power import fastest_rate
from jaxnet.numerics.relaxation import relax
from jaxnet.numerics.rows import linearised
from jaxnet.weights.prepared import prepared

# A lattice of smooth neurons pins a bump by up to this share of the fastest rate, and that still
# counts as a continuum.
LATTICE_PINNING = 1e-6


class FlatField(StateShapes):
    """A network's vector field on rows, (B, size), each of which holds one whole state."""

    net: Any

    def __call__(self, rows: Array, input: Any = 0.0) -> Array:
        def one(row: Array) -> Array:
            with accurate_products():
                change = self.net.vector_field(self.unpack(row), input)
            return self.pack(change, "what `vector_field` returns")[0].astype(row.dtype)

        return jax.vmap(one)(rows)

    def ready(self, trials: int) -> "FlatField":
        """The same field with its weights set up for a loop. Call it inside `jit`."""
        return self.of(prepared(self.net, trials))

    def of(self, net: Network) -> "FlatField":
        """The field of another network with the same states."""
        return dataclasses.replace(self, net=net)

    def activity(self, rows: Array) -> Array:
        """The variable that coordinates are decoded from: (..., size) -> (..., N)."""
        activity = as_network(self.net).activity
        return jnp.vectorize(lambda row: activity(self.unpack(row)), signature="(n)->(m)")(rows)

    def lift(self, vectors: Array) -> Array:
        """Rows that hold `vectors`, (..., N), as their activity, and zero in all else."""
        transpose = jax.vjp(self.activity, jnp.zeros(self.size))[1]
        return jnp.vectorize(lambda vector: transpose(vector)[0], signature="(m)->(n)")(vectors)

    def with_activity(self, activity: Array) -> Array:
        """Rows that hold `activity`, (B, N), and the network's initial state in all else."""
        rest = self.pack(example_state(self.net, activity.shape[-1]))
        return rest + self.lift(activity - self.activity(rest))

    def coordinates(self) -> AbstractCoordinates | None:
        """The network's own, if it has some and says which variable they are decoded from."""
        if (coordinates := as_network(self.net).coordinates()) is None:
            return None
        try:
            activity = jax.eval_shape(lambda: self.activity(jnp.zeros(self.size)))
        except (InputError, jax.errors.UnexpectedTracerError):
            return None
        return coordinates if activity.shape == coordinates.shape[1:] else None

    def rate(self, rows: Array) -> Array:
        """Roughly the fastest rate of change near `rows`: the unit for tolerances."""
        rate = jax.lax.stop_gradient(fastest_rate(self, rows)[0])
        return jnp.where(rate > 0, rate, 1)


def flat_field(name: str, net: Network, states: PyTree) -> tuple[FlatField, PyTree]:
    """The field of `net` for states like `states`, and those states, checked."""
    states, shapes = as_states(name, net, states)
    as_network(net).drop_stale_programs(lambda: (shapes.example(), 0.0))
    if not math.prod(shapes.batch(states)) * shapes.size:
        raise InputError(f"`{name}` is empty: its shape is {jax.tree.map(jnp.shape, states)}.")
    return FlatField(shapes.structure, shapes.shapes, net), states


@eqx.filter_jit
def dense_jacobian(field: FlatField, row: Array) -> Array:
    """`J[i, j] = d velocity[i] / d row[j]` at one state, (size,)."""
    return jacobian_products(field, row, jnp.eye(field.size)).T


@eqx.filter_jit
def jacobian_products(field: FlatField, row: Array, vectors: Any, transpose: bool = False) -> Array:
    """`J v`, or `J^T v`, at one state, (size,), for each row `v` of `vectors`, (m, size)."""
    _, forward, backward = linearised(field, row[None])
    return jax.vmap(backward if transpose else forward)(vectors[:, None])[:, 0]


@eqx.filter_jit
def velocities(field: FlatField, rows: Any) -> Array:
    return field(rows)


@eqx.filter_jit
def rate_near(field: FlatField, rows: Any) -> Array:
    return field.rate(rows)


def marginal_rate(fastest: Any) -> Any:
    """The least gap that a search in the working precision can tell from zero."""
    return max(LATTICE_PINNING, 200 * epsilon()) * fastest


@eqx.filter_jit
def run_on(field: FlatField, rows: Array, steps: Array) -> Array:
    """Follow the dynamics for some steps, each about as long as the fastest time constant."""
    field = field.ready(len(rows))
    return relax(field, rows, field.rate(rows), 8 * epsilon(), steps)


def own_field(net: Network, size: int) -> FlatField:
    """The field of `net` for its own form of state, with variables of `size` neurons."""
    parts, structure = jax.tree.flatten(example_state(net, size))
    field = FlatField(structure, tuple(map(np.shape, parts)), net)
    as_network(net).drop_stale_programs(lambda: (field.example(), 0.0))
    return field
