"""Rings that can be solved in closed form."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxnet.core.errors import InputError
from jaxnet.theory._numerics import Floats, root, together, within


class CosineBump(NamedTuple):
    """The bump `amplitude * max(cos(x) - cos(half_width), 0)`."""

    half_width: float
    amplitude: float
    mean: float
    critical_j0: float  # above it, the rates diverge
    eigenvalues: np.ndarray  # of the two modes that change the bump's height and width, times tau

    def profile(self, offsets: ArrayLike) -> Floats:
        """The rates at these angles from the bump's centre."""
        cosines = np.cos(np.asarray(offsets, float))
        return self.amplitude * np.maximum(cosines - np.cos(self.half_width), 0)


class GaussianBump(NamedTuple):
    """The voltages `height * exp(-x^2 / (4 width^2))`."""

    width: float
    height: float
    peak_rate: float
    critical_inhibition: float  # above it, there is no bump
    eigenvalues: Floats  # times tau: the height's, then those of position, width, skew, ...

    def profile(self, offsets: ArrayLike) -> Floats:
        """The voltages at these angles from the bump's centre."""
        distance = np.angle(np.exp(1j * np.asarray(offsets)))
        return self.height * np.exp(-((distance / (2 * self.width)) ** 2))


def cosine_phase(j0: ArrayLike, j1: ArrayLike) -> np.ndarray:
    """What the threshold-linear ring does: `"uniform"`, `"bump"` or `"diverges"`.

    >>> jn.theory.cosine_phase([-2, -2, 0.5], [1, 4, 4]).tolist()
    ['uniform', 'bump', 'diverges']
    """
    j0, j1 = together(j0=within("j0", j0, -np.inf), j1=within("j1", j1, -np.inf))
    half_width = _half_width(np.maximum(j1, 2))
    is_finite = j0 < -np.cos(half_width) / _mean_rate(half_width)
    return np.where(is_finite, np.where(j1 > 2, "bump", "uniform"), "diverges")


def cosine_bump(j0: float = -2.0, j1: float = 4.0, bias: float = 1.0) -> CosineBump:
    """The bump of `cosine_ring` with many neurons. Its half-width c solves

        j1 (c - sin c cos c) = 2 pi

    A cue `e cos x` pulls it at the speed `-e sin(angle) / (amplitude tau)`.

    >>> round(jn.theory.cosine_bump(-10, 6).half_width, 6)
    1.302663
    """
    bias = _one("bias", bias)
    if (phase := cosine_phase(_one("j0", j0, -np.inf), _one("j1", j1, -np.inf))) != "bump":
        raise InputError(
            f"At j0 = {j0:g} and j1 = {j1:g} the ring has no bump: its phase is '{phase}'. "
            "A bump needs j1 above 2 and a j0 that is negative enough."
        )
    c = float(_half_width(j1))
    sin, cos, mean = np.sin(c), np.cos(c), _mean_rate(c)
    amplitude = bias / (-cos - j0 * mean)
    feedback = np.array([[j0 * c, j1 * sin], [j0 * sin, j1 * (c + sin * cos) / 2]]) / np.pi
    eigenvalues = np.sort(np.linalg.eigvals(feedback))[::-1] - 1
    return CosineBump(c, float(amplitude), float(amplitude * mean), float(-cos / mean), eigenvalues)


def gaussian_bump(
    n: int, width: float = 0.5, strength: float = 4.0, inhibition: float = 8.1
) -> GaussianBump:
    """The stable bump of `gaussian_ring`, exact while it is much narrower than the ring.

    With a the width, J the strength, k the inhibition and rho = n / (2 pi),

        k_c = rho J^2 / (8 sqrt(2 pi) a),    height = (1 + sqrt(1 - k / k_c)) J / (4 sqrt(pi) a k)

    >>> round(jn.theory.gaussian_bump(256).height, 6)
    0.269646
    """
    density, a = _one("n", n) / (2 * np.pi), _one("width", width)
    strength, k = _one("strength", strength), _one("inhibition", inhibition)
    critical = density * strength**2 / (8 * np.sqrt(2 * np.pi) * a)
    if k >= critical:
        raise InputError(
            f"The ring has no bump: `inhibition` must be below {critical:g}, not {k:g}."
        )
    margin = np.sqrt(1 - k / critical)
    height = (1 + margin) * strength / (4 * np.sqrt(np.pi) * a * k)
    peak_rate = (1 + margin) / (2 * np.sqrt(2 * np.pi) * a * k * density)
    eigenvalues = np.r_[-margin, 0.5 ** np.arange(8) - 1]
    return GaussianBump(a, float(height), float(peak_rate), float(critical), eigenvalues)


def optimal_excitations(n: int) -> Floats:
    """The excitations at which `small_ring` is a continuum, with m = 2 to n - 2 neurons active.

        2 n / (m - sin(2 pi m / n) / sin(2 pi / n))

    >>> jn.theory.optimal_excitations(6).round(6).tolist()
    [12.0, 4.0, 2.4]
    """
    if _one("n", n, 3) % 1:
        raise InputError(f"`n` must be a whole number, not {n}.")
    active = np.arange(2, n - 1)
    return 2 * n / (active - np.sin(2 * np.pi * active / n) / np.sin(2 * np.pi / n))


def _one(name: str, value: float, above: float = 0) -> float:
    if np.ndim(value):
        raise InputError(f"`{name}` must be one number, not an array of shape {np.shape(value)}.")
    return float(within(name, value, above, strict=True))


def _half_width(j1: ArrayLike) -> Floats:
    return root(
        lambda c, j: j * (c - np.sin(c) * np.cos(c)) - 2 * np.pi, 0.0, np.pi, np.asarray(j1, float)
    )


def _mean_rate(c: Floats | float) -> Floats:
    """The mean of a bump of unit amplitude and half-width `c`."""
    return (np.sin(c) - c * np.cos(c)) / np.pi
