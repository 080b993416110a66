"""The replica-symmetric theory of the Hopfield network (Amit, Gutfreund and Sompolinsky).

Each solution is found from the width s of its crosstalk noise: s fixes the overlap m, and the two
fix the load. The load rises with s, peaks and falls. Retrieval is the rising part.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erf

from jaxnet.core.errors import InputError
from jaxnet.theory._numerics import Floats, density, peak, root, together, within

# The trapezoid rule converges geometrically on smooth, decaying integrands: here to about 1e-9.
_NODES = np.linspace(-12, 12, 61)
_NORMAL_WEIGHTS = density(_NODES) / density(_NODES).sum()
_THERMAL_WEIGHTS = np.cosh(_NODES) ** -2 / (np.cosh(_NODES) ** -2).sum()


def hopfield_capacity(temperature: ArrayLike = 0.0) -> Floats:
    """The largest load P/N at which a Hopfield network has retrieval states.

    >>> round(float(jn.theory.hopfield_capacity()), 6)
    0.137906
    """
    return _capacity(within("temperature", temperature, 0))[1][()]


def hopfield_overlap(load: ArrayLike, temperature: ArrayLike = 0.0) -> Floats:
    """The overlap of a retrieval state with its pattern, or 0 where there is none.

        m = <tanh((m + s z) / T)>,   q = <tanh^2((m + s z) / T)>,
        s^2 = load q / (1 - C)^2,    C = (1 - q) / T

    with z standard normal. The arguments broadcast together.

    >>> jn.theory.hopfield_overlap([0.05, 0.12, 0.15]).round(4)
    array([1.    , 0.9932, 0.    ])
    """
    load, temperature = within("load", load, 0), within("temperature", temperature, 0)
    widest, capacity = _capacity(temperature)
    load, temperature = together(load=load, temperature=temperature)
    retrieves = (load <= capacity) & (temperature < 1)
    widest, temperature = np.broadcast_to(widest, load.shape)[retrieves], temperature[retrieves]
    noise = root(lambda s, t, a: _load(s, t) - a, 0.0, widest, temperature, load[retrieves])
    overlap: Any = np.zeros(load.shape)
    overlap[retrieves] = _solve_overlap(noise, temperature)[0]
    return overlap[()]


def retrieval_temperature(load: ArrayLike) -> Floats:
    """T_M, the temperature above which retrieval states vanish; NaN if there never are any.

    >>> round(float(jn.theory.retrieval_temperature(0.05)), 5)
    0.54226
    """
    load = within("load", load, 0)
    # The boundary bulges slightly at low temperature, so the search starts from the bulge.
    bulge, _ = peak(hopfield_capacity, (0.0, 0.02, 0.1))
    return root(lambda t, a: hopfield_capacity(t) - a, bulge, 1.0, load)[()]


def spin_glass_temperature(load: ArrayLike) -> Floats:
    """T_g = 1 + sqrt(load), below which spins freeze even if no pattern is recalled.

    >>> float(jn.theory.spin_glass_temperature(0.04))
    1.2
    """
    return 1 + np.sqrt(within("load", load, 0))


def mixture_overlap(load: ArrayLike = 0.0, temperature: ArrayLike = 0.0) -> Floats:
    """The overlap of the mixture of three patterns with each of them, or 0 if it is unstable.

    Solved at zero load, m = [tanh(m/T) + tanh(3m/T)] / 4, and at zero temperature.

    >>> round(float(jn.theory.mixture_overlap(temperature=0.3)), 6)
    0.480439
    """
    load, temperature = together(
        load=within("load", load, 0), temperature=within("temperature", temperature, 0)
    )
    if np.any((load > 0) & (temperature > 0)):
        raise InputError("Mixtures are solved only at zero `load` or at zero `temperature`.")
    critical, capacity = _mixture_peak()
    # A load or temperature under 1e-4 changes the overlap by less than rounding.
    y = root(lambda y, a: _mixture_load(y) - a, critical, 1e3, np.maximum(load, 1e-4))
    overlap = np.where(
        temperature > 0, _thermal_mixture(np.maximum(temperature, 1e-4)), _frozen_mixture(y)
    )
    return np.where((load <= capacity) & (temperature < mixture_temperature()), overlap, 0.0)[()]


def mixture_capacity() -> float:
    """The largest load at which mixtures of three patterns exist at zero temperature.

    >>> round(jn.theory.mixture_capacity(), 6)
    0.029942
    """
    return float(_mixture_peak()[1])


def mixture_temperature() -> float:
    """The root of T = sech^2(m/T), above which mixtures of three patterns decay at zero load.

    >>> round(jn.theory.mixture_temperature(), 6)
    0.459794
    """

    def excess(ratio: Floats) -> Floats:
        return (np.tanh(ratio) + np.tanh(3 * ratio)) / (4 * ratio) - np.cosh(ratio) ** -2

    return float(np.cosh(root(excess, 0.5, 2.0)) ** -2)


def _capacity(temperature: Floats) -> tuple[Floats, Floats]:
    """The noise at the peak of the load, and that load. Both are zero from T = 1 upwards."""
    distinct, where = np.unique(temperature, return_inverse=True)
    noise, load = np.zeros((2, len(distinct)))
    ordered = distinct < 1
    scale = np.sqrt(1 - distinct[ordered])
    bracket = (0.2 * scale, 0.55 * scale, 0.78 * scale)
    noise[ordered], load[ordered] = peak(_load, bracket, distinct[ordered])
    return noise[where].reshape(temperature.shape), load[where].reshape(temperature.shape)


def _load(noise: Floats, temperature: Floats) -> Floats:
    _, response = _solve_overlap(noise, temperature)
    return (noise * (1 - response)) ** 2 / (1 - temperature * response)


def _solve_overlap(noise: Floats, temperature: Floats) -> tuple[Floats, Floats]:
    """m and C at a given noise. The mean spin is concave in m, so Newton descends to its root."""
    overlap = np.minimum(1.0, np.sqrt(3 * (1 - temperature)))
    response = np.zeros_like(overlap)
    for _ in range(100):
        mean, response = _averages(overlap, noise, temperature)
        step = (overlap - mean) / (1 - response)
        overlap = overlap - step
        if np.all(np.abs(step) < 1e-11):
            break
    return overlap, response


def _averages(overlap: Floats, noise: Floats, temperature: Floats) -> tuple[Floats, Floats]:
    """The mean spin, and its slope C in the overlap.

    A spin is the sign of its field, plus crosstalk, plus logistic thermal noise. The wider noise
    is averaged in closed form, which leaves a smooth integrand for the narrower.
    """
    mean, slope = np.ones(overlap.shape), np.zeros(overlap.shape)
    hot = noise < temperature
    m, s, t = overlap[hot, None], noise[hot, None], temperature[hot, None]
    spins = np.tanh((m + s * _NODES) / t)
    mean[hot], slope[hot] = spins @ _NORMAL_WEIGHTS, (1 - spins**2) / t @ _NORMAL_WEIGHTS
    cold = ~hot & (noise > 0)
    m, s, t = overlap[cold, None], noise[cold, None], temperature[cold, None]
    fields = (m + t * _NODES) / s
    mean[cold] = erf(fields / np.sqrt(2)) @ _THERMAL_WEIGHTS
    slope[cold] = 2 * density(fields) / s @ _THERMAL_WEIGHTS
    return mean, slope


def _thermal_mixture(temperature: Floats) -> Floats:
    return root(lambda m, t: np.tanh(m / t) + np.tanh(3 * m / t) - 4 * m, 0.1, 0.6, temperature)


def _frozen_mixture(y: Floats) -> Floats:
    return (erf(y) + erf(3 * y)) / 4


def _mixture_load(y: Floats) -> Floats:
    feedback = (3 * np.exp(-y * y) + np.exp(-9 * y * y)) / (2 * np.sqrt(np.pi))
    return (_frozen_mixture(y) / y - feedback) ** 2 / 2


def _mixture_peak() -> tuple[Floats, Floats]:
    return peak(_mixture_load, (1.0, 1.7, 3.0))
