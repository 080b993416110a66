"""Newton's method on many states at a time, without a matrix. Call it with float64 enabled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField
from jaxnet.core.precision import epsilon
from jaxnet.numerics.gmres import gmres
from jaxnet.numerics.rows import Operator, divide, dot, norm, probe_like

# Careful steps keep to a slow manifold. Plain ones are whole. The others lower the speed, by
# shortening a step or by bending it downhill.
CAREFUL, PLAIN, DAMPED, DOGLEG = range(4)

# Up to this size, exact steps and trying every method cost next to nothing.
EXACT_SIZE = 64
_FREE_ITERATIONS = 40


class Roots(NamedTuple):
    states: Any
    residual: Any
    scale: Any  # a length for the state, even at the origin
    converged: Any
    extent: Any  # a length for the guess, and for where its velocity leads


class _Iterate(NamedTuple):
    states: Array
    speed: Array  # before the last step
    is_bold: Array  # the kind of that step
    best: Array
    excess: Array  # the best state's speed, in units of its rounding floor
    patience: Array  # bold steps left, once rounding is near
    radius: Array  # the length of step that the dogleg trusts
    iterations: Array


@eqx.filter_jit
def newton(
    field: FlatField,
    guesses: Array,
    least: Array,
    precision: Array,
    *,
    leak: Array,
    method: Array,
    iterations: Array,
) -> Roots:
    """Solve to rounding, or until each variable's velocity is within `precision` of its terms.

    Off a slow manifold the slow eigenvalue means nothing, and an exact step would leap along it.
    So the `CAREFUL` method has two kinds of step: cautious ones, loose and shifted, settle only
    the fast modes, and bold ones are exact. Each kind goes on for as long as it halves the speed.
    """
    field = field.ready(len(guesses))
    rate, is_careful = field.rate(guesses), method == CAREFUL
    extent = norm(guesses) + norm(field(guesses)) / rate
    probes = np.random.default_rng(0).uniform(-1, 1, (4, 1, field.size))

    def finished(now: _Iterate) -> Array:
        return (now.excess < 1) | (now.patience <= 0)

    def iterate(now: _Iterate) -> _Iterate:
        velocity, jacobian, transpose = field.linearised(now.states)
        sizes = jnp.abs(now.states) + least
        speck = epsilon() * sizes * probe_like(guesses)
        responses = jax.vmap(jacobian)(jnp.concatenate([speck[None], sizes * probes]))
        noise = field(now.states + 16 * speck) - velocity - 16 * responses[0]
        floor = jnp.minimum(norm(noise) + norm(responses[0]), 100 * rate * norm(speck))
        speed = norm(velocity)
        # Each variable is held to its own terms, so that a slow one doesn't pass for still.
        terms = jnp.maximum(jnp.abs(responses[1:]).max(axis=0), leak * sizes)
        is_still = jnp.all(jnp.abs(velocity) <= 4 * precision * terms, axis=1, keepdims=True)
        is_still &= 1000 * precision * norm(now.states) <= extent
        excess = jnp.where(is_still | (speed == 0), 0, speed / floor)
        better = (excess < now.excess) & ~finished(now)
        is_bold = (now.is_bold ^ (2 * speed > now.speed)) | ~is_careful
        now = _Iterate(
            now.states,
            speed,
            is_bold,
            jnp.where(better, now.states, now.best),
            jnp.where(better, excess, now.excess),
            jnp.where(jnp.isfinite(speed), now.patience - (is_bold & (excess < 8)), 0),
            now.radius,
            now.iterations + 1,
        )
        shift = rate * jnp.where(is_bold, 100 * epsilon(), 0.05)
        tolerance = jnp.clip(0.5 / excess, jnp.where(is_bold, 1e-3, 0.03), 0.5)
        if field.size <= EXACT_SIZE:
            tolerance = jnp.where(method == PLAIN, 1e-12, tolerance)
        tolerance = jnp.where(finished(now), jnp.inf, tolerance)
        step = gmres(lambda change: jacobian(change) - shift * change, -velocity, tolerance)[0]
        # Newton's method can circle a dip in a slow flow for ever. Going downstream passes it.
        is_slow = is_careful & (speed < 0.01 * rate * norm(now.states))
        is_circling = (now.iterations > _FREE_ITERATIONS) & is_slow
        step *= jnp.where(is_circling & is_bold & (dot(step, velocity) < 0), -1, 1)
        # A small rise is allowed: a bold step along a curved slow manifold leaves it for a moment.
        allowed = jnp.maximum(0.99 * speed, (is_bold & is_careful) * 0.01 * rate * norm(now.states))
        allowed = jnp.where(method == PLAIN, jnp.inf, allowed)
        reach = norm(now.states) + 1e3 * speed / rate
        reach = jnp.minimum(norm(step), jnp.where(method == DOGLEG, now.radius, reach))
        corner = lax.cond(
            method == DOGLEG, lambda: _cauchy_step(velocity, jacobian, transpose), lambda: 0 * step
        )
        states, moved = _backtracked(field, now.states, _dogleg(corner, step), reach, allowed)
        return now._replace(
            states=states,
            radius=2 * norm(states - now.states),
            patience=jnp.where(is_bold & ~moved, 0, now.patience),
        )

    unknown = jnp.full_like(least, jnp.inf)
    patience = jnp.full(least.shape, 3)
    start = _Iterate(
        guesses, unknown, unknown < 0, guesses, unknown, patience, extent, jnp.array(0)
    )
    end = lax.while_loop(
        lambda now: ~finished(now).all() & (now.iterations < iterations), iterate, start
    )
    scale = norm(jnp.abs(end.best) + least)[:, 0]
    residual = jnp.abs(field(end.best)).max(axis=1)
    return Roots(end.best, residual, scale, end.excess[:, 0] < 8, extent[:, 0])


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
    field: FlatField, states: Array, along: Callable[[Array], Array], reach: Array, allowed: Array
) -> tuple[Array, Array]:
    """Halve the length of each step, from `reach`, until the speed is `allowed`."""

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length, accepted, count = carry
        length = jnp.where(accepted, length, length / 2)
        return length, norm(field(states + along(length))) <= allowed, count + 1

    length, accepted, _ = lax.while_loop(
        lambda carry: ~carry[1].all() & (carry[2] < 8), halve, (2 * reach, reach < 0, jnp.array(0))
    )
    return jnp.where(accepted, states + along(length), states), accepted
