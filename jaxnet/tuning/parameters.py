"""Which of a model's numbers are trained, and how fast by default."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from jaxnet.core.errors import InputError
from jaxnet.weights.base import Dense
from jaxnet.weights.circulant import Circulant, Harmonics

_RATE = 0.01
# Fields trained only on request: positions define the coordinates, and a time constant the unit of
# time. A longer one lowers most losses by slowing everything down.
_KEPT = re.compile(r"(^|/)positions$|(^|[/_])taus?($|[/_\d])")


def annealed_adam(
    rates: Callable[[Any], Sequence[float]], steps: int, factor: float = 1.0
) -> optax.GradientTransformation:
    """Adam, falling along a cosine to zero. `rates` gives a rate for each array of a tree."""

    def scaled(updates: Any, _: Any) -> Any:
        arrays, structure = jax.tree.flatten(updates)
        return structure.unflatten(map(jnp.multiply, arrays, rates(updates)))

    # The gradient of a drift is far below the usual `eps`.
    adam = optax.adam(optax.cosine_decay_schedule(factor, steps), b2=0.99, eps=1e-16)
    return optax.chain(adam, optax.stateless(scaled))


def default_rates(trained: Any) -> list[float]:
    """A learning rate for each array. N synapses that move together move a drive N-fold."""

    def is_all_to_all(node: Any) -> bool:
        return isinstance(node, Dense | Circulant | Harmonics)

    return [
        min(_RATE, 0.5 / node.shape[1]) if is_all_to_all(node) else _RATE
        for node in jax.tree.leaves(trained, is_leaf=is_all_to_all)
        for _ in jax.tree.leaves(node)
    ]


@dataclasses.dataclass(frozen=True)
class _Slot:
    index: int


def trained_marks(model: Any, trainable: Callable[[Any], Any] | None) -> tuple[Any, Any]:
    """The model with its trained numbers as arrays, and a tree that is true at each of them."""
    named, structure = jax.tree.flatten_with_path(model)
    leaves = [leaf for _, leaf in named]
    if trainable is None:
        paths = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in named)
        chosen = {index for index, path in enumerate(paths) if not _KEPT.search(path)}
    else:
        chosen = _chosen(trainable, structure.unflatten(map(_Slot, range(len(leaves)))))
    marks = [
        index in chosen and (eqx.is_inexact_array(leaf) or isinstance(leaf, float))
        for index, leaf in enumerate(leaves)
    ]
    if not any(marks):
        raise InputError(
            "There is nothing to train: `trainable` must pick floating-point arrays of the model, "
            "not integers, functions or static fields."
        )
    leaves = [
        jnp.asarray(leaf, jnp.result_type(leaf)) if mark else leaf
        for leaf, mark in zip(leaves, marks, strict=True)
    ]
    return structure.unflatten(leaves), structure.unflatten(marks)


def _chosen(trainable: Callable[[Any], Any], slots: Any) -> set[int]:
    advice = (
        "`trainable` must pick stored fields of the model, as `lambda m: (m.weights, m.bias)` "
        "does, and compute nothing from them"
    )
    try:
        picked = jax.tree.leaves(trainable(slots))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{advice}. It raised {type(error).__name__}: {error}") from error
    if not all(isinstance(slot, _Slot) for slot in picked):
        raise InputError(f"{advice}. A static field can't be trained.")
    return {slot.index for slot in picked}
