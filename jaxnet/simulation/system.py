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

from jaxnet.core.errors import InputError
from jaxnet.core.precision import accurate_products
from jaxnet.networks.base import AbstractNetwork, Network, as_network
from jaxnet.networks.states import StateShapes
from jaxnet.numerics.rows import peaks
from jaxnet.simulation.inputs import Drive, input_at
from jaxnet.simulation.noise import AbstractNoise
from jaxnet.simulation.schedule import Clock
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

    net: Network
    initial: PyTree
    shapes: StateShapes
    inputs: Any
    noise: AbstractNoise | None
    key: PRNGKeyArray | None
    observe: Callable[[PyTree], PyTree]

    def drive_shapes(self) -> Drive:
        zero, net = np.zeros((), jnp.result_type(float)), as_network(self.net)
        return jax.eval_shape(lambda time: input_at(self.inputs, time, time, net), zero)

    def examples(self) -> tuple[PyTree, PyTree]:
        """The shapes of what one trial's `vector_field` receives."""
        return self.shapes.example(), jax.tree.map(
            lambda part: jax.ShapeDtypeStruct(part.shape[-1:], part.dtype),
            self.drive_shapes().current,
        )


@dataclasses.dataclass(frozen=True)
class System:
    """Lives inside `jit`. States have one leading axis, of trials."""

    net: AbstractNetwork
    inputs: Any
    noise: AbstractNoise | None
    key: PRNGKeyArray | None
    observe: Callable[[PyTree], PyTree]
    batch: tuple[int, ...]
    only_trials: Array | None = None  # where the states are some of the batch

    def field(self, time: Array, held: Array, states: PyTree) -> PyTree:
        if self.net.is_vectorised:  # which sparse weights are faster for
            return self._checked_field(states, self._input(time, held))
        return self._each_trial(self._checked_field, time, held, states)

    def next_states(self, time: Array, states: PyTree) -> PyTree:
        """One step of a map."""
        with accurate_products():
            following = self._each_trial(
                lambda state, drive: self.net.next_state(state, drive.current), time, time, states
            )
        return jax.tree.map(lambda part, like: jnp.asarray(part, like.dtype), following, states)

    def random_force(self, clock: Clock, states: PyTree, draw: int) -> PyTree:
        """One of the independent draws of a step's noise, as an addition to d(state)/dt."""
        noise, key = self.noise, self.key
        assert noise is not None and key is not None

        def force(state: PyTree, drive: Drive, trial: Array) -> PyTree:
            own_key = functools.reduce(jax.random.fold_in, (draw, clock.step, trial), key)
            unit = noise.draw(own_key, self.net, state, drive.current, clock.dt)
            white = jax.tree.map(lambda part: part * jax.lax.rsqrt(clock.dt), unit)
            return noise.spread(self.net, state, drive.current)[0](white)

        trials = jnp.arange(math.prod(self.batch)) if self.only_trials is None else self.only_trials
        return self._each_trial(force, clock.time, clock.held, states, trials)

    def record(self, states: PyTree) -> PyTree:
        return jax.vmap(self.observe)(states)

    @property
    def shortest_tau(self) -> Array:
        taus = jax.tree.leaves(self.net.time_constants()) or [jnp.inf]
        return functools.reduce(jnp.minimum, map(jnp.min, taus))

    def _each_trial(
        self, function: Callable[..., Any], time: Array, held: Array, states: PyTree, *extras: Array
    ) -> PyTree:
        input = self._input(time, held)
        axes = jax.tree.map(lambda part: 0 if part.ndim > 1 else None, input)
        return jax.vmap(function, (0, axes, *[0] * len(extras)))(states, input, *extras)

    def _input(self, time: Array, held: Array) -> Drive:
        """The input, with a leading axis of trials on each part that differs between them."""

        def flattened(part: Array) -> Array:
            part = jnp.broadcast_to(part, self.batch + part.shape[-1:]).reshape(-1, part.shape[-1])
            return part if self.only_trials is None else part[self.only_trials]

        input = input_at(self.inputs, time, held, self.net)
        return jax.tree.map(lambda part: flattened(part) if part.ndim > 1 else part, input)

    def _checked_field(self, state: PyTree, drive: Drive) -> PyTree:
        with accurate_products():
            change = self.net.vector_field(state, drive.current)
        given, returned = (jax.tree.map(jnp.shape, tree) for tree in (state, change))
        if returned != given:
            raise InputError(
                f"`vector_field` must return the state's shape, {given}, not {returned}."
            )
        if drive.velocity is not None:
            change = jax.tree.map(jnp.add, change, self.net.steering(state, *drive))
        return jax.tree.map(lambda part, like: jnp.asarray(part, like.dtype), change, state)


def assemble(problem: Problem) -> tuple[System, PyTree]:
    """The system, and its initial states with all batch axes broadcast and flattened."""
    net, initial, shapes, inputs, noise, key, observe = problem
    state_batches = shapes.batches(initial)
    input_batches = [part.shape[:-1] for part in jax.tree.leaves(problem.drive_shapes())]
    try:
        batch = np.broadcast_shapes(*state_batches, *input_batches)
    except ValueError:
        raise InputError(
            f"The batch axes of `initial`, {state_batches}, and of `inputs`, {input_batches}, "
            "must broadcast together."
        ) from None
    if not math.prod(batch):
        raise InputError(f"There are no trials to run: the batch has shape {batch}.")
    net = as_network(prepared(net, math.prod(batch)))
    return System(net, inputs, noise, key, observe, batch), shapes.by_trial(initial, batch)


def blown_up(states: PyTree) -> Array:
    return jnp.stack([peaks(part) for part in jax.tree.leaves(states)]).max(axis=0) > BLOW_UP
