"""Smooth functions from their values on an even grid, by local polynomials of degree five."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.numerics.rows import total

_POINTS = 6
# Row p holds the coefficient of u^p in the weight of each point, with u measured from their middle.
_WEIGHTS = np.linalg.inv(np.vander(np.arange(_POINTS) - (_POINTS - 1) / 2, increasing=True))


def interpolate(
    values: Any, places: Any, closed: bool, *, slope: bool = False, xp: Any = jnp
) -> Any:
    """`values`, (K, ...), or their `slope`, at the fractional indices `places`, (B,)."""
    stencil, shape = (
        _stencil(len(values), places, closed, slope, xp),
        (-1, *[1] * (values.ndim - 1)),
    )
    return total(weight.reshape(shape) * values[index] for index, weight in stencil)


def interpolate_grid(values: Array, places: Array, closed: Sequence[bool]) -> Array:
    """`values`, (K1, ..., n), at `places`, (B, axes), on a grid of that many axes."""
    stencils = map(_stencil, values.shape, places.T, closed)
    terms = (tuple(zip(*corner, strict=True)) for corner in itertools.product(*stencils))
    return total(
        jnp.expand_dims(math.prod(weights), 1) * values[indices] for indices, weights in terms
    )


def _stencil(
    count: int, places: Any, closed: bool, slope: bool = False, xp: Any = jnp
) -> list[tuple[Any, Any]]:
    """The indices of the points around each place, and their weights."""
    first = xp.floor(places).astype(int) - (_POINTS // 2 - 1)
    first = first if closed else xp.clip(first, 0, count - _POINTS)
    offsets = places - first - (_POINTS - 1) / 2

    def weight(coefficients: list[float]) -> Any:
        return functools.reduce(lambda sum, term: sum * offsets + term, coefficients)

    columns = np.polynomial.polynomial.polyder(_WEIGHTS, int(slope))[::-1].T.tolist()
    return [((first + point) % count, weight(column)) for point, column in enumerate(columns)]


def zero_crossings(values: np.ndarray, closed: bool, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """The fractional indices where `values` fall through zero, and where they rise through it.

    Values within `floor` of zero have no sign, so rounding makes no crossings of its own.
    """
    places = np.arange(0, len(values) - (not closed) + 1e-9, 1 / 32)[: -1 if closed else None]
    fine = interpolate(np.asarray(values, float), places, closed, xp=np)
    is_signed = np.abs(fine) > floor
    places, fine = places[is_signed], fine[is_signed]
    if closed:
        places, fine = np.r_[places, places[:1] + len(values)], np.r_[fine, fine[:1]]
    before = np.flatnonzero(np.diff(np.sign(fine)))
    share = fine[before] / (fine[before] - fine[before + 1])
    zeros = places[before] + share * (places[before + 1] - places[before])
    return zeros[fine[before] > 0], zeros[fine[before] < 0]
