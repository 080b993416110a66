"""How memories drift and diffuse on the smooth ring, `jn.ring`, and on the integrator.

The ring's bump f has no closed form, but a few averages over it fix every law, at every size.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, iv

from jaxnet.theory._numerics import Floats, together, within


def frozen_noise_drift(n: ArrayLike, sigma: ArrayLike) -> Floats:
    """The rms of `tau d(angle)/dt` when each weight is off by `sigma / n` times a normal number.

        0.119 sigma / n

    >>> round(float(jn.theory.frozen_noise_drift(1, 1.0)), 5)
    0.11939
    """
    n, sigma = together(n=within("n", n, 1), sigma=within("sigma", sigma, 0))
    bump = _bump()
    return _rms(bump.slope * bump.left) * _rms(bump.rates) * sigma / n


def frozen_noise_wells() -> float:
    """The mean number of points that such noise collapses the ring onto, by the Kac-Rice formula.

    It depends on neither the noise's strength nor the ring's size.

    >>> round(jn.theory.frozen_noise_wells(), 3)
    4.073
    """
    rates = _bump().rates
    first = _derivative(rates)
    return float(np.hypot(_rms(_derivative(first)) / _rms(first), _rms(first) / _rms(rates)))


def crosstalk_drift(n: ArrayLike, maps: ArrayLike, *, amplified: bool = True) -> Floats:
    """The rms of `tau d(angle)/dt` in one map of a `multi_ring`, from the others' cross-talk.

        3.94 sqrt(maps - 1) / n

    Each mode of the other maps amplifies itself. Leaving that out gives 2.04, at any size.

    >>> round(float(1024 * jn.theory.crosstalk_drift(1024, 2)), 2)
    3.94
    """
    n, maps = together(n=within("n", n, 1), maps=within("maps", maps, 1))
    bump, modes = _bump(), 15 * iv(np.arange(1, 30), 3) / iv(0, 3)
    if amplified:
        modes /= 1 - bump.slope.mean() * modes
    spread = np.sqrt(2 * (maps - 1) * np.sum(modes**2))
    return _rms(bump.slope * bump.left) * bump.rates.std() * spread / n


def ring_diffusion(
    n: ArrayLike, noise: ArrayLike = 0.0, *, rate: ArrayLike | None = None
) -> Floats:
    """The diffusion constant D at `tau = 1`, under additive `noise` and Poisson spikes at `rate`.

    >>> f"{jn.theory.ring_diffusion(128, 0.02):.2e} {jn.theory.ring_diffusion(128, rate=50):.3e}"
    '5.80e-06 1.056e-04'
    """
    bump = _bump()
    spread = within("noise", noise, 0) ** 2 * np.mean(bump.left**2)
    if rate is not None:
        spread = spread + np.mean(bump.left**2 * bump.rates) / within("rate", rate, 0, strict=True)
    return spread / (2 * within("n", n, 1))


def integrator_time_constant(mistuning: ArrayLike, tau: ArrayLike = 0.1) -> Floats:
    """`tau / |mistuning|`: how fast the eye leaks back, or runs away if `mistuning` is positive.

    >>> float(jn.theory.integrator_time_constant(-0.01))
    10.0
    """
    with np.errstate(divide="ignore"):
        return within("tau", tau, 0, strict=True) / abs(within("mistuning", mistuning, -np.inf))


class _Bump(NamedTuple):
    rates: Floats
    slope: Floats  # of each neuron's gain
    left: Floats  # the left null vector, scaled so that its mean product with the tangent is 1


@functools.cache
def _bump() -> _Bump:
    angles = np.arange(128) * (2 * np.pi / 128)
    weights = (15 * np.exp(3 * np.cos(angles[:, None] - angles)) / iv(0, 3) - 35) / len(angles)
    rates = np.maximum(np.cos(angles), 0)
    for _ in range(200):
        rates += (expit(weights @ rates + 1) - rates) / 2
    tangent = -_derivative(rates)
    left = weights @ tangent  # since the weights are symmetric
    return _Bump(rates, rates * (1 - rates), left / np.mean(left * tangent))


def _derivative(values: Floats) -> Floats:
    modes = np.fft.rfft(values)
    return np.fft.irfft(1j * np.arange(len(modes)) * modes)


def _rms(values: Floats) -> float:
    return np.sqrt(np.mean(values**2))
