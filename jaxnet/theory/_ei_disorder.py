"""The excitatory-inhibitory memory with random weights and many patterns, which smooth its gain."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from jaxnet.core.errors import InputError, SolveError
from jaxnet.theory._ei_memory import EIMeanField, normal_grid, one_number
from jaxnet.theory._numerics import Floats

_MOST_ROUNDS = 20_000


class EIDisorderedState(NamedTuple):
    """A steady state. `spread` is the deviation of the inputs among neurons that are alike."""

    rate: float
    overlap: float
    spread: float
    stable: bool


def ei_disordered_state(
    field: EIMeanField | None = None,
    *,
    disorder: float = 0.0,
    load: float = 0.0,
    cued: bool = True,
) -> EIDisorderedState:
    """The steady state with random weights of size `disorder`, and `load * n` patterns stored.

    With eta a neuron's place in the cued pattern and z standard normal, it solves

        v = sigmoid(drive - inhibition v_E + strength eta m + spread z + G (v - v_E))
        v_E = <v>,   m = <v | eta = 1> - <v | eta = 0>,   C = <v' / (1 - G v')>
        G = load strength / (1 - strength C)
        spread^2 = disorder^2 <v^2> + load strength^2 (<v^2> - v_E^2) / (1 - strength C)^2

    from the pattern if `cued`, and otherwise at m = 0. A memory that is lost has overlap zero.
    `stable` is false where the random inputs feed on themselves, as in chaos, or where the
    background gives way to a memory.

    >>> state = jn.theory.ei_disordered_state(disorder=2.0, load=0.02)
    >>> round(state.overlap, 4), round(state.spread, 4)
    (0.9446, 0.764)
    """
    field = _unsmoothed(field)
    disorder, load = one_number("disorder", disorder, 0, 100), one_number("load", load, 0)
    strength, shares = field.strength, np.array([1 - field.coding_level, field.coding_level])
    # A wide spread keeps the response C, and so the first rounds' feedback, small.
    order = np.array([float(cued), 3.0, 0.0])
    z, weights = normal_grid(max(order[1], disorder, 2 * strength * np.sqrt(load)))
    weights, deviations = np.outer(shares, weights), np.zeros((2, len(z)))
    for _ in range(_MOST_ROUNDS):
        overlap, spread, reaction = order
        own = np.array([[0], [strength * overlap]]) + spread * z + reaction * deviations
        rates = _balanced_rates(field, own, weights)
        rate, slopes = np.sum(weights * rates), rates * (1 - rates)
        responses = slopes / np.maximum(1 - reaction * slopes, 0.01)
        margin = 1 - strength * np.sum(weights * responses)
        amplified = strength / max(margin, 0.01)
        variance = np.sum(weights * (rates - rate) ** 2)
        squared = disorder**2 * (variance + rate**2) + load * amplified**2 * variance
        contrast = np.diff(np.sum(weights * rates, axis=1) / shares)[0] if cued else 0.0
        step = np.array([contrast, np.sqrt(squared), load * amplified]) - order
        order, deviations = order + 0.3 * step / max(1, np.abs(step).max()), rates - rate
        if np.abs(step).max() < 1e-11:
            break
    else:
        raise _no_state(disorder, load)
    # A reaction above 4 makes each neuron bistable.
    if load and (margin < 0.01 or reaction > 3.96):
        raise _no_state(disorder, load)
    overlap, spread = (float(value) if abs(value) > 1e-7 else 0.0 for value in order[:2])
    feedback = (disorder**2 + load * amplified**2) * np.sum(weights * responses**2)
    stable = feedback < 1 and (overlap != 0 or margin > 0)
    return EIDisorderedState(float(rate), overlap, spread, bool(stable))


def ei_background_capacity(field: EIMeanField | None = None) -> float:
    """The load up to which the uniform background is stable, without random weights.

        strength sigmoid'(input) (1 + sqrt(load))^2 = 1

    >>> round(jn.theory.ei_background_capacity(), 5)
    0.02624
    """
    field = _unsmoothed(field)
    rate = field.rate_nullcline(0.0)
    with np.errstate(divide="ignore"):
        return float(np.maximum((field.strength * rate * (1 - rate)) ** -0.5 - 1, 0) ** 2)


def _balanced_rates(field: EIMeanField, own: Floats, weights: Floats) -> Floats:
    """The rates of neurons with inputs `own`, once the shared inhibition has settled."""

    def rates(mean: float) -> Floats:
        return expit(field.drive - field.inhibition * mean + own)

    return rates(brentq(lambda v: np.sum(weights * rates(v)) - v, -0.1, 1.1, xtol=1e-15))  # pyright: ignore[reportArgumentType]


def _unsmoothed(field: EIMeanField | None) -> EIMeanField:
    field = EIMeanField() if field is None else field
    if not isinstance(field, EIMeanField) or field.spread:
        raise InputError("`field` must be an `EIMeanField` with no `spread`, which is solved for.")
    return field


def _no_state(disorder: float, load: float) -> SolveError:
    return SolveError(
        f"The theory has no steady state at disorder {disorder:g} and load {load:g}: the stored "
        "patterns feed back too strongly. Lower the load or the strength."
    )
