"""Tuning that leaves the synapses alone: a gain and a bias for each cell, and one velocity."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.networks.gains import Gain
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

    net: RateNetwork
    slopes: tuple[AbstractWeights, ...]
    log_scale: Array
    shift: Array
    velocity: Array

    def __init__(self, net: RateNetwork, slopes: tuple[AbstractWeights, ...]) -> None:
        self.net, self.slopes = net, slopes
        self.log_scale = self.shift = jnp.zeros(net.size)
        self.velocity = jnp.zeros(len(slopes))

    def trained(self) -> tuple[Array, Array, Array]:
        return self.log_scale, self.shift, self.velocity

    def network(self) -> RateNetwork:
        weights, gain, scale = self.net.weights, self.net.gain, jnp.exp(self.log_scale)
        for axis, slope in enumerate(self.slopes):
            weights += slope * -self.velocity[axis]
        if isinstance(gain, CellGain):
            gain, scale = gain.gain, scale * gain.scale
        new = weights, CellGain(gain, scale), self.net.bias + self.shift
        return eqx.tree_at(lambda net: (net.weights, net.gain, net.bias), self.net, new)
