"""The stretches between the inputs' edges, and the equal fixed steps within each."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.core.checks import is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.hardware import on_gpu

_MOST_STEPS = 2**31 - 1
_STEPS_PER_GPU_TURN = 5  # half of a plain run's, since the backward pass doubles the program


class Stretches(NamedTuple):
    """A run cut at S + 1 edges. Those that coincide keep an order, with a span of zero between."""

    edges: Array  # (S + 1,), clipped to the run
    spans: Array  # (S,)
    ranks: Array  # the stretch that each of the inputs' edges begins, as a float
    saves: Array  # the stretch that each save begins, if the run is cut at them
    first: Array  # the first and last stretches that lie within the run
    last: Array


class Clock(NamedTuple):
    """Where one step is."""

    step: Array  # what keys its noise; -1 for a step that only carries derivatives
    time: Array
    dt: Array
    held: Array  # the index of the step's stretch, at which to read inputs that jump


class Schedule(eqx.Module):
    """Steps for S stretches, and the step before each of T saves.

    A save between two steps is reached by a shorter step on the side, so that what is saved
    never changes the trajectory.
    """

    edges: Array  # (S + 1,)
    first_steps: Array  # (S + 1,)
    step_sizes: Array  # (S,)
    save_steps: Array  # (T,)
    save_offsets: Array | None  # (T,), or None if every save falls on a step
    ranks: Array  # as in `Stretches`
    # (S + 1,), how many steps before each stretch only carry derivatives; None if there are none
    idle_steps: Array | None

    @property
    def total(self) -> Array:
        return self.first_steps[-1]

    def stretch_of(self, index: Array) -> Array:
        inner = self.first_steps[1:-1]
        return jnp.searchsorted(inner, index, side="right", method="scan_unrolled")

    def clock(self, index: Array, stretch: Array) -> Clock:
        start, dt = self.edges[stretch], self.step_sizes[stretch]
        time = start + (index - self.first_steps[stretch]).astype(dt.dtype) * dt
        if (idle := self.idle_steps) is not None:
            index = jnp.where(idle[stretch + 1] > idle[stretch], -1, index - idle[stretch])
        return Clock(index, time, dt, stretch.astype(dt.dtype))

    def clock_at(self, index: Array) -> Clock:
        """Past the end, this is the last step's clock."""
        index = jnp.minimum(index, self.total - 1)
        return self.clock(index, self.stretch_of(index))


class Chunks(eqx.Module):
    """The steps cut into C chunks, in equal groups, so that saves fall at the chunks' starts.

    Reverse mode needs chunks of a fixed length. A group then has about the square root of all the
    steps, and is recomputed from its start in the backward pass.
    """

    bounds: Any  # (C + 1,)
    saves: Any  # the save that each chunk begins with, or one past the last for none
    final_saves: Any  # those that no chunk begins with, at the end of the run
    groups: int = eqx.field(static=True)
    longest: int = eqx.field(static=True, default=0)  # zero if their lengths are free
    unrolled: int = eqx.field(static=True, default=1)
    padded: bool = eqx.field(static=True, default=False)


def cut_stretches(
    duration: Any, jumps: list[Any], remainders: Any = (), saves: Any = (), xp: Any = jnp
) -> Stretches:
    """Cut the run at `jumps` and `saves`. `xp` is NumPy where all are known before compiling.

    `remainders` are what rounding took from `jumps`, and give a brief stretch its true span.
    """
    parts = [xp.ravel(xp.asarray(part, float)) for part in (0, saves, duration, *jumps)]
    marks, end = xp.concatenate(parts), 1 + len(parts[1])
    index, lost = xp.arange(len(marks)), xp.zeros_like(marks)
    if remainders:
        lost = xp.concatenate([lost[: end + 1], *remainders])
        lost = lost if xp is np else lax.stop_gradient(lost)
    # Among equals the inputs' edges come last, so a derivative is that of moving them later.
    order = xp.lexsort((lost, marks)) if len(marks) > 2 else index
    ranks = (xp.argsort(order) if len(marks) > 2 else index).astype(np.int32)
    before, after = index < ranks[0], index > ranks[end]
    edges = xp.where(before, 0, xp.where(after, duration, marks[order]))
    spans = xp.diff(edges) + xp.diff(xp.where(before | after, 0, lost[order]))
    jump_ranks = ranks[end + 1 :].astype(jnp.result_type(float))
    return Stretches(edges, spans, jump_ranks, ranks[1:end], ranks[0], ranks[end] - 1)


def plan_steps(
    duration: Any,
    dt: Any,
    jumps: list[Any],
    times: Any,
    *,
    land_on_saves: bool,
    remainders: Any = (),
) -> Schedule:
    """Cover each stretch with the fewest equal steps no longer than `dt`."""
    concrete, dtype = is_concrete(duration, dt, jumps, times, remainders), jnp.result_type(float)
    xp: Any = np if concrete else jnp
    duration, dt, times = (xp.asarray(value, float) for value in (duration, dt, times))
    if concrete and duration / dt > _MOST_STEPS:
        raise InputError(
            f"A duration of {duration:g} at dt = {dt:g} is over {_MOST_STEPS:,} steps."
        )
    cut = cut_stretches(duration, jumps, remainders, times if land_on_saves else (), xp)
    edges, spans = cut.edges, cut.spans

    # Times that differ by rounding alone count as the same, unless an input is as brief as that.
    rounding = 2 * float(jnp.finfo(dtype).eps)
    counts = xp.maximum(xp.ceil((spans - rounding * edges[1:]) / dt), 0).astype(np.int32)
    steady = _steady_spans(duration, jumps, edges, xp)
    counts = xp.maximum(counts, spans > 0.01 * steady)
    idle_steps = None
    if not is_concrete(jumps):
        # Even a stretch of no length grows as its edges move.
        index = xp.arange(len(spans))
        idle = (counts == 0) & (index >= cut.first) & (edges[:-1] < duration)
        counts, idle_steps = counts + idle, _running_total(idle, xp)
    sizes = spans / xp.maximum(counts, 1)
    first_steps = _running_total(counts, xp)

    save_steps, offsets = first_steps[cut.saves], None
    if not land_on_saves:
        stretch = xp.maximum(xp.searchsorted(edges[1:-1], times, side="left"), cut.first)
        elapsed, size = times - edges[stretch], sizes[stretch]
        slack = xp.minimum(rounding * times, 0.01 * spans[stretch])
        whole = xp.floor((elapsed + slack) / xp.where(size > 0, size, 1))
        whole = xp.minimum(whole, counts[stretch])
        save_steps, offsets = first_steps[stretch] + whole.astype(np.int32), elapsed - whole * size
        on_steps = concrete and np.all(np.abs(offsets) <= 2 * slack)
        offsets = None if on_steps else offsets.astype(dtype)
    return Schedule(
        edges.astype(dtype),
        first_steps,
        sizes.astype(dtype),
        save_steps,
        offsets,
        cut.ranks,
        idle_steps,
    )


def _steady_spans(duration: Any, jumps: list[Any], edges: Any, xp: Any) -> Any:
    """For each stretch, the time between the inputs' edges on either side of it."""
    steady = cut_stretches(duration, jumps, xp=xp)
    return steady.spans[xp.searchsorted(steady.edges[1:-1], edges[:-1], side="right")]


def _running_total(counts: Any, xp: Any) -> Any:
    return xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(counts, dtype=np.int32)])


def chunks_between_saves(schedule: Schedule) -> Chunks:
    bounds = jnp.hstack([jnp.int32(0), schedule.save_steps, schedule.total])
    saves = np.roll(np.arange(len(bounds) - 1, dtype=np.int32), 1)
    return Chunks(bounds, saves, saves[:0], groups=len(saves))


def plan_chunks(schedule: Schedule) -> Chunks:
    total, saves = int(schedule.total), np.asarray(schedule.save_steps)
    early = saves[saves < total]
    # The steps before the first save are one more span, of no chunks if there are none.
    span_starts = np.concatenate([[0], early])
    spans = np.diff(span_starts, append=total)
    # Keeping every state of a short run costs little, and saves the recomputation.
    steps_per_group = max(math.isqrt(total), 64)
    limit = max(min(steps_per_group, 2 * total // len(spans)), 1)
    # The length that wastes fewest steps on padding. Unless it is a whole number of turns of the
    # loop, XLA copies all the states that the chunk has kept, to join on the last few.
    unrolled = min(_STEPS_PER_GPU_TURN if on_gpu() else 1, limit)
    choices = unrolled * np.arange(-(-limit // unrolled), (limit - 1) // (2 * unrolled), -1)
    distinct, repeats = np.unique(spans, return_counts=True)
    longest = int(choices[np.argmin(-(-distinct // choices[:, None]) @ repeats * choices)])
    counts = np.maximum(-(-spans // longest), np.arange(len(spans)) > 0)

    span = np.repeat(np.arange(len(spans)), counts)
    first_chunks = np.cumsum(counts) - counts
    starts = span_starts[span] + (np.arange(len(span)) - first_chunks[span]) * longest
    groups = math.ceil(len(starts) / max(steps_per_group // longest, 1))
    size = groups * math.ceil(len(starts) / groups)
    bounds = np.pad(starts, (0, size + 1 - len(starts)), constant_values=total).astype(np.int32)
    begun = np.full(size, len(saves), np.int32)
    begun[first_chunks[1:]] = np.arange(len(early))
    late, padded = np.arange(len(early), len(saves)), bool((np.diff(bounds) < longest).any())
    return Chunks(bounds, begun, late, groups, longest, unrolled, padded)
