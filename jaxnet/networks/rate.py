"""The one rate model behind linear, ring, line and excitatory-inhibitory networks."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.added_fields import ADDED
from jaxnet.core.checks import as_floats, as_positive, check_choice, check_neurons, check_per_neuron
from jaxnet.core.errors import InputError
from jaxnet.core.precision import matmul
from jaxnet.core.staleness import drop_stale_programs, users_code
from jaxnet.networks.base import AbstractNetwork
from jaxnet.networks.coordinates import AbstractCoordinates
from jaxnet.networks.gains import Gain, PlainGain, as_gain
from jaxnet.numerics.rows import total
from jaxnet.weights.base import AbstractWeights, as_weights


class RateNetwork(AbstractNetwork):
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
        input_weights: (N, K). With them an input is (..., K), and they carry it to the neurons.
        readout: (M, N), the weights from the rates to `output`.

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
    input_weights: Array | None = eqx.field(default=None, kw_only=True, metadata=ADDED)
    readout: Array | None = eqx.field(default=None, kw_only=True, metadata=ADDED)

    def __init__(
        self,
        weights: Any,
        gain: Gain = jax.nn.sigmoid,
        bias: ArrayLike = 0.0,
        tau: ArrayLike = 1.0,
        form: Literal["rate", "voltage"] = "rate",
        positions: ArrayLike | None = None,
        *,
        input_weights: ArrayLike | None = None,
        readout: ArrayLike | None = None,
    ) -> None:
        self.weights = as_weights(weights)
        self.gain = as_gain(gain)
        self.bias = as_floats("bias", bias)
        self.tau = as_positive("tau", tau)
        self.form = form
        self.positions = None if positions is None else as_floats("positions", positions)
        if input_weights is not None:
            input_weights = _as_matrix("input_weights", input_weights, (self.size, "K"))
        if readout is not None:
            readout = _as_matrix("readout", readout, ("M", self.size))
        self.input_weights, self.readout = input_weights, readout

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

    def vector_field(self, state: ArrayLike, input: ArrayLike = 0.0) -> Array:
        """d(state)/dt, for states of shape (..., N)."""
        state = jnp.asarray(state, float)
        rates = self.firing_rates(state, input)
        target = rates if self.form == "rate" else self._received(rates, input)
        return (target - state) * (1 / self.tau)

    def firing_rates(self, state: ArrayLike, input: ArrayLike = 0.0) -> Array:
        """The output of the gain: `gain(W r + bias + input)`, or `gain(u)` in voltage form."""
        state = jnp.asarray(state, float)
        check_neurons("state", state, self.size)
        drive = self._received(state, input) if self.form == "rate" else state
        return self._gains(drive)

    def output(self, state: ArrayLike) -> Array:
        """`readout @ rates`, (..., M): of the state, or in voltage form of its gain."""
        state = jnp.asarray(state, float)
        check_neurons("state", state, self.size)
        if self.readout is None:
            return state
        return matmul(state if self.form == "rate" else self._gains(state), self.readout.T)

    def perturbed(self, weights: Any = None, bias: ArrayLike | None = None) -> "RateNetwork":
        """A new network with `weights` and `bias` added to this one's."""
        extra_bias = as_floats("bias", 0.0 if bias is None else bias)
        check_per_neuron("bias", extra_bias, self.size)
        new_weights = self.weights if weights is None else self.weights + weights
        new = new_weights, self.bias + extra_bias
        return eqx.tree_at(lambda net: (net.weights, net.bias), self, new)

    def initial_state(self) -> Any:
        return np.zeros(self.size)

    def coordinates(self) -> AbstractCoordinates | None:
        angles = super().coordinates()
        # Voltages have no natural scale, and a cue that is too weak can fall silent.
        return dataclasses.replace(angles, height=100) if angles and self.form != "rate" else angles

    def steering(self, state: Array, input: ArrayLike, velocity: Array) -> Array:
        """Minus the velocity times the slope, along the ring, of what the state relaxes towards.

        In voltage form this is Zhang's kernel, `w - tau v dw/dx`. In rate form it is that kernel's
        first-order effect: whole, it smears the bump, which then falls behind when `v` changes.
        """
        sent = state if self.form == "rate" else self._gains(state)
        slopes = enumerate(self.weights.slopes())
        turn = -total(velocity[..., axis, None] * slope.apply(sent) for axis, slope in slopes)
        if self.form == "voltage":
            return turn
        drive, turn = jnp.broadcast_arrays(self._received(state, input), turn)
        return jax.jvp(self._gains, (drive,), (turn,))[1]

    @property
    def is_vectorised(self) -> bool:
        methods = type(self).vector_field, type(self).firing_rates
        return methods == (RateNetwork.vector_field, RateNetwork.firing_rates)

    @property
    def is_linear(self) -> bool:
        if not self.is_vectorised or self.gain == PlainGain(jax.nn.identity):
            return self.is_vectorised
        drive = jax.ShapeDtypeStruct((self.size,), jnp.result_type(float))
        gain = jax.make_jaxpr(lambda drive: self.gain(drive))(drive).jaxpr
        return gain.outvars == gain.invars

    @property
    def leak(self) -> Any:
        return 1 / np.asarray(self.tau, float)

    def drop_stale_programs(self, examples: Callable[[], tuple[Any, Any]]) -> None:
        if not self.is_vectorised or users_code(self.weights):
            return super().drop_stale_programs(examples)
        # A gain is quicker to trace than the whole field.
        drive = jax.ShapeDtypeStruct((self.size,), jnp.result_type(float))
        drop_stale_programs(self.gain, lambda gain, drive: gain(drive), lambda: [drive])

    def currents(self, input: ArrayLike) -> Array:
        """What `input` gives each neuron, through the `input_weights` if there are any."""
        input, weights = jnp.asarray(input), self.input_weights
        channels = self.size if weights is None else weights.shape[1]
        if input.shape[-1:] not in ((), (1,), (channels,)):
            each = "neuron" if weights is None else "column of `input_weights`"
            raise InputError(
                f"`input` must have shape (..., {channels}), one for each {each}, "
                f"not {input.shape}."
            )
        if weights is None:
            return input
        return matmul(jnp.broadcast_to(input, (*input.shape[:-1], channels)), weights.T)

    def _received(self, rates: Array, input: ArrayLike) -> Array:
        return self.weights.apply(rates) + self.bias + self.currents(input)

    def _gains(self, drives: Array) -> Array:
        def gain(drive: Array) -> Array:
            rates = jnp.asarray(self.gain(drive))
            if rates.shape != drive.shape:
                raise InputError(f"`gain` must keep the shape {drive.shape}; got {rates.shape}.")
            return rates

        return jnp.vectorize(gain, signature="(n)->(n)")(drives)


def _as_matrix(name: str, value: Any, shape: tuple[int | str, int | str]) -> Array:
    matrix = as_floats(name, value)
    sizes = zip(matrix.shape, shape, strict=False)
    if matrix.ndim != 2 or any(
        isinstance(wanted, int) and size != wanted for size, wanted in sizes
    ):
        raise InputError(f"`{name}` must have shape ({shape[0]}, {shape[1]}), not {matrix.shape}.")
    return matrix
