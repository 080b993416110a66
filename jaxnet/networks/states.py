"""A network's states: checking them, telling their batch axes, and laying them out as rows."""

import functools
import math
import re
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.core.checks import as_floats
from jaxnet.core.errors import InputError
from jaxnet.networks.base import Network, as_network


class StateShapes(eqx.Module):
    """The form of one state. In a batch of them, each variable has more axes in front."""

    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def example(self) -> PyTree:
        dtype = jnp.result_type(float)
        return self.structure.unflatten(jax.ShapeDtypeStruct(s, dtype) for s in self.shapes)

    def batches(self, states: PyTree, name: str = "`states`") -> list[tuple[int, ...]]:
        """The batch axes of each variable."""
        parts, structure = jax.tree.flatten(states)
        given = [np.shape(part) for part in parts]
        pairs = list(zip(given, self.shapes, strict=False))
        batches = [whole[: len(whole) - len(own)] for whole, own in pairs]
        ends = tuple(whole[len(whole) - len(own) :] for whole, own in pairs)
        if (structure, ends) != (self.structure, self.shapes):
            wanted, given = self.structure.unflatten(self.shapes), structure.unflatten(given)
            wanted = re.sub(r"\((\d[\d, ]*?),?\)", r"(..., \1)", str(wanted))
            raise InputError(f"{name} must have shape {wanted}, not {given}.")
        return batches

    def batch(self, states: PyTree, name: str = "`states`") -> tuple[int, ...]:
        batches = self.batches(states, name)
        try:
            return np.broadcast_shapes(*batches) if batches[1:] else batches[0]
        except ValueError:
            raise InputError(f"A state's batch axes, {batches}, must broadcast together.") from None

    def by_trial(self, states: PyTree, batch: tuple[int, ...]) -> PyTree:
        """`states` broadcast to `batch`, which becomes one axis."""
        return self.structure.unflatten(
            jnp.broadcast_to(part, batch + shape).reshape(math.prod(batch), *shape)
            for part, shape in zip(jax.tree.leaves(states), self.shapes, strict=True)
        )

    def pack(self, states: PyTree, name: str = "`states`") -> Array:
        """States with any batch axes, as rows (B, size)."""
        parts = jax.tree.leaves(self.by_trial(states, self.batch(states, name)))
        return jnp.hstack([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts])

    def unpack(self, rows: Any) -> PyTree:
        """The states in `rows`, (..., size)."""
        edges = np.cumsum([0, *map(math.prod, self.shapes)])
        return self.structure.unflatten(
            rows[..., start:stop].reshape(rows.shape[:-1] + shape)
            for start, stop, shape in zip(edges, edges[1:], self.shapes, strict=False)
        )


_shapes = functools.lru_cache(StateShapes)  # making a module takes as long as a small run


def as_states(name: str, net: Network, states: PyTree) -> tuple[PyTree, StateShapes]:
    """`states` as arrays, checked to be a batch of the states of `net`, and the form of one."""
    example, convert = as_network(net).initial_state(), functools.partial(as_floats, name)
    if example is not None and jax.tree_util.all_leaves([example]):
        states = convert(states)  # it may be given as nested tuples
    else:
        states = jax.tree.map(convert, states, is_leaf=lambda node: isinstance(node, list))
    if example is None:
        _refuse_matrices(name, net, states)
    parts, structure = jax.tree.flatten(states if example is None else example)
    own = slice(-1 if example is None else 0, None)
    shapes = _shapes(structure, tuple(np.shape(part)[own] for part in parts))
    shapes.batches(states, f"`{name}`")
    return states, shapes


def _refuse_matrices(name: str, net: Network, states: PyTree) -> None:
    """A part with more axes than the others is read as a batch, unless it could be a matrix."""
    ranks = {part.ndim for part in jax.tree.leaves(states) if part.ndim}
    if len(ranks) < 2:
        return
    state = jax.tree.map(
        lambda part: jax.ShapeDtypeStruct(part.shape[min(ranks) - 1 :], part.dtype), states
    )
    try:
        change = jax.eval_shape(lambda state: net.vector_field(state, 0.0), state)
    except (TypeError, ValueError, LookupError):
        return
    if jax.tree.map(jnp.shape, change) == jax.tree.map(jnp.shape, state):
        raise InputError(
            f"The parts of `{name}` have shapes {jax.tree.map(jnp.shape, states)}, so one holds "
            "either a matrix or a batch of trials. For a matrix, subclass `jn.AbstractNetwork` and "
            "define `initial_state`. For a batch, give every part the same batch axes."
        )
