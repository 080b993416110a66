"""Networks that move in steps, such as GRUs and LSTMs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxnet.core.errors import InputError
from jaxnet.core.functions import as_module
from jaxnet.networks import probing
from jaxnet.networks.base import AbstractNetwork


class Discrete(AbstractNetwork):
    """The map `state <- cell(input, state)`. Time counts its steps.

    `simulate` iterates it exactly, and reads the inputs at whole times. A fixed point is stable if
    all its multipliers, the eigenvalues of the map's Jacobian, are inside the unit circle.

    Args:
        cell: Such as `equinox.nn.GRUCell` or `LSTMCell`, or a function.

    >>> logistic = jn.Discrete(lambda input, x: 2.5 * x * (1 - x))
    >>> jn.simulate(logistic, [0.5], 2).states[:, 0].tolist()
    [0.5, 0.625, 0.5859375]
    """

    cell: Callable[[Any, PyTree], PyTree]

    def __init__(self, cell: Callable[[Any, PyTree], PyTree]) -> None:
        if not callable(cell):
            raise InputError(f"`cell` must be called as `cell(input, state)`, not be {cell!r:.60}.")
        self.cell = as_module(cell)

    @property
    def is_discrete(self) -> bool:
        return True

    def next_state(self, state: PyTree, input: Any = 0.0) -> PyTree:
        if isinstance(size := probing.attribute(self.cell, "input_size"), int):
            if jnp.shape(input) not in ((), (1,), (size,)):
                raise InputError(f"`input` must have shape (..., {size}), not {jnp.shape(input)}.")
            input = jnp.broadcast_to(input, size)
        following = self.cell(input, state)
        given, returned = (jax.tree.map(jnp.shape, tree) for tree in (state, following))
        if returned != given:
            raise InputError(f"`cell` must return the state's shape, {given}, not {returned}.")
        return following

    def vector_field(self, state: PyTree, input: Any = 0.0) -> PyTree:
        """The change in one step."""
        return jax.tree.map(jnp.subtract, self.next_state(state, input), state)

    def initial_state(self) -> PyTree | None:
        size = probing.attribute(self.cell, "hidden_size")
        return probing.guessed_state(self, size) if isinstance(size, int) else None
