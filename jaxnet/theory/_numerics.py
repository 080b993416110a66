"""What the theories of binary memories share: checked arguments, and solving over arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import elementwise
from scipy.special import ndtr

from jaxnet.core.errors import InputError

Floats = NDArray[np.float64]


def within(
    name: str, value: ArrayLike, low: float, high: float = np.inf, *, strict: bool = False
) -> Floats:
    """`value` as finite floats from `low` to `high`; `strict` leaves out those two."""
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        raise InputError(f"`{name}` must hold real numbers, not {value!r:.60}.") from None
    inside = (array > low) & (array < high) if strict else (array >= low) & (array <= high)
    inside &= np.isfinite(array)
    if not inside.all():
        span = f"({low:g}, {high:g})" if strict else f"[{low:g}, {high:g}]"
        raise InputError(f"`{name}` must be finite and in {span}, not {array[~inside][0]:g}.")
    return array


def together(**arrays: Floats) -> list[Floats]:
    """The arguments, broadcast to one shape."""
    try:
        return list(np.broadcast_arrays(*arrays.values()))
    except ValueError:
        shapes = " and ".join(f"`{name}` {array.shape}" for name, array in arrays.items())
        raise InputError(f"The shapes of {shapes} must broadcast together.") from None


def density(x: Any) -> Any:
    """The standard normal density, g(x)."""
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def tail(x: Any) -> Any:
    """The probability that a standard normal variable exceeds `x`, H(x)."""
    return ndtr(-x)


def root(function: Callable[..., Floats], low: ArrayLike, high: ArrayLike, *args: Floats) -> Floats:
    """Where `function(x, *args)` changes sign, element by element; NaN where it doesn't."""
    tolerances = {"xrtol": 1e-12}
    return elementwise.find_root(function, (low, high), args=args, tolerances=tolerances).x


def peak(
    function: Callable[..., Floats], bracket: tuple[Any, Any, Any], *args: Floats
) -> tuple[Floats, Floats]:
    """The place and height of the maximum that three points bracket, element by element."""
    found = elementwise.find_minimum(lambda *given: -function(*given), bracket, args=args)
    return found.x, -found.f_x
