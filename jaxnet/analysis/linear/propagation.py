"""Moving a linear network's state through time, by exponentials and never by eigenvectors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.core.errors import InputError
from jaxnet.core.precision import matmul
from jaxnet.networks.rate import RateNetwork
from jaxnet.numerics.power import fastest_rate
from jaxnet.numerics.rows import linearised
from jaxnet.simulation.inputs import by_stretch, edges_of, input_at, remainders_of
from jaxnet.simulation.schedule import cut_stretches

Advance = Callable[[Array, Array, Array], Array]  # (state, drive, span) -> the state after it

_LOOP = 64


def generator_of(net: RateNetwork) -> Array:
    """The transpose of A, which acts on rows of activity from the right."""
    return (net.weights.as_matrix().T - jnp.eye(net.size)) / net.tau


def slope_of(net: RateNetwork, state: Array) -> Array:
    """`A state`."""
    return (net.weights.apply(state) - state) / net.tau


@eqx.filter_jit
def propagate(
    net: RateNetwork, initial: Array, times: Array, inputs: Any, levels: int | None
) -> tuple[Array, Array]:
    """Go from each jump of the input to the next, by up to `levels` squarings, or else in steps.

    Returns the states, and whether there were enough squarings or steps to reach them.
    """
    single, times = times.ndim == 0, jnp.atleast_1d(times)
    last = lax.stop_gradient(times.max())

    # Steps cost in proportion to the span, so they pass through every time just once.
    stops = () if levels else lax.stop_gradient(times)
    cut = cut_stretches(last, edges_of(inputs), remainders_of(inputs), stops)

    def drive_in(stretch: Array) -> Array:
        input, velocity = input_at(by_stretch(inputs, cut.ranks), stretch, stretch, net)
        if velocity is not None:
            raise InputError("A `Velocity` changes the weights, so use `simulate` for it.")
        drive = (net.currents(input) + net.bias) / net.tau
        try:
            return jnp.broadcast_arrays(drive, initial)[0]
        except (TypeError, ValueError):
            raise InputError(
                f"An input {input.shape} doesn't fit states {initial.shape}."
            ) from None

    drives, longest = jax.vmap(drive_in)(jnp.arange(len(cut.spans), dtype=float)), cut.spans.max()
    advance, fits = _by_squaring(net, last, levels) if levels else _by_steps(net, longest)

    def cross(state: Array, piece: tuple[Array, Array]) -> tuple[Array, Array]:
        return (state := advance(state, *piece)), state

    states = jnp.broadcast_to(initial, drives.shape[1:])[None]
    if len(drives) > 1:
        later = lax.scan(cross, states[0], (drives[:-1], cut.spans[:-1]))[1]
        states = jnp.concatenate([states, later])
    piece = jnp.searchsorted(cut.edges, times, side="right", method="compare_all") - 1
    piece = jnp.minimum(piece, cut.last)
    spans = (times - cut.edges[piece]).reshape(-1, *[1] * (drives.ndim - 1))
    states = advance(states[piece], drives[piece], spans)
    return (states[0] if single else jnp.moveaxis(states, 0, -2)), fits


def _series(
    slope: Callable[[Array], Array], first: Array, span: Array, reach: float = 0.25
) -> Array:
    """`(exp(A span) - I) A^-1 first`, to rounding while `|A| span` is within `reach`."""
    rounding = jnp.finfo(first.dtype).eps
    degree = next(n for n in range(2, 40) if reach**n / math.factorial(n + 1) < rounding / 2)

    def horner(total: Array, order: Array) -> tuple[Array, None]:
        return first + slope(total) * (span / order), None

    return span * lax.scan(horner, first, jnp.arange(degree, 1, -1, dtype=first.dtype))[0]


def _by_steps(net: RateNetwork, longest: Array) -> tuple[Advance, Array]:
    """Short Taylor steps, which need only products with `W`."""
    slope, norm = functools.partial(slope_of, net), _norm(lax.stop_gradient(net))

    @jax.checkpoint
    def advance(state: Array, drive: Array, span: Array) -> Array:
        count = jnp.maximum(1, jnp.ceil(lax.stop_gradient(span) * norm / 2))

        def step(state: Array, _: Array) -> Array:
            return state + _series(slope, slope(state) + drive, span / count, reach=2.5)

        # A loop of unknown length has no reverse gradient; nested loops that skip their tails do.
        def repeat(body: Any, stride: int, state: Array, first: Any) -> Array:
            @jax.checkpoint
            def maybe(state: Array, index: Array) -> tuple[Array, None]:
                return lax.cond(index < count.max(), body, lambda x, _: x, state, index), None

            return lax.scan(maybe, state, first + stride * jnp.arange(_LOOP))[0]

        return repeat(functools.partial(repeat, step, 1), _LOOP, state, 0)

    return advance, longest * norm / 2 <= _LOOP**2


def _norm(net: RateNetwork) -> Array:
    """The 2-norm of A, a little from below."""
    rest = jnp.zeros((1, net.size))
    _, forward, backward = linearised(functools.partial(slope_of, net), rest)
    return jnp.sqrt(fastest_rate(lambda rows: backward(forward(rows)), rest, rounds=18)[0])


def _by_squaring(net: RateNetwork, last: Array, levels: int) -> tuple[Advance, Array]:
    """Write a span in binary, and apply `exp(A step 2^k)` for each digit k that is set."""
    generator, identity = generator_of(net), jnp.eye(net.size)
    sizes = jnp.abs(lax.stop_gradient(generator))
    norm = jnp.minimum(jnp.linalg.norm(sizes), jnp.sqrt(sizes.sum(0).max() * sizes.sum(1).max()))
    # A power of two splits any span without rounding.
    step = jnp.ldexp(1.0, -2 - jnp.frexp(jnp.maximum(norm, 1 / (last + 1e-20)))[1])
    strides = step * np.ldexp(1.0, np.arange(levels)).astype(step.dtype)

    def slope(rows: Array) -> Array:
        return matmul(rows, generator)

    # An exponential is held as `kept * I + change`. Near I, that keeps the digits of slow modes;
    # once everything has decayed, `kept` turns to zero, which keeps the digits of what is left.
    def square(power: tuple[Array, Array], needed: Array) -> tuple[Any, Any]:
        def doubled() -> tuple[Array, Array]:
            kept, change = power[0], jnp.where(needed, power[1], 0)  # no overflow under vmap
            change = 2 * kept * change + matmul(change, change)
            decayed = jnp.abs(jnp.diagonal(change) + kept).max() < 0.25
            return jnp.where(decayed, 0, kept), change + jnp.where(decayed, kept, 0) * identity

        return lax.cond(needed, doubled, lambda: power), power

    first = jnp.ones_like(step), _series(slope, generator, step)
    powers = lax.scan(square, first, 2 * strides <= last)[1]

    def advance(state: Array, drive: Array, span: Array) -> Array:
        whole = lax.stop_gradient(jnp.floor(span / step) * step)
        state += _series(slope, slope(state) + drive, span - whole)

        def stride(carry: tuple[Array, Array], level: Any) -> tuple[Any, None]:
            length, (kept, change) = level

            def move() -> tuple[Array, Array]:
                state, added = carry  # `added` is what the drive adds over this stride
                chosen = jnp.floor(whole / length) % 2 == 1
                moved = kept * state + (matmul(jnp.where(chosen, state, 0), change) + added)
                return jnp.where(chosen, moved, state), (1 + kept) * added + matmul(added, change)

            return lax.cond(length <= whole.max(), move, lambda: carry), None

        return lax.scan(stride, (state, _series(slope, drive, step)), (strides, powers))[0][0]

    return advance, last < 2 * strides[-1]
