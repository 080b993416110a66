"""The eye-position integrator. Time is in seconds."""

from typing import Any

import numpy as np

import jaxnet as jn
from jaxnet import theory
from jaxnet.validation.cases import ACCURACY, Evidence, Setting, case, exact

_TAU = 0.1
_POSITIONS = np.linspace(-0.8, 0.8, 9)
_MISTUNINGS = np.array([-0.02, -0.01, 0.01, 0.02])
_IMPERFECT_FIT = "what the fit of the tuning curves leaves over"


@case(
    "Growth rate of eye position in a mistuned linear integrator",
    against="mistuning",
    equation="tau dE/dt = mistuning E",
)
def linear_leak(setting: Setting) -> Evidence:
    rates = [_growth_rate(jn.integrator(mistuning=value, linear=True)) for value in _MISTUNINGS]
    return exact(_MISTUNINGS, _predicted_growth(), rates, ACCURACY)


@case(
    "Growth rate of eye position in a mistuned logistic integrator",
    against="mistuning",
    equation="tau dE/dt = mistuning E",
    allows_for=_IMPERFECT_FIT,
)
def nonlinear_leak(setting: Setting) -> Evidence:
    rates = [_growth_rate(jn.integrator(mistuning=value)) for value in _MISTUNINGS]
    allowance = _misfit(jn.integrator()) / (_TAU * _POSITIONS[-2])
    return exact(_MISTUNINGS, _predicted_growth(), rates, allowance)


@case(
    "Change in eye position after a 50 ms saccade command",
    against="command b",
    equation="change = integral of b dt / tau",
    allows_for=_IMPERFECT_FIT,
)
def saccade(setting: Setting) -> Evidence:
    net, commands = jn.integrator(), np.linspace(-0.4, 0.4, len(_POSITIONS))
    pulse = jn.Pulse(np.outer(commands, net.encoder), start=0.05, stop=0.1)
    first, last = _eye_positions(net, np.full_like(commands, 0.3), [0.0, 0.2], pulse).T
    return exact(commands, commands * 0.05 / _TAU, last - first, _misfit(net) * 0.2 / _TAU)


@case(
    "Drift of the tuned integrator along its line",
    against="eye position E",
    equation="tau dE/dt = decoder . sigmoid(encoder E + bias) - E",
    allows_for="rounding in the eye position",
)
def line_drift(setting: Setting) -> Evidence:
    net = jn.integrator()
    first, last = _eye_positions(net, _POSITIONS, [0.0, 1.0]).T
    middle = (first + last) / 2
    predicted = jn.drift(jn.slow_manifold(net), middle)
    return exact(middle, predicted, last - first, ACCURACY)


def _eye_positions(net: Any, starts: Any, times: list[float], inputs: Any = None) -> np.ndarray:
    run = jn.simulate(net, net.tuning_curves(starts), times[-1], inputs, times=times)
    return np.asarray(net.eye_position(run.states), float)


def _predicted_growth() -> np.ndarray:
    return np.sign(_MISTUNINGS) / theory.integrator_time_constant(_MISTUNINGS, _TAU)


def _growth_rate(net: Any) -> float:
    first, last = _eye_positions(net, _POSITIONS, [0.0, 1.0])[-2]
    return np.log(last / first)


def _misfit(net: Any) -> float:
    """The largest gap between an eye position and what its tuning curves decode to."""
    positions = np.linspace(-0.8, 0.8, 161)
    return np.abs(np.asarray(net.eye_position(net.tuning_curves(positions))) - positions).max()
