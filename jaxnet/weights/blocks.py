"""Weights between several populations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.core.errors import InputError
from jaxnet.numerics.rotation import Lattice
from jaxnet.numerics.rows import total
from jaxnet.weights.base import AbstractWeights, as_weights
from jaxnet.weights.matrices import LowRank
from jaxnet.weights.products import Product


class Blocks(AbstractWeights):
    """A block matrix, in which `blocks[a][b]` holds the weights from population b to a.

    Each block keeps its own structure, and `None` stands for no connections.

    >>> jn.Blocks([[jn.Diagonal([1]), [[-2]]], [[[3]], None]]).as_matrix().tolist()
    [[1.0, -2.0], [3.0, 0.0]]
    """

    blocks: tuple[tuple[AbstractWeights, ...], ...]

    def __init__(self, blocks: Sequence[Sequence[Any]]) -> None:
        rows_are_lists = all(isinstance(row, list | tuple) and row for row in blocks)
        if not rows_are_lists or len({len(row) for row in blocks}) != 1:
            raise InputError("`blocks` must be rows of equal length, such as [[ee, ei], [ie, ii]].")
        given = [[None if block is None else as_weights(block) for block in row] for row in blocks]
        heights = [_extent(row, 0, index) for index, row in enumerate(given)]
        widths = [
            _extent(column, 1, index) for index, column in enumerate(zip(*given, strict=True))
        ]
        self.blocks = tuple(
            tuple(block or _zeros(height, width) for block, width in zip(row, widths, strict=True))
            for row, height in zip(given, heights, strict=True)
        )

    @property
    def shape(self) -> tuple[int, int]:
        return (
            sum(row[0].shape[0] for row in self.blocks),
            sum(block.shape[1] for block in self.blocks[0]),
        )

    @property
    def T(self) -> "Blocks":
        return Blocks(list(zip(*self._each(lambda block: block.T), strict=True)))

    def product(self, trials: int) -> Product:
        products = self._each(lambda block: block.product(trials))
        boundaries = np.cumsum([block.shape[1] for block in self.blocks[0][:-1]]).tolist()

        def multiply(rates: Array) -> Array:
            populations = jnp.split(rates, boundaries, axis=-1)
            received = [
                total(product(sent) for product, sent in zip(row, populations, strict=True))
                for row in products
            ]
            return jnp.concatenate(received, axis=-1)

        return multiply

    def scaled(self, factor: Array) -> "Blocks":
        return Blocks(self._each(lambda block: block.scaled(factor)))

    def slopes(self) -> tuple["Blocks", ...]:
        axes = max(map(max, self._each(lambda block: len(block.slopes()))))
        slopes = self._each(lambda block: block.slopes() or axes * (_zeros(*block.shape),))
        return tuple(
            Blocks([[block[axis] for block in row] for row in slopes]) for axis in range(axes)
        )

    def lattices(self) -> list[Lattice]:
        return [lattice for row in self.blocks for block in row for lattice in block.lattices()]

    def _matrix(self) -> Array:
        return jnp.block(self._each(lambda block: block._matrix()))

    def _each(self, function: Callable[[AbstractWeights], Any]) -> list[list[Any]]:
        return [[function(block) for block in row] for row in self.blocks]


def _extent(blocks: Sequence[AbstractWeights | None], axis: int, index: int) -> int:
    """The size of the population that a row or column of blocks shares."""
    shapes = [block.shape for block in blocks if block is not None]
    if len({shape[axis] for shape in shapes}) != 1:
        line = ("row", "column")[axis]
        raise InputError(
            f"The blocks in {line} {index} must agree on a number of {line}s; "
            f"their shapes are {shapes}."
        )
    return shapes[0][axis]


def _zeros(height: int, width: int) -> LowRank:
    # Both factors are zero, so that no gradient can grow a connection here.
    return LowRank(np.zeros((height, 1)), np.zeros((width, 1)))
