"""Functions turned into pytrees: the operations are static, and the numbers are leaves.

`jit` recognises a function by its identity. A new lambda would compile again, and an old function
that reads a changed global would silently give the old answer. Traced anew at each call and
recognised by its operations, it does neither.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.extend.core as jex
import numpy as np


class Program:
    """A function's operations, equal to any other trace of the same ones."""

    def __init__(self, jaxpr: jex.Jaxpr, output_structure: Any) -> None:
        self.jaxpr, self.output_structure = jaxpr, output_structure

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        return _fingerprint(self.jaxpr), self.output_structure

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Program) and self.fingerprint == other.fingerprint
        )

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


class Traced(eqx.Module):
    """A function together with every array that it closed over."""

    constants: list[Any]
    program: Program = eqx.field(static=True)

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, [], *self.constants, *leaves)
        return jax.tree.unflatten(self.program.output_structure, outputs)


def trace(function: Callable[..., Any], *examples: Any, reusable: bool = False) -> Traced:
    """Trace `function` for arguments shaped like `examples`.

    A `reusable` trace makes leaves of its Python numbers too, so that new ones don't recompile.
    """
    # The new lambda defeats JAX's own cache of traces.
    closed, output = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    jaxpr = closed.jaxpr
    variables, constants = list(jaxpr.constvars), list(closed.consts)

    def lift(atom: Any) -> Any:
        if not (reusable and isinstance(atom, jex.Literal)):
            return atom
        variables.append(jex.Var(atom.aval))
        constants.append(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
        return variables[-1]

    steps = [step.replace(invars=list(map(lift, step.invars))) for step in jaxpr.eqns]
    outputs = list(map(lift, jaxpr.outvars))
    debug = jaxpr.debug_info._replace(arg_names=None)
    opened = jex.Jaxpr([], [*variables, *jaxpr.invars], outputs, steps, jaxpr.effects, debug)
    return Traced(constants, Program(opened, jax.tree.structure(output)))


def is_transformed() -> bool:
    """Whether this code is running under `jit`, `vmap`, `grad` or the like."""
    current = jex.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != jex.get_opaque_trace_state()


def without_gradient(tree: Any) -> Any:
    """`lax.stop_gradient` for a pytree that holds more than arrays."""
    numbers, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(jax.lax.stop_gradient(numbers), rest)


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    if not hasattr(value, "eqns"):  # not a jaxpr
        return value if isinstance(value, Hashable) else id(value)
    jaxpr: Any = getattr(value, "jaxpr", value)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, jex.Literal):
            return np.asarray(atom.val).tobytes(), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    def describe(step: Any) -> Hashable:
        settings = step.params
        if step.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            # Their rules are new closures at every trace; the function they belong to is not.
            call = settings["call_jaxpr"]
            settings = {"call": call, "source": call.jaxpr.debug_info.func_src_info}
        atoms = tuple(map(name, (*step.invars, *step.outvars)))
        return step.primitive, atoms, _fingerprint(list(settings.items()))

    return (
        tuple(map(id, getattr(value, "consts", ()))),
        tuple(map(name, (*jaxpr.constvars, *jaxpr.invars))),
        tuple(map(describe, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )
