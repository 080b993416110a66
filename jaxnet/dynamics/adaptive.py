"""Error-controlled steps, shared by a batch so that its products stay matrix products."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxnet.dynamics.controller import BatchController
from jaxnet.dynamics.inputs import edges_of, has_function
from jaxnet.dynamics.solvers import is_explicit, terms_for
from jaxnet.dynamics.system import Status, System
from jaxnet.dynamics.tracing import trace, without_gradient

MAX_STEPS = 10**6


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
    field = trace(lambda time, states: system.field(time, time, states), duration, initial)
    differentiated = adjoint is not None and _is_differentiated((field.constants, initial))
    explicit = is_explicit(solver)
    timescale = jnp.minimum(system.shortest_tau, duration)
    longest = duration if explicit else jnp.where(differentiated, duration / 100, duration)
    if has_function(system.inputs):
        longest = jnp.minimum(timescale / 10, duration / 100)
    watched = field if explicit and adjoint is not None else None
    controller = BatchController(tolerance, timescale / 10, longest, watched, differentiated)  # pyright: ignore[reportCallIssue]
    controller = without_gradient(controller)
    jumps = [edge.ravel() for edge in edges_of(system.inputs)]
    edges = jnp.sort(jnp.concatenate(jumps)) if jumps else None
    if jumps:
        controller = diffrax.ClipStepSizeController(controller, jump_ts=edges)

    saves = diffrax.SubSaveAt(ts=times, fn=lambda _, states, __: system.record(states))
    solution = diffrax.diffeqsolve(
        terms_for(solver, field, edges),
        solver,
        jnp.zeros_like(duration),
        duration,
        None,
        initial,
        saveat=diffrax.SaveAt(subs=[saves, diffrax.SubSaveAt(t1=True)], controller_state=True),
        stepsize_controller=controller,
        adjoint=adjoint or diffrax.ForwardMode(),
        max_steps=MAX_STEPS + 10 * sum(map(len, jumps)),
        throw=False,
    )
    assert solution.ys is not None
    recorded, final = solution.ys
    progress: Any = solution.controller_state
    status = (progress.inner_state if jumps else progress).status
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
