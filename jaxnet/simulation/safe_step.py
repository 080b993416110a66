"""A fixed step that is safe for a noisy run, found from a rough run without the noise."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxnet.core.checks import fail_if
from jaxnet.core.tracing import without_gradient
from jaxnet.networks.base import as_network
from jaxnet.numerics.arnoldi import ritz_values
from jaxnet.numerics.rows import per_trial, probe_like
from jaxnet.simulation.adaptive import integrate_adaptively
from jaxnet.simulation.inputs import edges_of, functions_of, input_at
from jaxnet.simulation.switches import until_switch
from jaxnet.simulation.system import Problem, Status, assemble

_PILOT_TRIALS = 8
_MOST_EDGES = 16
_RITZ_VALUES = 12
_MOST_STEPS = 10**7
_GAUSS_POINTS = 0.5 - 12**-0.5, 0.5 + 12**-0.5


def safe_step(problem: Problem, duration: Any) -> Array:
    """A step at which Heun's method follows the network and its input to about 1%."""
    dt, resolved = _safe_step(*without_gradient((problem, duration)))
    return fail_if(
        dt,
        ~resolved,
        f"An input function varies too fast to follow in {_MOST_STEPS:,} steps. Give `dt`, or "
        "give the input as `Pulse` or `Sampled`.",
    )


@eqx.filter_jit
def _safe_step(problem: Problem, duration: Array) -> tuple[Array, Array]:
    # Whole steps between the default saves.
    steps = 100 * jnp.maximum(jnp.ceil(0.999 * duration / _for_network(problem, duration) / 100), 1)
    resolved = jnp.array(True)
    if functions_of(problem.inputs):
        steps, resolved = _for_inputs(problem, duration, steps)
    return duration / steps, resolved


def _for_network(problem: Problem, duration: Array) -> Array:
    """A tenth of `tau`, or less if a mode met on the way is fast or rings for long."""
    system, initial = assemble(problem._replace(observe=lambda state: state))
    shapes, chosen = problem.shapes, _evenly(np.arange(math.prod(system.batch)), _PILOT_TRIALS)
    system = dataclasses.replace(system, only_trials=jnp.asarray(chosen))
    initial = jax.tree.map(lambda part: part[chosen], initial)

    edges = jnp.concatenate([jnp.zeros(1), *map(jnp.ravel, edges_of(problem.inputs))])
    before_edges = jnp.clip(0.9999 * _evenly(edges, _MOST_EDGES), 0, duration)
    times = jnp.sort(
        jnp.append(duration * jnp.array([0.01, 0.1, 0.25, 0.5, 0.75, 1]), before_edges)
    )
    rough = {
        "solver": diffrax.Bosh3(),
        "tolerance": jnp.asarray(1e-3, duration.dtype),
        "adjoint": None,
    }
    path, _, status = integrate_adaptively(system, initial, duration, times, **rough)

    def step_at(save: Array, shake: Array) -> Array:
        def near(path: Array, start: Array, probe: Array) -> Array:
            # Shaking wakes neurons just below threshold, as the noise will.
            return (
                jnp.where(per_trial(status == Status.OK, start), path[:, save], start)
                + shake * probe
            )

        states: PyTree = jax.tree.map(near, path, initial, probe_like(initial))
        field = functools.partial(system.field, times[save], times[save])

        def jacobian(rows: Array) -> Array:
            images = shapes.pack(jax.jvp(field, (states,), (shapes.unpack(rows),))[1])
            return jnp.where(jnp.isfinite(images), images, 0)

        modes = ritz_values(jacobian, shapes.pack(states), _RITZ_VALUES)
        # Heun's error grows at the rate |mode|^3 dt^2 / 6, for as long as the mode lasts.
        speeds = jnp.abs(modes)
        fading = jnp.maximum(jnp.abs(modes.real), 1 / duration)
        return jnp.minimum(0.25 / speeds, 0.4 * jnp.sqrt(fading / speeds) / speeds).min()

    visits = jnp.repeat(jnp.arange(len(times)), 2), jnp.tile(jnp.array([0, 0.1]), len(times))
    steps = jax.lax.map(lambda visit: step_at(*visit), visits)
    return jnp.minimum(0.1 * system.shortest_tau, steps.min())


def _for_inputs(problem: Problem, duration: Array, steps: Array) -> tuple[Array, Array]:
    """Double `steps` until they resolve the input functions, and say whether they came to.

    A leaky integrator, as slow as the network's fastest mode, is given the input twice: as Heun's
    method reads it, at the ends of each step, and as read at the step's two Gauss points. No
    rhythm is in step with both.
    """
    memory, functions = 10 * duration / steps, functions_of(problem.inputs)

    def read(time: Array) -> Array:
        input = input_at(problem.inputs, time, -jnp.ones_like(time), as_network(problem.net))
        return ravel_pytree(input)[0]

    def too_few(steps: Array) -> Array:
        dt = duration / steps
        leak = dt / memory

        def advance(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            start, response, error, low, high, worst = carry
            early, late, end = (read((index + share) * dt) for share in (*_GAUSS_POINTS, 1))
            # The leak gives the later part of a step more weight.
            mean = early + (late - early) * (0.5 + leak * 48**-0.5)
            by_heun = start + (end - start) / (2 - leak)
            response += leak * (mean - response)
            error += leak * (by_heun - mean - error)
            low, high = jnp.minimum(low, response), jnp.maximum(high, response)
            unseen = leak * _unseen(read, functions, index * dt, dt, start, end)
            return end, response, error, low, high, jnp.maximum(worst, jnp.abs(error) + unseen)

        initial = read(jnp.zeros_like(dt))
        zeros = jnp.zeros_like(initial)
        # It starts both at rest and settled, since either start may add a swing of its own.
        starts = jnp.stack([zeros, initial])
        first = initial, starts, zeros, starts, starts, zeros
        *_, low, high, worst = jax.lax.fori_loop(0, steps.astype(int), advance, first)
        swing = (high - low).min(axis=0)
        return (worst > 0.01 * swing + 1e-5 * (jnp.abs(initial) + swing.max())).any()

    def doubled(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return 2 * carry[0], too_few(2 * carry[0])

    steps, failed = jax.lax.while_loop(
        lambda carry: carry[1] & (2 * carry[0] <= _MOST_STEPS), doubled, (steps, too_few(steps))
    )
    return steps, ~failed


def _unseen(
    read: Callable[[Array], Array], functions: list[Any], time: Array, dt: Array, *ends: Array
) -> Array:
    """How far an event within one step takes the input from its values at the step's `ends`."""
    first = time + jnp.minimum(until_switch(functions, time), dt)
    after = first * (1 + 4 * jnp.finfo(dt.dtype).eps)
    second = jnp.minimum(after + until_switch(functions, after), time + dt)
    seen = jnp.stack([read(first), read((first + second) / 2)])
    return jnp.abs(seen - jnp.clip(seen, jnp.minimum(*ends), jnp.maximum(*ends))).max(axis=0)


def _evenly(values: PyTree, most: int) -> PyTree:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)]
