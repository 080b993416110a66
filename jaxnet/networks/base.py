"""What simulation and analysis ask of a network."""

import abc
from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.core.errors import InputError
from jaxnet.core.staleness import drop_stale_programs
from jaxnet.networks import probing
from jaxnet.networks.coordinates import AbstractCoordinates, Angles
from jaxnet.numerics.rotation import HIGHEST_HARMONIC, Lattice, grid_positions, rotation_slopes
from jaxnet.numerics.rows import combine
from jaxnet.weights.base import AbstractWeights, as_weights, is_weights


class Network(Protocol):
    """An `AbstractNetwork`, or a plain module with this one method."""

    def vector_field(self, state: Any, input: Any = ..., /) -> Any: ...


class AbstractNetwork(eqx.Module):
    """A model that every simulation, analysis and tuning takes.

    A subclass defines `vector_field`. The other methods have defaults, which read the fields `tau`,
    `weights`, `positions` and `stiff_modes` if it has them, and else ask the network inside it.

    >>> class Leaky(jn.AbstractNetwork):
    ...     tau: jax.Array
    ...
    ...     def vector_field(self, state, input=0.0):
    ...         return (input - state) / self.tau
    >>> round(float(jn.simulate(Leaky(jnp.array(2.0)), jnp.ones(1), 2.0).final[0]), 4)
    0.3679
    """

    @abc.abstractmethod
    def vector_field(self, state: PyTree, input: Any = 0.0) -> PyTree:
        """d(state)/dt, for one trial."""

    def initial_state(self) -> PyTree | None:
        """One state, such as rest. It declares the variables' shapes, and bumps grow from it."""
        return None

    def output(self, state: PyTree) -> PyTree:
        """What a task reads from a state: by default, all of it."""
        return state

    def time_constants(self) -> list[PyTree]:
        """Its own `tau` or, if it has none, that of each network inside it."""
        if (tau := probing.attribute(self._model, "tau")) is not None:
            return [tau]
        inside = map(as_network, probing.networks_inside(self._model))
        return [tau for net in inside for tau in net.time_constants()]

    def firing_rates(self, state: PyTree, input: Any = 0.0) -> Array:
        """The rates, (N,). `Poisson` turns them into spikes wherever `vector_field` calls this."""
        return self._spiking(state, input, 0.0)[1]

    def activity(self, state: PyTree) -> Array:
        """The variable, (N,), that holds the bump, and from which coordinates are decoded."""
        if inside := self.inside(state):
            return inside[0].activity(inside[1])
        if len(variables := jax.tree.leaves(state)) > 1:
            raise InputError(self._must_define("activity(self, state)", "which variable to decode"))
        return variables[0]

    def coordinates(self) -> AbstractCoordinates | None:
        """What the activity stands for: `Angles` on a ring, a torus or maps, or a `Line`."""
        positions = probing.attribute(self._model, "positions")
        if positions is None and (chain := probing.nested(self._model))[1:]:
            return as_network(chain[1]).coordinates()
        if positions is None and self.lattice:
            positions = grid_positions(self.lattice, weights_of(self._model).shape[0]).squeeze()
        return None if positions is None else Angles(positions)

    @property
    def lattice(self) -> Lattice:
        """The shape of the ring or torus on which neurons are evenly spaced, in order; else ()."""
        weights = weights_of(self._model)
        return next(filter(None, weights.lattices()), ()) if is_weights(weights) else ()

    def steering(self, state: PyTree, input: Any, velocity: Array) -> PyTree:
        """What a `Velocity` adds to d(state)/dt. By default it carries every variable round."""

        def carried(part: Array) -> Array:
            if part.ndim != 1 or len(part) % np.prod(self.lattice):
                return jnp.zeros_like(part)
            return combine(velocity[:, None], rotation_slopes(part, self.lattice, HIGHEST_HARMONIC))

        return jax.tree.map(carried, state)

    # What follows serves jaxnet's own code, and a subclass can leave it alone.

    @property
    def is_vectorised(self) -> bool:
        """Whether `vector_field` takes a whole batch, and reads its weights by `apply` alone."""
        return False

    @property
    def is_discrete(self) -> bool:
        """Whether it is a map, whose `vector_field` is the change in one step."""
        inside = probing.networks_inside(self._model) if not self.is_vectorised else []
        return bool(inside) and all(as_network(net).is_discrete for net in inside)

    def next_state(self, state: PyTree, input: Any = 0.0) -> PyTree:
        return jax.tree.map(jnp.add, state, self.vector_field(state, input))

    @property
    def is_linear(self) -> bool:
        """Whether it is `tau dr/dt = -r + W r + bias + input`."""
        return False

    @property
    def leak(self) -> Any:
        """The rate at which each variable is known to decay without feedback."""
        return float(self.is_discrete)

    def stiffness(self) -> tuple[Array, Array] | None:
        """Its own `stiff_modes`, if it names any, and `1 / tau`."""
        modes = probing.attribute(self._model, "stiff_modes")
        return None if modes is None else (modes, 1 / (self.time_constants() or [1.0])[0])

    def inside(self, state: PyTree, input: Any = 0.0) -> tuple["AbstractNetwork", Any, Any] | None:
        """The one network that this one wraps, and the state and input that it is given."""
        model, *inner = probing.nested(self._model)
        calls = []

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(state: PyTree, input: Any = 0.0) -> Any:
                calls.append((as_network(inner[0]), state, input))
                return method(state, input)

            return call

        if inner:
            net = as_network(inner[0])
            methods = {"vector_field": net.vector_field, "firing_rates": net.firing_rates}
            watching = {name: watched(method) for name, method in methods.items()}
            probing.with_methods(model, inner[0], **watching).vector_field(state, input)
        return calls[0] if calls else None

    def spike_response(self, state: PyTree, input: Any) -> tuple[Array, Callable[[Array], PyTree]]:
        """The firing rates, and the linear map from extra spikes to d(state)/dt."""
        rates = self._spiking(state, input, 0.0)[1]
        response = jax.linearize(lambda more: self._spiking(state, input, more)[0], 0 * rates)[1]
        return rates, response

    def drop_stale_programs(self, examples: Callable[[], tuple[PyTree, Any]]) -> None:
        """Forget what was compiled if its code has changed. `examples` gives a state and input."""
        drop_stale_programs(self._model, lambda net, *given: net.vector_field(*given), examples)

    @property
    def _model(self) -> Any:
        return self

    def _spiking(self, state: PyTree, input: Any, more: Any) -> tuple[PyTree, Array]:
        """d(state)/dt with `more` added to the firing rates, and those rates."""
        calls, default = [], (None, AbstractNetwork.firing_rates)
        chain = probing.nested(self._model)
        sources = [m for m in chain if probing.attribute(type(m), "firing_rates") not in default]

        def firing_rates(*arguments: Any, **named: Any) -> Array:
            calls.append((id(arguments[0]), sources[0].firing_rates(*arguments, **named)))
            return calls[-1][1] + more

        if sources:
            spiking = probing.with_methods(self._model, sources[0], firing_rates=firing_rates)
            change = spiking.vector_field(state, input)
            if len(dict(calls)) == 1:
                return change, calls[0][1]
        method = "firing_rates(self, state, input)"
        raise InputError(
            f"{self._must_define(method, 'which rates spike')} `vector_field` must call it, "
            "for its one state."
        )

    def _must_define(self, method: str, what: str) -> str:
        name = type(self._model).__name__
        return f"{name} must say {what}: as a `jn.AbstractNetwork`, it can define `{method}`."


class _Adapter(AbstractNetwork):
    """A plain module, with every default."""

    module: Any

    def vector_field(self, state: PyTree, input: Any = 0.0) -> PyTree:
        return self.module.vector_field(state, input)

    @property
    def _model(self) -> Any:
        return self.module


def as_network(net: Any) -> AbstractNetwork:
    if isinstance(net, AbstractNetwork):
        return net
    if not probing.is_network(net):
        raise InputError(
            f"`net` must have a method `vector_field(state, input)`; {type(net).__name__} doesn't. "
            "Wrap weights in `RateNetwork` or `linear_network`; run a binary memory with `recall`."
        )
    return _Adapter(net)


def weights_of(model: Any) -> Any:
    """The `weights` of a model or of the network that it wraps, or None. `eqx.tree_at` takes it."""
    return probing.declared(model, "weights")


def angles_of(net: Network) -> Angles:
    """The network's own angles or, if it has none, those of neurons evenly spaced round a ring."""
    if coordinates := as_network(net).coordinates():
        return coordinates.as_angles()
    if (weights := weights_of(net)) is None:
        raise InputError(f"{type(net).__name__} needs a field `positions`: each neuron's angle.")
    return Angles(grid_positions(weights.shape[:1], weights.shape[0])[0])


def example_state(net: Network, size: int) -> PyTree:
    """The network's `initial_state` or else zeros, for variables of `size` neurons."""
    network = as_network(net)
    if (state := network.initial_state()) is None:
        state = probing.guessed_state(net, size)
    if state is None:
        raise InputError(network._must_define("initial_state(self)", "what its state is"))
    return state


def matrix_in(value: Any) -> AbstractWeights:
    """The weights of a network or a memory, or `value` itself if it is a matrix."""
    weights = (
        weights_of(value) if probing.is_network(value) else probing.attribute(value, "weights")
    )
    return as_weights(value if weights is None or is_weights(value) else weights)
