"""Noticing that a user's gain or module no longer does what it did when it was compiled.

`jit` knows a function by its identity, and a module by its class. It can't see that one of them
reads a global that has changed since, as is common in a notebook.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

from jaxnet.core.tracing import behaviour, by_identity

_LIBRARIES = ("jax", "jaxlib", "jaxnet", "equinox")
_MOST_REMEMBERED = 2048  # so that functions aren't kept alive for ever

_compiled_as: dict[Hashable, int] = {}


def drop_stale_programs(model: Any, call: Callable[..., Any], examples: Callable[[], Any]) -> None:
    """Trace `call(model, *examples())` afresh, and empty JAX's caches if it has changed."""
    if not (users := users_code(model)):
        return
    (arrays, rest), arguments = eqx.partition(model, eqx.is_array), examples()
    leaves, structure = jax.tree.flatten((rest, jax.tree.map(_shape, (arrays, arguments))))
    # A structure's hash leaves out its static fields, so a gain's function is named as well.
    functions = (id(getattr(node, "function", None)) for node in users)
    identity = structure, *functions, *map(by_identity, leaves)
    now = hash(
        behaviour(lambda own, *args: call(eqx.combine(own, rest), *args), arrays, *arguments)
    )
    if _compiled_as.setdefault(identity, now) != now or len(_compiled_as) > _MOST_REMEMBERED:
        jax.clear_caches()
        _compiled_as.clear()
        _compiled_as[identity] = now


def users_code(model: Any) -> list[Any]:
    """The functions and modules in `model` that come from no library."""
    return list(filter(_is_users, jax.tree.leaves(model, is_leaf=_is_users)))


def _is_users(node: Any) -> bool:
    node = node.func if isinstance(node, functools.partial) else node
    if isinstance(node, eqx.Module) and not callable(node):
        return _is_foreign(type(node))
    if not (callable(node) or hasattr(node, "vector_field")):
        return False
    # A function that a library has only wrapped keeps the module of the user's own.
    return _is_foreign(node) or _is_users(getattr(node, "function", None))


def _is_foreign(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").partition(".")[0] not in _LIBRARIES


def _shape(value: Any) -> str:
    return f"{getattr(value, 'dtype', '')}{getattr(value, 'shape', '')}"
