"""Argument checks. A traced value is checked when the compiled code runs."""

import numbers
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.hardware import on_cpu

T = TypeVar("T")


def is_concrete(*trees: Any) -> bool:
    """Whether every value is known now, rather than traced by `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def readable(array: Any) -> Any:
    """A NumPy array if the values are known, so that checking them compiles nothing."""
    return np.asarray(array) if is_concrete(array) else array


def as_floats(name: str, value: Any) -> Array:
    """`value` as a finite array in the working precision: float64 if enabled, else float32."""
    if not isinstance(array := checked_floats(name, value), np.ndarray):
        return array
    # Staying concrete inside a caller's jit lets later checks and choices see the values.
    with jax.ensure_compile_time_eval():
        return jax.device_put(array)


def checked_floats(name: str, value: Any) -> Any:
    """Like `as_floats`, but what is on the host stays there: `jit` fetches it far sooner."""
    dtype = jnp.result_type(float)
    if not is_concrete(value):
        return jnp.asarray(value, dtype)
    if isinstance(value, jax.Array) and _is_ready(value, dtype):
        return value
    try:
        host = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be an array of numbers: {error}") from None
    if host.dtype.kind not in "biuf" and not jnp.issubdtype(host.dtype, jnp.floating):
        raise InputError(f"`{name}` must hold real numbers, not {host.dtype} ({value!r:.60}).")
    with np.errstate(over="ignore"):
        host = host.astype(dtype)  # a copy, since a CPU array may share its memory
    finite = np.isfinite(host)
    if not finite.all():
        where = f" at index {np.argwhere(~finite)[0].tolist()}" if host.ndim else ""
        raise InputError(f"`{name}` must be finite in {dtype}, but is {host[~finite][0]}{where}.")
    return host


def as_entries(name: str, value: Any, *dimensions: int) -> Array:
    """Like `as_floats`, for a non-empty array with one of the given numbers of axes."""
    array = as_floats(name, value)
    if array.ndim not in dimensions or array.size == 0:
        wanted = " or ".join(f"{count}-D" for count in dimensions)
        raise InputError(
            f"`{name}` must be a non-empty {wanted} array, not one of shape {array.shape}. "
            "For a batch of networks, use `jax.vmap`."
        )
    return array


def as_positive(name: str, value: Any, *, or_zero: bool = False) -> Array:
    """Like `as_floats`, for values that must be above zero."""
    return _positive(name, as_floats(name, value), or_zero)


def as_real(name: str, value: Any) -> Array:
    """One number of either sign, which may be traced."""
    return _single(name, as_floats(name, value))


def as_scalar(name: str, value: Any, *, or_zero: bool = False) -> Array:
    """One positive number, which may be traced."""
    return _positive(name, as_real(name, value), or_zero)


def checked_scalar(name: str, value: Any, *, or_zero: bool = False) -> Any:
    """Like `as_scalar`, for a number on its way into `jit`."""
    return _positive(name, _single(name, checked_floats(name, value)), or_zero)


def as_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    """One positive number that must be known before compiling."""
    if not is_concrete(value):
        raise InputError(f"`{name}` can't be traced: pass a Python number, or mark it static.")
    checked_scalar(name, value, or_zero=or_zero)
    return float(value)


def as_count(name: str, value: Any, *, minimum: int = 1) -> int:
    """`value` as a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"`{name}` must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def as_key(key: Any, needed_for: str) -> PRNGKeyArray:
    """`key` as one typed JAX random key."""
    if isinstance(key, jax.Array):
        if key.dtype == jnp.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(key)
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key
    raise InputError(
        f"{needed_for} needs one random key, such as `key=jax.random.key(0)`; got {key!r:.60}."
    )


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InputError(f"`{name}` must be one of {listed}, not {value!r:.60}.")


def check_neurons(name: str, array: Any, size: int) -> None:
    """Require the shape (..., size)."""
    if np.shape(array)[-1:] != (size,):
        raise InputError(
            f"`{name}` must have shape (..., {size}), one value per neuron, not {np.shape(array)}."
        )


def check_per_neuron(name: str, array: Any, size: int) -> None:
    """Require a scalar or the shape (size,)."""
    if np.shape(array) not in ((), (size,)):
        raise InputError(
            f"`{name}` must be a scalar or have shape ({size},), not {np.shape(array)}."
        )


def fail_if(result: T, failed: ArrayLike, message: str, detail: Callable[[], str] = str) -> T:
    """Return `result` unless any of `failed` is true, in which case raise `SolveError`.

    Under a JAX transformation the error is raised when the compiled code runs, and `detail`,
    which may read concrete values, is left out.
    """
    if not is_concrete(failed):
        return eqx.error_if(result, jnp.any(jnp.asarray(failed)), message)
    if np.any(np.asarray(failed)):
        raise SolveError(f"{message} {detail()}".rstrip())
    return result


def refuse_if(value: T, invalid: ArrayLike, message: str, detail: Callable[[], str] = str) -> T:
    """Like `fail_if`, for an argument that is wrong: the error is an `InputError`."""
    if not is_concrete(invalid):
        return eqx.error_if(value, jnp.any(jnp.asarray(invalid)), f"{message}.")
    if np.any(np.asarray(invalid)):
        raise InputError(f"{message}{detail()}.")
    return value


def _positive(name: str, array: Any, or_zero: bool) -> Any:
    values, message = readable(array), f"`{name}` must be {'zero or ' * or_zero}positive"
    invalid = values < 0 if or_zero else values <= 0
    return refuse_if(array, invalid, message, lambda: f", not {values.min():g}")


def _single(name: str, array: Any) -> Any:
    if array.ndim:
        raise InputError(
            f"`{name}` must be one number, not an array of shape {array.shape}. "
            "For many, use `jax.vmap`."
        )
    return array


def _is_ready(array: Array, dtype: Any) -> bool:
    if array.dtype != dtype or array.weak_type:
        return False
    # A large array isn't worth fetching from a GPU.
    if array.size < 2**16 or on_cpu():
        return bool(np.isfinite(np.asarray(array)).all())
    with jax.ensure_compile_time_eval():
        return bool(jnp.isfinite(array).all())
