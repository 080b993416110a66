"""Adaptive steps on a clock that restarts at each of the inputs' edges.

Late in a long run, a float32 time can't resolve a brief pulse or the fast response to it. The time
since the last edge can. diffrax's own two times then serve as follows: `t1` is the step's end on
the run's clock, which tells it when to save, and `-t0` is the step's end on the stretch's clock.
"""

from typing import Any, NamedTuple

import diffrax
import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.simulation.controller import BatchController, Progress
from jaxnet.simulation.schedule import Stretches
from jaxnet.simulation.system import Status


class _Place(NamedTuple):
    stretch: Array
    elapsed: Array


class _Interpolation(diffrax.AbstractLocalInterpolation):
    t0: Any  # pyright: ignore[reportIncompatibleVariableOverride]
    t1: Any  # pyright: ignore[reportIncompatibleVariableOverride]
    edge: Array
    within: diffrax.AbstractLocalInterpolation

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        return self.within.evaluate(t0 - self.edge, None if t1 is None else t1 - self.edge)


class StretchSolver(diffrax.AbstractSolver):
    """Runs `solver` on the stretch's clock, and gives the field the stretch as its `args`."""

    solver: diffrax.AbstractSolver
    stretches: Stretches

    @property
    def term_structure(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        def interpolation(t0: Any, t1: Any, edge: Array, within: Any) -> _Interpolation:
            return _Interpolation(t0, t1, edge, self.solver.interpolation_cls(**within))

        return interpolation

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def init(self, terms: Any, t0: Any, t1: Any, y0: PyTree, args: Any) -> tuple[_Place, Any]:
        first = self.stretches.first
        return _Place(first, t0), self.solver.init(terms, t0, t1, y0, first)

    def func(self, terms: Any, t0: Any, y0: PyTree, args: Any) -> PyTree:
        return self.solver.func(terms, t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: PyTree, args: Any, solver_state: Any, made_jump: Any
    ) -> tuple[Any, Any, Any, Any, Any]:
        place, memory = solver_state
        (stretch, start), end = _after(place, made_jump), -t0
        y1, error, path, memory, result = self.solver.step(
            terms, start, end, y0, stretch, memory, made_jump
        )
        path = {"edge": self.stretches.edges[stretch], "within": {"t0": start, "t1": end, **path}}
        return y1, error, path, (_Place(stretch, end), memory), result


class StretchController(diffrax.AbstractStepSizeController):
    """Lands `controller`'s steps on the edges, and ends the run by jumping to `beyond`.

    A stretch of no length gets a step too, which carries the derivatives of its two edges.
    """

    controller: BatchController
    stretches: Stretches
    beyond: Array  # diffrax's end, kept past the run's since it merges the last steps into one

    def wrap(self, direction: Any) -> "StretchController":
        return self

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: PyTree,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> tuple[Array, tuple[_Place, Progress]]:
        # The first step has no length: it only saves the initial state.
        first = self.stretches.first
        return t0, (_Place(first, lax.stop_gradient(t0)), self.controller.begin(first, y0))

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: PyTree,
        y1_candidate: PyTree,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: tuple[_Place, Progress],
    ) -> tuple[Any, Any, Any, Any, tuple[_Place, Progress], Any]:
        (stretch, start), progress = controller_state
        edges, spans, end = self.stretches.edges, self.stretches.spans, lax.stop_gradient(-t0)
        accepted, progress = self.controller.judge(
            stretch, start, end - start, y0, y1_candidate, y_error, error_order, progress
        )
        crossed = accepted & (end >= spans[stretch])
        finished = crossed & (stretch == self.stretches.last) | (progress.status != Status.OK).all()
        crossed &= ~finished
        place = _after(_Place(stretch, jnp.where(accepted, end, start)), crossed)

        end, span = place.elapsed + progress.reach, spans[place.stretch]
        edge, next_edge = lax.stop_gradient((edges[place.stretch], edges[place.stretch + 1]))
        # Rounded down, so that no save is made before a step has reached it.
        time = edge + end
        time = jnp.where(lax.optimization_barrier(time) - edge > end, eqxi.prevbefore(time), time)
        time = jnp.where(end >= span, next_edge, jnp.minimum(time, next_edge))
        end = jnp.where(end >= span, span, end)
        t0 = jnp.where(finished, self.beyond, -end)
        return accepted, t0, time, crossed, (place, progress), diffrax.RESULTS.successful


def _after(place: _Place, crossed: Any) -> _Place:
    return _Place(place.stretch + crossed, jnp.where(crossed, 0, place.elapsed))
