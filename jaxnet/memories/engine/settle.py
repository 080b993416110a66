"""Sweeping until every trial has finished, in a batch that shrinks as they do."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int8, Int32

from jaxnet.memories.engine.sweep import AbstractSweep
from jaxnet.memories.plan import DEVICE_AXIS, Plan

Observe = Callable[[Array, Any], Array]  # of the spins and their summary


class Stop(eqx.Module):
    """When to stop, and what to keep on the way."""

    limit: ArrayLike
    in_phase: ArrayLike  # leave a 2-cycle only in the state that it would have at the limit
    record: str | None = eqx.field(static=True)
    recorded_sweeps: int = eqx.field(static=True)
    pause: ArrayLike | None = None  # a sweep before the limit, at which to hand the trials over


class Trials(eqx.Module):
    index: Int32[Array, " B"]  # among the cues; negative for a trial that is padding
    spins: Int8[Array, "B N"]
    before: Int8[Array, "B N"] | None  # a sweep earlier, where a 2-cycle is possible
    sweeps: Int32[Array, " B"]
    moving: Bool[Array, " B"]
    converged: Bool[Array, " B"]
    cycling: Bool[Array, " B"]
    history: Array | None

    @staticmethod
    def starting(spins: Array, index: Array, plan: Plan) -> "Trials":
        no, before = jnp.zeros(len(spins), bool), spins if plan.can_cycle else None
        return Trials(index, spins, before, jnp.zeros_like(index), index >= 0, no, no, None)

    def results(self, size: int) -> dict[str, Any]:
        """The fields of a `Recall` that need no weights."""
        return {
            "states": self.spins[:, :size],
            "sweeps": self.sweeps,
            "converged": self.converged,
            "cycling": self.cycling,
            "history": None if self.history is None else _continued(self, self.history),
        }


def settle(
    sweep: AbstractSweep, stop: Stop, trials: Trials, summary: Any, observe: Observe | None = None
) -> tuple[Trials, Any]:
    """Sweep one batch from where it stands. The history keeps what `observe` gives."""
    if observe:
        history = jnp.repeat(observe(trials.spins, summary)[:, None], stop.recorded_sweeps + 1, 1)
        trials = dataclasses.replace(trials, history=history)
    advance = partial(_advance, sweep, stop, observe)
    return _shrinking(advance, sweep, stop, sweep.plan.stages, trials.sweeps.max(), trials, summary)


def _shrinking(
    advance: Callable,
    sweep: AbstractSweep,
    stop: Stop,
    stages: tuple,
    number: Array,
    trials: Trials,
    summary: Any,
) -> tuple[Trials, Any]:
    """Sweep until the moving trials fit the next stage, then carry on with those alone."""
    (held, width), *later = stages
    held_next = later[0][0] if later else 0
    last = stop.limit if stop.pause is None else stop.pause

    def unfinished(state: tuple[Array, Trials, Any]) -> Array:
        moving = state[1].moving.sum()
        if sweep.plan.split:  # devices that trade rows must keep in step
            moving = lax.pmax(moving, DEVICE_AXIS)
        return (moving > held_next) & (state[0] < last)

    def sweep_all(state: tuple[Array, Trials, Any]) -> tuple[Array, Trials, Any]:
        number, trials, summary = state
        step = partial(advance, number)
        if width == held:
            return number + 1, *step(trials, summary)
        groups = jnp.argsort(~trials.moving).reshape(-1, width)
        return number + 1, *lax.fori_loop(
            0,
            -(-trials.moving.sum() // width),
            lambda group, batch: _on_some(step, groups[group], sweep, *batch),
            (trials, summary),
        )

    number, trials, summary = lax.while_loop(unfinished, sweep_all, (number, trials, summary))
    if not later:
        return trials, summary
    carry_on = partial(_shrinking, advance, sweep, stop, tuple(later), number)
    return _on_some(carry_on, jnp.argsort(~trials.moving)[:held_next], sweep, trials, summary)


def _on_some(
    update: Callable, chosen: Array, sweep: AbstractSweep, trials: Trials, summary: Any
) -> tuple[Trials, Any]:
    """Apply `update` to the chosen trials only."""
    columns = chosen if sweep.trial_axis == 0 else (..., chosen)
    new_trials, new_summary = update(_take(trials, chosen), _take(summary, columns))
    return _put(trials, chosen, new_trials), _put(summary, columns, new_summary)


def _advance(
    sweep: AbstractSweep,
    stop: Stop,
    observe: Observe | None,
    number: Array,
    trials: Trials,
    summary: Any,
) -> tuple[Trials, Any]:
    spins, summary = sweep(number, trials.spins, summary, trials.index, trials.moving)
    number, converged, cycling = number + 1, trials.converged, trials.cycling
    if sweep.temperature is None:
        converged |= trials.moving & (spins == trials.spins).all(-1)
    if trials.before is not None:
        cycling |= trials.moving & ~converged & (spins == trials.before).all(-1)
    out_of_phase = jnp.logical_and(stop.in_phase, (stop.limit - number) % 2 == 1)
    history = trials.history
    if observe and history is not None:
        history = history.at[:, number].set(observe(spins, summary))
    trials = dataclasses.replace(
        trials,
        spins=spins,
        before=None if trials.before is None else trials.spins,
        sweeps=trials.sweeps + trials.moving,
        moving=trials.moving & ~converged & (~cycling | out_of_phase),
        converged=converged,
        cycling=cycling,
        history=history,
    )
    return trials, summary


def _continued(trials: Trials, history: Array) -> Array:
    """The history, with each finished trial carried on in its fixed point or its cycle."""
    numbers, last = jnp.arange(history.shape[1]), trials.sweeps[:, None]
    repeated = last - trials.cycling[:, None] * ((numbers - last) % 2)
    source = jnp.where(numbers <= last, numbers, repeated)
    return history[jnp.arange(len(last))[:, None], source]


def _take(tree: Any, where: Any) -> Any:
    return jax.tree.map(lambda array: array[where], tree)


def _put(tree: Any, where: Any, part: Any) -> Any:
    return jax.tree.map(lambda array, values: array.at[where].set(values), tree, part)
