"""Locating the transition from success to failure in measured trials."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import log_ndtr, ndtr


class Transition(NamedTuple):
    """Where half of the trials succeed, its standard error, and the width of the fall."""

    midpoint: float = np.nan
    error: float = np.nan
    width: float = np.nan


class Limit(NamedTuple):
    """A straight line's value at zero, its standard error, its slope, and how well it fits."""

    value: float = np.nan
    error: float = np.nan
    slope: float = np.nan
    chi_squared: float = np.nan
    degrees_of_freedom: float = np.nan


class Crossing(NamedTuple):
    """Where several curves meet, its standard error, their height there, and how well they meet."""

    place: float = np.nan
    error: float = np.nan
    fraction: float = np.nan
    chi_squared: float = np.nan
    degrees_of_freedom: float = np.nan


class Probit(NamedTuple):
    """The probability of success is H(-z), with z = offset + slope (x - centre)."""

    centre: float
    offset: float
    slope: float
    covariances: np.ndarray  # of offset and slope: from the groups' scatter, and binomial

    def z(self, x: float) -> float:
        return self.offset + self.slope * (x - self.centre)

    def error(self, gradient: tuple[float, float]) -> float:
        """The standard error of a quantity with this gradient in the offset and the slope.

        Trials that share a pattern set are correlated, so the scatter among groups sets the error,
        unless there are so few groups that it falls below the binomial one.
        """
        return np.sqrt((self.covariances @ gradient @ gradient).max())

    def z_error(self, x: float) -> float:
        return self.error((1, x - self.centre))


def fit_transition(
    x: np.ndarray, successes: np.ndarray, trials: np.ndarray, *, skewed: bool = False
) -> Transition:
    """Fit a falling probability of success, H((x - midpoint) / width), by maximum likelihood.

    Each entry is one group of trials. The fit is NaN unless the measurements span one half. A fall
    that may be `skewed` gets a quadratic term too, or its longer tail would move the midpoint.
    """
    places, pooled, totals = _pooled(x, successes, trials)
    above, below = places[pooled >= 0.5], places[pooled <= 0.5]
    if not (above.size and below.size and above.min() < below.max()):
        return Transition()
    if _is_step(x, successes, trials):
        return _step(places, pooled, totals)
    if (curve := fit_probit(x, successes, trials, skewed=skewed)) is None:
        return Transition()
    midpoint, width = curve.centre - curve.offset / curve.slope, -1 / curve.slope
    return Transition(midpoint, width * curve.z_error(midpoint), width)


def fit_probit(
    x: np.ndarray, successes: np.ndarray, trials: np.ndarray, *, skewed: bool = False
) -> Probit | None:
    """The curve behind `fit_transition`, which need not span one half. None unless it falls."""
    places, pooled, _ = _pooled(x, successes, trials)
    # Far tails are not Gaussian, and would pull the fit away from the middle.
    central = np.abs(pooled - 0.5) < 0.45
    resolved = central.sum() >= 3 and _spans_half(pooled[central])
    used = (trials > 0) & np.isin(x, places[central] if resolved else places)
    x, successes, trials = x[used], successes[used], trials[used]
    # A likelihood that has no maximum would send Newton's method to infinity.
    if _is_step(x, successes, trials) or _is_step(-x, successes, trials):
        return None
    curve = _probit(x, successes, trials, degree=2 if skewed and resolved else 1)
    return curve if curve.slope < 0 else None


def find_crossing(curves: Sequence[Probit]) -> Crossing:
    """The point that is closest to all the curves, given their errors.

    It is NaN unless the steepest and the flattest differ by three standard errors.
    """
    if len(curves) < 2:
        return Crossing()
    steep, *_, flat = sorted(curves, key=lambda curve: curve.slope)
    if flat.slope - steep.slope < 3 * np.hypot(steep.error((0, 1)), flat.error((0, 1))):
        return Crossing()

    def misfits(point: np.ndarray) -> list[float]:
        return [(curve.z(point[0]) - point[1]) / curve.z_error(point[0]) for curve in curves]

    start = (steep.z(0) - flat.z(0)) / (flat.slope - steep.slope)
    fit = least_squares(misfits, [start, flat.z(start)], x_scale=[-1 / flat.slope, 1])
    error = np.sqrt(np.linalg.inv(fit.jac.T @ fit.jac)[0, 0])
    return Crossing(fit.x[0], error, ndtr(fit.x[1]), 2 * fit.cost, len(curves) - 2)


def extrapolate(x: np.ndarray, values: np.ndarray, errors: np.ndarray) -> Limit:
    """The weighted least-squares line through the finite values, followed to x = 0."""
    known = np.isfinite(values)
    if known.sum() < 2:
        return Limit()
    x, values, errors = x[known], values[known], errors[known]
    line, covariance = np.polyfit(x, values, 1, w=1 / errors, cov="unscaled")
    misfit = np.sum(((np.polyval(line, x) - values) / errors) ** 2)
    return Limit(line[1], np.sqrt(covariance[1, 1]), line[0], misfit, len(x) - 2)


def find_window(
    fraction: Callable[[int], float], start: int, highest: int
) -> tuple[int, int] | None:
    """Two counts, from 1 to `highest`, between which `fraction` falls from about 0.8 to 0.2.

    None if it stays on one side of a half. Strides grow, so that this takes few tries to learn.
    """

    def stride() -> int:
        """A step multiplies the count by (4/3) to this power."""
        return 2 ** max(0, len(seen) - 2)

    seen = {start: fraction(start)}
    while max(seen.values()) < 0.8 and (count := min(seen)) > 1:
        count = max(1, count * 3 ** stride() // 4 ** stride())
        seen[count] = fraction(count)
    while seen[count := max(seen)] > 0.2 and count < highest:
        count = min(count * 4 ** stride() // 3 ** stride() + 1, highest)
        seen[count] = fraction(count)
    if not min(seen.values()) <= 0.5 <= max(seen.values()):
        return None
    while True:
        low = max((count for count in seen if seen[count] >= 0.8), default=min(seen))
        high = min((c for c in seen if c > low and seen[c] <= 0.2), default=max(seen))
        inside = sorted(count for count in seen if low <= count <= high)
        if high - low <= max(4, high // 100):
            return low, high
        left, right = max(inside[:2], inside[-2:], key=lambda edge: edge[1] - edge[0])
        if right - left <= 0.3 * (high - low):
            return low, high
        seen[(left + right) // 2] = fraction((left + right) // 2)


def _pooled(x: np.ndarray, successes: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each distinct x that has trials, the fraction of them that succeeded, and their number."""
    places, place = np.unique(x[trials > 0], return_inverse=True)
    totals = np.bincount(place, trials[trials > 0])
    return places, np.bincount(place, successes[trials > 0]) / totals, totals


def _is_step(x: np.ndarray, successes: np.ndarray, trials: np.ndarray) -> bool:
    """Whether no success lies beyond a failure, as when a fall is sharper than the spacing."""
    succeeded, failed = x[(trials > 0) & (successes > 0)], x[successes < trials]
    return succeeded.max(initial=-np.inf) <= failed.min(initial=np.inf)


def _step(places: np.ndarray, fractions: np.ndarray, trials: np.ndarray) -> Transition:
    """Interpolate across a step. It may lie anywhere until four trials agree on either side."""
    last = min(np.flatnonzero(fractions >= 0.5)[-1], len(places) - 2)
    midpoint = np.interp(-0.5, -fractions[last : last + 2], places[last : last + 2])
    low = last - np.searchsorted(np.cumsum(trials[last::-1])[:-1], 4)
    high = last + 1 + np.searchsorted(np.cumsum(trials[last + 1 :])[:-1], 4)
    return Transition(float(midpoint), (places[high] - places[low]) / np.sqrt(12))


def _spans_half(fractions: np.ndarray) -> bool:
    return fractions[0] > 0.5 > fractions[-1]


def _probit(x: np.ndarray, successes: np.ndarray, trials: np.ndarray, degree: int) -> Probit:
    """Fit z by a polynomial, and return its tangent where it falls through zero."""
    centre, scale = x.mean(), x.std()
    design = np.vander((x - centre) / scale, degree + 1, increasing=True)
    weights, scores, inverse = np.zeros(degree + 1), np.zeros_like(design), np.eye(degree + 1)
    for _ in range(100):  # Newton's method; the log-likelihood is concave
        z = design @ weights
        log_density = -(z**2) / 2 - np.log(2 * np.pi) / 2
        up, down = np.exp(log_density - log_ndtr(z)), np.exp(log_density - log_ndtr(-z))
        scores = (successes * up - (trials - successes) * down)[:, None] * design
        curvature = successes * up * (up + z) + (trials - successes) * down * (down - z)
        inverse = np.linalg.inv(design.T * curvature @ design)
        weights = weights + (step := inverse @ scores.sum(axis=0))
        if np.abs(step).max() < 1e-10:
            break
    z, at = np.polynomial.Polynomial(weights), 0.0
    if degree > 1:
        roots = [root.real for root in z.roots() if not root.imag and z.deriv()(root.real) < 0]
        if not roots or not design[:, 1].min() <= (at := roots[0]) <= design[:, 1].max():
            return _probit(x, successes, trials, degree=1)
    tangent = np.array([[1, at, at**2], [0, 1 / scale, 2 * at / scale]])[:, : degree + 1]
    influence = scores @ inverse
    scatter = influence.T @ influence * len(x) / max(len(x) - len(weights), 1)
    offset, slope = tangent @ weights
    covariances = tangent @ np.stack([scatter, inverse]) @ tangent.T
    return Probit(centre + scale * at, offset, slope, covariances)
