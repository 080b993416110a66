"""Gains: the map from what the neurons receive, (N,), to their rates, (N,)."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_positive
from jaxnet.core.errors import InputError

Gain = Callable[[Array], Array]


class PlainGain(eqx.Module):
    """A function without parameters, held statically so that `jax.jit` takes its network."""

    function: Gain = eqx.field(static=True)

    def __call__(self, drive: Array) -> Array:
        return self.function(drive)


class DivisiveNormalisation(eqx.Module):
    """The gain of the Gaussian ring: `r = u^2 / (1 + inhibition * sum(u^2))`."""

    inhibition: Array

    def __init__(self, inhibition: ArrayLike) -> None:
        self.inhibition = as_positive("inhibition", inhibition)

    def __call__(self, drive: Array) -> Array:
        squared = jnp.square(drive)
        return squared * (1 / (1 + self.inhibition * squared.sum(axis=-1, keepdims=True)))


def as_gain(gain: Gain) -> Gain:
    if not callable(gain):
        raise InputError(f"`gain` must be a function, such as `jax.nn.relu`, not {gain!r:.60}.")
    return PlainGain(gain) if jax.tree_util.all_leaves([gain]) else gain
