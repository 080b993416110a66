"""A network under a constant input, which is how every analysis takes `input=`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxnet.core.checks import as_floats
from jaxnet.core.errors import InputError
from jaxnet.networks.base import AbstractNetwork, Network, as_network


class Driven(AbstractNetwork):
    """`net` with `input` added to whatever it receives."""

    net: Any
    input: PyTree

    def vector_field(self, state: PyTree, input: Any = 0.0) -> PyTree:
        return self.net.vector_field(state, self._total(input))

    def next_state(self, state: PyTree, input: Any = 0.0) -> PyTree:
        return as_network(self.net).next_state(state, self._total(input))

    def initial_state(self) -> PyTree | None:
        return as_network(self.net).initial_state()

    def activity(self, state: PyTree) -> Array:
        return as_network(self.net).activity(state)

    @property
    def leak(self) -> Any:
        return as_network(self.net).leak

    def stiffness(self) -> tuple[Array, Array] | None:
        return as_network(self.net).stiffness()

    def _total(self, input: Any) -> PyTree:
        return jax.tree.map(jnp.add, self.input, jax.tree.broadcast(input, self.input))


def driven(net: Network, input: Any) -> Any:
    """`net` itself if `input` is None."""
    as_network(net)
    return net if input is None else Driven(net, as_constant(input))


def as_constant(input: Any) -> PyTree:
    convert = functools.partial(as_floats, "input")
    input = jax.tree.map(convert, input, is_leaf=lambda node: isinstance(node, list))
    if any(part.ndim > 1 for part in jax.tree.leaves(input)):
        shapes = jax.tree.map(jnp.shape, input)
        raise InputError(f"`input` must be one constant input, not a batch of shape {shapes}.")
    return input


def undriven(net: Any) -> tuple[Any, Any]:
    """The network and the input that `driven` was given."""
    return (net.net, net.input) if isinstance(net, Driven) else (net, None)
