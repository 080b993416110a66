"""Angles, and the rotations of states on a ring or torus."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Lattice = tuple[int, ...]

# Following finer ripples of a travelling bump would take ever shorter steps.
HIGHEST_HARMONIC = 64


def grid_positions(grid: Lattice, size: int) -> np.ndarray:
    """Even angles along each axis, (axes, size), repeated for each population."""
    angles = 2 * np.pi * np.indices(grid).reshape(len(grid), -1) / np.array(grid)[:, None]
    return np.tile(angles, size // angles.shape[1])


def rotated(states: Array, angles: Array, grid: Lattice) -> Array:
    """States (..., N) carried round by `angles`, (..., axes), between lattice points too."""
    modes = _modes(states, grid)
    for axis, numbers in enumerate(_wave_numbers(grid)):
        angle = angles[..., axis].reshape(*angles.shape[:-1], 1, *(1 for _ in grid))
        modes *= jax.lax.complex(jnp.cos(numbers * angle), -jnp.sin(numbers * angle))
    return _states(modes, grid)


def rotation_slopes(states: Array, grid: Lattice, highest: float = np.inf) -> Array:
    """The derivative of `rotated` along each axis, (axes, ..., N), up to the `highest` harmonic."""
    modes = _modes(states, grid)
    factors = (-1j * np.where(abs(n) <= highest, n, 0) for n in _wave_numbers(grid))
    return jnp.stack([_states(modes * factor, grid) for factor in factors])


def _wave_numbers(grid: Lattice) -> tuple[np.ndarray, ...]:
    full = (np.fft.fftfreq(size, 1 / size) for size in grid[:-1])
    return np.ix_(*full, np.fft.rfftfreq(grid[-1], 1 / grid[-1]))


def _modes(states: Array, grid: Lattice) -> Array:
    populations = states.shape[-1] // int(np.prod(grid))
    shaped = states.reshape(*states.shape[:-1], populations, *grid)
    return jnp.fft.rfftn(shaped, axes=tuple(range(-len(grid), 0)))


def _states(modes: Array, grid: Lattice) -> Array:
    shaped = jnp.fft.irfftn(modes, grid, tuple(range(-len(grid), 0)))
    return jax.lax.collapse(shaped, shaped.ndim - len(grid) - 1)


def wrapped(angles: Any, period: Any = 2 * np.pi) -> Any:
    """Angles brought within half a period of zero. A period of zero leaves them as they are."""
    return angles - period * (angles / np.where(period, period, np.inf)).round()


def even_angles(count: int) -> np.ndarray:
    """Angles round the circle, in the range that decoding gives, but clear of its ends."""
    return (np.arange(count) + 0.5) * (2 * np.pi / count) - np.pi
