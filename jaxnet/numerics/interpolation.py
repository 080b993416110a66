"""Smooth functions from their values on an even grid, by local polynomials of degree five."""

from typing import Any

import jax.numpy as jnp
import numpy as np

_POINTS = 6
# Row p holds the coefficient of u^p in the weight of each point, with u measured from their middle.
_WEIGHTS = np.linalg.inv(np.vander(np.arange(_POINTS) - (_POINTS - 1) / 2, increasing=True))


def interpolate(
    values: Any, places: Any, closed: bool, *, slope: bool = False, xp: Any = jnp
) -> Any:
    """`values`, (K, ...), or their `slope`, at the fractional indices `places`, (B,)."""
    first = xp.floor(places).astype(int) - (_POINTS // 2 - 1)
    if not closed:
        first = xp.clip(first, 0, len(values) - _POINTS)
    offsets = (places - first - (_POINTS - 1) / 2).reshape(-1, *[1] * (values.ndim - 1))
    coefficients = np.polynomial.polynomial.polyder(_WEIGHTS, int(slope))

    def term(point: int) -> Any:
        weight = 0.0
        for coefficient in coefficients[::-1, point].tolist():
            weight = weight * offsets + coefficient
        return weight * values[(first + point) % len(values)]

    return sum(map(term, range(1, _POINTS)), term(0))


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
