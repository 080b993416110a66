"""Imposing constraints on each kind of weights, without losing its structure.

Every constraint but symmetry says which signs an entry may take. Averaging with the transpose and
then zeroing the forbidden entries gives the nearest matrix that obeys them all at once.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.core.errors import InputError
from jaxnet.tuning.constraints import (
    Constraint,
    Symmetric,
    as_constraints,
    is_symmetric,
    permitted_signs,
)
from jaxnet.weights.base import Dense, Sum, as_weights, is_weights
from jaxnet.weights.blocks import Blocks
from jaxnet.weights.circulant import Circulant, Harmonics
from jaxnet.weights.matrices import LowRank


class _Rule(eqx.Module):
    """What one trained array must obey."""

    positive: Array  # where it may be above zero
    negative: Array
    # Under symmetry: the index of the array that holds the transposed entries, and their order.
    mirror: int | None = eqx.field(static=True, default=None)
    order: Array | None = None


class Projection(eqx.Module):
    """Maps the trained part of a model to the nearest one that obeys the constraints."""

    rules: dict[int, _Rule]  # by index among the trained arrays

    def __call__(self, trained: Any) -> Any:
        return self._kept(trained, lambda rule, x: jnp.where(x > 0, rule.positive, rule.negative))

    def direction(self, gradient: Any) -> Any:
        """The part of a gradient that keeps the symmetry and the wiring."""
        return self._kept(gradient, lambda rule, _: rule.positive | rule.negative)

    def _kept(self, tree: Any, keep: Any) -> Any:
        old, structure = jax.tree.flatten(tree)
        new = list(old)
        for index, rule in self.rules.items():
            entries = old[index]
            if rule.mirror is not None:
                other = old[rule.mirror]
                flipped = other.T if rule.order is None else other.ravel()[rule.order]
                entries = (entries + flipped) / 2
            # A NaN must stay, so that the failure is seen.
            new[index] = jnp.where(keep(rule, entries) | jnp.isnan(entries), entries, 0)
        return structure.unflatten(new)


def constrain(
    model: Any, marks: Any, constraints: Constraint | Sequence[Constraint]
) -> tuple[Any, Any, Projection]:
    """The model and its marks in a form that can obey the constraints, and their projection.

    Each constraint applies to every trained matrix whose shape it fits.
    """
    constraints = as_constraints(constraints)
    nodes, structure = jax.tree.flatten(model, is_leaf=is_weights)
    node_marks = structure.flatten_up_to(marks)
    rules, shapes, first = {}, [], 0
    for index, node in enumerate(nodes):
        if _count(node_marks[index]) and (is_weights(node) or node.ndim == 2):
            shapes.append(node.shape)
            if applying := [
                constraint for constraint in constraints if constraint.fits(node.shape)
            ]:
                nodes[index], node_marks[index] = _reshaped(node, node_marks[index], applying)
                rules |= _matrix_rules(nodes[index], node_marks[index], applying, first)
        first += _count(node_marks[index])
    for constraint in constraints:
        if not any(map(constraint.fits, shapes)):
            raise InputError(
                f"{constraint} fits none of the trained matrices, whose shapes are {shapes}. "
                "Have `trainable` pick the weights, and check the constraint's size."
            )
    return structure.unflatten(nodes), structure.unflatten(node_marks), Projection(rules)


def _count(marks: Any) -> int:
    return sum(jax.tree.leaves(marks))


def _reshaped(weights: Any, marks: Any, constraints: list[Constraint]) -> tuple[Any, Any]:
    """The same matrix, held so that each trained number is one of its entries."""
    if not _count(marks):
        return weights, marks
    if isinstance(weights, Blocks):
        pairs = [
            [_reshaped(*pair, constraints) for pair in zip(*rows, strict=True)]
            for rows in zip(weights.blocks, marks.blocks, strict=True)
        ]
        new, new_marks = (tuple(tuple(pair[k] for pair in row) for row in pairs) for k in (0, 1))
        return Blocks(new), eqx.tree_at(lambda node: node.blocks, marks, new_marks)
    if isinstance(weights, LowRank) and not (weights.left.any() or weights.right.any()):
        return weights, jax.tree.map(lambda _: False, marks)  # an absent block stays absent
    if _count(marks) == _count(jax.tree.map(eqx.is_inexact_array, weights)):
        if isinstance(weights, Sum) and any(isinstance(term, Dense) for term in weights.terms):
            weights = Dense(weights.as_matrix())
        elif isinstance(weights, Harmonics):
            weights = Circulant(weights.kernel)
        marks = jax.tree.map(eqx.is_inexact_array, weights)
    return weights, marks


def _matrix_rules(
    weights: Any, marks: Any, constraints: list[Constraint], first: int
) -> dict[int, _Rule]:
    """The rules of a matrix's trained arrays, which are numbered from `first`."""
    blocks = _blocks(weights, marks, 0, 0)
    trained = {place: block for place, (block, mark) in blocks.items() if _count(mark)}
    numbers = dict(zip(trained, itertools.count(first)))
    rules = {}
    for (top, left), block in trained.items():
        rows, columns = _entries(block, constraints, top, left)
        positive, negative = permitted_signs(constraints, rows + top, columns + left)
        mirror = order = None
        if is_symmetric(constraints):
            if (left, top) not in trained:
                _refuse(block, Symmetric(), "unless its opposite block is trained too")
            mirror, order = numbers[left, top], _transposed_order(block, trained[left, top])
        rules[numbers[top, left]] = _Rule(
            jnp.asarray(positive), jnp.asarray(negative), mirror, order
        )
    return rules


def _blocks(weights: Any, marks: Any, top: int, left: int) -> dict[tuple[int, int], Any]:
    """Each innermost block and its marks, by the row and column at which it starts."""
    if not isinstance(weights, Blocks):
        return {(top, left): (weights, marks)}
    found = {}
    for row, row_marks in zip(weights.blocks, marks.blocks, strict=True):
        start = left
        for block, mark in zip(row, row_marks, strict=True):
            found |= _blocks(block, mark, top, start)
            start += block.shape[1]
        top += row[0].shape[0]
    return found


def _entries(block: Any, constraints: list[Constraint], top: int, left: int) -> tuple[Any, Any]:
    """The row and column, within a block, of each number in its trained array."""
    weights, (height, width) = as_weights(block), block.shape
    if (places := weights.places()) is None:
        _refuse(block, constraints[0], "since the trained numbers are not the matrix's entries")
    spans, lattice = (slice(top, top + height), slice(left, left + width)), weights.lattices()[0]
    for constraint in constraints if lattice else ():
        sides = [spans, spans[::-1]][: 1 + is_symmetric(constraints)]
        if not all(constraint.follows_kernel(a, b, lattice) for a, b in sides):
            _refuse(block, constraint, "because it is not the same all round the ring")
    return places


def _transposed_order(block: Any, opposite: Any) -> Array | None:
    """Where in the opposite block's array each entry's transpose is. None for a plain matrix."""
    block, opposite = as_weights(block), as_weights(opposite)
    (array, *wiring), structure = jax.tree.flatten(opposite)
    if jax.tree.structure(opposite.T) != jax.tree.structure(block):
        _refuse(block, Symmetric(), "unless its opposite block has the same structure")
    if not all(map(np.array_equal, block.places() or (), opposite.T.places() or ())):
        _refuse(block, Symmetric(), "unless their wiring is symmetric")
    if array.shape == opposite.shape:
        return None
    numbered = structure.unflatten([np.arange(array.size).reshape(array.shape), *wiring])
    return jnp.asarray(jax.tree.leaves(numbered.T)[0], int)


def _refuse(block: Any, constraint: Constraint, reason: str) -> NoReturn:
    raise InputError(
        f"{constraint} can't be held exactly by {type(block).__name__} weights, {reason}. "
        "Build the network from `weights.as_matrix()`, and train all of its weights."
    )
