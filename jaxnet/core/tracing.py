"""Functions turned into pytrees: the operations are static, and the numbers are leaves.

`jit` recognises a function by its identity. A new lambda would compile again, and an old function
that reads a changed global would silently give the old answer. Traced anew at each call and
recognised by its operations, it does neither.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.core.precision import accurate_products

# Functions such as `relu`, whose derivative rules read nothing that can change.
_FIXED_RULES = re.compile(r"[/\\](jax[/\\]_src[/\\](nn|numpy|scipy|ops)|jaxnet[/\\]weights)[/\\]")


class Operations:
    """A function's operations, equal to any other trace of the same ones."""

    def __init__(self, jaxpr: jex.Jaxpr, output_structure: Any) -> None:
        self.jaxpr, self.output_structure = jaxpr, output_structure

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        return _Fingerprints(by_identity).of(self.jaxpr), self.output_structure

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Operations) and self.fingerprint == other.fingerprint
        )

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


class Traced(eqx.Module):
    """A function together with every array that it closed over."""

    constants: list[Any]
    program: Operations = eqx.field(static=True)

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, [], *self.constants, *leaves)
        return jax.tree.unflatten(self.program.output_structure, outputs)


def trace(function: Callable[..., Any], *examples: Any, reusable: bool = False) -> Traced:
    """Trace `function` for arguments shaped like `examples`.

    A `reusable` trace makes leaves of its Python numbers too, so that new ones don't recompile.
    """
    # The new lambda defeats JAX's own cache of traces.
    with accurate_products():
        closed, output = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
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
    return Traced(constants, Operations(opened, jax.tree.structure(output)))


def behaviour(function: Callable[..., Any], *examples: Any) -> Hashable:
    """What `function` computes now, with the values that it reads: the same until those change."""
    return _Fingerprints(_by_text).of(jax.make_jaxpr(lambda *args: function(*args))(*examples))


def is_transformed() -> bool:
    """Whether this code is running under `jit`, `vmap`, `grad` or the like."""
    current = jex.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != jex.get_opaque_trace_state()


def without_gradient(tree: Any) -> Any:
    """`lax.stop_gradient` for a pytree that holds more than arrays."""
    numbers, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(jax.lax.stop_gradient(numbers), rest)


class _Fingerprints(NamedTuple):
    """Hashable descriptions of jaxprs. `opaque` stands in for a setting that is no jaxpr."""

    opaque: Callable[[Any], Hashable]
    within: frozenset[str] = frozenset()  # the functions whose derivative rules are being read

    def of(self, value: Any) -> Hashable:
        if isinstance(value, tuple | list):
            return tuple(map(self.of, value))
        if not hasattr(value, "eqns"):
            return self.opaque(value)
        jaxpr: Any = getattr(value, "jaxpr", value)
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, jex.Literal):
                return np.asarray(atom.val).tobytes(), atom.aval
            return numbers.setdefault(atom, len(numbers)), atom.aval

        def describe(step: Any) -> Hashable:
            atoms = tuple(map(name, (*step.invars, *step.outvars)))
            if step.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
                return step.primitive, atoms, self.of(step.params["call_jaxpr"]), self._rule(step)
            return step.primitive, atoms, self.of(list(step.params.items()))

        return (
            tuple(map(_contents, getattr(value, "consts", ()))),
            tuple(map(name, (*jaxpr.constvars, *jaxpr.invars))),
            tuple(map(describe, jaxpr.eqns)),
            tuple(map(name, jaxpr.outvars)),
        )

    def _rule(self, step: Any) -> Hashable:
        """A derivative rule is a new closure at every trace, so it is known by what it computes."""
        source = str(step.params["call_jaxpr"].jaxpr.debug_info.func_src_info)
        if source in self.within or _FIXED_RULES.search(source):
            return source
        shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in step.invars]
        try:
            derivative = jax.make_jaxpr(functools.partial(_differentiate, step))(*shapes)
        except Exception:  # it may refuse, and that is no error unless a derivative is asked for
            return self.opaque(object())
        return self._replace(within=self.within | {source}).of(derivative)


def evaluate_step(step: Any, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of one equation of a jaxpr."""
    variables = [jex.Var(atom.aval) for atom in step.invars]
    debug = jex.DebugInfo("evaluate", "one equation", None, None)
    alone = jex.Jaxpr(
        [], variables, step.outvars, [step.replace(invars=variables)], step.effects, debug
    )
    return jax.core.eval_jaxpr(alone, [], *inputs)


def _differentiate(step: Any, *inputs: Any) -> Any:
    # What the function closes over comes first, and can't be differentiated.
    closed_over, arguments = inputs[: (count := step.params["num_consts"])], inputs[count:]
    floats, others = eqx.partition(arguments, eqx.is_inexact_array)

    def call(floats: Any) -> Any:
        outputs = evaluate_step(step, [*closed_over, *eqx.combine(floats, others)])
        return eqx.filter(outputs, eqx.is_inexact_array)

    if step.primitive.name == "custom_jvp_call":
        return jax.jvp(call, (floats,), (floats,))
    outputs, pull_back = jax.vjp(call, floats)
    return pull_back(outputs)


def by_identity(setting: Any) -> Hashable:
    return setting if isinstance(setting, Hashable) else id(setting)


def _by_text(setting: Any) -> str:
    """The same for two closures or callbacks that come from one place."""
    return re.sub(r"0x[0-9a-f]+|id=\d+", "", repr(setting))


def _contents(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return id(array)
    if jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8)).digest()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


def frozen(tree: Any) -> Any:
    """`tree` with only arrays as leaves, for `jax.jit`, which is quicker to call than equinox's."""
    return jax.tree.map(lambda leaf: leaf if eqx.is_array(leaf) else _Static(leaf), tree)


def thawed(tree: Any) -> Any:
    """What `frozen` was given."""

    def is_static(node: Any) -> bool:
        return isinstance(node, _Static)

    return jax.tree.map(
        lambda node: node.value if is_static(node) else node, tree, is_leaf=is_static
    )


def on_host(function: Callable[..., Any], like: Any, *arguments: Any) -> Array:
    """`function`, which must use NumPy alone, called from compiled code for an array like `like`.

    Arrays cross as 32-bit words: JAX would narrow them, since its own thread has float64 off.
    """
    leaves, structure = jax.tree.flatten(without_gradient(arguments))
    kinds = [(leaf.dtype, leaf.shape) for leaf in map(jnp.asarray, leaves)]

    def call(*words: Any) -> np.ndarray:
        pairs = zip(map(np.asarray, words), kinds, strict=True)
        arrays = (each.view(dtype).reshape(shape) for each, (dtype, shape) in pairs)
        result = function(*structure.unflatten(arrays))
        return np.array(result, like.dtype).ravel().view(np.uint32)

    result = jax.ShapeDtypeStruct((like.size * like.dtype.itemsize // 4,), np.uint32)
    words = (jnp.ravel(leaf).view(np.uint32) for leaf in leaves)
    result = jax.pure_callback(call, result, *words, vmap_method="sequential")
    return result.view(like.dtype).reshape(like.shape)
