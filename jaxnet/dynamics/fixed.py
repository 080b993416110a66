"""Fixed steps: a lean loop for plain runs, and a checkpointed one when derivatives are taken."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.dynamics.fused.program import Unsupported
from jaxnet.dynamics.schedule import Chunks, Clock, Schedule
from jaxnet.dynamics.solvers import take_step
from jaxnet.dynamics.system import Status, System, blown_up, lengths
from jaxnet.dynamics.tracing import Traced, trace

# Each turn of a loop costs a GPU more than a small network's step does.
_STEPS_PER_GPU_TURN = 10


class _Stepper(eqx.Module):
    """The run as a pytree, so that a custom derivative sees all that it depends on."""

    step: Traced
    observe: Traced
    schedule: Schedule
    fused: bool = eqx.field(static=True)

    def record(self, states: PyTree, index: Array, offset: Array | None) -> PyTree:
        """Observe the states `offset` after the start of a step."""
        if offset is not None:
            states = self.step(states, self.schedule.clock_at(index)._replace(dt=offset))
        return self.observe(states)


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

    def step(states: PyTree, clock: Clock) -> PyTree:
        def field(elapsed: Array, states: PyTree) -> PyTree:
            return system.field(clock.time + elapsed, clock.held, states)

        force = system.noise and functools.partial(system.random_force, clock, states)
        return take_step(solver, field, states, clock.dt, force)

    last = schedule.clock_at(schedule.total)
    stepper = _Stepper(trace(step, initial, last), trace(system.record, initial), schedule, fused)
    if chunks is not None:
        recorded, final = _run(stepper, initial, chunks)
    else:
        recorded, final = _run_by_saves(
            stepper, initial, _advance_reversibly if reversible else _advance
        )

    end = lax.stop_gradient(final)
    coarse = _is_too_coarse(
        lambda _, y: system.field(last.time, last.held, y), solver, end, last.dt
    )
    status = jnp.where(
        blown_up(end), Status.BLEW_UP, jnp.where(coarse, Status.STEP_TOO_LARGE, Status.OK)
    )
    return recorded, final, status.astype(jnp.int8)


def _is_too_coarse(field: Any, solver: diffrax.AbstractSolver, states: PyTree, dt: Array) -> Array:
    """Whether one more step is mostly error, as two half steps tell.

    Past its stability limit a solver can settle into a cycle or a false fixed point that looks
    plausible. There the unstable mode fills the step, and half steps go somewhere else.
    """

    def follow(previous: PyTree, turn: Array) -> tuple[PyTree, PyTree]:
        start = jax.tree.map(functools.partial(jnp.where, turn < 2), states, previous)
        end = lax.stop_gradient(take_step(solver, field, start, jnp.where(turn == 0, dt, dt / 2)))
        return end, jax.tree.map(jnp.subtract, end, states)

    moves = lax.scan(follow, states, jnp.arange(3))[1]
    whole, halves = (jax.tree.map(lambda part, turn=turn: part[turn], moves) for turn in (0, 2))
    error = lengths(jax.tree.map(jnp.subtract, whole, halves))
    return error > jnp.maximum(
        0.4 * jnp.maximum(lengths(whole), lengths(halves)), 1e-4 * lengths(states)
    )


@eqx.filter_custom_jvp
def _run(stepper: _Stepper, initial: PyTree, chunks: Chunks) -> tuple[PyTree, PyTree]:
    return _run_by_saves(stepper, initial, _advance)


@_run.def_jvp
def _(primals: Any, tangents: Any) -> Any:
    return eqx.filter_jvp(_run_by_chunks, primals, tangents)


def _run_by_saves(
    stepper: _Stepper, initial: PyTree, advance: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    """Go from save to save, in loops whose lengths are values and so never recompile."""
    schedule, count = stepper.schedule, len(stepper.schedule.save_steps)
    stops = jnp.append(schedule.save_steps, schedule.total)
    starts = jnp.append(jnp.int32(0), schedule.save_steps)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def reach(states: PyTree, save: Array) -> tuple[PyTree, PyTree]:
        states = advance(stepper, states, starts[save], stops[save])
        offset = None if schedule.save_offsets is None else schedule.save_offsets[save % count]
        return states, stepper.record(states, stops[save], offset)

    def visit(carry: tuple[PyTree, PyTree], save: Array) -> tuple[Any, None]:
        states, seen = reach(carry[0], save)
        # The last turn, from the last save to the end, is out of bounds and writes nothing.
        kept = jax.tree.map(
            lambda kept, new: kept.at[:, save].set(new, mode="drop"), carry[1], seen
        )
        return (states, kept), None

    shapes = jax.eval_shape(lambda: stepper.observe(initial))
    empty = jax.tree.map(lambda s: jnp.zeros((s.shape[0], count, *s.shape[1:]), s.dtype), shapes)
    final, recorded = lax.scan(visit, (initial, empty), jnp.arange(count + 1))[0]
    return recorded, final


def _advance(stepper: _Stepper, states: PyTree, start: Array, stop: Array) -> PyTree:
    schedule = stepper.schedule
    unrolled = _STEPS_PER_GPU_TURN if jax.default_backend() == "gpu" else 1

    def cross_stretch(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        states, start = carry
        stretch = schedule.stretch_of(start)
        end = jnp.minimum(stop, schedule.first_steps[stretch + 1])
        if stepper.fused:
            # Pallas is slow to import, and only this path needs it.
            from jaxnet.dynamics.fused.kernel import fused_steps

            with contextlib.suppress(Unsupported):
                clock = schedule.clock(start, stretch)
                return fused_steps(stepper.step, states, clock, end - start), end

        def step(index: Array, states: PyTree) -> PyTree:
            return stepper.step(states, schedule.clock(index, stretch))

        return repeat_steps(step, states, start, end, unrolled), end

    return lax.while_loop(lambda carry: carry[1] < stop, cross_stretch, (states, start))[0]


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
            # Without the barrier, XLA fuses steps into each other and computes them many times.
            states = lax.optimization_barrier(step(start + turn * unrolled + within, states))
        return states

    if unrolled > 1:
        turns = (stop - start) // unrolled
        states = lax.fori_loop(jnp.int32(0), turns, several, states)
        start += turns * unrolled
    return lax.fori_loop(start, stop, step, states)


def _advance_reversibly(stepper: _Stepper, states: PyTree, start: Array, stop: Array) -> PyTree:
    def step(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        states, index = carry
        return stepper.step(states, stepper.schedule.clock_at(index)), index + 1

    return eqxi.while_loop(
        lambda carry: carry[1] < stop, step, (states, start), kind="checkpointed", checkpoints=32
    )[0]


def _run_by_chunks(stepper: _Stepper, initial: PyTree, chunks: Chunks) -> tuple[PyTree, PyTree]:
    # Products are kept for the backward pass; the cheap work between them is done again.
    remember = functools.partial(
        jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable
    )

    @remember
    def step(states: PyTree, turn: tuple[Clock, Array]) -> tuple[PyTree, None]:
        clock, real = turn
        moved = stepper.step(states, clock)
        return jax.tree.map(
            functools.partial(jnp.where, real), moved, states
        ) if chunks.padded else moved, None

    def chunk(states: PyTree, span: tuple[Array, Array, Array | None]) -> tuple[PyTree, PyTree]:
        start, length, offset = span
        within = jnp.arange(chunks.longest, dtype=jnp.int32)
        turns = stepper.schedule.clock_at(start + within), within < length
        unroll = _STEPS_PER_GPU_TURN // 2 if jax.default_backend() == "gpu" else 1
        return lax.scan(step, states, turns, unroll=unroll)[0], stepper.record(
            states, start, offset
        )

    def group(states: PyTree, spans: Any) -> tuple[PyTree, PyTree]:
        return lax.scan(chunk, states, spans)

    if len(chunks.starts) > 1:
        group = jax.checkpoint(group, prevent_cse=False)
    final, seen = lax.scan(group, initial, (chunks.starts, chunks.lengths, chunks.offsets))

    def gather(seen: Array, last: Array) -> Array:
        in_order = jnp.concatenate([seen.reshape(-1, *last.shape), last[None]])
        return jnp.moveaxis(in_order[chunks.saved], 0, 1)

    return jax.tree.map(gather, seen, stepper.observe(final)), final
