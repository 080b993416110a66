"""Recall: running a binary memory from cues."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int32, PRNGKeyArray

from jaxnet.core.checks import (
    as_count,
    as_key,
    as_scalar,
    check_choice,
    check_neurons,
    is_concrete,
    readable,
    refuse_if,
)
from jaxnet.core.errors import InputError
from jaxnet.core.hardware import launch
from jaxnet.core.limits import require_memory
from jaxnet.core.results import Result
from jaxnet.core.staleness import drop_stale_programs
from jaxnet.core.tracing import frozen
from jaxnet.memories.base import AbstractMemory
from jaxnet.memories.digits import SATURATION
from jaxnet.memories.engine.batches import run_trials
from jaxnet.memories.engine.event_batches import run_events, summarised
from jaxnet.memories.engine.event_plan import event_layout, plan_events
from jaxnet.memories.engine.settle import Stop
from jaxnet.memories.engine.sharding import choose_devices, place
from jaxnet.memories.patterns import as_spins
from jaxnet.memories.plan import Costs, make_plan


class Recall(Result):
    """Where each trial ended. `...` stands for the batch axes of the cues.

    Attributes:
        states: The final spins, (..., N).
        overlaps: Their overlap with each pattern, (..., P).
        energy: Their energy, (...).
        sweeps: The sweeps that were run, including the one that found nothing left to change.
        converged: Whether the trial reached a fixed point. Never true with noise.
        cycling: Whether it fell into a 2-cycle instead.
        history: What `record` asked for, (..., sweeps + 1, ...), starting with the cue's.
        recorded: The name of what `history` holds.
    """

    states: Float[Array, "... N"]
    overlaps: Float[Array, "... P"]
    energy: Float[Array, "..."]
    sweeps: Int32[Array, "..."]
    converged: Bool[Array, "..."]
    cycling: Bool[Array, "..."]
    history: Array | None
    recorded: str | None = eqx.field(static=True)


def recall(
    memory: AbstractMemory,
    cues: ArrayLike,
    update: Literal["sequential", "random", "parallel"] = "sequential",
    temperature: ArrayLike = 0.0,
    key: PRNGKeyArray | None = None,
    max_sweeps: int | None = None,
    *,
    record: Literal["overlaps", "energy", "states"] | None = None,
) -> Recall:
    """Run a binary memory from each of the cues.

        h_i = sum_j J_ij s_j
        T = 0:  s_i <- sign(h_i), and a zero field keeps the spin
        T > 0:  s_i <- +1 with probability (1 + tanh(h_i / T)) / 2

    The result is that of a plain loop over neurons, whatever the batch or the devices.

    Args:
        memory: A `Hopfield`, `PolynomialMemory` or `SparseMemory`, or your own `AbstractMemory`.
        cues: The starting states, (..., N): +-1, or 0/1 for a `SparseMemory`.
        update: `"sequential"` visits neurons 0, 1, ... N-1; `"random"` takes a new order each
            sweep, shared by the batch; `"parallel"` updates all at once.
        temperature: T.
        key: Needed for noise and for random order. A trial's noise depends on the key and on its
            position among the cues.
        max_sweeps: Needed with noise. Otherwise each trial runs by default until it is fixed or in
            a 2-cycle, for at most max(1000, N) sweeps, or 1000 if weights may be asymmetric.
        record: Keep the `"overlaps"`, `"energy"` or `"states"` after each sweep, as `history`.

    >>> patterns = jn.random_patterns(jax.random.key(0), 5, 200)
    >>> cues = jn.corrupt(jax.random.key(1), patterns, 0.2)
    >>> out = jn.recall(jn.Hopfield(patterns), cues)
    >>> bool((out.states == patterns).all())
    True
    """
    if not isinstance(memory, AbstractMemory):
        raise InputError(
            f"`memory` must be a binary memory such as `jn.Hopfield(patterns)`, not a "
            f"{type(memory).__name__}. Rate networks run through `jn.simulate`."
        )
    check_choice("update", update, ("sequential", "random", "parallel"))
    spins = _as_cues(cues, memory)
    costs = memory.costs(update != "parallel", False)
    heat = _as_temperature(temperature, memory.is_noisy, costs.shape)
    noisy = heat is not None
    if noisy or update == "random":
        key = as_key(key, "Recall with noise" if noisy else "Recall in random order")
    if max_sweeps is not None:
        max_sweeps = as_count("max_sweeps", max_sweeps, minimum=0)
    elif noisy:
        raise InputError("With noise nothing settles: say how long to run, with `max_sweeps`.")
    noise = heat, key if noisy or update == "random" else None

    # Symmetric memories always settle, in time; asymmetric weights may wander for ever.
    generous = max(1000, costs.is_symmetric * memory.size)
    limit = generous if max_sweeps is None else min(max_sweeps, 2**31 - 1)
    drop_stale_programs(memory, _all_of, lambda: [np.ones(memory.size, np.int8)])
    if record is not None:
        check_choice("record", record, ("overlaps", "energy", "states"))
        if max_sweeps is None:
            needed = recall(memory, spins, update, key=key).sweeps
            if not is_concrete(needed):
                raise InputError("Under `jit` or `vmap`, `record` needs `max_sweeps`.")
            limit = int(np.asarray(needed).max())
    stop = Stop(np.int32(limit), np.bool_(max_sweeps is not None), record, limit if record else 0)
    return Recall(**_run(memory, costs, spins, update, noise, stop), recorded=record)


def _all_of(memory: AbstractMemory, state: Array) -> Any:
    """Everything that `recall` computes with a user's memory or weights."""
    plan = event_layout(memory.costs(False, False), 1, "parallel")
    fields, rows, summary = summarised(plan, memory, state[None])
    return fields.sums(summary, rows, state[None]), fields.overlaps(summary), fields.energy(summary)


def _run(
    memory: AbstractMemory, costs: Costs, cues: Any, update: str, noise: Any, stop: Stop
) -> dict[str, Any]:
    trials = math.prod(cues.shape[:-1])
    mesh, split = choose_devices(memory, trials, (cues, noise))
    costs, memory = memory.costs(update != "parallel", True) if split else costs, frozen(memory)
    count, size = costs.shape
    share = -(-trials // (mesh.size if mesh else 1))
    recorded = {"overlaps": count, "states": size}.get(stop.record or "", 1)
    require_memory(
        share
        * (size + count + 3 * recorded * stop.recorded_sweeps)
        * jnp.result_type(float).itemsize,
        f"The result of {trials:,} trials of {size:,} neurons",
        "Pass fewer cues at a time" + (", or record fewer sweeps." if stop.record else "."),
    )
    noisy, recording = noise[0] is not None, stop.record is not None
    events = None
    if not (noisy or recording or mesh):
        events = plan_events(costs, trials, update, np.asarray(stop.limit).item())
    if events and not events.block_sweeps:
        return run_events(memory, cues, noise[1], stop, events.plan)
    plan = make_plan(costs, share, update, noisy=noisy, recording=recording, split=split)
    if mesh:
        memory = place(memory, mesh, split)
        cues, noise = jax.device_put((cues, noise), NamedSharding(mesh, PartitionSpec()))
    first = dataclasses.replace(stop, pause=np.int32(events.block_sweeps)) if events else stop
    results, paused = launch(run_trials, memory, cues, noise, first, plan, mesh)
    if events and np.asarray(paused.moving).any():
        return run_events(memory, cues, noise[1], stop, events.plan, paused)
    return results


def _as_cues(cues: Any, memory: AbstractMemory) -> Any:
    spins = as_spins(
        "cues", cues.toarray() if hasattr(cues, "toarray") else cues, silent=memory.silent
    )
    check_neurons("cues", spins, memory.size)
    if not spins.size:
        raise InputError(f"`cues` of shape {spins.shape} holds no cue.")
    return spins


def _as_temperature(
    temperature: ArrayLike, spontaneous: bool, shape: tuple[int, int]
) -> Array | None:
    """The temperature, or None if the dynamics are known to have no noise."""
    if isinstance(temperature, int | float) and temperature == 0 and not spontaneous:
        return None
    heat = as_scalar("temperature", temperature, or_zero=True)
    if math.prod(shape) >= SATURATION:
        hottest = SATURATION / 12 / shape[1]  # noise reaches 12 T, and must not saturate
        message = f"In so large a network `temperature` must be below {hottest:.0f}"
        heat = refuse_if(heat, readable(heat) > hottest, message)
    return heat if not is_concrete(heat) or float(heat) or spontaneous else None
