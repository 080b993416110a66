"""A batch's traced step, rewritten as the step of one trial.

The network, its inputs and the solver are written once, as ordinary JAX. Whatever in them stays
the same from step to step is computed here, outside the kernel. What is left must be elementwise
work, sums over neurons, and products with a few modes; anything else is `Unsupported`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.core.tracing import Traced, evaluate_step
from jaxnet.simulation.schedule import Clock

_ELEMENTWISE = {
    *("abs", "add", "add_any", "clamp", "div", "max", "min", "mul", "neg", "rem", "round", "sub"),
    *("atan2", "cos", "erf", "exp", "exp2", "log", "logistic", "sin", "tanh"),
    *("convert_element_type", "integer_pow", "rsqrt", "select_n", "sign", "sqrt", "square"),
    *("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "xor"),
}
_PRODUCTS = ("thin_product", "harmonic_product")
# Past this rank, one sum over neurons for each mode is no faster than XLA.
_MOST_SUMMED_MODES = 8

# What each axis of an array runs over.
TRIAL, NEURON, UNIT = "trial", "neuron", "unit"
Axes = tuple[str, ...]


class Unsupported(Exception):
    """The step holds something that the kernel can't do."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Varying:
    """An array that changes from step to step, and the operation that makes it."""

    name: str
    shape: tuple[int, ...]
    equation: Any = None
    inputs: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """One value of one trial: a number, or one for each neuron.

    `kind` is "state", "time", "operand" (`detail` is its place in `operands`), "elementwise"
    (`detail` is the function), "sum" or "harmonics" (`detail` is its place in `harmonics`).
    """

    kind: str
    detail: Any = None
    arguments: tuple["Operation", ...] = ()


class TrialProgram:
    """`result` is the next state, in terms of the state, the time and the `operands`."""

    def __init__(self, step: Traced, shape: tuple[int, int], clock: Clock) -> None:
        self.size = shape[1]
        self.operands: list[Array] = []  # each (1 or trials, 1 or neurons)
        self.harmonics: list[Array] = []  # complex coefficients, a - i b
        self._follow = functools.cache(self._follow)
        # The step's number is read only by noise.
        moving = clock._replace(step=_Varying("noise", ()), time=_Varying("time", ()))
        arguments = [*step.constants, _Varying("state", shape), *moving]
        (after,) = _split_off_constants(step.program.jaxpr, arguments)
        self.result = self._value(after, (TRIAL, NEURON))

    def live_arrays(self) -> int:
        """The most arrays over neurons that must be kept while a sum or a product is under way.

        Between those, the compiler takes the neurons one by one, and needs next to no room.
        """
        wide: dict[Operation, bool] = {}  # in the order of evaluation

        def visit(operation: Operation) -> bool:
            if operation not in wide:
                from_wide = [visit(argument) for argument in operation.arguments]
                own = operation.kind == "operand" and self.operands[operation.detail].shape[1] > 1
                made = operation.kind != "sum" and any(from_wide)
                wide[operation] = operation.kind == "state" or own or made
            return wide[operation]

        visit(self.result)
        needed, most = {self.result}, 1
        for operation in reversed(wide):
            needed.discard(operation)
            if operation.kind in ("sum", "harmonics"):
                most = max(most, sum(wide[each] and each.kind != "operand" for each in needed))
            needed.update(operation.arguments)
        return most

    def _value(self, array: Any, axes: Axes) -> Operation:
        shape = array.shape if isinstance(array, _Varying) else np.shape(array)
        axes = tuple(UNIT if size == 1 else axis for size, axis in zip(shape, axes, strict=False))
        if isinstance(array, _Varying):
            return self._follow(array, axes)
        if [axis for axis in axes if axis != UNIT] == [NEURON, TRIAL]:
            raise Unsupported("a transposed array")
        sizes = dict(zip(axes, shape, strict=True))
        self.operands.append(jnp.reshape(array, (sizes.get(TRIAL, 1), sizes.get(NEURON, 1))))
        return Operation("operand", len(self.operands) - 1)

    def _follow(self, array: _Varying, axes: Axes) -> Operation:
        """Work back from the result, which is how an axis of trials is told from one of neurons."""
        name, inputs = array.name, array.inputs
        if name == "time" or (name == "state" and TRIAL not in axes[1:] and axes[1] == NEURON):
            return Operation(name)
        if name in _ELEMENTWISE:
            arguments = tuple(self._value(part, axes) for part in inputs)
            return Operation("elementwise", _as_function(array.equation), arguments)
        if name == "broadcast_in_dim":
            kept = array.equation.params["broadcast_dimensions"]
            return self._value(inputs[0], tuple(axes[axis] for axis in kept))
        if name in ("reshape", "squeeze") and _squeezed(array) == _squeezed(inputs[0]):
            named = iter(axis for axis in axes if axis != UNIT)
            return self._value(
                inputs[0], tuple(UNIT if n == 1 else next(named) for n in inputs[0].shape)
            )
        along_neurons = NEURON not in axes[:-1] and inputs and inputs[0].shape[-1:] == (self.size,)
        if (
            name == "reduce_sum"
            and along_neurons
            and NEURON not in axes
            and array.equation.params["axes"] == (len(axes),)
        ):
            return Operation("sum", arguments=(self._value(inputs[0], (*axes, NEURON)),))
        if name in _PRODUCTS and along_neurons and axes[-1] == NEURON:
            return self._product(self._value(inputs[0], axes), *inputs[1:])
        raise Unsupported(name)

    def _product(self, rates: Operation, left: Any, right: Any, *series: Any) -> Operation:
        if any(isinstance(part, _Varying) for part in (left, right, *series)):
            raise Unsupported("weights that change in time")
        if len(left) > _MOST_SUMMED_MODES:
            if not series:
                raise Unsupported(f"weights of rank {len(left)}")
            self.harmonics.append(series[0] - 1j * series[1])
            return Operation("harmonics", len(self.harmonics) - 1, (rates,))

        lefts, rights = ([self._value(mode, (NEURON,)) for mode in side] for side in (left, right))
        products = (Operation("elementwise", jnp.multiply, (rates, mode)) for mode in rights)
        sums = [Operation("sum", arguments=(product,)) for product in products]
        # All the sums come first, so that no partial result waits in the registers meanwhile.
        return Operation("elementwise", _combination, (*sums, *lefts))


def _split_off_constants(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """Evaluate what doesn't vary, and record the rest with its inner calls opened up."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(atom: Any) -> Any:
        dtype = getattr(atom.aval, "dtype", None)
        return np.asarray(atom.val, dtype) if isinstance(atom, jex.Literal) else known[atom]

    for equation in jaxpr.eqns:
        inputs, name = list(map(read, equation.invars)), equation.primitive.name
        if not any(isinstance(part, _Varying) for part in inputs):
            outputs = evaluate_step(equation, inputs)
        elif name in ("jit", "custom_jvp_call") and equation.params.get("name") not in _PRODUCTS:
            inner = equation.params["jaxpr" if name == "jit" else "call_jaxpr"]
            outputs = _split_off_constants(inner.jaxpr, [*inner.consts, *inputs])
        else:
            name = equation.params["name"] if name == "jit" else name
            outputs = [_Varying(name, out.aval.shape, equation, inputs) for out in equation.outvars]
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _as_function(equation: Any) -> Callable[..., Array]:
    output: Any = equation.outvars[0].aval
    if equation.primitive.name == "rem" and output.dtype.kind == "f":
        return _remainder
    if equation.primitive.name == "add_any":  # a sum of derivatives
        return jnp.add
    return functools.partial(equation.primitive.bind, **equation.params)


def _combination(*arguments: Array) -> Array:
    """The sum of the second half of the arguments, weighted by the first."""
    half = len(arguments) // 2
    return functools.reduce(jnp.add, map(jnp.multiply, arguments[:half], arguments[half:]))


def _remainder(value: Array, period: Array) -> Array:
    """`lax.rem`, which wraps angles and which the kernel has for integers only."""
    return value - period * (value / period).astype(jnp.int32).astype(value.dtype)


def _squeezed(array: _Varying) -> list[int]:
    return [size for size in array.shape if size != 1]
