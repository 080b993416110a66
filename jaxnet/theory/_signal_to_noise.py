"""The overlap of a Hopfield network step by step, under parallel updates at zero temperature."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erf

from jaxnet.core.errors import InputError
from jaxnet.theory._numerics import Floats, density, peak, root, together, within

_TINY = 1e-12


def signal_to_noise_step(overlap: ArrayLike, load: ArrayLike) -> Floats:
    """The next overlap if crosstalk is independent Gaussian noise: erf(m / sqrt(2 load)).

    Exact for the first step of any Hopfield network, and for every step of a strongly diluted
    one, whose load is P/K. With full connectivity it is too hopeful from the second step on.

    >>> round(float(jn.theory.signal_to_noise_step(0.3, 0.1)), 6)
    0.657218
    """
    overlap, load = _checked(overlap, load)
    return erf(overlap / np.sqrt(2 * load))


def signal_to_noise_overlap(load: ArrayLike) -> Floats:
    """The stable fixed point of `signal_to_noise_step`, which falls smoothly to zero.

    >>> jn.theory.signal_to_noise_overlap([0.2, 0.5, 0.8]).round(4)
    array([0.9699, 0.6174, 0.    ])
    """
    load = np.maximum(within("load", load, 0), _TINY)
    return np.nan_to_num(root(_growth, _TINY, 1.0, load), nan=0.0)[()]


def signal_to_noise_capacity() -> float:
    """The load at which a faint overlap stops growing under `signal_to_noise_step`: 2/pi.

    >>> round(jn.theory.signal_to_noise_capacity(), 6)
    0.63662
    """
    return float(root(lambda load: _growth(np.asarray(_TINY), load), 0.01, 10.0))


def second_step_overlap(overlap: ArrayLike, load: ArrayLike) -> Floats:
    """The exact overlap two parallel steps after a cue (Gardner, Derrida and Mottishaw).

        m2 = sum over +- of (1 +- m0)/2 erf((m1 +- load U) / sqrt(2 load r)),
        U = 2 g(m0 / sqrt(load)) / sqrt(load),   r = 1 + U^2 + 2 U m0 m1

    >>> round(float(jn.theory.second_step_overlap(0.3, 0.1)), 6)
    0.709025
    """
    overlap, load = _checked(overlap, load)
    first, variance, response = _amari_maginu_step(overlap, load, load)
    agree, disagree = (erf((first + s * load * response) / np.sqrt(2 * variance)) for s in (1, -1))
    return (1 + overlap) / 2 * agree + (1 - overlap) / 2 * disagree


def amari_maginu_overlaps(overlap: ArrayLike, load: ArrayLike, steps: int) -> Floats:
    """Amari and Maginu's approximation to the overlaps after 0 to `steps` steps, (..., steps + 1).

        m' = erf(m / (sqrt(2) s)),   U = 2 g(m/s) / s,   s'^2 = load + U^2 s^2 + 2 load U m m'

    starting from s^2 = load. Its capacity and its basins are larger than the true ones.

    >>> jn.theory.amari_maginu_overlaps(0.3, 0.1, steps=2).round(3)
    array([0.3  , 0.657, 0.688])
    """
    if not isinstance(steps, int | np.integer) or steps < 0:
        raise InputError(f"`steps` must be an integer of at least 0, not {steps!r}.")
    overlap, load = _checked(overlap, load)
    overlaps, variance = [overlap], load
    for _ in range(steps):
        overlap, variance, _ = _amari_maginu_step(overlap, variance, load)
        overlaps.append(overlap)
    return np.stack(overlaps, axis=-1)


def amari_maginu_capacity() -> float:
    """The largest load at which `amari_maginu_overlaps` has a fixed point above zero.

    >>> round(jn.theory.amari_maginu_capacity(), 6)
    0.159608
    """

    def load(ratio: Floats) -> Floats:
        overlap = erf(ratio / np.sqrt(2))
        noise = overlap / ratio
        response = 2 * density(ratio) / noise
        return noise**2 * (1 - response**2) / (1 + 2 * response * overlap**2)

    return float(peak(load, (1.0, 1.7, 4.0))[1])


def amari_maginu_basin(load: ArrayLike) -> Floats:
    """The least overlap of a cue that retrieves under `amari_maginu_overlaps`; NaN if none does.

    >>> round(float(jn.theory.amari_maginu_basin(0.1)), 4)
    0.2094
    """
    load = within("load", load, 0, strict=True)

    def excess(cue: Floats, load: Floats) -> Floats:
        return amari_maginu_overlaps(cue, load, steps=200)[..., -1] - 0.8

    return root(excess, 0.0, 1.0, load)[()]


def _checked(overlap: ArrayLike, load: ArrayLike) -> list[Floats]:
    return together(
        overlap=within("overlap", overlap, -1, 1), load=within("load", load, 0, strict=True)
    )


def _growth(overlap: Floats, load: Floats) -> Floats:
    return signal_to_noise_step(overlap, load) / overlap - 1


def _amari_maginu_step(
    overlap: Floats, variance: Floats, load: Floats
) -> tuple[Floats, Floats, Floats]:
    """The next overlap and variance of the crosstalk, and the response U."""
    noise = np.sqrt(variance)
    following = erf(overlap / (np.sqrt(2) * noise))
    response = 2 * density(overlap / noise) / noise
    variance = load + response**2 * variance + 2 * load * response * overlap * following
    return following, variance, response
