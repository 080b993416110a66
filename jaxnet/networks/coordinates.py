"""Coordinates."""

from typing import Any

import jax
import numpy as np

from jaxnet.core.checks import is_concrete
from jaxnet.networks.rate import RateNetwork
from jaxnet.numerics.rotation import Lattice
from jaxnet.weights.base import AbstractWeights, Sum
from jaxnet.weights.blocks import Blocks
from jaxnet.weights.circulant import Circulant, Harmonics


def grids_of(weights: AbstractWeights) -> list[Lattice | None]:
    """The ring or torus on which each part of the weights is circulant, or None."""
    if isinstance(weights, Sum):
        return [grid for term in weights.terms for grid in grids_of(term)]
    if isinstance(weights, Blocks):
        return [grid for row in weights.blocks for block in row for grid in grids_of(block)]
    return [weights.grid if isinstance(weights, Circulant | Harmonics) else None]


def symmetric_grid(net: RateNetwork) -> Lattice | None:
    """The grid whose shifts leave each population of `net` unchanged, if one is known."""
    grid, *others = set(grids_of(net.weights))
    if others or grid is None:
        return None

    def is_uniform(values: Any) -> bool:
        if np.shape(values) != (net.size,):
            return np.ndim(values) == 0
        cells = int(np.prod(grid))
        return is_concrete(values) and not np.ptp(np.asarray(values).reshape(-1, cells), 1).any()

    return grid if all(map(is_uniform, jax.tree.leaves((net.bias, net.tau, net.gain)))) else None
