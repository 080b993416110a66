"""Dynamics with the slow coordinates held still, so that everything else can settle.

States are (B, n). `tangents` and `gauges` are (k, B, n) for k slow coordinates: the directions
along which the state would drift, and the linear readouts of how far it has.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.krylov import Operator, combine, divide, dot, epsilon, norm, solve
from jaxnet.analysis.linearisation import FlatField
from jaxnet.weights.products import full_precision

Flow = Callable[[Array], Array]


def dual(gauges: Array, tangents: Array) -> Array:
    """The combinations of `gauges` that read 1 on their own tangent and 0 on the others."""
    if len(gauges) == 1:
        return divide(gauges, dot(gauges, tangents))
    overlaps = jnp.einsum("ibn,jbn->bij", gauges, tangents, precision=full_precision())
    return jnp.einsum("bij,jbn->ibn", jnp.linalg.inv(overlaps), gauges, precision=full_precision())


def pinned(velocity: Array, offset: Array, tangents: Array, gauges: Array, rate: Array) -> Array:
    """`velocity`, with its drift replaced by a pull that brings the gauges of `offset` to zero."""
    return velocity - combine(dot(gauges, velocity + rate * offset), tangents)


def bordered(jacobian: Operator, tangents: Array, gauges: Array, rate: Array) -> Operator:
    """`[[J, -tangents], [gauges, 0]]` with its extra unknowns eliminated.

    The slow eigenvalues move to `-rate`, among the others, where GMRES wants them.
    """
    return lambda change: pinned(jacobian(change), change, tangents, gauges, rate)


def slow_directions(jacobian: Operator, tangents: Array, gauges: Array, rate: Array) -> Array:
    """One inverse iteration: the `e` with `J e` along `tangents`, and the same gauges as they."""
    return solve(jax.vmap(bordered(jacobian, tangents, gauges, rate)), -rate * tangents)


def unrest(velocity: Array, states: Array, rate: Array | float) -> Array:
    """How far states are from rest, relative to their size, (B, 1)."""
    return divide(norm(velocity), rate * norm(states))


def settle(flow: Flow, states: Array, rate: Array, tolerance: float | Array) -> Array:
    """Where `flow` comes to rest, differentiated implicitly. Check `unrest` afterwards."""
    return lax.custom_root(
        flow,
        lax.stop_gradient(states),
        lambda flow, states: relax(flow, states, *lax.stop_gradient((rate, tolerance))),
        solve,
    )


@eqx.filter_jit
def run_on(field: FlatField, rows: Array, steps: Array) -> Array:
    """Follow the dynamics for some steps, each about as long as the fastest time constant."""
    field = field.ready(len(rows))
    return relax(field, rows, field.rate(rows), 8 * epsilon(), steps)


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
    """Follow `flow` until the `unrest` is below `tolerance`, or rounding stops its fall.

    An error-controlled solver hovers at its tolerance and never arrives. Here each step is as
    long as the velocity takes to change, so the approach goes on at any distance from rest.
    """
    vanished = epsilon() ** 2 * norm(states)

    def moving(now: _Relaxing) -> Array:
        error = unrest(now.velocity, now.states, rate)
        at_floor = (now.stalled > 8) & (error < 1000 * epsilon())
        return (error > tolerance) & ~at_floor & (norm(now.states) > vanished)

    def step(now: _Relaxing) -> _Relaxing:
        def stage(index: Array, velocity: Array) -> Array:
            # Steps of a third, a half and a whole have the stability of third-order Runge-Kutta.
            return jnp.stack([velocity[1], flow(now.states + now.dt / (3 - index) * velocity[1])])

        used, velocity = lax.fori_loop(0, 3, stage, jnp.stack(2 * [now.velocity]))
        speed = norm(velocity)
        change = jnp.nan_to_num(divide(norm(velocity - now.velocity), norm(now.velocity)), nan=5)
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
