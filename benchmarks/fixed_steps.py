"""jaxnet's loop for fixed steps, beside the same steps inside `diffrax.diffeqsolve`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

import jaxnet as jn
from benchmarks.harness import Job, Rival
from benchmarks.rates import random_states
from jaxnet.simulation.solvers import take_step
from jaxnet.weights.prepared import prepared

DT, STEPS, SAVES = 0.05, 1000, 100
Run = Callable[[jn.RateNetwork, Array], Array]


class SubSteps(diffrax.AbstractSolver):
    """Several of jaxnet's own steps as one, with its own rule for what the gradient keeps."""

    solver: diffrax.AbstractSolver
    count: int = eqx.field(static=True)
    term_structure: ClassVar[Any] = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = diffrax.LocalLinearInterpolation

    def init(self, *_: Any) -> None:
        return None

    def func(self, terms: Any, time: Any, state: Array, args: Any) -> Array:
        return terms.vf(time, state, args)

    def step(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, *_: Any) -> tuple[Any, ...]:
        dt, policy = (t1 - t0) / self.count, jax.checkpoint_policies.dots_saveable

        @partial(jax.checkpoint, prevent_cse=False, policy=policy)
        def step(state: Array, _: None) -> tuple[Array, None]:
            return take_step(self.solver, lambda t, y: terms.vf(t, y, args), state, dt), None

        y1 = jax.lax.scan(step, y0, length=self.count)[0]
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful


class OwnStep(diffrax.Heun):
    """Since it overrides `step`, jaxnet calls that, and doesn't write its stages out."""

    def step(self, *arguments: Any) -> Any:
        return super().step(*arguments)


def by_jaxnet(net: jn.RateNetwork, start: Array, solver: Any = None) -> Array:
    return jn.simulate(net, start, STEPS * DT, dt=DT, solver=solver).states


def by_diffeqsolve(net: jn.RateNetwork, start: Array, adjoint: diffrax.AbstractAdjoint) -> Array:
    ready, times = prepared(net, len(start)), jnp.linspace(0, STEPS * DT, SAVES + 1)
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _, states, __: ready.vector_field(states)),
        SubSteps(diffrax.Heun(), STEPS // SAVES),
        times[0],
        times[-1],
        None,
        start,
        saveat=diffrax.SaveAt(t0=True, steps=True),
        stepsize_controller=diffrax.StepTo(times),
        adjoint=adjoint,
        max_steps=SAVES,
        throw=False,
    ).ys.swapaxes(0, 1)


def job(size: int, trials: int, *, gradient: bool) -> Job:
    def call(run: Run) -> Callable[[], Array]:
        def loss(start: Array, net: jn.RateNetwork) -> Array:
            return jnp.square(run(net, start)).mean()

        compiled = jax.jit(jax.grad(loss) if gradient else lambda start, net: run(net, start))
        return partial(compiled, random_states(trials, size), jn.ring(size))

    runs = {
        "diffeqsolve, grad and jvp": partial(by_diffeqsolve, adjoint=diffrax.DirectAdjoint()),
        "diffeqsolve, grad only": partial(
            by_diffeqsolve, adjoint=diffrax.RecursiveCheckpointAdjoint(SAVES)
        ),
        "diffrax's own step": partial(by_jaxnet, solver=OwnStep()),
    }
    return Job(
        f"{'Gradient of a ring' if gradient else 'Ring'} under jit, N {size}, batch of {trials}, "
        f"{STEPS} Heun steps, {SAVES + 1} saves",
        partial(call, by_jaxnet),
        {name: Rival(partial(call, run)) for name, run in runs.items()},
        2e-2,
    )


def jobs(full: bool) -> Iterator[Job]:
    for size, trials in (128, 2), (1024, 64):
        yield job(size, trials, gradient=False)
        yield job(size, trials, gradient=True)
