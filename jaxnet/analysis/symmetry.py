"""Rotations of a ring or torus: whether a network has them, and how they act on its states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.checks import is_concrete
from jaxnet.networks.rate import RateNetwork
from jaxnet.weights.base import AbstractWeights, Sum
from jaxnet.weights.blocks import Blocks
from jaxnet.weights.circulant import Circulant, Harmonics

Grid = tuple[int, ...]


def grids_of(weights: AbstractWeights) -> list[Grid | None]:
    """The ring or torus on which each part of the weights is circulant, or None."""
    if isinstance(weights, Sum):
        return [grid for term in weights.terms for grid in grids_of(term)]
    if isinstance(weights, Blocks):
        return [grid for row in weights.blocks for block in row for grid in grids_of(block)]
    return [weights.grid if isinstance(weights, Circulant | Harmonics) else None]


def symmetric_grid(net: RateNetwork) -> Grid | None:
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


def grid_positions(grid: Grid, size: int) -> np.ndarray:
    """Even angles along each axis, (axes, size), repeated for each population."""
    angles = 2 * np.pi * np.indices(grid).reshape(len(grid), -1) / np.array(grid)[:, None]
    return np.tile(angles, size // angles.shape[1])


def turned(states: Array, angles: Array, grid: Grid) -> Array:
    """States (..., N) carried round by `angles`, (..., axes), between lattice points too."""
    modes = _modes(states, grid)
    for axis, numbers in enumerate(_wave_numbers(grid)):
        angle = angles[..., axis].reshape(*angles.shape[:-1], 1, *(1 for _ in grid))
        modes *= jax.lax.complex(jnp.cos(numbers * angle), -jnp.sin(numbers * angle))
    return _states(modes, grid)


def turning(states: Array, grid: Grid, highest: float = np.inf) -> Array:
    """The derivative of `turned` along each axis, (axes, ..., N), up to the `highest` harmonic."""
    modes = _modes(states, grid)
    factors = (-1j * np.where(abs(n) <= highest, n, 0) for n in _wave_numbers(grid))
    return jnp.stack([_states(modes * factor, grid) for factor in factors])


def _wave_numbers(grid: Grid) -> tuple[np.ndarray, ...]:
    full = (np.fft.fftfreq(size, 1 / size) for size in grid[:-1])
    return np.ix_(*full, np.fft.rfftfreq(grid[-1], 1 / grid[-1]))


def _modes(states: Array, grid: Grid) -> Array:
    populations = states.shape[-1] // int(np.prod(grid))
    shaped = states.reshape(*states.shape[:-1], populations, *grid)
    return jnp.fft.rfftn(shaped, axes=tuple(range(-len(grid), 0)))


def _states(modes: Array, grid: Grid) -> Array:
    shaped = jnp.fft.irfftn(modes, grid, tuple(range(-len(grid), 0)))
    return jax.lax.collapse(shaped, shaped.ndim - len(grid) - 1)
