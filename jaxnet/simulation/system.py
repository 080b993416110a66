"""A network, its inputs and its noise, as one differential equation for a batch of trials."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxnet.core.checks import as_floats, check_neurons
from jaxnet.core.errors import InputError
from jaxnet.core.precision import accurate_products
from jaxnet.networks.rate import RateNetwork, time_constants
from jaxnet.numerics.rows import peaks
from jaxnet.simulation.inputs import input_at
from jaxnet.simulation.noise import AbstractNoise
from jaxnet.simulation.schedule import Clock
from jaxnet.weights.base import is_weights
from jaxnet.weights.prepared import prepared

# Beyond this a state has blown up, in either precision: its square is near float32's limit.
BLOW_UP = 1e18


class Status(enum.IntEnum):
    """How a trial ended."""

    OK = 0
    BLEW_UP = 1
    STEP_TOO_LARGE = 2
    TOO_STIFF = 3


class Problem(NamedTuple):
    """What to simulate, checked and ready to pass into `jit`."""

    net: Any
    initial: PyTree
    inputs: Any
    noise: AbstractNoise | None
    key: PRNGKeyArray | None
    observe: Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class System:
    """Lives inside `jit`. States have one leading axis, of trials."""

    net: Any
    inputs: Any
    noise: AbstractNoise | None
    key: PRNGKeyArray | None
    observe: Callable[[PyTree], PyTree]
    batch: tuple[int, ...]
    only_trials: Array | None = None  # where the states are some of the batch

    def field(self, time: Array, held: Array, states: PyTree) -> PyTree:
        if (
            type(self.net) is RateNetwork
        ):  # takes a batch whole, which sparse weights are faster for
            return self._checked_field(states, self._input(time, held))
        return self._each_trial(self._checked_field, time, held, states)

    def random_force(self, clock: Clock, states: PyTree, draw: int) -> PyTree:
        """One of the independent draws of a step's noise, as an addition to d(state)/dt."""
        noise, key = self.noise, self.key
        assert noise is not None and key is not None

        def force(state: PyTree, input: Any, trial: Array) -> PyTree:
            own_key = functools.reduce(jax.random.fold_in, (draw, clock.step, trial), key)
            unit = noise.draw(own_key, self.net, state, input, clock.dt)
            white = jax.tree.map(lambda part: part * jax.lax.rsqrt(clock.dt), unit)
            return noise.spread(self.net, state, input)(white)

        trials = jnp.arange(math.prod(self.batch)) if self.only_trials is None else self.only_trials
        return self._each_trial(force, clock.time, clock.held, states, trials)

    def record(self, states: PyTree) -> PyTree:
        return jax.vmap(self.observe)(states)

    @property
    def shortest_tau(self) -> Array:
        taus = jax.tree.leaves(time_constants(self.net)) or [jnp.inf]
        return functools.reduce(jnp.minimum, map(jnp.min, taus))

    def _each_trial(
        self, function: Callable[..., Any], time: Array, held: Array, states: PyTree, *extras: Array
    ) -> PyTree:
        input = self._input(time, held)
        axes = jax.tree.map(lambda part: 0 if part.ndim > 1 else None, input)
        return jax.vmap(function, (0, axes, *[0] * len(extras)))(states, input, *extras)

    def _input(self, time: Array, held: Array) -> PyTree:
        """The input, with a leading axis of trials on each part that differs between them."""

        def flattened(part: Array) -> Array:
            part = flatten_batch(part, self.batch)
            return part if self.only_trials is None else part[self.only_trials]

        input = input_at(self.inputs, time, held, ring_axes(self.net))
        return jax.tree.map(lambda part: flattened(part) if part.ndim > 1 else part, input)

    def _checked_field(self, state: PyTree, input: Any) -> PyTree:
        with accurate_products():
            change = self.net.vector_field(state, input)
        given, returned = (jax.tree.map(jnp.shape, tree) for tree in (state, change))
        if returned != given:
            raise InputError(
                f"`vector_field` must return the state's shape, {given}, not {returned}."
            )
        return jax.tree.map(lambda part, like: jnp.asarray(part, like.dtype), change, state)


def assemble(problem: Problem) -> tuple[System, PyTree]:
    """The system, and its initial states with all batch axes broadcast and flattened."""
    net, initial, inputs, noise, key, observe = problem
    input = _input_shapes(problem)
    state_batches, input_batches = (
        [part.shape[:-1] for part in jax.tree.leaves(tree)] for tree in (initial, input)
    )
    try:
        batch = np.broadcast_shapes(*state_batches, *input_batches)
    except ValueError:
        raise InputError(
            f"The batch axes of `initial`, {state_batches}, and of `inputs`, {input_batches}, "
            "must broadcast together."
        ) from None
    if not math.prod(batch):
        raise InputError(f"There are no trials to run: the batch has shape {batch}.")
    system = System(prepared(net, math.prod(batch)), inputs, noise, key, observe, batch)
    return system, jax.tree.map(lambda part: flatten_batch(part, batch), initial)


def as_states(name: str, net: Any, states: PyTree) -> PyTree:
    """Check that `net` has dynamics, and that `states` could be a batch of its states."""
    if not hasattr(net, "vector_field"):
        raise InputError(
            f"`net` must have a method `vector_field(state, input)`; {type(net).__name__} doesn't. "
            "Wrap weights in `RateNetwork`; run a binary memory with `recall`."
        )
    if isinstance(net, RateNetwork):
        states = as_floats(name, states)
        check_neurons(name, states, net.size)
        return states
    convert = functools.partial(as_floats, name)
    states = jax.tree.map(convert, states, is_leaf=lambda node: isinstance(node, list))
    _refuse_matrices(name, net, states)
    return states


def one_input(problem: Problem) -> PyTree:
    """The shapes of what one trial's `vector_field` receives."""
    return jax.tree.map(
        lambda part: jax.ShapeDtypeStruct(part.shape[-1:], part.dtype), _input_shapes(problem)
    )


def _input_shapes(problem: Problem) -> PyTree:
    zero = np.zeros((), jnp.result_type(float))
    return jax.eval_shape(lambda t: input_at(problem.inputs, t, t, ring_axes(problem.net)), zero)


def _refuse_matrices(name: str, net: Any, states: PyTree) -> None:
    """A part with more axes than the others is read as a batch, unless it could be a matrix."""
    ranks = {part.ndim for part in jax.tree.leaves(states) if part.ndim}
    if len(ranks) < 2:
        return
    shapes = jax.tree.map(lambda part: part.shape[min(ranks) - 1 :], states)
    state = jax.tree.map(
        lambda part, shape: jax.ShapeDtypeStruct(shape, part.dtype), states, shapes
    )
    try:
        change = jax.eval_shape(lambda state: net.vector_field(state, 0.0), state)
    except (TypeError, ValueError, LookupError):
        return
    if jax.tree.map(jnp.shape, change) == shapes:
        raise InputError(
            f"The parts of `{name}` have shapes {jax.tree.map(jnp.shape, states)}, so one holds "
            "either a matrix or a batch of trials. For a matrix, flatten it to one axis, and "
            "reshape it inside `vector_field`. For a batch, give every part the same batch axes."
        )


def flatten_batch(array: Array, batch: tuple[int, ...]) -> Array:
    neurons = array.shape[-1:]
    return jnp.broadcast_to(array, batch + neurons).reshape(math.prod(batch), *neurons)


def ring_axes(net: Any) -> int:
    weights: Any = getattr(net, "weights", None)
    return len(weights.slopes()) if is_weights(weights) else 0


def blown_up(states: PyTree) -> Array:
    return jnp.stack([peaks(part) for part in jax.tree.leaves(states)]).max(axis=0) > BLOW_UP
