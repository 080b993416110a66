"""`recall` by event-driven sweeps: store the weights once, and share the trials among the cores."""

import dataclasses
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, PRNGKeyArray

from jaxnet.core.devices import on_cores, with_wide_vectors
from jaxnet.core.tracing import is_transformed, thawed
from jaxnet.memories.base import AbstractMemory
from jaxnet.memories.engine.batches import shaped_like_cues
from jaxnet.memories.engine.events import EventSweep, IntegerWeights
from jaxnet.memories.engine.settle import Stop, Trials, settle
from jaxnet.memories.fields import Fields
from jaxnet.memories.patterns import with_stored_patterns
from jaxnet.memories.plan import Plan

_compiled = with_wide_vectors(jax.jit, static_argnums=0)


def run_events(
    memory: AbstractMemory,
    cues: Array,
    key: PRNGKeyArray | None,
    stop: Stop,
    plan: Plan,
    paused: Trials | None = None,
) -> dict[str, Any]:
    """The fields of a `Recall`, for int8 `cues` (..., N), or for trials `paused` on their way."""
    memory = with_stored_patterns(memory)  # far smaller than the matrix to come
    if is_transformed():
        return _run_traced(plan, memory, cues, key, stop)
    weights, batches = _prepare(plan, memory, cues if paused is None else paused)
    settled = on_cores(lambda batch: _settle(plan, weights, key, stop, *batch), batches)
    return _measure((plan, cues.shape[:-1]), memory, settled)


@partial(jax.jit, static_argnums=0)
def _run_traced(
    plan: Plan, memory: AbstractMemory, cues: Array, key: Any, stop: Stop
) -> dict[str, Any]:
    # Batched, every step of these loops would pass over whole arrays, and all matrices be held.
    @sequential_vmap
    def run(memory: AbstractMemory, cues: Array, key: Any, stop: Stop) -> list[Trials]:
        weights, batches = _prepare(plan, memory, cues)
        return [_settle(plan, weights, key, stop, *batch) for batch in batches]

    settled = run(lax.stop_gradient(memory), cues, key, stop)
    return _measure((plan, cues.shape[:-1]), memory, settled)


@_compiled
def _prepare(
    plan: Plan, memory: AbstractMemory, start: Array | Trials
) -> tuple[IntegerWeights, list[tuple[Trials, Array]]]:
    """The weights, and each batch of trials with its fields."""
    if not isinstance(start, Trials):
        cues = start.reshape(-1, plan.size)
        start = Trials.starting(cues, jnp.arange(len(cues), dtype=jnp.int32), plan)

    def padded(part: Array) -> Array:
        """Whole batches, filled up with trials that don't move; and no neurons past the last."""
        part = part[:, : plan.size] if part.ndim > 1 else part
        return jnp.pad(part, [(0, -len(part) % plan.batch), (0, 0)][: part.ndim])

    trials = jax.tree.map(padded, start)
    fields, rows, summary = summarised(plan, memory, trials.spins)
    weights, sums = fields.as_integers(fields.sums(summary, rows, trials.spins), trials.spins)
    batches = [slice(first, first + plan.batch) for first in range(0, len(sums), plan.batch)]
    return weights, [jax.tree.map(itemgetter(batch), (trials, sums)) for batch in batches]


@_compiled
def _settle(
    plan: Plan, weights: IntegerWeights, key: Any, stop: Stop, trials: Trials, fields: Array
) -> Trials:
    return settle(EventSweep(weights, plan, key), stop, trials, fields)[0]


@_compiled
def _measure(
    layout: tuple[Plan, tuple[int, ...]], memory: AbstractMemory, batches: list[Trials]
) -> dict[str, Any]:
    plan, shape = layout
    trials = jax.tree.map(lambda *parts: jnp.concatenate(parts), *batches)
    fields, _, summary = summarised(plan, memory, trials.spins)
    measured = {"overlaps": fields.overlaps(summary), "energy": fields.energy(summary)}
    return shaped_like_cues(trials.results(plan.size) | measured, shape)


def summarised(plan: Plan, memory: AbstractMemory, spins: Array) -> tuple[Fields, Any, Any]:
    """The fields, rows and summary that a parallel step of all these spins would start from."""
    # Planned as for one trial, a matrix is used as it lies: one product can't repay a transpose.
    plan = dataclasses.replace(plan, update="parallel", stages=((1, 1),))
    fields = thawed(memory).fields(plan)
    rows = fields.rows(jnp.arange(plan.size))
    return fields, rows, fields.add(fields.empty(len(spins)), rows, spins)
