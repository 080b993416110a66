"""A fixed step that is safe for a noisy run, found from a rough run without the noise."""

import dataclasses
import functools
import math

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.dynamics.adaptive import integrate_adaptively
from jaxnet.dynamics.inputs import edges_of
from jaxnet.dynamics.stiffness import fastest_rate, probe_like
from jaxnet.dynamics.system import Problem, Status, assemble, per_trial
from jaxnet.dynamics.tracing import without_gradient

_PILOT_TRIALS = 8
_MOST_EDGES = 16


@eqx.filter_jit
def safe_step(problem: Problem, duration: Array) -> Array:
    """A tenth of `tau`, or a quarter of the fastest mode's time constant on the way, if less."""
    problem, duration = without_gradient((problem, duration))
    system, initial = assemble(problem._replace(observe=lambda state: state))
    chosen = _evenly(np.arange(math.prod(system.batch)), _PILOT_TRIALS)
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

    def rate_at(save: Array, shake: Array) -> Array:
        def near(path: Array, start: Array, probe: Array) -> Array:
            # Shaking wakes neurons just below threshold, as the noise will.
            return (
                jnp.where(per_trial(status == Status.OK, start), path[:, save], start)
                + shake * probe
            )

        states: PyTree = jax.tree.map(near, path, initial, probe_like(initial))
        return fastest_rate(functools.partial(system.field, times[save], times[save]), states)[0]

    visits = jnp.repeat(jnp.arange(len(times)), 2), jnp.tile(jnp.array([0, 0.1]), len(times))
    rate = jax.lax.map(lambda visit: rate_at(*visit), visits).max()
    longest = jnp.minimum(0.1 * system.shortest_tau, 0.25 / rate)
    # Whole steps between the default saves.
    return without_gradient(
        duration / (100 * jnp.maximum(jnp.ceil(0.999 * duration / longest / 100), 1))
    )


def _evenly(values: PyTree, most: int) -> PyTree:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int)]
