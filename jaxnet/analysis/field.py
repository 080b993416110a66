"""Any network as a vector field on rows of numbers, and its Jacobian."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import accurate_products, epsilon, in_float64
from jaxnet.networks.staleness import drop_stale_programs
from jaxnet.numerics.power import fastest_rate
from jaxnet.numerics.relaxation import relax
from jaxnet.numerics.rows import Operator
from jaxnet.simulation.system import as_states, flatten_batch
from jaxnet.weights.prepared import prepared


class FlatField(eqx.Module):
    """A network's vector field on rows, (B, size), each of which holds one whole state."""

    net: Any
    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def __call__(self, rows: Array, input: Any = 0.0) -> Array:
        def one(row: Array) -> Array:
            with accurate_products():
                change = self.net.vector_field(self.unpack(row), input)
            return self.pack(change, "what `vector_field` returns")[0].astype(row.dtype)

        return jax.vmap(one)(rows)

    def ready(self, trials: int) -> "FlatField":
        """The same field with its weights set up for a loop. Call it inside `jit`."""
        return self.of(prepared(self.net, trials))

    def of(self, net: Any) -> "FlatField":
        """The field of another network with the same states."""
        return FlatField(net, self.structure, self.shapes)

    def batch(self, states: PyTree) -> tuple[int, ...]:
        batches = [part.shape[:-1] for part in jax.tree.leaves(states)]
        try:
            return np.broadcast_shapes(*batches)
        except ValueError:
            raise InputError(f"A state's batch axes, {batches}, must broadcast together.") from None

    def pack(self, states: PyTree, name: str = "`states`") -> Array:
        """States with any batch axes, as rows."""
        parts, structure = jax.tree.flatten(states)
        shapes = tuple(jnp.shape(part)[-1:] for part in parts)
        if (structure, shapes) != (self.structure, self.shapes):
            wanted = jax.tree.unflatten(self.structure, self.shapes)
            given = jax.tree.map(jnp.shape, states)
            raise InputError(f"The shape of {name} must end in {wanted}, but is {given}.")
        batch = self.batch(states)
        return jnp.column_stack([flatten_batch(part, batch) for part in parts])

    def unpack(self, rows: Any) -> PyTree:
        """The states in `rows`, (..., size)."""
        edges = np.cumsum([0, *map(math.prod, self.shapes)])
        parts = [
            rows[..., start:stop].reshape(rows.shape[:-1] + shape)
            for start, stop, shape in zip(edges, edges[1:], self.shapes, strict=False)
        ]
        return jax.tree.unflatten(self.structure, parts)

    def linearised(self, rows: Array) -> tuple[Array, Operator, Operator]:
        """The velocity at each row, and products with the Jacobian there and with its transpose."""
        velocity, jacobian = jax.linearize(self, rows)
        transpose = jax.linear_transpose(jacobian, rows)
        return velocity, jacobian, lambda vectors: transpose(vectors)[0]

    def rate(self, rows: Array) -> Array:
        """Roughly the fastest rate of change near `rows`: the unit for tolerances."""
        rate = jax.lax.stop_gradient(fastest_rate(self, rows)[0])
        return jnp.where(rate > 0, rate, 1)


def flat_field(name: str, net: Any, states: PyTree) -> tuple[FlatField, PyTree]:
    """The field of `net` for states like `states`, and those states, checked."""
    states = as_states(name, net, states)
    drop_stale_programs(net, states)
    parts, structure = jax.tree.flatten(states)
    field = FlatField(net, structure, tuple(part.shape[-1:] for part in parts))
    if not math.prod(field.batch(states)) * field.size:
        raise InputError(f"`{name}` is empty: its shape is {jax.tree.map(jnp.shape, states)}.")
    return field, states


def require_dense(field: FlatField, remedy: str) -> None:
    require_memory(
        6 * field.size**2 * jnp.result_type(float).itemsize,
        f"The whole Jacobian of {field.size:,} variables",
        remedy,
    )


def host_jacobian(field: FlatField, row: Any) -> Any:
    """The Jacobian at one state, as a SciPy `LinearOperator` in float64."""
    from scipy.sparse import linalg  # slow to import

    with jax.enable_x64(True):
        field, row = in_float64((field, row))

    def product(columns: np.ndarray, transpose: bool = False) -> np.ndarray:
        with jax.enable_x64(True):
            vectors = jnp.asarray(columns.reshape(field.size, -1).T, float)
            images = np.array(jacobian_products(field, row, vectors, transpose))
        if not np.isfinite(images).all() and np.abs(columns).max() < 1e100:
            raise SolveError("The Jacobian is not finite at this state.")
        return images.T.reshape(columns.shape)

    operator: Any = linalg.LinearOperator
    transposed = partial(product, transpose=True)
    return operator(2 * (field.size,), product, transposed, product, float, transposed)


@eqx.filter_jit
def dense_jacobian(field: FlatField, row: Array) -> Array:
    """`J[i, j] = d velocity[i] / d row[j]` at one state, (size,)."""
    return jacobian_products(field, row, jnp.eye(field.size)).T


@eqx.filter_jit
def jacobian_products(field: FlatField, row: Array, vectors: Any, transpose: bool = False) -> Array:
    """`J v`, or `J^T v`, at one state, (size,), for each row `v` of `vectors`, (m, size)."""
    _, forward, backward = field.linearised(row[None])
    return jax.vmap(backward if transpose else forward)(vectors[:, None])[:, 0]


@eqx.filter_jit
def velocities(field: FlatField, rows: Any) -> Array:
    return field(rows)


@eqx.filter_jit
def rate_near(field: FlatField, rows: Any) -> Array:
    return field.rate(rows)


def marginal_rate(fastest: Any) -> Any:
    """The least gap that a search in the working precision can tell from zero."""
    return max(1e-6, 200 * epsilon()) * fastest


@eqx.filter_jit
def run_on(field: FlatField, rows: Array, steps: Array) -> Array:
    """Follow the dynamics for some steps, each about as long as the fastest time constant."""
    field = field.ready(len(rows))
    return relax(field, rows, field.rate(rows), 8 * epsilon(), steps)
