"""`simulate`: check the request, choose the steps, integrate, and report failures."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.ad import JVPTracer
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxnet.core.checks import (
    as_key,
    checked_floats,
    checked_scalar,
    fail_if,
    is_concrete,
    readable,
    refuse_if,
)
from jaxnet.core.devices import spread_trials, unclaimed_devices, with_wide_vectors
from jaxnet.core.errors import InputError
from jaxnet.core.hardware import launch
from jaxnet.core.limits import require_memory
from jaxnet.core.results import Result
from jaxnet.core.tracing import is_transformed, trace
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.states import as_states
from jaxnet.simulation.adaptive import MAX_STEPS, integrate_adaptively
from jaxnet.simulation.fixed import integrate_fixed
from jaxnet.simulation.inputs import as_inputs, edges_of, remainders_of
from jaxnet.simulation.noise import as_noise
from jaxnet.simulation.rosenbrock import LowRankImplicit, default_solver
from jaxnet.simulation.safe_step import safe_step
from jaxnet.simulation.schedule import plan_chunks, plan_steps
from jaxnet.simulation.solvers import check_solver, is_explicit
from jaxnet.simulation.system import Problem, Status, System, assemble
from jaxnet.weights.circulant import with_cheapest_circulants

_FAILURES = {
    Status.BLEW_UP: (
        "The simulation blew up: the state passed 1e18 or became NaN. The network is unstable, "
        "`dt` is too large for it, an input is NaN, or Poisson noise met a negative rate."
    ),
    Status.STEP_TOO_LARGE: (
        "`dt` is too large for this network: half steps lead somewhere else, so the result is "
        "wrong. Give a smaller `dt`. Without noise, you can also leave it out."
    ),
    Status.TOO_STIFF: (
        f"The simulation needs steps too short to resolve, or over {MAX_STEPS:,} of them. If the "
        "network is stiff, pass `solver=diffrax.Kvaerno5()`; if the run is long, give `dt`."
    ),
}


class Run(Result):
    """What `simulate` returns.

    Attributes:
        times: (T,).
        states: (..., T, N), or what `observe` made of each state.
        final: (..., N), the whole state at the end.
        status: (...), a `Status` for each trial.
    """

    times: Array
    states: PyTree
    final: PyTree
    status: Array

    @property
    def ok(self) -> Array:
        """(...), whether each trial can be trusted."""
        return self.status == Status.OK


def simulate(
    net: Network,
    initial: PyTree,
    duration: ArrayLike,
    inputs: Any = None,
    noise: Any = None,
    key: PRNGKeyArray | None = None,
    times: Any = None,
    observe: Callable[[PyTree], PyTree] | None = None,
    dt: ArrayLike | None = None,
    solver: diffrax.AbstractSolver | None = None,
    throw: bool = True,
    *,
    tolerance: float | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    fused: bool = False,
) -> Run:
    """Integrate `d(state)/dt = net.vector_field(state, input)` for a batch of trials.

    It works under `jit`, `vmap`, `grad` and `jvp`.

    Args:
        net: A `RateNetwork`, a `Discrete` map, or any module with `vector_field(state, input)`.
        initial: (..., N), or a pytree of such arrays.
        duration: How long to run, in the units of `net.tau`.
        inputs: A constant array (..., N), a `Pulse`, `Sampled` or `Velocity`, a function of time,
            or a sum of these. Their batch axes broadcast with those of `initial`.
        noise: A strength `s`, for `tau d(state) = (...) dt + s dB`, or `Poisson(rate)`.
        key: The random key, needed with `noise`.
        times: When to record; by default 101 even points from 0 to `duration`.
        observe: Maps one state to what is recorded. Memory follows what it returns.
        dt: Take fixed steps of at most this size. By default steps adapt to the error or, with
            noise, are fixed at a size that is safe for the network.
        solver: A diffrax solver; by default Tsit5 for adaptive steps and Heun for fixed ones.
        throw: If false, a failed trial is marked in `run.status` instead of raising an error.
        tolerance: The relative error of an adaptive step: 1e-6 in float32 and 1e-9 in float64.
        adjoint: How diffrax differentiates adaptive steps. Forward mode through an already
            jitted or vmapped function needs `diffrax.ForwardMode()`.
        fused: Take fixed steps inside one GPU kernel where it applies. The kernel has not yet been
            checked on a GPU, so compare one run with and without it.

    >>> net = jn.RateNetwork(jnp.zeros((3, 3)), gain=jnp.tanh, tau=2.0)
    >>> run = jn.simulate(net, jnp.ones((5, 3)), duration=2.0)
    >>> run.states.shape, round(float(run.final[0, 0]), 4)  # exp(-1)
    ((5, 101, 3), 0.3679)
    """
    network, (initial, shapes) = as_network(net), as_states("initial", net, initial)
    if network.is_vectorised:
        net = with_cheapest_circulants(net)
    duration = checked_scalar("duration", duration)
    if is_discrete := network.is_discrete:
        duration, times, dt = _whole_steps(duration, times, dt, solver, tolerance)
    times = _as_times(times, duration)
    inputs = as_inputs(inputs)
    noise, key = (None, None) if noise is None else (as_noise(noise), as_key(key, "`noise`"))
    observe = _whole_state if observe is None else trace(observe, shapes.example(), reusable=True)
    problem = Problem(net, initial, shapes, inputs, noise, key, observe)

    adaptive = dt is None and noise is None
    if solver is None:
        solver = default_solver(network) if adaptive else diffrax.Heun()
    check_solver(solver, adaptive=adaptive)
    _check_options(adaptive, tolerance, adjoint, fused)
    network.drop_stale_programs(problem.examples)
    adjoint = adjoint or _default_adjoint((problem, duration, times, dt))

    if adaptive:
        settings = {"duration": duration, "times": times, "tolerance": _as_tolerance(tolerance)}
        integrate = eqx.Partial(integrate_adaptively, adjoint=adjoint, **settings)
    else:
        dt = safe_step(problem, duration) if dt is None else checked_scalar("dt", dt)
        schedule = plan_steps(
            duration,
            dt,
            [] if is_discrete else edges_of(inputs),
            times,
            land_on_saves=noise is not None or is_discrete,
            remainders=() if is_discrete else remainders_of(inputs),
        )
        chunks = plan_chunks(schedule) if adjoint and is_concrete(schedule) else None
        reversible = adjoint is not None and not isinstance(adjoint, diffrax.ForwardMode)
        integrate = eqx.Partial(
            integrate_fixed, schedule=schedule, chunks=chunks, reversible=reversible, fused=fused
        )

    devices = () if fused else tuple(unclaimed_devices(problem))
    run = launch(_solve, problem, times, integrate, solver, devices)
    return _checked(run) if throw else run


@with_wide_vectors(eqx.filter_jit)
def _solve(
    problem: Problem,
    times: Array,
    integrate: Callable[..., Any],
    solver: diffrax.AbstractSolver,
    devices: tuple[Any, ...],
) -> Run:
    system, initial = assemble(problem)
    _require_room(initial, jax.eval_shape(system.record, initial), len(times), solver)
    integrate = functools.partial(integrate, solver=solver)
    if is_explicit(solver) or isinstance(solver, LowRankImplicit):
        outputs = integrate(system, spread_trials(initial, devices))
    else:
        outputs = _one_at_a_time(integrate, system, initial)
    batched = jax.tree.map(lambda part: part.reshape(system.batch + part.shape[1:]), outputs)
    return Run(times, *batched)


def _one_at_a_time(integrate: Callable[..., Any], system: System, initial: PyTree) -> Any:
    """An implicit solver would treat a batch as one network, with one huge Jacobian."""

    def alone(trial: Array) -> Any:
        state = jax.tree.map(lambda part: part[trial, None], initial)
        outputs = integrate(dataclasses.replace(system, only_trials=trial[None]), state)
        return jax.tree.map(lambda part: part[0], outputs)

    return jax.lax.map(alone, jnp.arange(math.prod(system.batch)))


def _whole_steps(duration: Any, times: Any, *options: Any) -> tuple[Array, Any, float]:
    """The duration, the times and the step of a map."""
    if any(option is not None for option in options):
        raise InputError("A map is iterated exactly: leave out `dt`, `solver` and `tolerance`.")
    end = readable(duration)
    if times is None:
        count = min(101, int(end) + 1) if is_concrete(end) else 101
        times = (np.linspace(0, 1, count) * end).round()
    given = readable(checked_floats("times", times))
    message = "A map's time counts its steps, so `duration` and `times` must be whole, up to 2^22"
    return (
        refuse_if(duration, (given % 1 != 0).any() | (end % 1 != 0) | (end > 2**22), message),
        times,
        1.0,
    )


def _check_options(adaptive: bool, tolerance: Any, adjoint: Any, fused: bool) -> None:
    if tolerance is not None and not adaptive:
        raise InputError("`tolerance` is for adaptive steps. With `dt` or `noise`, leave it out.")
    if fused and adaptive:
        raise InputError("`fused` is for fixed steps. Give a `dt`, or leave it out.")
    usable = [diffrax.RecursiveCheckpointAdjoint, diffrax.ForwardMode]
    usable += [diffrax.DirectAdjoint] * adaptive
    if adjoint is not None and not isinstance(adjoint, tuple(usable)):
        names = ", ".join(f"`diffrax.{kind.__name__}()`" for kind in usable)
        steps = "adaptive" if adaptive else "fixed"
        raise InputError(
            f"With {steps} steps `adjoint` must be one of {names}, not {adjoint!r:.60}."
        )


def _default_adjoint(arguments: PyTree) -> diffrax.AbstractAdjoint | None:
    if not is_transformed():
        return None
    if any(isinstance(leaf, JVPTracer) for leaf in jax.tree.leaves(arguments)):
        return diffrax.ForwardMode()
    return diffrax.RecursiveCheckpointAdjoint(checkpoints=64)


def _checked(run: Run) -> Run:
    status = np.asarray(run.status) if is_concrete(run.status) else run.status

    def which_trials() -> str:
        failed = np.argwhere(np.asarray(status) != Status.OK)
        count = f"{len(failed)} of {status.size} trials failed, first {failed[0].tolist()}. "
        return f"{count if status.ndim else ''}`throw=False` returns the run with its `status`."

    for failure, message in _FAILURES.items():
        run = fail_if(run, status == failure, message, which_trials)
    return run


def _require_room(
    states: PyTree, recorded: PyTree, saves: int, solver: diffrax.AbstractSolver
) -> None:
    def size(tree: PyTree) -> int:
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in jax.tree.leaves(tree))

    trials = len(jax.tree.leaves(states)[0])
    variables = sum(part[0].size for part in jax.tree.leaves(states))
    jacobians = (
        3 * variables * size(states) // trials if isinstance(solver, diffrax.AbstractDIRK) else 0
    )
    require_memory(
        2 * saves * size(recorded) + 16 * size(states) + jacobians,
        f"Simulating {trials:,} trials of {variables:,} variables with {saves:,} saves",
        "Save fewer `times`, keep less with `observe`, or run fewer trials at once."
        + " This implicit solver also builds the whole Jacobian." * bool(jacobians),
    )


def _as_tolerance(tolerance: float | None) -> Array:
    rounding = float(jnp.finfo(jnp.result_type(float)).eps)
    default = 1e-9 if rounding < 1e-9 else 1e-6
    checked = checked_scalar("tolerance", default if tolerance is None else tolerance)
    message = f"`tolerance` is below the rounding of {checked.dtype}, {rounding:.0e}"
    return refuse_if(checked, readable(checked) < rounding / 2, message)


def _as_times(times: Any, duration: Any) -> Array:
    if times is None:
        end = np.asarray(duration) if is_concrete(duration) else duration
        return checked_floats("times", np.linspace(0, 1, 101) * end)
    times = checked_floats("times", times)
    if times.ndim != 1 or not times.size:
        raise InputError(
            f"`times` must have shape (T,), with at least one time, not {times.shape}."
        )
    given, end = readable(times), readable(duration)
    late = given[-1] > end * (1 + 8 * np.finfo(end.dtype).eps)
    times = refuse_if(
        times,
        (given[0] < 0) | late | (given[1:] < given[:-1]).any(),
        "`times` must be in order, between 0 and the duration",
        lambda: f", {end:g}; they run from {given[0]:g} to {given[-1]:g}",
    )
    if is_concrete(times, duration):
        return checked_floats("times", np.minimum(given, end))
    # Unlike `minimum`, this keeps the whole derivative of a time that equals the duration.
    return times - jax.lax.stop_gradient(jnp.maximum(times - duration, 0))


def _whole_state(state: PyTree) -> PyTree:
    return state
