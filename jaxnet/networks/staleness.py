"""Noticing that a user's gain or module no longer does what it did when it was compiled.

`jit` knows a function by its identity, and a module by its class. It can't see that one of them
reads a global that has changed since, as is common in a notebook.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from jaxnet.core.tracing import behaviour, by_identity
from jaxnet.networks.gains import PlainGain
from jaxnet.networks.rate import RateNetwork

_LIBRARIES = ("jax", "jaxlib", "jaxnet", "equinox")
_MOST_REMEMBERED = 2048  # so that functions aren't kept alive for ever
_compiled_as: dict[Hashable, int] = {}


def drop_stale_programs(net: Any, states: PyTree, example_input: Callable[[], Any] = float) -> None:
    """Trace the user's code in `net` afresh. If it has changed, empty JAX's caches."""
    if not any(map(_is_users, jax.tree.leaves(net, is_leaf=_is_users))):
        return
    state = jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape[-1:], part.dtype), states)
    if type(net) is RateNetwork:  # a gain is quicker to trace than the whole field
        part, arguments = net.gain, (state,)
    else:
        part, arguments = net, (state, example_input())
    arrays, rest = eqx.partition(part, eqx.is_array)

    def call(arrays: Any, *arguments: Any) -> Any:
        whole = eqx.combine(arrays, rest)
        return (whole.vector_field if part is net else whole)(*arguments)

    leaves, structure = jax.tree.flatten((rest, jax.tree.map(_shape, (arrays, arguments))))
    # A structure's hash leaves out its static fields, so a gain's function is named as well.
    identity = id(getattr(part, "function", None)), structure, *map(by_identity, leaves)
    now = hash(behaviour(call, arrays, *arguments))
    if _compiled_as.setdefault(identity, now) != now or len(_compiled_as) > _MOST_REMEMBERED:
        jax.clear_caches()
        _compiled_as.clear()
        _compiled_as[identity] = now


def _is_users(node: Any) -> bool:
    node = node.function if isinstance(node, PlainGain) else node
    node = node.func if isinstance(node, functools.partial) else node
    if not (callable(node) or hasattr(node, "vector_field")):
        return False
    # A function that a library has only wrapped keeps the module of the user's own.
    return (getattr(node, "__module__", None) or "").partition(".")[0] not in _LIBRARIES


def _shape(value: Any) -> str:
    return f"{getattr(value, 'dtype', '')}{getattr(value, 'shape', '')}"
