"""How long adaptive steps are, and which trials have a say in it."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.core.tracing import Traced
from jaxnet.numerics.power import fastest_rate, power_step
from jaxnet.simulation.error_scales import Scales, first_scales, weigh_error
from jaxnet.simulation.switches import until_switch
from jaxnet.simulation.system import Status, blown_up

# A jump in the input takes one step too short to judge; this many in a row is stiffness.
_MOST_FORCED_STEPS = 50
_JITTER = 1e-3  # the relative error that a step as short as the clock allows may still have


class Progress(NamedTuple):
    step: Array
    reach: Array  # the same, cut short where an input function may switch
    forced_steps: Array
    status: Array
    scales: Scales
    rate: Array
    fastest_mode: PyTree


class BatchController(eqx.Module):
    """Keeps every neuron of every trial within a relative tolerance, whatever the state's units.

    A trial that blows up is marked and then ignored, so that the others finish.
    """

    field: Traced  # of the stretch, the time since it began, and the states
    tolerance: Array
    first_step: Array
    longest_step: Array
    functions: list[Traced]  # the inputs that read the run's clock, and so share its rounding
    edges: Array  # where each stretch begins on that clock
    # The error estimate can't see derivatives: at a fixed point, steps would grow until they
    # amplified them. While this is true, steps stay within the fastest mode's time constant.
    differentiated: Array | None

    def begin(self, stretch: Array, states: PyTree) -> Progress:
        states, zero = lax.stop_gradient(states), jnp.zeros_like(self.first_step)
        rate, mode = zero, None
        if self.differentiated is not None:
            rate, mode = fastest_rate(functools.partial(self.field, stretch, zero), states)
        status = jnp.zeros_like(blown_up(states), jnp.int8)
        step = self._limited(self.first_step, rate)
        return Progress(
            step,
            self._reach(step, self.edges[stretch]),
            jnp.int32(0),
            status,
            first_scales(states),
            rate,
            mode,
        )

    def judge(
        self,
        stretch: Array,
        time: Array,
        taken: Array,
        y0: PyTree,
        y1: PyTree,
        y_error: PyTree,
        error_order: Any,
        before: Progress,
    ) -> tuple[Array, Progress]:
        """Whether to accept a step of length `taken`, begun `time` into `stretch`."""
        y0, y1, y_error = lax.stop_gradient((y0, y1, y_error))
        errors, scales = weigh_error(
            lambda later, states: self.field(stretch, time + later, states),
            (y0, y1, y_error),
            before.scales,
            before.status == Status.OK,
            taken=taken,
            horizon=jnp.minimum(self.first_step, self.longest_step),
            tolerance=self.tolerance,
        )
        error = errors.max()

        rounding = 4 * jnp.finfo(time.dtype).eps
        clock = time + (self.edges[stretch] if self.functions else 0)
        shortest = rounding * jnp.maximum(clock, rounding * self.first_step)
        forced = (error > 1) & ((before.step <= shortest) | (taken == 0))
        accepted = (error <= 1) | forced
        # The clock's rounding makes a steep input function jitter, which no shorter step cures.
        harmless = jnp.maximum(1, _JITTER / self.tolerance) if self.functions else 1
        forced_steps = jnp.where(error <= harmless, 0, before.forced_steps + forced)
        stuck = (forced_steps > _MOST_FORCED_STEPS) & (errors > 1)
        status = jnp.select(
            [before.status != Status.OK, accepted & blown_up(y1), stuck],
            [before.status, jnp.int8(Status.BLEW_UP), jnp.int8(Status.TOO_STIFF)],
            jnp.int8(Status.OK),
        )

        step = jnp.minimum(taken, before.step) * jnp.clip(0.9 * error ** (-1 / error_order), 0.1, 5)
        # A step cut short by an edge says nothing against the longer one that was planned.
        cut_short = accepted & (taken < 0.9 * before.step)
        step = jnp.where(cut_short, jnp.maximum(step, before.step), step)
        rate, mode = self._follow_fastest_mode(stretch, time, y0, before)
        step = jnp.maximum(self._limited(step, rate), shortest)
        scales = scales.after(accepted, y1)
        reach = jnp.maximum(self._reach(step, clock + accepted * taken), shortest)
        return accepted, Progress(step, reach, forced_steps, status, scales, rate, mode)

    def _reach(self, step: Array, clock: Array) -> Array:
        return jnp.minimum(step, until_switch(self.functions, clock)) if self.functions else step

    def _follow_fastest_mode(
        self, stretch: Array, time: Array, states: PyTree, before: Progress
    ) -> tuple[Array, PyTree]:
        if self.differentiated is None:
            return before.rate, None

        def follow() -> tuple[Array, PyTree]:
            field = functools.partial(self.field, stretch, time)
            growth, mode = power_step(field, states, before.fastest_mode)
            growth = jnp.where(before.status == Status.OK, growth, 0).max()
            return 0.5 * (before.rate + growth), mode

        return lax.cond(self.differentiated, follow, lambda: (before.rate, before.fastest_mode))

    def _limited(self, step: Array, rate: Array) -> Array:
        step = jnp.minimum(step, self.longest_step)
        if self.differentiated is None:
            return step
        return jnp.where(self.differentiated, jnp.minimum(step, 1 / rate), step)
