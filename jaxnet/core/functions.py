"""A user's function, inside a pytree."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax


class PlainFunction(eqx.Module):
    """A function without parameters, held statically so that `jax.jit` takes its model."""

    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def as_module(function: Callable[..., Any]) -> Callable[..., Any]:
    return PlainFunction(function) if jax.tree_util.all_leaves([function]) else function
