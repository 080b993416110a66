"""Fixed steps of a diffrax solver, in one loop over chunks of steps.

It is not `diffeqsolve`, whose one adjoint for both `grad` and `jvp` is slower than this loop.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.core.hardware import on_gpu
from jaxnet.core.tracing import Traced, trace
from jaxnet.simulation.fused.program import Unsupported
from jaxnet.simulation.inputs import by_stretch
from jaxnet.simulation.schedule import Chunks, Clock, Schedule, chunks_between_saves
from jaxnet.simulation.solvers import is_too_coarse, take_step
from jaxnet.simulation.system import Status, System, blown_up

# Each turn of a loop costs a GPU more than a small network's step does.
_STEPS_PER_GPU_TURN = 10
# Checking the step size costs three steps.
_STEPS_PER_CHECK = 150


_Outcome = tuple[PyTree, PyTree, Array]  # the record, the states, and whose steps were too large
_Advance = Callable[..., tuple[PyTree, Array]]


class _Stepper(eqx.Module):
    """The run as a pytree, so that a custom derivative sees all that it depends on."""

    step: Traced
    too_coarse: Traced
    observe: Traced
    schedule: Schedule
    fused: bool = eqx.field(static=True)

    def record(self, states: PyTree, index: Array, save: Array) -> PyTree:
        """What is observed at a save, from the states at the step before it."""
        if (offsets := self.schedule.save_offsets) is not None:
            offset = jnp.asarray(offsets).at[save].get(mode="clip")
            states = self.step(states, self.schedule.clock_at(index)._replace(dt=offset))
        return self.observe(states)

    def check(self, states: PyTree, start: Array, end: Array) -> Array:
        """Which trials' steps are too large, having just come from step `start` to `end`.

        It looks now and then, at the end of the run, and before an input jumps.
        """
        schedule = self.schedule
        stretch = schedule.stretch_of(end - 1)
        first, after = schedule.first_steps[stretch], schedule.first_steps[stretch + 1]
        at_edge = (end == after) & (after - first > _STEPS_PER_CHECK // 5)
        overdue = end // _STEPS_PER_CHECK > start // _STEPS_PER_CHECK
        due = at_edge | overdue | (end == schedule.total)
        clock = schedule.clock(end - 1, stretch)
        return lax.cond(due, lambda: self.too_coarse(states, clock), lambda: _none_of(states))


def integrate_fixed(
    system: System,
    initial: PyTree,
    schedule: Schedule,
    chunks: Chunks | None,
    *,
    solver: diffrax.AbstractSolver,
    reversible: bool,
    fused: bool,
) -> tuple[PyTree, PyTree, Array]:
    """What was recorded (trials first), the final states, and each trial's status.

    `chunks` serves derivatives in both modes, but needs a schedule known before compiling.
    Without it, `reversible` chooses reverse mode over forward mode.
    """
    if not (is_discrete := system.net.is_discrete):
        system = dataclasses.replace(system, inputs=by_stretch(system.inputs, schedule.ranks))

    def random_force(clock: Clock, states: PyTree, draw: int) -> PyTree:
        if schedule.idle_steps is None:
            return system.random_force(clock, states, draw)
        idle = clock.step < 0
        force = system.random_force(clock._replace(dt=jnp.where(idle, 1, clock.dt)), states, draw)
        return jax.tree.map(lambda part: jnp.where(idle, 0, part), force)

    def step(states: PyTree, clock: Clock) -> PyTree:
        def field(elapsed: Array, states: PyTree) -> PyTree:
            return system.field(clock.time + elapsed, clock.held, states)

        force = system.noise and functools.partial(random_force, clock, states)
        return take_step(solver, field, states, clock.dt, force)

    def iterate(states: PyTree, clock: Clock) -> PyTree:
        time = jnp.round(clock.time)
        following = system.next_states(time, states)
        if system.noise is None:
            return following
        return jax.tree.map(jnp.add, following, random_force(clock._replace(held=time), states, 0))

    def too_coarse(states: PyTree, clock: Clock) -> Array:
        if is_discrete:
            return _none_of(states)

        def frozen(_: Array, states: PyTree) -> PyTree:
            return system.field(clock.time, clock.held, states)

        quiet_step = functools.partial(take_step, solver, frozen)
        return is_too_coarse(quiet_step, lax.stop_gradient(states), clock.dt)

    clock = schedule.clock_at(schedule.total)
    functions = (
        trace(iterate if is_discrete else step, initial, clock),
        trace(too_coarse, initial, clock),
        trace(system.record, initial),
    )
    stepper = _Stepper(*functions, schedule, fused)
    if chunks is not None:
        recorded, final, coarse = _run_in_either_mode(stepper, initial, chunks)
    else:
        advance = _advance_reversibly if reversible else _advance
        recorded, final, coarse = _run(stepper, initial, chunks_between_saves(schedule), advance)
    failures = [blown_up(lax.stop_gradient(final)), coarse]
    status = jnp.select(
        failures, [Status.BLEW_UP.value, Status.STEP_TOO_LARGE.value], Status.OK.value
    )
    return recorded, final, status.astype(jnp.int8)


@eqx.filter_custom_jvp
def _run_in_either_mode(stepper: _Stepper, initial: PyTree, chunks: Chunks) -> _Outcome:
    return _run(stepper, initial, chunks_between_saves(stepper.schedule), _advance)


@_run_in_either_mode.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    advance = functools.partial(_advance_by_scan, primals[2])
    return eqx.filter_jvp(functools.partial(_run, advance=advance), primals, tangents)


def _run(stepper: _Stepper, initial: PyTree, chunks: Chunks, advance: _Advance) -> _Outcome:
    """The loop. Only the start of each group of chunks is kept for the backward pass."""

    def saved(kept: PyTree, saves: Array, seen: PyTree) -> PyTree:
        options: dict[str, Any] = {"mode": "drop", "unique_indices": True}
        return jax.tree.map(lambda kept, new: kept.at[:, saves].set(new, **options), kept, seen)

    def chunk(carry: _Outcome, index: Array) -> tuple[_Outcome, None]:
        kept, states, was_coarse = carry
        start, stop, save = bounds[index], bounds[index + 1], jnp.asarray(chunks.saves)[index]
        kept = saved(kept, save, stepper.record(states, start, save))
        states, coarse = advance(stepper, states, start, stop)
        return (kept, states, was_coarse | coarse), None

    def group(carry: _Outcome, indices: Array) -> tuple[_Outcome, None]:
        kept, states, coarse = lax.scan(chunk, carry, indices)[0]
        if chunks.longest:  # chunks of fixed length may be single steps, too short to check each
            coarse |= stepper.too_coarse(
                states, stepper.schedule.clock_at(bounds[indices[-1] + 1] - 1)
            )
        return (kept, states, coarse), None

    bounds = jnp.asarray(chunks.bounds)
    count, shapes = len(stepper.schedule.save_steps), jax.eval_shape(stepper.observe, initial)
    empty = jax.tree.map(lambda s: jnp.zeros((s.shape[0], count, *s.shape[1:]), s.dtype), shapes)
    kept, final, coarse = lax.scan(
        jax.checkpoint(group, prevent_cse=False) if chunks.groups > 1 else group,
        (empty, initial, _none_of(initial)),
        jnp.arange(len(chunks.saves)).reshape(chunks.groups, -1),
    )[0]
    last = jax.tree.map(lambda part: part[:, None], stepper.observe(final))
    return saved(kept, chunks.final_saves, last), final, coarse


def _advance(stepper: _Stepper, states: PyTree, start: Array, stop: Array) -> tuple[PyTree, Array]:
    """In loops whose lengths are values, and so never recompile."""

    def cross_stretch(carry: tuple[PyTree, Array, Array]) -> tuple[PyTree, Array, Array]:
        states, coarse, start = carry
        stretch = stepper.schedule.stretch_of(start)
        end = jnp.minimum(stop, stepper.schedule.first_steps[stretch + 1])
        states = _advance_within(stepper, stretch, states, start, end)
        return states, coarse | stepper.check(states, start, end), end

    first = states, _none_of(states), start
    return lax.while_loop(lambda carry: carry[2] < stop, cross_stretch, first)[:2]


def _advance_within(
    stepper: _Stepper, stretch: Array, states: PyTree, start: Array, stop: Array
) -> PyTree:
    clock = functools.partial(stepper.schedule.clock, stretch=stretch)
    if stepper.fused:
        from jaxnet.simulation.fused.kernel import fused_steps  # Pallas is slow to import

        try:
            return fused_steps(stepper.step, states, clock(start), stop - start)
        except Unsupported as reason:
            message = f"The run is not fused, since the kernel can't take this: {reason}"
            warnings.warn(message[:300], stacklevel=2)
    unrolled = _STEPS_PER_GPU_TURN if on_gpu() else 1
    return repeat_steps(
        lambda index, y: stepper.step(y, clock(index)), states, start, stop, unrolled
    )


def repeat_steps(
    step: Callable[[Array, PyTree], PyTree],
    states: PyTree,
    start: Array,
    stop: Array,
    unrolled: int,
) -> PyTree:
    """`lax.fori_loop`, unrolled although its bounds are values."""

    def several(turn: Array, states: PyTree) -> PyTree:
        for within in range(unrolled):
            states = _unfused(step(start + turn * unrolled + within, states))
        return states

    if unrolled > 1:
        turns = (stop - start) // unrolled
        states = lax.fori_loop(jnp.int32(0), turns, several, states)
        start += turns * unrolled
    return lax.fori_loop(start, stop, step, states)


def _advance_reversibly(
    stepper: _Stepper, states: PyTree, start: Array, stop: Array
) -> tuple[PyTree, Array]:
    def step(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        states, index = carry
        return stepper.step(states, stepper.schedule.clock_at(index)), index + 1

    states, _ = eqxi.while_loop(
        lambda carry: carry[1] < stop, step, (states, start), kind="checkpointed", checkpoints=32
    )
    return states, stepper.check(states, start, stop)


def _advance_by_scan(
    chunks: Chunks, stepper: _Stepper, states: PyTree, start: Array, stop: Array
) -> tuple[PyTree, Array]:
    # Products are kept for the backward pass; the cheap work between them is done again.
    policy = jax.checkpoint_policies.dots_saveable

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def step(states: PyTree, turn: tuple[Clock, Array]) -> tuple[PyTree, None]:
        moved = stepper.step(states, turn[0])
        if chunks.padded:
            moved = jax.tree.map(functools.partial(jnp.where, turn[1]), moved, states)
        return _unfused(moved) if chunks.unrolled > 1 else moved, None

    steps = start + jnp.arange(chunks.longest, dtype=jnp.int32)
    turns = stepper.schedule.clock_at(steps), steps < stop
    return lax.scan(step, states, turns, unroll=chunks.unrolled)[0], _none_of(states)


def _unfused(states: PyTree) -> PyTree:
    """Without a barrier, XLA fuses unrolled steps into each other and computes them many times."""
    return lax.optimization_barrier(states)


def _none_of(states: PyTree) -> Array:
    return jnp.zeros(len(jax.tree.leaves(states)[0]), bool)
