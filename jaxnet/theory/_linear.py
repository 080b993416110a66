"""Closed forms for linear networks. Time is in units of tau."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import exprel, gammaln, xlogy

from jaxnet.core.errors import InputError


def chain_response(n: int, weight: float, times: ArrayLike) -> np.ndarray:
    """The rates (T, n) of a chain whose first neuron starts at 1: `exp(-t) (w t)^k / k!`.

    >>> jn.theory.chain_response(2, 3.0, [1.0]).round(4).tolist()
    [[0.3679, 1.1036]]
    """
    k, t = np.arange(n), _times(times)[..., None]
    return np.sign(weight) ** k * np.exp(xlogy(k, abs(weight) * t) - t - gammaln(k + 1))


def chain_abscissa(n: int, weight: float) -> float:
    """A chain's numerical abscissa: `|w| cos(pi / (n + 1)) - 1`."""
    return abs(weight) * math.cos(math.pi / (n + 1)) - 1


def two_chain_gain(weight: float) -> tuple[float, float]:
    """The peak gain of a chain of two, `(w / 2)(1 + t) exp(-t)`, and its time `sqrt(1 - 4/w^2)`.

    There is no amplification unless `|w| > 2`.
    """
    weight = max(abs(weight), 2)
    time = math.sqrt(1 - 4 / weight**2)
    return weight / 2 * (1 + time) * math.exp(-time), time


def two_chain_kreiss(weight: float) -> float:
    """The Kreiss constant of a chain of two: `w / 4 + 1 / w`, or 1 if `|w| < 2`."""
    weight = max(abs(weight), 2)
    return weight / 4 + 1 / weight


def balanced_response(weight: float, inhibition: float, times: ArrayLike) -> np.ndarray:
    """The rates (T, 2) of `balanced_pair` from r = (1, 0), with `p = w (k - 1)`.

        r_I = w exp(-t) (1 - exp(-p t)) / p,   r_E = r_I + exp(-t)

    >>> jn.theory.balanced_response(4.0, 1.1, 0.60291).round(4).tolist()
    [1.7198, 1.1726]
    """
    t = _times(times)
    p = weight * (inhibition - 1)
    inhibitory = weight * t * np.exp(-(1 + min(p, 0)) * t) * exprel(-abs(p) * t)
    return np.stack([inhibitory + np.exp(-t), inhibitory], axis=-1)


def balanced_covariance(weight: float, inhibition: float, noise: float = 1.0) -> np.ndarray:
    """The (2, 2) stationary covariance of `balanced_pair`, with independent noise in each unit.

    The difference d = r_E - r_I decays at rate 1 and drives the sum s, which decays at rate
    `1 + w (k - 1)`, with weight `w (1 + k)`.
    """
    decay, drive = 1 + weight * (inhibition - 1), weight * (1 + inhibition)
    if decay <= 0:
        raise InputError("The pair is not stable: it needs `weight * (1 - inhibition) < 1`.")
    dd, sd = 1, drive / (1 + decay)
    ss = (1 + drive * sd) / decay
    return noise**2 / 4 * np.array([[ss + 2 * sd + dd, ss - dd], [ss - dd, ss - 2 * sd + dd]])


def dale_radius(excitatory: float = 0.8, deviations: tuple[float, float] = (0.5, 1.0)) -> float:
    """The spectral radius of a large balanced `dale_network` (Rajan and Abbott 2006).

        sqrt(f sigma_E^2 + (1 - f) sigma_I^2),   f = excitatory

    >>> round(jn.theory.dale_radius(0.8, (1, 2)), 4)
    1.2649
    """
    if not 0 <= excitatory <= 1:
        raise InputError(f"`excitatory` must be a fraction from 0 to 1, not {excitatory}.")
    return math.sqrt(excitatory * deviations[0] ** 2 + (1 - excitatory) * deviations[1] ** 2)


def _times(times: ArrayLike) -> np.ndarray:
    times = np.asarray(times, float)
    if not np.all(times >= 0):
        raise InputError("`times` must be zero or positive.")
    return times
