"""Locating the transition from success to failure in measured trials."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr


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


def fit_transition(x: np.ndarray, successes: np.ndarray, trials: np.ndarray) -> Transition:
    """Fit a falling probability of success, H((x - midpoint) / width), by maximum likelihood.

    Each entry is one group of trials. The fit is NaN unless the measurements span one half.
    """
    x, successes, trials = x[trials > 0], successes[trials > 0], trials[trials > 0]
    places, place = np.unique(x, return_inverse=True)
    pooled = np.bincount(place, successes) / np.bincount(place, trials)
    above, below = places[pooled >= 0.5], places[pooled <= 0.5]
    if not (above.size and below.size and above.min() < below.max()):
        return Transition()
    if x[successes > 0].max() <= x[successes < trials].min():
        # The fall is sharper than the spacing, so the likelihood has no maximum to find.
        return _step(places, pooled, np.bincount(place, trials))
    # Far tails are not Gaussian, and would pull the fit away from the middle.
    if np.sum(central := np.abs(pooled - 0.5) < 0.45) >= 3 and _spans_half(pooled[central]):
        x, successes, trials = (values[central[place]] for values in (x, successes, trials))
    return _probit(x, successes, trials)


def extrapolate(x: np.ndarray, values: np.ndarray, errors: np.ndarray) -> Limit:
    """The weighted least-squares line through the finite values, followed to x = 0."""
    known = np.isfinite(values)
    if known.sum() < 2:
        return Limit()
    x, values, errors = x[known], values[known], errors[known]
    line, covariance = np.polyfit(x, values, 1, w=1 / errors, cov="unscaled")
    misfit = np.sum(((np.polyval(line, x) - values) / errors) ** 2)
    return Limit(line[1], np.sqrt(covariance[1, 1]), line[0], misfit)


def find_window(fraction: Callable[[int], float], start: int, highest: int) -> tuple[int, int]:
    """Two counts, from 1 to `highest`, between which `fraction` falls from about 0.8 to 0.2."""
    seen = {start: fraction(start)}
    while max(seen.values()) < 0.8 and (count := min(seen)) > 1:
        seen[count * 3 // 4] = fraction(count * 3 // 4)
    while seen[count := max(seen)] > 0.2 and count < highest:
        count = min(count * 4 // 3 + 1, highest)
        seen[count] = fraction(count)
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


def _step(places: np.ndarray, fractions: np.ndarray, trials: np.ndarray) -> Transition:
    """Interpolate across a step. It may lie anywhere until four trials agree on either side."""
    last = min(np.flatnonzero(fractions >= 0.5)[-1], len(places) - 2)
    midpoint = np.interp(-0.5, -fractions[last : last + 2], places[last : last + 2])
    low = last - np.searchsorted(np.cumsum(trials[last::-1])[:-1], 4)
    high = last + 1 + np.searchsorted(np.cumsum(trials[last + 1 :])[:-1], 4)
    return Transition(float(midpoint), (places[high] - places[low]) / np.sqrt(12))


def _spans_half(fractions: np.ndarray) -> bool:
    return fractions[0] > 0.5 > fractions[-1]


def _probit(x: np.ndarray, successes: np.ndarray, trials: np.ndarray) -> Transition:
    centre, scale = x.mean(), x.std()
    design = np.stack([np.ones_like(x), (x - centre) / scale], axis=1)
    line, scores, inverse = np.zeros(2), np.zeros_like(design), np.zeros((2, 2))
    for _ in range(100):  # Newton's method; the log-likelihood is concave
        z = design @ line
        log_density = -(z**2) / 2 - np.log(2 * np.pi) / 2
        up, down = np.exp(log_density - log_ndtr(z)), np.exp(log_density - log_ndtr(-z))
        scores = (successes * up - (trials - successes) * down)[:, None] * design
        curvature = successes * up * (up + z) + (trials - successes) * down * (down - z)
        inverse = np.linalg.inv(design.T * curvature @ design)
        line = line + (step := inverse @ scores.sum(axis=0))
        if np.abs(step).max() < 1e-10:
            break
    offset, slope = line
    if slope >= 0:
        return Transition()
    gradient = scale * np.array([-1 / slope, offset / slope**2])
    # Trials that share a pattern set are correlated, so the scatter among groups sets the error,
    # unless there are so few groups that it falls below the binomial one.
    scatter = np.sum((scores @ inverse @ gradient) ** 2) * len(x) / max(len(x) - 2, 1)
    variance = max(scatter, gradient @ inverse @ gradient)
    return Transition(centre - scale * offset / slope, np.sqrt(variance), -scale / slope)
