"""How long adaptive steps are, and which trials have a say in it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.dynamics.solvers import max_norm
from jaxnet.dynamics.stiffness import fastest_rate, power_step
from jaxnet.dynamics.system import Status, blown_up, peaks, per_trial
from jaxnet.dynamics.tracing import Traced

# A jump in the input takes one step too short to judge; this many in a row is stiffness.
_MOST_FORCED_STEPS = 50


class _Progress(NamedTuple):
    step: Array
    forced_steps: Array
    status: Array
    highest: PyTree  # each variable's largest magnitude so far, in each trial
    rate: Array
    fastest_mode: PyTree


class BatchController(diffrax.AbstractAdaptiveStepSizeController):
    """Keeps every neuron of every trial within a relative tolerance, whatever the state's units.

    A trial that blows up is marked and then ignored, so that the others finish.
    """

    tolerance: Array
    first_step: Array
    longest_step: Array
    # The error estimate can't see derivatives: at a fixed point, steps would grow until they
    # amplified them. Given a field, steps stay within its fastest mode's time constant.
    field: Traced | None
    differentiated: Array | bool
    norm: Callable[[PyTree], Array] = eqx.field(default=max_norm, static=True)  # pyright: ignore[reportIncompatibleVariableOverride]

    # diffrax gives these two to an implicit solver's root finder, which stalls near rounding.
    @property
    def rtol(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return jnp.maximum(self.tolerance, 1000 * jnp.finfo(self.tolerance.dtype).eps)

    @property
    def atol(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.rtol

    def wrap(self, direction: Any) -> "BatchController":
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
    ) -> tuple[Array, _Progress]:
        y0, rate, mode = lax.stop_gradient(y0), jnp.zeros(()), None
        if (field := self.field) is not None:
            rate, mode = fastest_rate(lambda states: field(lax.stop_gradient(t0), states), y0)
        highest = jax.tree.map(peaks, y0)
        status = jnp.zeros_like(blown_up(y0), jnp.int8)
        step = self._limited(self.first_step, rate)
        return t0 + step, _Progress(step, jnp.int32(0), status, highest, rate, mode)

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: PyTree,
        y1_candidate: PyTree,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: _Progress,
    ) -> tuple[Any, Any, Any, Any, _Progress, Any]:
        before = controller_state
        time, taken, y0, y1, y_error = lax.stop_gradient((t0, t1 - t0, y0, y1_candidate, y_error))
        peak = jax.tree.map(peaks, y1)
        errors = jax.tree.map(self._relative_error, y_error, y1, peak, before.highest)
        errors = jnp.where(before.status == Status.OK, jnp.stack(jax.tree.leaves(errors)).max(0), 0)
        error = errors.max()

        rounding = 4 * jnp.finfo(time.dtype).eps
        shortest = rounding * jnp.maximum(time, rounding * self.first_step)
        forced = (error > 1) & (before.step <= shortest)
        accepted = (error <= 1) | forced
        forced_steps = jnp.where(error <= 1, 0, before.forced_steps + forced)
        stuck = (forced_steps > _MOST_FORCED_STEPS) & (errors > 1)
        status = jnp.select(
            [before.status != Status.OK, accepted & blown_up(peak), stuck],
            [before.status, jnp.int8(Status.BLEW_UP), jnp.int8(Status.TOO_STIFF)],
            jnp.int8(Status.OK),
        )
        highest = jax.tree.map(
            lambda new, old: jnp.where(accepted, jnp.maximum(new, old), old), peak, before.highest
        )

        step = jnp.minimum(taken, before.step) * jnp.clip(0.9 * error ** (-1 / error_order), 0.1, 5)
        # A step cut short by an edge says nothing against the longer one that was planned.
        cut_short = accepted & (taken < 0.9 * before.step)
        step = jnp.where(cut_short, jnp.maximum(step, before.step), step)
        rate, mode = self._follow_fastest_mode(time, y0, before)
        step = jnp.maximum(self._limited(step, rate), shortest)
        # With no trial left to follow, run out the clock.
        step = jnp.where((status != Status.OK).all(), 10 * jnp.maximum(time, step), step)

        start = jnp.where(accepted, t1, t0)
        after = _Progress(step, forced_steps, status, highest, rate, mode)
        return accepted, start, start + step, False, after, diffrax.RESULTS.successful

    def _relative_error(self, error: Array, state: Array, peak: Array, highest: Array) -> Array:
        # Neurons near zero are judged on the scale of the rest, and a fading state on its past.
        floor = 0.1 * jnp.maximum(peak, 1e-4 * highest) + 1e-25
        return peaks(error / (jnp.abs(state) + per_trial(floor, state))) / self.tolerance

    def _follow_fastest_mode(
        self, time: Array, states: PyTree, before: _Progress
    ) -> tuple[Array, PyTree]:
        if (field := self.field) is None:
            return before.rate, None

        def follow() -> tuple[Array, PyTree]:
            stretch, mode = power_step(lambda y: field(time, y), states, before.fastest_mode)
            stretch = jnp.where(before.status == Status.OK, stretch, 0).max()
            return 0.5 * (before.rate + stretch), mode

        return lax.cond(self.differentiated, follow, lambda: (before.rate, before.fastest_mode))

    def _limited(self, step: Array, rate: Array) -> Array:
        step = jnp.minimum(step, self.longest_step)
        return jnp.where(self.differentiated, jnp.minimum(step, 1 / rate), step)
