"""The one rate model behind linear, ring, line and excitatory-inhibitory networks."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_floats, as_positive, check_choice, check_neurons, check_per_neuron
from jaxnet.core.errors import InputError
from jaxnet.networks.gains import Gain, as_gain
from jaxnet.numerics.rows import total
from jaxnet.weights.base import AbstractWeights
from jaxnet.weights.matrices import as_weights


class Steered(NamedTuple):
    """The input that a vector field receives when a `Velocity` is among the inputs."""

    current: ArrayLike
    velocity: Array  # one speed for each axis of the ring or torus


class RateNetwork(eqx.Module):
    """A network of N rate neurons, in one of two forms.

        "rate":     tau dr/dt = -r + gain(W r + bias + input)
        "voltage":  tau du/dt = -u + W gain(u) + bias + input

    Args:
        weights: A weight structure, an (N, N) array or a SciPy sparse matrix. `W[i, j]` is the
            weight from j to i.
        gain: Maps (N,) to (N,). A module's parameters can be trained; a function has none.
        bias: A scalar or (N,).
        tau: The time constant, a scalar or (N,). It sets the unit of time.
        form: `"rate"` or `"voltage"`.
        positions: Each neuron's preferred coordinate: (N,) on a ring, or one row for each map
            or axis.

    >>> net = jn.RateNetwork([[0.0, 2.0], [0.0, 0.0]], gain=jax.nn.relu, tau=0.5)
    >>> net.vector_field(jnp.array([0.0, 1.0])).tolist()
    [4.0, -2.0]
    """

    weights: AbstractWeights
    gain: Gain
    bias: Array
    tau: Array
    form: str = eqx.field(static=True)
    positions: Array | None

    def __init__(
        self,
        weights: Any,
        gain: Gain = jax.nn.sigmoid,
        bias: ArrayLike = 0.0,
        tau: ArrayLike = 1.0,
        form: Literal["rate", "voltage"] = "rate",
        positions: ArrayLike | None = None,
    ) -> None:
        self.weights = as_weights(weights)
        self.gain = as_gain(gain)
        self.bias = as_floats("bias", bias)
        self.tau = as_positive("tau", tau)
        self.form = form
        self.positions = None if positions is None else as_floats("positions", positions)

    def __check_init__(self) -> None:
        if self.weights.shape[0] != self.weights.shape[1]:
            raise InputError(f"A network's `weights` must be square, not {self.weights.shape}.")
        check_choice("form", self.form, ("rate", "voltage"))
        check_per_neuron("bias", self.bias, self.size)
        check_per_neuron("tau", self.tau, self.size)
        if self.positions is not None:
            check_neurons("positions", self.positions, self.size)

    @property
    def size(self) -> int:
        """The number of neurons."""
        return self.weights.shape[0]

    def vector_field(self, state: ArrayLike, input: ArrayLike | Steered = 0.0) -> Array:
        """d(state)/dt, for states of shape (..., N)."""
        state = jnp.asarray(state, float)
        rates = self.firing_rates(state, input)
        target = rates if self.form == "rate" else self._received(rates, input)
        change = (target - state) * (1 / self.tau)
        return change - self._steering(state, input) if isinstance(input, Steered) else change

    def firing_rates(self, state: ArrayLike, input: ArrayLike | Steered = 0.0) -> Array:
        """The output of the gain: `gain(W r + bias + input)`, or `gain(u)` in voltage form."""
        state = jnp.asarray(state, float)
        check_neurons("state", state, self.size)
        drive = self._received(state, input) if self.form == "rate" else state
        return self._gains(drive)

    def perturbed(self, weights: Any = None, bias: ArrayLike | None = None) -> "RateNetwork":
        """A new network with `weights` and `bias` added to this one's."""
        extra_bias = as_floats("bias", 0.0 if bias is None else bias)
        check_per_neuron("bias", extra_bias, self.size)
        new_weights = self.weights if weights is None else self.weights + weights
        new = new_weights, self.bias + extra_bias
        return eqx.tree_at(lambda net: (net.weights, net.bias), self, new)

    def _received(self, rates: Array, input: ArrayLike | Steered) -> Array:
        current = input.current if isinstance(input, Steered) else input
        if jnp.ndim(current) and jnp.shape(current)[-1] != 1:
            check_neurons("input", current, self.size)
        return self.weights.apply(rates) + self.bias + jnp.asarray(current)

    def _steering(self, state: Array, input: Steered) -> Array:
        """The velocity times the slope, along the ring, of what the state relaxes towards.

        In voltage form this is Zhang's kernel, `w - tau v dw/dx`. In rate form it is that kernel's
        first-order effect: whole, it smears the bump, which then falls behind when `v` changes.
        """
        sent = state if self.form == "rate" else self._gains(state)
        slopes = enumerate(self.weights.slopes())
        turn = total(input.velocity[..., axis, None] * slope.apply(sent) for axis, slope in slopes)
        if self.form == "voltage":
            return turn
        drive, turn = jnp.broadcast_arrays(self._received(state, input), turn)
        return jax.jvp(self._gains, (drive,), (turn,))[1]

    def _gains(self, drives: Array) -> Array:
        def gain(drive: Array) -> Array:
            rates = jnp.asarray(self.gain(drive))
            if rates.shape != drive.shape:
                raise InputError(f"`gain` must keep the shape {drive.shape}; got {rates.shape}.")
            return rates

        return jnp.vectorize(gain, signature="(n)->(n)")(drives)


def time_constants(net: Any) -> list[Any]:
    """A model's own `tau` or, if it has none, that of each network inside it."""

    def has_tau(node: Any) -> bool:
        return hasattr(node, "vector_field") and getattr(node, "tau", None) is not None

    return [node.tau for node in jax.tree.leaves(net, is_leaf=has_tau) if has_tau(node)]
