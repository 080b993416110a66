"""`recall` by block sweeps: all the trials, a batch at a time, on each device."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxnet.core.devices import with_wide_vectors
from jaxnet.core.tracing import thawed
from jaxnet.memories.base import AbstractMemory
from jaxnet.memories.engine.settle import Stop, Trials, settle
from jaxnet.memories.engine.sharding import partition
from jaxnet.memories.engine.sweep import BlockSweep
from jaxnet.memories.plan import DEVICE_AXIS, Plan, round_up


@with_wide_vectors(jax.jit, static_argnames=("plan", "mesh"))
def run_trials(
    memory: AbstractMemory, cues: Array, noise: Any, stop: Stop, plan: Plan, mesh: Mesh | None
) -> tuple[dict[str, Any], Trials | None]:
    """The fields of a `Recall`, and the trials themselves if `stop` has a pause.

    `cues` are int8, (..., N), and `noise` is (temperature, key).
    """
    shape, cues = cues.shape[:-1], cues.reshape(-1, plan.size)
    total = round_up(len(cues), plan.batch * (mesh.size if mesh else 1))
    index = jnp.where(jnp.arange(total) < len(cues), jnp.arange(total, dtype=jnp.int32), -1)
    run = partial(_on_one_device, plan)
    if mesh:
        shared, everywhere = PartitionSpec(DEVICE_AXIS), PartitionSpec()
        specs = partition(memory, plan.split), shared, shared, everywhere, everywhere
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=shared, check_vma=False)
    padded = jnp.pad(cues, ((0, total - len(cues)), (0, 0)))
    results, paused = run(memory, padded, index, noise, stop)
    return shaped_like_cues(results, shape), jax.tree.map(lambda part: part[: len(cues)], paused)


def shaped_like_cues(results: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The results without their padding, with the cues' batch axes, and with spins as floats."""

    def finished(array: Array) -> Array:
        array = array[: math.prod(shape)].reshape(shape + array.shape[1:])
        return array.astype(float) if array.dtype == jnp.int8 else array

    return jax.tree.map(finished, results)


def _on_one_device(
    plan: Plan, memory: AbstractMemory, cues: Array, index: Array, noise: Any, stop: Stop
) -> tuple[dict[str, Any], Trials | None]:
    fields, width = thawed(memory).fields(plan), plan.batch
    sweep = BlockSweep(fields, *noise)

    def observe(spins: Array, summary: Any) -> Array:
        if stop.record == "states":
            return spins[:, : plan.size]
        return (fields.energy if stop.record == "energy" else fields.overlaps)(summary)

    def run_batch(cues: Array, index: Array) -> tuple[dict[str, Any], Trials | None]:
        spins = jnp.pad(cues, ((0, 0), (0, plan.padded_size - plan.size)))
        start = Trials.starting(spins, index, plan), sweep.summarise(spins)
        trials, summary = settle(sweep, stop, *start, observe if stop.record else None)
        measured = {"overlaps": fields.overlaps(summary), "energy": fields.energy(summary)}
        return trials.results(plan.size) | measured, None if stop.pause is None else trials

    if len(cues) == width:
        return run_batch(cues, index)
    batches = cues.reshape(-1, width, plan.size), index.reshape(-1, width)
    results = lax.map(lambda batch: run_batch(*batch), batches)
    return jax.tree.map(lambda array: array.reshape(len(cues), *array.shape[2:]), results)
