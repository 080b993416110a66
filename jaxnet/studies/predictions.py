"""The load at which each theory expects half of the trials to miss a given criterion."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import bisect

from jaxnet import theory

# A Hebb trial that fails stops in a spin-glass state, whose overlap may be as high as this.
_SPIN_GLASS_OVERLAP = 0.4


class Prediction(NamedTuple):
    """`load` is NaN if the theory has nothing to say. `caveat` is why it may not apply."""

    load: float
    caveat: str = ""


Predictions = dict[str, Prediction]  # by the theory's name, the closest first


def hebb(size: int, criterion: float, update: str) -> Predictions:
    if criterion == 1:
        return {"signal_to_noise": Prediction(_error_free_count(size, 2) / size)}
    replica = _load_at(theory.hopfield_overlap, criterion, float(theory.hopfield_capacity()))
    caveat = "is the limit of large N, in equilibrium."
    if criterion < _SPIN_GLASS_OVERLAP:
        caveat = "does not apply: trials that lose their pattern can still pass so low a criterion."
    elif update == "parallel":
        caveat = "does not apply to parallel updates."
    simple = _load_at(theory.signal_to_noise_overlap, criterion, theory.signal_to_noise_capacity())
    return {
        "replica": Prediction(replica, caveat),
        "signal_to_noise": Prediction(simple, "does not apply to a fully connected network."),
    }


def storkey(size: int, criterion: float) -> Predictions:
    load = float(theory.storkey_capacity(size)) / size
    caveat = "is for no error in any pattern, as N grows. Half of them survive a higher load."
    return {"asymptote": Prediction(load, caveat) if criterion == 1 else _only_if_exact()}


def gardner(criterion: float) -> Predictions:
    caveat = "is Gardner's, for holding every pattern. A rule that forgets some can pass it."
    bound = Prediction(float(theory.gardner_capacity()), caveat)
    return {"upper_bound": bound if criterion == 1 else _only_if_exact()}


def polynomial(size: int, criterion: float, degree: int) -> Predictions:
    unit, exact = size ** (degree - 1), _error_free_count(size, degree)
    if criterion == 1:
        asymptote = float(theory.dense_capacity(size, degree)) / unit
        return {
            "signal_to_noise": Prediction(exact / unit),
            "asymptote": Prediction(asymptote, "is the leading term as N grows."),
        }

    def overlap(count: float) -> Any:
        return 1 - 2 * theory.dense_bit_error(size, max(count, 1), degree)

    load = _load_at(overlap, criterion, unit / criterion**2) / unit
    caveat = "ignores how one wrong neuron moves those that are updated after it."
    return {"signal_to_noise": Prediction(load, caveat), "asymptote": _only_if_exact()}


def sparse(criterion: float, coding_level: float, threshold: float) -> Predictions:
    if criterion == 1:
        return {"replica": Prediction(np.nan, "does not apply: it gives only the mean overlap.")}
    end = float(theory.sparse_capacity(coding_level, threshold))
    load = _load_at(lambda a: theory.sparse_overlap(a, coding_level, threshold), criterion, end)
    return {"replica": Prediction(load, "is the limit of large N, in equilibrium.")}


def diluted(size: int, criterion: float, steps: int) -> Predictions:
    def overlap(load: float) -> Any:
        value: Any = 1.0
        for _ in range(steps):
            value = theory.signal_to_noise_step(value, load)
        return value

    exact = criterion == 1
    load = _error_free_count(size, 2) / size if exact else _load_at(overlap, criterion, 10.0)
    return {"signal_to_noise": Prediction(load, "holds if K is large, and P far below N.")}


def _only_if_exact() -> Prediction:
    return Prediction(np.nan, "does not apply: it is for a criterion of 1.")


def _error_free_count(size: int, degree: int) -> float:
    return float(theory.dense_half_count(size, degree))


def _load_at(overlap: Callable[[float], Any], criterion: float, end: float) -> float:
    """Where a falling overlap meets the criterion, or else the `end` at which it drops to zero."""
    low, high = 1e-6 * end, (1 - 1e-6) * end
    if overlap(high) > criterion:
        return end
    if overlap(low) <= criterion:
        return np.nan
    found: Any = bisect(lambda load: overlap(load) - criterion, low, high, xtol=1e-9 * end)
    return found
