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

from jaxnet.dynamics.spins.plan import DEVICE_AXIS
from jaxnet.dynamics.spins.sweep import Sweep


class Stop(eqx.Module):
    """When to stop, and what to keep on the way."""

    limit: ArrayLike
    in_phase: ArrayLike  # leave a 2-cycle only in the state that it would have at the limit
    record: str | None = eqx.field(static=True)
    recorded_sweeps: int = eqx.field(static=True)


class Trials(eqx.Module):
    index: Int32[Array, " B"]
    spins: Int8[Array, "B N"]
    before: Int8[Array, "B N"] | None  # a sweep earlier, where a 2-cycle is possible
    sweeps: Int32[Array, " B"]
    moving: Bool[Array, " B"]
    converged: Bool[Array, " B"]
    cycling: Bool[Array, " B"]
    history: Array | None


def settle(sweep: Sweep, stop: Stop, cues: Array, index: Array) -> dict[str, Any]:
    """The fields of a `Recall` for one batch. A negative `index` marks a trial that is padding."""
    fields, plan = sweep.fields, sweep.fields.plan
    spins = jnp.pad(cues, ((0, 0), (0, plan.padded_size - plan.size)))
    summary = sweep.summarise(spins)
    history = None
    if stop.record:
        first = _observe(sweep, stop, spins, summary)
        history = jnp.repeat(first[:, None], stop.recorded_sweeps + 1, 1)
    no = jnp.zeros(len(cues), bool)
    before = spins if plan.can_cycle else None
    trials = Trials(index, spins, before, jnp.zeros_like(index), index >= 0, no, no, history)
    trials, summary = _shrinking(sweep, stop, plan.stages, jnp.int32(0), trials, summary)
    return {
        "states": trials.spins[:, : plan.size],
        "overlaps": fields.overlaps(summary),
        "energy": fields.energy(summary),
        "sweeps": trials.sweeps,
        "converged": trials.converged,
        "cycling": trials.cycling,
        "history": _continued(trials, stop),
    }


def _shrinking(
    sweep: Sweep, stop: Stop, stages: tuple, number: Array, trials: Trials, summary: Any
) -> tuple[Trials, Any]:
    """Sweep until the moving trials fit the next stage, then carry on with those alone."""
    (held, width), *later = stages
    held_next = later[0][0] if later else 0

    def unfinished(state: tuple[Array, Trials, Any]) -> Array:
        moving = state[1].moving.sum()
        if sweep.fields.plan.split:  # devices that trade rows must keep in step
            moving = lax.pmax(moving, DEVICE_AXIS)
        return (moving > held_next) & (state[0] < stop.limit)

    def sweep_all(state: tuple[Array, Trials, Any]) -> tuple[Array, Trials, Any]:
        number, trials, summary = state
        advance = partial(_advance, sweep, stop, number)
        if width == held:
            return number + 1, *advance(trials, summary)
        groups = jnp.argsort(~trials.moving).reshape(-1, width)
        return number + 1, *lax.fori_loop(
            0,
            -(-trials.moving.sum() // width),
            lambda group, batch: _on_some(advance, groups[group], sweep, *batch),
            (trials, summary),
        )

    number, trials, summary = lax.while_loop(unfinished, sweep_all, (number, trials, summary))
    if not later:
        return trials, summary
    carry_on = partial(_shrinking, sweep, stop, tuple(later), number)
    return _on_some(carry_on, jnp.argsort(~trials.moving)[:held_next], sweep, trials, summary)


def _on_some(
    update: Callable, chosen: Array, sweep: Sweep, trials: Trials, summary: Any
) -> tuple[Trials, Any]:
    """Apply `update` to the chosen trials only."""
    columns = chosen if sweep.fields.trial_axis == 0 else (..., chosen)
    new_trials, new_summary = update(_take(trials, chosen), _take(summary, columns))
    return _put(trials, chosen, new_trials), _put(summary, columns, new_summary)


def _advance(
    sweep: Sweep, stop: Stop, number: Array, trials: Trials, summary: Any
) -> tuple[Trials, Any]:
    spins, summary = sweep(number, trials.spins, summary, trials.index, trials.moving)
    number, converged, cycling = number + 1, trials.converged, trials.cycling
    if sweep.temperature is None:
        converged |= trials.moving & (spins == trials.spins).all(-1)
    if trials.before is not None:
        cycling |= trials.moving & ~converged & (spins == trials.before).all(-1)
    out_of_phase = jnp.logical_and(stop.in_phase, (stop.limit - number) % 2 == 1)
    history = trials.history
    if history is not None:
        history = history.at[:, number].set(_observe(sweep, stop, spins, summary))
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


def _observe(sweep: Sweep, stop: Stop, spins: Array, summary: Any) -> Array:
    if stop.record == "states":
        return spins[:, : sweep.fields.plan.size]
    return (sweep.fields.energy if stop.record == "energy" else sweep.fields.overlaps)(summary)


def _continued(trials: Trials, stop: Stop) -> Array | None:
    """The history, with each finished trial carried on in its fixed point or its cycle."""
    if trials.history is None:
        return None
    numbers, last = jnp.arange(stop.recorded_sweeps + 1), trials.sweeps[:, None]
    repeated = last - trials.cycling[:, None] * ((numbers - last) % 2)
    source = jnp.where(numbers <= last, numbers, repeated)
    return trials.history[jnp.arange(len(last))[:, None], source]


def _take(tree: Any, where: Any) -> Any:
    return jax.tree.map(lambda array: array[where], tree)


def _put(tree: Any, where: Any, part: Any) -> Any:
    return jax.tree.map(lambda array, values: array.at[where].set(values), tree, part)
