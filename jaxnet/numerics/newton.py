"""Jacobian-free Newton-Krylov on many states at a time. Call it with float64 enabled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.core.precision import epsilon
from jaxnet.numerics.gmres import gmres
from jaxnet.numerics.power import fastest_rate
from jaxnet.numerics.rows import Flow, Operator, divide, dot, linearised, norm, probe_like

# Shifted steps keep to a slow manifold. Plain ones are whole. The others lower the speed, by
# shortening a step or by bending it downhill.
SHIFTED, PLAIN, DAMPED, DOGLEG = range(4)

# Up to this size, exact steps and trying every method cost next to nothing.
EXACT_SIZE = 64
# Rates and speeds below are shares of the fastest rate, and of that times the state's length.
_SHIFT = 0.05  # a shifted step leaves alone the modes that are slower than this
_SLOW = 0.01  # a speed at which the fast modes have settled
_NEAR_FLOOR = 8  # a speed this near its rounding counts as zero, as the floor is only an estimate
_PATIENCE = 3  # exact steps taken that near, in the hope of reaching the floor itself
_FREE_ITERATIONS = 40  # well over what convergence takes; after them, a search is circling
_MOST_HALVINGS = 8


class Roots(NamedTuple):
    states: Any
    residual: Any
    scale: Any  # a length for the state, even at the origin
    converged: Any
    extent: Any  # a length for the guess, and for where its velocity leads


class _Iterate(NamedTuple):
    states: Array
    speed: Array  # before the last step
    is_exact: Array  # the kind of that step
    best: Array
    excess: Array  # the best state's speed, in units of its rounding floor
    patience: Array  # exact steps left, once rounding is near
    radius: Array  # the length of step that the dogleg trusts
    iterations: Array


def newton(
    field: Flow,
    guesses: Array,
    least: Array,
    precision: Array,
    *,
    leak: Array,
    method: Array,
    iterations: Array,
) -> Roots:
    """Solve to rounding, or until each variable's velocity is within `precision` of its terms.

    `least`, (B, 1), is a size for variables that are zero, and `leak` a rate among their terms.

    Off a slow manifold the slow eigenvalue means nothing, and an exact step would leap along it.
    So the `SHIFTED` method has two kinds of step: shifted, loosely solved ones settle only the
    fast modes, and the others are exact. Each kind goes on for as long as it halves the speed.
    """
    rate, is_shifted = fastest_rate(field, guesses)[0], method == SHIFTED
    rate = jnp.where(rate > 0, rate, 1)
    extent = norm(guesses) + norm(field(guesses)) / rate
    probes = np.random.default_rng(0).uniform(-1, 1, (4, 1, guesses.shape[1]))

    def finished(now: _Iterate) -> Array:
        return (now.excess < 1) | (now.patience <= 0)

    def excess_of(states: Array, velocity: Array, jacobian: Operator) -> Array:
        """The speed in units of its rounding floor, or zero where it is within `precision`."""
        sizes = jnp.abs(states) + least
        rounding = epsilon() * sizes * probe_like(guesses)
        responses = jax.vmap(jacobian)(jnp.concatenate([rounding[None], sizes * probes]))
        # A move of 16 roundings is linear but for the field's own noise, or a jump: hence the cap.
        noise = field(states + 16 * rounding) - velocity - 16 * responses[0]
        floor = jnp.minimum(norm(noise) + norm(responses[0]), 100 * rate * norm(rounding))
        # Each variable is held to its own terms, so that a slow one doesn't pass for still.
        terms = jnp.maximum(jnp.abs(responses[1:]).max(axis=0), leak * sizes)
        is_still = jnp.all(jnp.abs(velocity) <= 4 * precision * terms, axis=1, keepdims=True)
        is_still &= 1000 * precision * norm(states) <= extent  # or else it has only run away
        return jnp.where(is_still | (norm(velocity) == 0), 0, norm(velocity) / floor)

    def iterate(now: _Iterate) -> _Iterate:
        velocity, jacobian, transpose = linearised(field, now.states)
        speed, excess = norm(velocity), excess_of(now.states, velocity, jacobian)
        better = (excess < now.excess) & ~finished(now)
        is_exact = (now.is_exact ^ (2 * speed > now.speed)) | ~is_shifted
        now = _Iterate(
            now.states,
            speed,
            is_exact,
            jnp.where(better, now.states, now.best),
            jnp.where(better, excess, now.excess),
            jnp.where(jnp.isfinite(speed), now.patience - (is_exact & (excess < _NEAR_FLOOR)), 0),
            now.radius,
            now.iterations + 1,
        )
        # Even an exact step is shifted by a little, since a continuum's Jacobian is singular.
        shift = rate * jnp.where(is_exact, 100 * epsilon(), _SHIFT)
        # Inexact Newton: three digits of a step serve as well as all, and fewer near the floor.
        tolerance = jnp.clip(0.5 / excess, jnp.where(is_exact, 1e-3, 0.03), 0.5)
        if guesses.shape[1] <= EXACT_SIZE:
            tolerance = jnp.where(method == PLAIN, 1e-12, tolerance)
        tolerance = jnp.where(finished(now), jnp.inf, tolerance)
        step = gmres(lambda change: jacobian(change) - shift * change, -velocity, tolerance)[0]
        # Newton's method can circle a dip in a slow flow for ever. Going downstream passes it.
        slow = is_shifted * _SLOW * rate * norm(now.states)
        is_circling = (now.iterations > _FREE_ITERATIONS) & (speed < slow)
        step *= jnp.where(is_circling & is_exact & (dot(step, velocity) < 0), -1, 1)
        # The speed must fall, but an exact step along a curved manifold leaves it for a moment.
        allowed = jnp.where(method == PLAIN, jnp.inf, jnp.maximum(0.99 * speed, is_exact * slow))
        reach = norm(now.states) + 1e3 * speed / rate  # the flow's, in 1000 time constants
        reach = jnp.minimum(norm(step), jnp.where(method == DOGLEG, now.radius, reach))
        corner = lax.cond(
            method == DOGLEG, lambda: _cauchy_step(velocity, jacobian, transpose), lambda: 0 * step
        )
        states, moved = _backtracked(field, now.states, _dogleg(corner, step), reach, allowed)
        return now._replace(
            states=states,
            radius=2 * norm(states - now.states),
            patience=jnp.where(is_exact & ~moved, 0, now.patience),
        )

    unknown, patience = jnp.full_like(least, jnp.inf), jnp.full(least.shape, _PATIENCE)
    start = _Iterate(
        guesses, unknown, unknown < 0, guesses, unknown, patience, extent, jnp.array(0)
    )
    end = lax.while_loop(
        lambda now: ~finished(now).all() & (now.iterations < iterations), iterate, start
    )
    scale = norm(jnp.abs(end.best) + least)[:, 0]
    residual = jnp.abs(field(end.best)).max(axis=1)
    return Roots(end.best, residual, scale, end.excess[:, 0] < _NEAR_FLOOR, extent[:, 0])


def _cauchy_step(velocity: Array, jacobian: Operator, transpose: Operator) -> Array:
    """The step of steepest descent that lowers the linearised speed most."""
    gradient = transpose(velocity)
    return -(divide(norm(gradient), norm(jacobian(gradient))) ** 2) * gradient


def _dogleg(corner: Array, step: Array) -> Callable[[Array], Array]:
    """The point at each length along the path from zero, through `corner`, to `step`."""
    first, second = norm(corner), norm(step - corner)

    def along(length: Array) -> Array:
        # Lengths are measured along the path, scaled so that the step's own reaches its end.
        length *= divide(first + second, norm(step))
        beyond = divide(jnp.maximum(length - first, 0), second)
        return divide(jnp.minimum(length, first), first) * corner + beyond * (step - corner)

    return along


def _backtracked(
    field: Flow, states: Array, along: Callable[[Array], Array], reach: Array, allowed: Array
) -> tuple[Array, Array]:
    """Halve the length of each step, from `reach`, until the speed is `allowed`."""

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length, accepted, count = carry
        length = jnp.where(accepted, length, length / 2)
        return length, norm(field(states + along(length))) <= allowed, count + 1

    length, accepted, _ = lax.while_loop(
        lambda carry: ~carry[1].all() & (carry[2] < _MOST_HALVINGS),
        halve,
        (2 * reach, reach < 0, jnp.array(0)),
    )
    return jnp.where(accepted, states + along(length), states), accepted
