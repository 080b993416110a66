"""When an input function is about to switch or peak, read from its operations.

A step can pass over a brief event without any of its stages seeing it. But a function that has one
nearly always compares the time with something, subtracts the event's time from it, or takes a
remainder. Each of those gives a smooth quantity that is zero at the event.
"""

from collections.abc import Sequence

import jax
import jax.core
import jax.extend.core as jex
import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.core.tracing import Traced, without_gradient

_COMPARISONS = ("lt", "le", "gt", "ge")


def until_switch(functions: Sequence[Traced], time: Array) -> Array:
    """The time from `time` to the next event of any function, by one step of Newton's method."""
    time, functions = without_gradient((time, functions))
    wait = jnp.full_like(time, jnp.inf)
    for function in functions:
        margins = jax.jvp(lambda t, f=function: _margins(f, t), (time,), (jnp.ones_like(time),))
        for value, slope in zip(*margins, strict=True):
            waits = -value / slope
            wait = jnp.minimum(wait, jnp.where(waits > 0, waits, jnp.inf).min(initial=jnp.inf))
    return wait


def _margins(function: Traced, time: Array) -> list[Array]:
    jaxpr = function.program.jaxpr
    watched = [step for step in jaxpr.eqns if _marks_event(step, jaxpr.invars[-1])]
    operands = jaxpr.replace(outvars=[atom for step in watched for atom in step.invars])
    values, margins = jax.core.eval_jaxpr(operands, [], *function.constants, time), []
    for step, first, second in zip(watched, values[::2], values[1::2], strict=True):
        first, second = jnp.asarray(first, time.dtype), jnp.asarray(second, time.dtype)
        if _name(step) == "add":
            margins.append(first + second)
        else:
            margins.append((first % second if "rem" in _name(step) else first) - second)
    return margins


def _marks_event(step: jex.JaxprEqn, time: jex.Var) -> bool:
    shifts_time = _name(step) in ("add", "sub") and time in step.invars
    return shifts_time or _name(step) in (*_COMPARISONS, "rem", "remainder")


def _name(step: jex.JaxprEqn) -> str:
    return step.params["name"] if step.primitive.name == "jit" else step.primitive.name
