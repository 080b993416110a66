"""Tuning that leaves the synapses alone: a gain and a bias for each cell, and one velocity."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.networks.base import weights_of
from jaxnet.networks.gains import Gain
from jaxnet.networks.probing import nested
from jaxnet.networks.rate import RateNetwork
from jaxnet.weights.base import AbstractWeights


class CellGain(eqx.Module):
    """The gain `gain(scale * drive)`, with a scale for each neuron."""

    gain: Gain
    scale: Array

    def __call__(self, drive: Array) -> Array:
        return self.gain(self.scale * drive)


class Cells(eqx.Module):
    """A network, and the 2N + 1 numbers that adjust it.

    Gains and biases alone keep a symmetric network's energy, so they can't stop a bump that
    circulates. The velocity does: it adds `-velocity * dw/dx` to the ring's kernel `w`.
    """

    net: Any  # a `RateNetwork`, or a model that wraps one
    slopes: tuple[AbstractWeights, ...]
    log_scale: Array
    shift: Array
    velocity: Array

    def __init__(self, net: Any, slopes: tuple[AbstractWeights, ...]) -> None:
        self.net, self.slopes = net, slopes
        self.log_scale = self.shift = jnp.zeros(weights_of(net).shape[0])
        self.velocity = jnp.zeros(len(slopes))

    def trained(self) -> tuple[Array, Array, Array]:
        return self.log_scale, self.shift, self.velocity

    def network(self) -> Any:
        return eqx.tree_at(rate_network_in, self.net, replace_fn=self._adjusted)

    def _adjusted(self, net: RateNetwork) -> RateNetwork:
        weights, gain, scale = net.weights, net.gain, jnp.exp(self.log_scale)
        for axis, slope in enumerate(self.slopes):
            weights += slope * -self.velocity[axis]
        if isinstance(gain, CellGain):
            gain, scale = gain.gain, scale * gain.scale
        new = weights, CellGain(gain, scale), net.bias + self.shift
        return eqx.tree_at(lambda net: (net.weights, net.gain, net.bias), net, new)


def rate_network_in(model: Any) -> RateNetwork | None:
    """`model` or the network that it wraps, if one is a `RateNetwork`. `eqx.tree_at` takes it."""
    return next((net for net in nested(model) if isinstance(net, RateNetwork)), None)
