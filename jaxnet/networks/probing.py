"""Looking inside a user's model, for what it has not declared. No other code does."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree


def is_network(node: Any) -> bool:
    return hasattr(node, "vector_field")


def attribute(model: Any, name: str) -> Any:
    return getattr(model, name, None)


def networks_inside(model: Any) -> list[Any]:
    def is_inner(node: Any) -> bool:
        return node is not model and is_network(node)

    return list(filter(is_inner, jax.tree.leaves(model, is_leaf=is_inner)))


def nested(model: Any) -> list[Any]:
    """`model`, the one network that it wraps, the one that that wraps, and so on."""
    inside = networks_inside(model)
    return [model, *(nested(inside[0]) if len(inside) == 1 else [])]


def declared(model: Any, name: str) -> Any:
    """An attribute of `model` or else of the network that it wraps, or None."""
    if (value := attribute(model, name)) is None and len(inside := networks_inside(model)) == 1:
        return declared(inside[0], name)
    return value


def with_methods(model: Any, part: Any, **methods: Callable[..., Any]) -> Any:
    """A passing copy of `model`, in which `part` has these methods in place of its own."""
    changed = copy.copy(part)
    vars(changed).update(methods)
    return jax.tree.map(lambda n: changed if n is part else n, model, is_leaf=lambda n: n is part)


def guessed_state(model: Any, size: int) -> PyTree | None:
    """Zeros in the form that `model.vector_field` returns, if its variables have `size` entries."""

    class AnyName:
        def __getitem__(self, _: Any) -> Any:
            return jnp.zeros(size)

        __getattr__ = __getitem__

        def __iter__(self) -> Any:
            raise TypeError

    def change(state: PyTree) -> PyTree:
        return model.vector_field(state, 0.0)

    def zeros(count: int) -> Any:
        return jnp.zeros(count * size)

    forms = [AnyName, *(lambda k=k: zeros(k) for k in range(1, 5))]
    for form in forms + [lambda k=k: k * (zeros(1),) for k in range(2, 5)]:
        with contextlib.suppress(Exception):  # a wrong form can fail in any way
            shapes = jax.eval_shape(lambda form=form: change(form()))
            if jax.eval_shape(change, shapes) == shapes:
                return jax.tree.map(lambda part: np.zeros(part.shape), shapes)
    return None
