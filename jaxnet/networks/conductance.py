"""Neurons coupled by conductances, the model that rate networks simplify."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import (
    as_floats,
    as_positive,
    check_neurons,
    check_per_neuron,
    readable,
    refuse_if,
)
from jaxnet.core.errors import InputError
from jaxnet.networks.base import AbstractNetwork
from jaxnet.networks.gains import Gain, as_gain
from jaxnet.weights.base import AbstractWeights, Dense, Sparse, as_weights
from jaxnet.weights.circulant import Circulant
from jaxnet.weights.matrices import Diagonal


class ConductanceState(NamedTuple):
    """Each neuron's voltage, and how far open the synapses that it makes are: (..., N) each."""

    voltage: Any
    synapses: Any


class Leak(eqx.Module):
    """The passive membrane, `F(V) = rest - V`. `rest` is a scalar or (N,)."""

    rest: Array

    def __init__(self, rest: ArrayLike = -65.0) -> None:
        self.rest = as_floats("rest", rest)

    def __call__(self, voltage: Array) -> Array:
        check_per_neuron("rest", self.rest, len(voltage))
        return self.rest - voltage


class ConductanceNetwork(AbstractNetwork):
    """N neurons whose synapses pull the voltage towards a reversal potential.

        tau dV_i/dt = F(V_i) - sum over j of  A_ij g_j (V_i - E_j)  + bias + input
        synaptic_tau dg_j/dt = -g_j + sigmoid((V_j - threshold) / width)

    Its state is a `ConductanceState`. The defaults are in millivolts and milliseconds, with
    conductances in units of the leak's. For noise in the voltage alone, give `simulate`
    `noise=jn.ConductanceState(s, 0)`.

    Args:
        weights: The conductances A, from j to i, in any weight structure. None may be negative.
        reversal: E, for each presynaptic neuron: about 0 if it excites, and -80 if it inhibits.
        neuron: F, from (N,) to (N,); by default `Leak(rest=-65)`. A module can be trained.
        bias: A constant current.
        tau: The membrane's time constant.
        synaptic_tau: The synapses' time constant.
        threshold: The voltage at which a neuron's synapses are half open.
        width: The range of voltage over which they open. All numbers are scalars or (N,).

    >>> net = jn.ConductanceNetwork([[0, 0], [1, 0]], reversal=0.0, bias=np.array([100, 0]))
    >>> run = jn.simulate(net, net.state(-65.0), 200)
    >>> run.final.voltage.round(2).tolist()  # the second is halfway from rest to reversal
    [35.0, -32.5]
    """

    weights: AbstractWeights
    reversal: Array
    neuron: Gain
    bias: Array
    membrane_tau: Array
    synaptic_tau: Array
    threshold: Array
    width: Array
    driving_voltage: Array | None

    def __init__(
        self,
        weights: Any,
        reversal: ArrayLike,
        neuron: Gain | None = None,
        *,
        bias: ArrayLike = 0.0,
        tau: ArrayLike = 10.0,
        synaptic_tau: ArrayLike = 5.0,
        threshold: ArrayLike = -50.0,
        width: ArrayLike = 5.0,
    ) -> None:
        if neuron is not None and not callable(neuron):
            raise InputError(f"`neuron` must be a function of the voltages, not {neuron!r:.60}.")
        self.weights = _as_conductances(weights)
        self.reversal = self._per_neuron("reversal", as_floats, reversal)
        self.neuron = Leak() if neuron is None else as_gain(neuron)
        self.bias = self._per_neuron("bias", as_floats, bias)
        self.membrane_tau = self._per_neuron("tau", as_positive, tau)
        self.synaptic_tau = self._per_neuron("synaptic_tau", as_positive, synaptic_tau)
        self.threshold = self._per_neuron("threshold", as_floats, threshold)
        self.width = self._per_neuron("width", as_positive, width)
        self.driving_voltage = None

    @property
    def size(self) -> int:
        """The number of neurons."""
        return self.weights.shape[0]

    @property
    def tau(self) -> ConductanceState:
        """The time constant of each part of the state."""
        return ConductanceState(self.membrane_tau, self.synaptic_tau)

    def state(self, voltage: ArrayLike) -> ConductanceState:
        """The state at `voltage`, a scalar or (..., N), with the synapses settled."""
        voltage = as_floats("voltage", voltage)
        voltage = voltage if voltage.ndim else jnp.full(self.size, voltage)
        check_neurons("voltage", voltage, self.size)
        return ConductanceState(voltage, self._opening(voltage))

    def firing_rates(self, state: ConductanceState, input: ArrayLike = 0.0) -> Array:
        """What the synapses relax towards, from 0 to 1: (..., N)."""
        return self._opening(self._checked(state).voltage)

    def conductance(self, state: ConductanceState) -> Array:
        """The summed synaptic conductance of each neuron, `A g`: (..., N)."""
        return self.weights.apply(self._checked(state).synapses)

    def current_based(self, voltage: ArrayLike) -> "ConductanceNetwork":
        """The network with its driving forces frozen at `voltage`, so that synapses add currents.

        Its weights are `W_ij = A_ij (E_j - voltage)`. With a leak, it has the fixed points of a
        voltage-form `RateNetwork`.
        """
        frozen = self._per_neuron("voltage", as_floats, voltage)
        return eqx.tree_at(
            lambda net: net.driving_voltage, self, frozen, is_leaf=lambda x: x is None
        )

    def vector_field(self, state: ConductanceState, input: ArrayLike = 0.0) -> ConductanceState:
        """d(state)/dt. `input` is a current."""
        voltage, synapses = self._checked(state)
        if jnp.ndim(input) and jnp.shape(input)[-1] != 1:
            check_neurons("input", input, self.size)
        # Stacked, both sums take one pass over the weights.
        conductance, pull = self.weights.apply(jnp.stack([synapses, synapses * self.reversal]))
        driving = voltage if self.driving_voltage is None else self.driving_voltage
        own = jnp.vectorize(self._own_current, signature="(n)->(n)")(voltage)
        current = own + pull - conductance * driving + self.bias + input
        opening = self.firing_rates(state) - synapses
        return ConductanceState(current / self.membrane_tau, opening / self.synaptic_tau)

    def _opening(self, voltage: Array) -> Array:
        return jax.nn.sigmoid((voltage - self.threshold) / self.width)

    def _own_current(self, voltage: Array) -> Array:
        current = self.neuron(voltage)
        if jnp.shape(current) != voltage.shape:
            raise InputError(
                f"`neuron` must keep the shape {voltage.shape}; got {jnp.shape(current)}."
            )
        return current

    def _per_neuron(self, name: str, convert: Any, value: ArrayLike) -> Array:
        array = convert(name, value)
        check_per_neuron(name, array, self.size)
        return array

    def _checked(self, state: ConductanceState) -> ConductanceState:
        if not isinstance(state, ConductanceState):
            raise InputError(
                "A `ConductanceNetwork`'s state has voltages and synapses: make one with "
                "`net.state(voltage)` or `jn.ConductanceState(voltage, synapses)`."
            )
        for name, part in state._asdict().items():
            check_neurons(name, part, self.size)
        return ConductanceState._make(jnp.asarray(part, float) for part in state)


def _as_conductances(weights: Any) -> AbstractWeights:
    weights = as_weights(weights)
    if weights.shape[0] != weights.shape[1]:
        raise InputError(f"A network's `weights` must be square, not {weights.shape}.")
    # The factors of other structures may be negative where no entry is.
    if not isinstance(weights, Dense | Sparse | Diagonal | Circulant):
        return weights
    entries = readable(jax.tree.leaves(weights)[0])
    return refuse_if(
        weights,
        entries < 0,
        "Conductances can't be negative. Give their magnitudes, and make a neuron inhibitory by a "
        "low `reversal`",
        lambda: f"; one of the `weights` is {entries.min():g}",
    )
