"""The size against which each neuron's error in a step is judged.

A neuron near zero can't be held to a share of its own value, so it needs a floor. That comes from
its past, from the neurons that drive it, or from what is about to wake it. A large neuron thus
loosens the control of only those that it drives.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.numerics.rows import peaks, per_trial, probe_like
from jaxnet.simulation.solvers import Field

# Steps until the next measurement, after one that changed little.
_PAUSE = 5


class Scales(NamedTuple):
    """Magnitudes for each neuron of each trial, and when they may next be measured."""

    highest: PyTree  # its largest so far
    driven: PyTree  # the most that the other neurons have been seen to move it
    waking: PyTree  # where it is heading, while it rises from rest
    blank: PyTree  # whether it began at zero, and so with no size of its own
    wait: Array  # in steps

    def after(self, accepted: Array, states: PyTree) -> "Scales":
        def highest(old: Array, state: Array) -> Array:
            return jnp.where(accepted, jnp.maximum(old, jnp.abs(state)), old)

        def waking(old: Array, highest: Array, state: Array) -> Array:
            return jnp.where(accepted & (jnp.abs(state) < highest), 0, old)

        return Scales(
            jax.tree.map(highest, self.highest, states),
            self.driven,
            jax.tree.map(waking, self.waking, self.highest, states),
            self.blank,
            self.wait - 1,
        )


def first_scales(states: PyTree) -> Scales:
    zeros = jax.tree.map(jnp.zeros_like, states)
    blank = jax.tree.map(jnp.equal, states, zeros)
    return Scales(jax.tree.map(jnp.abs, states), zeros, zeros, blank, jnp.int32(0))


def weigh_error(
    field: Field,
    step: tuple[PyTree, PyTree, PyTree],
    scales: Scales,
    running: Array,
    *,
    taken: Array,
    horizon: Array,
    tolerance: Array,
) -> tuple[Array, Scales]:
    """Each running trial's worst error as a share of what is allowed, and the scales it took.

    `step` is the states before, the states after, and the error. `horizon` is a time that is short
    for the network, such as a tenth of its time constant.
    """
    y0, y1, error = step
    # No floor is above the scale of the whole variable or, once that fades, of its past.
    ceilings = jax.tree.map(
        lambda state, highest: per_trial(
            0.1 * jnp.maximum(peaks(state), 1e-4 * peaks(highest)), state
        ),
        y1,
        scales.highest,
    )

    def worst(floors: PyTree) -> Array:
        def share(error: Array, state: Array, floor: Array) -> Array:
            return peaks(error / (jnp.abs(state) + floor + 1e-25)) / tolerance

        shares = jax.tree.leaves(jax.tree.map(share, error, y1, floors))
        return jnp.where(running, jnp.stack(shares).max(axis=0), 0)

    def judged(by: Scales) -> Array:
        return worst(jax.tree.map(_floor, y1, ceilings, *by[:-1]))

    def measured() -> tuple[Array, Scales]:
        # A neuron that crossed its threshold in the step shows what drives it only at the end.
        credible = loosest * tolerance < 1e-2
        end = jax.tree.map(lambda old, new: jnp.where(per_trial(credible, new), new, old), y0, y1)
        driven = _driven(functools.partial(field, taken), end, taken, horizon, tolerance)
        waking = _waking(field, y0, resting, jnp.minimum(taken, horizon), horizon)
        new = scales._replace(
            driven=jax.tree.map(jnp.maximum, scales.driven, driven),
            waking=jax.tree.map(jnp.maximum, scales.waking, waking),
        )
        new_errors = judged(new)
        helped = new_errors.max() < 0.5 * errors.max()
        return new_errors, new._replace(wait=jnp.where(helped, 0, _PAUSE).astype(jnp.int32))

    errors, loosest = judged(scales), worst(ceilings)
    resting = jax.tree.map(_at_rest, y1, scales.highest)
    # Measuring takes five evaluations, so it waits until it could lengthen the steps.
    held_back = errors.max() > jnp.maximum(3 * loosest.max(), 0.3)
    due = (scales.wait <= 0) | _any_woke(y1, scales.highest)
    stalled = (errors.max() > 1) & _any_woke(*jax.tree.map(peaks, (y1, scales.highest)))
    return lax.cond(held_back & due | stalled, measured, lambda: (errors, scales))


def _floor(
    state: Array, ceiling: Array, highest: Array, driven: Array, waking: Array, blank: Array
) -> Array:
    # Activity that spreads down a chain has a front of ever smaller values, not worth resolving.
    front = jnp.where(blank & (jnp.abs(state) >= highest), 1e-8 * ceiling, 0)
    return jnp.minimum(ceiling, jnp.maximum(highest, driven) + front) + waking


def _at_rest(state: Array, highest: Array) -> Array:
    """Whether all that a neuron has done so far is nothing beside `state`."""
    return highest <= 1e-3 * jnp.abs(state)


def _any_woke(states: PyTree, highest: PyTree) -> Array:
    woke = jax.tree.map(lambda y, most: (_at_rest(y, most) & (y != 0)).any(), states, highest)
    return jnp.stack(jax.tree.leaves(woke)).any()


def _driven(
    field: Callable[[PyTree], PyTree],
    states: PyTree,
    taken: Array,
    horizon: Array,
    tolerance: Array,
) -> PyTree:
    """How far each neuron would move if those that drive it changed by their own size."""
    # So small a nudge also shows the field's rounding, which no shorter step would cure.
    nudge = jnp.maximum(tolerance, 8 * jnp.finfo(taken.dtype).eps)
    slopes, probe = field(states), probe_like(states)

    def by(sources: PyTree, time: Array) -> PyTree:
        nudged = jax.tree.map(lambda y, size, way: y + nudge * way * size, states, sources, probe)
        return _moves(slopes, field(nudged), jnp.minimum(time, 10 * horizon) / nudge)

    def large(part: Array) -> Array:
        return jnp.where(jnp.abs(part) > per_trial(0.03 * peaks(part), part), part, 0)

    # The large neurons' pull is followed for longer, which steps shortened by a kink would hide.
    # Among small neurons, that would let a fast population loosen its own control.
    pulls = by(states, 10 * taken), by(jax.tree.map(large, states), 300 * taken)
    return jax.tree.map(jnp.maximum, *pulls)


def _waking(field: Field, states: PyTree, resting: PyTree, taken: Array, horizon: Array) -> PyTree:
    """How far the input and the other neurons are about to move each neuron that is still."""
    slopes, ahead = field(jnp.zeros_like(taken), states), taken + horizon
    later = jax.tree.map(
        lambda y, slope, rests: y + jnp.where(rests, 0, ahead * slope), states, slopes, resting
    )

    def if_still(reach: Array, slope: Array, rests: Array) -> Array:
        return jnp.where(rests & (horizon * jnp.abs(slope) <= 1e-3 * reach), reach, 0)

    return jax.tree.map(if_still, _moves(slopes, field(ahead, later), horizon), slopes, resting)


def _moves(slopes: PyTree, changed: PyTree, time: Array) -> PyTree:
    moves = jax.tree.map(lambda old, new: time * jnp.abs(new - old), slopes, changed)
    return jax.tree.map(lambda move: jnp.where(jnp.isfinite(move), move, 0), moves)
