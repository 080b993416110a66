"""Noise, as a linear map applied to independent draws of unit variance."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxnet.core.checks import as_positive, check_per_neuron, readable, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.networks.base import AbstractNetwork
from jaxnet.numerics.rows import Flow

_SMALL_MEAN = 12
_UNCLEAR_TAU = "Noise is divided by `tau`. Give the module its own, one for each variable"


class AbstractNoise(eqx.Module):
    """`d(state) = vector_field dt + spread(dB)`, for one trial."""

    @abc.abstractmethod
    def spread(self, net: AbstractNetwork, state: PyTree, input: Any = 0.0) -> tuple[Flow, PyTree]:
        """The linear map from unit white noise to d(state)/dt, and arrays like that noise."""

    def draw(
        self, key: PRNGKeyArray, net: AbstractNetwork, state: PyTree, input: Any, dt: Array
    ) -> PyTree:
        """The noise of one step, with mean zero and variance one."""
        sources, structure = jax.tree.flatten(self.spread(net, state, input)[1])
        keys = jax.random.split(key, len(sources)) if sources[1:] else [key]
        draws = (jax.random.normal(k, s.shape, s.dtype) for k, s in zip(keys, sources, strict=True))
        return structure.unflatten(draws)


class Additive(AbstractNoise):
    """`tau d(state) = (...) dt + strength dB`."""

    strength: PyTree

    def spread(self, net: AbstractNetwork, state: PyTree, input: Any = 0.0) -> tuple[Flow, PyTree]:
        def scale(variable: Array, strength: Array, tau: Array) -> Array:
            if strength.shape != variable.shape:
                check_per_neuron("noise", strength, variable.size)
            if jnp.shape(tau) not in ((), (1,), variable.shape):
                raise InputError(
                    f"{_UNCLEAR_TAU}: its shape {jnp.shape(tau)} doesn't fit them all."
                )
            return strength / tau

        tau = _noise_tau(net)
        try:
            strengths, taus = (jax.tree.broadcast(part, state) for part in (self.strength, tau))
        except ValueError:
            raise InputError(
                "`noise` must be a number, (N,), or a pytree like the state."
            ) from None
        scales = jax.tree.map(scale, state, strengths, taus)
        return lambda white: jax.tree.map(jnp.multiply, scales, white), state


class Poisson(AbstractNoise):
    """Spiking noise: a neuron whose gain gives `phi` fires `rate * phi` spikes per unit time.

    Each spike counts `1 / rate`, so the mean is the noiseless network's. Gradients treat the
    standardised spike counts as fixed.
    """

    rate: Array

    def __init__(self, rate: ArrayLike) -> None:
        self.rate = as_positive("rate", rate)

    def spread(self, net: AbstractNetwork, state: PyTree, input: Any = 0.0) -> tuple[Flow, PyTree]:
        rates, response = net.spike_response(state, input)
        deviation = _root(self._intensity(rates)) / self.rate
        return lambda white: response(deviation * white), rates

    def draw(
        self, key: PRNGKeyArray, net: AbstractNetwork, state: PyTree, input: Any, dt: Array
    ) -> PyTree:
        expected = jax.lax.stop_gradient(self._intensity(net.firing_rates(state, input)) * dt)
        surplus = spike_counts(key, expected) - expected
        return jnp.where(expected > 0, surplus / jnp.sqrt(expected), 0)

    def _intensity(self, rates: Array) -> Array:
        check_per_neuron("rate", self.rate, len(rates))
        # A negative rate has no spikes to draw; NaN makes the run fail loudly.
        return self.rate * jnp.where(rates < 0, jnp.nan, rates)


def _noise_tau(net: AbstractNetwork) -> PyTree:
    """The time constant that scales the noise. Networks inside one module must agree on it."""
    tau, *others = net.time_constants() or [1.0]
    for other in others:
        differ = jnp.shape(other) != jnp.shape(tau) or readable(other) != readable(tau)
        tau = refuse_if(tau, differ, f"{_UNCLEAR_TAU}: the networks inside it differ in theirs")
    return tau


def as_noise(noise: Any) -> AbstractNoise:
    if isinstance(noise, AbstractNoise):
        return noise
    return Additive(
        jax.tree.map(
            lambda strength: as_positive("noise", strength, or_zero=True),
            noise,
            is_leaf=lambda node: isinstance(node, list),
        )
    )


def spike_counts(key: PRNGKeyArray, mean: Array) -> Array:
    """Poisson counts from one uniform number each, where `jax.random.poisson` loops over many.

    Above a mean of 12, cumulative probabilities are right to 5e-5.
    """
    eps = jnp.finfo(mean.dtype).eps
    uniform = jax.random.uniform(key, mean.shape, mean.dtype, minval=eps / 2)

    count, chance = jnp.zeros_like(mean), jnp.exp(-mean)
    left = uniform - chance
    for spikes in range(1, 3 * _SMALL_MEAN + 1):
        chance *= mean * (1 / spikes)
        # Rounding can leave the chances short of one, so the tail is cut where they vanish.
        count += (left > 0) & (chance > eps / 16)
        left -= chance

    # For large means, the quantile's series in the normal one takes over.
    normal, root = 2**0.5 * jax.lax.erf_inv(2 * uniform - 1), jnp.sqrt(mean)
    square = normal**2
    series = (
        (2 + square) / 6
        - normal * (2 + square) / (72 * root)
        + (3 * square**2 + 7 * square - 16) / (810 * mean)
    )
    return jnp.where(
        mean <= _SMALL_MEAN, count, jnp.maximum(jnp.floor(mean + root * normal + series), 0)
    )


def _root(value: Array) -> Array:
    """A square root whose gradient is finite at zero."""
    silent = value == 0
    return jnp.where(silent, 0, jnp.sqrt(jnp.where(silent, 1, value)))
