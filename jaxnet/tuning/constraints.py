"""What training must respect: the signs of synapses, the wiring, and symmetry."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnet.core.checks import as_floats
from jaxnet.core.errors import InputError


class Constraint:
    """A rule for the entries of a weight matrix."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether the rule can apply to a matrix of this shape."""
        return shape[0] == shape[1]

    def permits(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Any, Any]:
        """Whether each of these entries may be positive, and whether it may be negative."""
        return True, True

    def follows_kernel(self, rows: slice, columns: slice, grid: tuple[int, ...]) -> bool:
        """Whether, in this block, the rule treats all the copies of a kernel's entry alike."""
        return True


class Dale(Constraint):
    """Dale's law: every synapse from neuron j has the sign `signs[j]`, or is zero.

    `signs` has shape (N,), with +1 for an excitatory neuron and -1 for an inhibitory one. A
    neuron marked 0 is left free.

    >>> jn.Dale([1, 1, -1])
    Dale(2 excitatory, 1 inhibitory)
    """

    def __init__(self, signs: Any) -> None:
        self.signs = np.asarray(as_floats("signs", signs))
        if self.signs.ndim != 1 or not np.isin(self.signs, (-1, 0, 1)).all():
            raise InputError(
                "`signs` must have shape (N,) and hold +1 or -1 for each sending neuron (or 0 to "
                f"leave it free), but has shape {self.signs.shape} and the values "
                f"{np.unique(self.signs)[:6]}."
            )
        if np.asarray(signs).dtype == bool:
            raise InputError("`signs` must be +1 and -1: pass `np.where(is_excitatory, 1, -1)`.")

    def __repr__(self) -> str:
        return f"Dale({np.sum(self.signs > 0)} excitatory, {np.sum(self.signs < 0)} inhibitory)"

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape[1] == len(self.signs)

    def permits(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Any, Any]:
        return self.signs[columns] >= 0, self.signs[columns] <= 0

    def follows_kernel(self, rows: slice, columns: slice, grid: tuple[int, ...]) -> bool:
        return np.ptp(self.signs[columns]) == 0


class Mask(Constraint):
    """Fixed wiring: `W[i, j]` is zero wherever `allowed[i, j]` is false.

    >>> jn.Mask([[0, 1], [1, 1]])
    Mask(3 of 2 x 2 synapses)
    """

    def __init__(self, allowed: Any) -> None:
        allowed = np.asarray(allowed.toarray() if hasattr(allowed, "tocoo") else allowed)
        if allowed.ndim != 2 or not np.isin(allowed, (0, 1)).all():
            raise InputError(
                "`allowed` must be a matrix of true and false, such as `weights != 0`; got "
                f"{allowed.dtype} values of shape {allowed.shape}."
            )
        self.allowed = allowed.astype(bool)

    def __repr__(self) -> str:
        return "Mask({} of {} x {} synapses)".format(self.allowed.sum(), *self.allowed.shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.allowed.shape

    def permits(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Any, Any]:
        return (self.allowed[rows, columns],) * 2

    def follows_kernel(self, rows: slice, columns: slice, grid: tuple[int, ...]) -> bool:
        block = self.allowed[rows, columns].reshape(grid + grid)
        shifted = (np.roll(block, 1, (axis, axis + len(grid))) for axis in range(len(grid)))
        return all(np.array_equal(block, other) for other in shifted)


@dataclasses.dataclass(frozen=True)
class Symmetric(Constraint):
    """`W[i, j] = W[j, i]`. A pair that another constraint forbids one way is zero both ways."""


@dataclasses.dataclass(frozen=True)
class ZeroDiagonal(Constraint):
    """No neuron connects to itself: `W[i, i] = 0`."""

    def permits(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Any, Any]:
        return rows != columns, rows != columns


def as_constraints(constraints: Any) -> tuple[Constraint, ...]:
    listed = tuple(constraints) if isinstance(constraints, list | tuple) else (constraints,)
    for item in listed:
        if not isinstance(item, Constraint):
            raise InputError(
                "`constraints` must be a list of `jn.Dale(signs)`, `jn.Mask(allowed)`, "
                f"`jn.Symmetric()` or `jn.ZeroDiagonal()`, but holds {item!r:.60}."
            )
    return listed


def is_symmetric(constraints: Sequence[Constraint]) -> bool:
    return any(isinstance(constraint, Symmetric) for constraint in constraints)


def permitted_signs(
    constraints: Sequence[Constraint], rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether, under all the constraints, each entry may be positive, and may be negative."""
    positive = negative = np.ones((), bool)
    for entries in [(rows, columns), (columns, rows)][: 1 + is_symmetric(constraints)]:
        for constraint in constraints:
            up, down = constraint.permits(*entries)
            positive, negative = positive & up, negative & down
    return positive, negative
