"""The replica-symmetric theory of sparse 0/1 patterns at T = 0 (Tsodyks and Feigelman).

A solution is a pair of gaps (x1, x0): how many widths of the noise the threshold lies above the
mean field of a neuron that should be on, and of one that should be off. The overlap, the load
and the threshold all follow from the gaps in closed form.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize

from jaxnet.core.errors import InputError
from jaxnet.theory._numerics import Floats, density, tail, together, within


def sparse_overlap(load: ArrayLike, coding_level: ArrayLike, threshold: ArrayLike) -> Floats:
    """The overlap of a sparse memory's retrieval state, or 0 beyond `sparse_capacity`.

        m = H(x1) - H(x0),   q = f H(x1) + (1-f) H(x0),   C = [f g(x1) + (1-f) g(x0)] / s,
        x1 = (t - (1-f) m) / s,   x0 = (t + f m) / s,
        s = sqrt(load q) / (1 - C),   t = threshold - load C / (2 (1 - C))

    where f is the coding level, the fraction of a pattern's neurons that are on.

    >>> round(float(jn.theory.sparse_overlap(0.22, coding_level=0.1, threshold=0.56)), 4)
    0.9855
    """
    load, level, threshold = together(
        load=within("load", load, 0), **_checked(coding_level, threshold)
    )
    reached, overlap = _follow_branch(level, threshold, until=load)
    return np.where(reached >= load, overlap, 0.0)[()]


def sparse_capacity(coding_level: ArrayLike, threshold: ArrayLike | None = None) -> Floats:
    """The load P/N at which the retrieval state ends; by default at `sparse_threshold`.

    >>> jn.theory.sparse_capacity([0.1, 0.01]).round(2)
    array([0.44, 4.09])
    """
    if threshold is None:
        threshold = sparse_threshold(coding_level)
    level, threshold = together(**_checked(coding_level, threshold))
    return _follow_branch(level, threshold, until=np.full(level.shape, np.inf))[0][()]


def sparse_threshold(coding_level: ArrayLike) -> Floats:
    """The threshold, to two decimals, at which a sparse memory stores the most.

    Capacity falls steeply just above it.

    >>> float(jn.theory.sparse_threshold(0.1))
    0.56
    """
    level = within("coding_level", coding_level, 0, 1, strict=True)[..., None]
    candidates = np.round(np.round(-level, 2) + np.arange(2, 99) / 100, 2)
    best = sparse_capacity(level, candidates).argmax(axis=-1, keepdims=True)
    return np.take_along_axis(candidates, best, axis=-1)[..., 0][()]


def sparse_envelope(coding_level: ArrayLike) -> Floats:
    """The largest load of any solution at any threshold, even one cut off from low loads.

    >>> round(float(jn.theory.sparse_envelope(0.01)), 2)
    4.37
    """

    def highest(level: float) -> float:
        start = (-1.5, np.sqrt(-2 * np.log(level)) + 0.5)
        found = minimize(lambda gaps: -_solution(gaps, level)[0], start, method="Nelder-Mead")
        return -found.fun

    level = within("coding_level", coding_level, 0, 1, strict=True)
    return np.vectorize(highest, otypes=[float])(level)[()]


def _checked(coding_level: ArrayLike, threshold: ArrayLike) -> dict[str, Floats]:
    level, threshold = together(
        coding_level=within("coding_level", coding_level, 0, 1, strict=True),
        threshold=within("threshold", threshold, -1, 1),
    )
    if np.any((threshold <= -level) | (threshold >= 1 - level)):
        raise InputError(
            "`threshold` must lie between the fields of a pattern's silent and active neurons, "
            "-coding_level and 1 - coding_level."
        )
    return {"coding_level": level, "threshold": threshold}


def _solution(gaps: Floats, level: Floats | float) -> Floats:
    """The load, threshold and overlap of the solution with these gaps, stacked."""
    on, off = gaps
    overlap = tail(on) - tail(off)
    activity = level * tail(on) + (1 - level) * tail(off)
    noise = overlap / (off - on)
    response = (level * density(on) + (1 - level) * density(off)) / noise
    load = (noise * (1 - response)) ** 2 / activity
    threshold = noise * on + (1 - level) * overlap + load * response / (2 * (1 - response))
    return np.stack([load, threshold, overlap])


def _follow_branch(level: Floats, threshold: Floats, until: Floats) -> tuple[Floats, Floats]:
    """Raise the load from near zero to `until`, or to where the solution folds back.

    Returns the load reached and its overlap. A step that leaves the branch is halved.
    """
    noise = np.minimum(threshold + level, 1 - level - threshold) / 10
    gaps = np.stack([threshold + level - 1, threshold + level]) / noise
    load, step = noise**2 / level, np.full(level.shape, 0.2)
    while np.any(going := (load < until) & (step > 1e-9)):
        target = np.minimum(load * (1 + step), np.maximum(until, load))
        with np.errstate(all="ignore"):  # beyond the fold, Newton's method wanders
            trial, solved = _newton(gaps * np.sqrt(load / target), level, target, threshold)
            near = np.all(np.abs(trial - gaps) < 0.15 * np.maximum(np.abs(gaps), 1), axis=0)
        accept = going & solved & near
        gaps, load = np.where(accept, trial, gaps), np.where(accept, target, load)
        step = np.where(accept, step, step / 2)
    return load, _solution(gaps, level)[2]


def _newton(
    gaps: Floats, level: Floats, load: Floats, threshold: Floats
) -> tuple[Floats, NDArray[np.bool]]:
    """The gaps that give this load and threshold, and whether they are on a rising branch."""
    wanted, solved = np.stack([load, threshold]), np.zeros(load.shape, bool)
    for _ in range(6):
        # An imaginary step differentiates to full precision.
        by_on = _solution(np.stack([gaps[0] + 1e-20j, gaps[1]]), level)[:2]
        by_off = _solution(np.stack([gaps[0], gaps[1] + 1e-20j]), level)[:2]
        (a, c), (b, d), (u, v) = 1e20 * by_on.imag, 1e20 * by_off.imag, by_on.real - wanted
        determinant = a * d - b * c
        change = np.stack([d * u - b * v, a * v - c * u]) / determinant
        gaps = gaps - change
        solved = np.all(np.abs(change) < 1e-7, axis=0) & (determinant > 0)
    return gaps, solved
