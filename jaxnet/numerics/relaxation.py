"""Following a flow until it comes to rest. States are (B, n)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxnet.core.precision import epsilon
from jaxnet.numerics.gmres import solve
from jaxnet.numerics.rows import Flow, divide, norm


def relative_residual(velocity: Array, states: Array, rate: Array | float) -> Array:
    """How far states are from rest, relative to their size, (B, 1)."""
    return divide(norm(velocity), rate * norm(states))


def equilibrium(flow: Flow, states: Array, rate: Array, tolerance: float | Array) -> Array:
    """Where `flow` comes to rest, differentiated implicitly. Check its residual afterwards."""
    return lax.custom_root(
        flow,
        lax.stop_gradient(states),
        lambda flow, states: relax(flow, states, *lax.stop_gradient((rate, tolerance))),
        solve,
    )


class _Relaxing(NamedTuple):
    states: Array
    velocity: Array
    dt: Array
    lowest: Array
    stalled: Array
    steps: Array


def relax(
    flow: Flow, states: Array, rate: Array, tolerance: float | Array, steps: int | Array = 5000
) -> Array:
    """Follow `flow` until its relative residual is below `tolerance`, or rounding stops its fall.

    An error-controlled solver hovers at its tolerance and never arrives. Here each step is as
    long as the velocity takes to change, so the approach goes on at any distance from rest.
    """
    vanished = epsilon() ** 2 * norm(states)

    def moving(now: _Relaxing) -> Array:
        error = relative_residual(now.velocity, now.states, rate)
        at_floor = (now.stalled > 8) & (error < 1000 * epsilon())
        return (error > tolerance) & ~at_floor & (norm(now.states) > vanished)

    def step(now: _Relaxing) -> _Relaxing:
        def stage(index: Array, velocity: Array) -> Array:
            # Steps of a third, a half and a whole have the stability of third-order Runge-Kutta.
            return jnp.stack([velocity[1], flow(now.states + now.dt / (3 - index) * velocity[1])])

        used, velocity = lax.fori_loop(0, 3, stage, jnp.stack(2 * [now.velocity]))
        speed = norm(velocity)
        change = jnp.nan_to_num(divide(norm(velocity - now.velocity), norm(now.velocity)), nan=5)
        # A decaying mode changes its velocity by under 1 in a stable step; 0.7 is the aim.
        accepted = change < 1.5
        return _Relaxing(
            jnp.where(accepted, now.states + now.dt * used, now.states),
            jnp.where(accepted, velocity, now.velocity),
            now.dt * jnp.clip(0.7 / change, 0.2, 1.5),
            jnp.minimum(now.lowest, speed),
            jnp.where(speed < now.lowest, 0, now.stalled + 1),
            now.steps + 1,
        )

    column = jnp.ones_like(vanished)
    start = _Relaxing(
        states, flow(states), 0.2 / rate * column, jnp.inf * column, 0 * column, jnp.array(0)
    )
    return lax.while_loop(lambda now: moving(now).any() & (now.steps < steps), step, start)[0]
