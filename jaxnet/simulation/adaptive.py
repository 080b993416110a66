"""Error-controlled steps, shared by a batch so that its products stay matrix products."""

import dataclasses

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxnet.core.tracing import trace, without_gradient
from jaxnet.simulation.controller import BatchController
from jaxnet.simulation.inputs import by_stretch, edges_of, functions_of, remainders_of
from jaxnet.simulation.schedule import cut_stretches
from jaxnet.simulation.solvers import is_explicit, standalone, terms_for
from jaxnet.simulation.stretches import StretchController, StretchSolver
from jaxnet.simulation.system import Status, System

MAX_STEPS = 10**6
# The loop over a Runge-Kutta step's stages that each adjoint can differentiate.
_STAGE_LOOPS: dict[type, str] = {diffrax.ForwardMode: "lax", diffrax.DirectAdjoint: "bounded"}


def integrate_adaptively(
    system: System,
    initial: PyTree,
    duration: Array,
    times: Array,
    *,
    solver: diffrax.AbstractSolver,
    tolerance: Array,
    adjoint: diffrax.AbstractAdjoint | None,
) -> tuple[PyTree, PyTree, Array]:
    """What was recorded (trials first), the final states, and each trial's status.

    `adjoint` is `None` where no derivative can be asked for.
    """
    stretches = cut_stretches(duration, edges_of(system.inputs), remainders_of(system.inputs))
    system = dataclasses.replace(system, inputs=by_stretch(system.inputs, stretches.ranks))

    def at(stretch: Array, elapsed: Array, states: PyTree) -> PyTree:
        time = stretches.edges[stretch] + elapsed
        return system.field(time, stretch.astype(time.dtype), states)

    zero = jnp.zeros_like(duration)
    field = trace(at, stretches.first, zero, initial)
    moving = field.constants, initial, stretches.spans
    differentiated = adjoint is not None and _is_differentiated(moving)
    explicit, functions = is_explicit(solver), functions_of(system.inputs)
    timescale = jnp.minimum(system.shortest_tau, duration)
    longest = duration if explicit else jnp.where(differentiated, duration / 100, duration)
    if functions:
        longest = jnp.minimum(timescale / 10, duration / 100)
    controller = BatchController(
        field,
        tolerance,
        timescale / 10,
        longest,
        functions,
        stretches.edges,
        jnp.asarray(differentiated) if explicit and adjoint is not None else None,
    )

    adjoint = adjoint or diffrax.ForwardMode()
    # An implicit solver's root finder stalls near rounding.
    root_tolerance = jnp.maximum(tolerance, 1000 * jnp.finfo(tolerance.dtype).eps)
    solver = standalone(solver, _STAGE_LOOPS.get(type(adjoint)), root_tolerance)
    beyond = jax.lax.stop_gradient(2 * duration)
    saves = diffrax.SubSaveAt(ts=times, fn=lambda _, states, __: system.record(states))
    solution = diffrax.diffeqsolve(
        terms_for(solver, lambda time, states, stretch: field(stretch, time, states)),
        StretchSolver(solver, stretches),
        zero,
        beyond,
        None,
        initial,
        stretches.first,
        saveat=diffrax.SaveAt(subs=[saves, diffrax.SubSaveAt(t1=True)], controller_state=True),
        stepsize_controller=StretchController(without_gradient(controller), stretches, beyond),
        adjoint=adjoint,
        max_steps=MAX_STEPS + 10 * len(stretches.ranks),
        throw=False,
    )
    assert solution.ys is not None and solution.controller_state is not None
    recorded, final = solution.ys
    status = solution.controller_state[1].status
    unfinished = (solution.result != diffrax.RESULTS.successful) & (status == Status.OK)
    return (
        jax.tree.map(lambda part: jnp.moveaxis(part, 0, 1), recorded),
        jax.tree.map(lambda part: part[0], final),
        jnp.where(unfinished, jnp.int8(Status.TOO_STIFF), status),
    )


def _is_differentiated(values: PyTree) -> Array:
    """Whether a derivative is being taken through `values`, which under `jit` is not yet known."""
    return _derivative_flag(eqx.filter(values, eqx.is_inexact_array)) > 0


@eqx.filter_custom_jvp
def _derivative_flag(values: PyTree) -> Array:
    return jnp.zeros(())


@_derivative_flag.def_jvp
def _(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    return jnp.ones(()), jnp.zeros(())
