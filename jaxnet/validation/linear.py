"""Linear networks."""

from typing import Any

import numpy as np

import jaxnet as jn
from jaxnet import theory
from jaxnet.validation.cases import (
    ACCURACY,
    Evidence,
    Setting,
    case,
    estimated,
    exact,
    sampled,
)

# Networks of one size share one compiled program.
_SIZE = 10
_NOISY_STEP = 0.01


@case(
    "Rate of a chain's fifth neuron",
    against="time",
    equation="r_k(t) = exp(-t) (w t)^k / k!",
)
def chain_response(setting: Setting) -> Evidence:
    times, rates = _free_run(jn.feedforward_chain(_SIZE, 1.5), np.eye(_SIZE)[0], 10.0)
    return exact(times, theory.chain_response(_SIZE, 1.5, times)[:, 4], rates[:, 4])


@case(
    "Summed rate of the balanced pair",
    against="time",
    equation="r_E + r_I = exp(-t) [1 + 2 w (1 - exp(-p t)) / p],   p = w (k - 1)",
)
def balanced_amplification(setting: Setting) -> Evidence:
    times, rates = _free_run(jn.balanced_pair(4.0, 1.1), np.array([1.0, 0.0]), 4.0)
    return exact(times, theory.balanced_response(4.0, 1.1, times).sum(axis=1), rates.sum(axis=1))


@case(
    "Time constants of a symmetric network's modes",
    against="eigenvalue of W",
    equation="time constant = tau / (1 - eigenvalue)",
)
def mode_time_constants(setting: Setting) -> Evidence:
    eigenvalues = np.linspace(0.8, -1, _SIZE)
    net = jn.symmetric_network(setting.key("modes"), eigenvalues, tau=2.0)
    modes = jn.modes(net)
    _, rates = _free_run(net, np.real(modes.patterns).sum(axis=0), 2.0)
    first, last = np.abs(modes.project(rates[[0, -1]]))
    return exact(eigenvalues, 2 / (1 - eigenvalues), 2 / np.log(first / last))


@case(
    "Length of the state under antisymmetric weights",
    against="time",
    equation="|r(t)| = |r(0)| exp(-t / tau)",
)
def rotation(setting: Setting) -> Evidence:
    net = jn.antisymmetric_network(setting.key("rotation"), np.linspace(1, 3, _SIZE // 2))
    times, rates = _free_run(net, np.eye(_SIZE)[0], 3.0)
    return exact(times, np.exp(-times), np.linalg.norm(rates, axis=1))


@case(
    "A random network's response to a pulse",
    against="time",
    equation="r(t) = exp(A t) r(0) + integral of exp(A (t - s)) input(s) / tau ds",
)
def matrix_exponential(setting: Setting) -> Evidence:
    net = jn.random_network(setting.key("exponential"), _SIZE, 0.6)
    start, pattern = setting.rng("pulse").normal(size=(2, _SIZE))
    pulse = jn.Pulse(20 * pattern, start=2.1, stop=2.2)
    times, rates = _free_run(net, start, 5.0, pulse)
    expected = np.linalg.norm(jn.exact_solution(net, start, times, pulse), axis=1)
    return exact(times, expected, np.linalg.norm(rates, axis=1))


@case(
    "Peak amplification by a chain of two",
    against="weight w",
    equation="G = (w / 2)(1 + t) exp(-t),   t = sqrt(1 - 4 / w^2)",
)
def peak_gain(setting: Setting) -> Evidence:
    def amplification(weight: float) -> float:
        net = jn.feedforward_chain(2, weight)
        found = jn.transient_gain(net)
        return float(np.linalg.norm(_free_run(net, found.initial_state, found.time)[1][-1]))

    weights = [3.0, 5.0, 8.0]
    predicted = [theory.two_chain_gain(weight)[0] for weight in weights]
    return exact(weights, predicted, [amplification(weight) for weight in weights])


@case("Kreiss constant of a chain of two", against="weight w", equation="K = w / 4 + 1 / w")
def kreiss_constant(setting: Setting) -> Evidence:
    weights = [3.0, 5.0, 8.0]
    measured = [jn.kreiss_constant(jn.feedforward_chain(2, weight)) for weight in weights]
    return exact(weights, [theory.two_chain_kreiss(weight) for weight in weights], measured)


@case(
    "Fastest initial growth in a chain",
    against="weight w",
    equation="numerical abscissa = w cos(pi / (N + 1)) - 1",
)
def initial_growth(setting: Setting) -> Evidence:
    weights = [0.5, 1.5, 3.0]
    measured = [jn.numerical_abscissa(jn.feedforward_chain(_SIZE, weight)) for weight in weights]
    return exact(weights, [theory.chain_abscissa(_SIZE, weight) for weight in weights], measured)


@case(
    "Variance of the balanced pair's excitatory rate under noise",
    against="weight w",
    equation="A C + C A^T + (noise / tau)^2 I = 0",
    allows_for="the fixed step, (dt |A|)^2",
)
def balanced_variance(setting: Setting) -> Evidence:
    weights = np.array([0.0, 2.0, 4.0])
    predicted = np.array([theory.balanced_covariance(weight, 1.1)[0, 0] for weight in weights])
    keys = setting.keys("balanced noise", len(weights))
    rates = [
        _noisy_states(jn.balanced_pair(weight, 1.1), key, setting)[:, 0]
        for weight, key in zip(weights, keys, strict=True)
    ]
    return _variances(weights, predicted, np.transpose(rates), fastest=1 + 2.1 * weights)


@case(
    "Each neuron's variance under noise, in a chain",
    against="neuron",
    equation="A C + C A^T + (noise / tau)^2 I = 0",
    allows_for="the fixed step, (dt |A|)^2",
)
def stationary_variance(setting: Setting) -> Evidence:
    net = jn.feedforward_chain(4, 0.9, tau=0.5)
    predicted = np.diag(jn.stationary_covariance(net, noise=1.0))
    rates = _noisy_states(net, setting.key("chain noise"), setting)
    return _variances(np.arange(net.size), predicted, rates, fastest=1.9 / 0.5)


@case(
    "Spectral radius of a balanced network that obeys Dale's law",
    against="neurons",
    equation="radius = sqrt(f sigma_E^2 + (1 - f) sigma_I^2)",
    allows_for="the blur of the spectrum's edge, radius / sqrt(N)",
)
def dale_radius(setting: Setting) -> Evidence:
    size, radius = setting.size(200, full=1000), theory.dale_radius()
    radii = [jn.spectral_radius(jn.dale_network(key, size)) for key in setting.keys("dale", 32)]
    return sampled(size, radius, radii, radius / np.sqrt(size))


def _free_run(net: Any, start: Any, duration: Any, inputs: Any = None) -> tuple[Any, Any]:
    run = jn.simulate(net, start, duration, inputs)
    return np.asarray(run.times, float)[::5], np.asarray(run.states, float)[::5]


def _noisy_states(net: Any, key: Any, setting: Setting) -> np.ndarray:
    start = np.zeros((setting.size(10_000, full=200_000), net.size))
    run = jn.simulate(net, start, 10.0, noise=1.0, key=key, times=[10.0], dt=_NOISY_STEP)
    return np.asarray(run.final, float)


def _variances(x: Any, predicted: Any, rates: np.ndarray, *, fastest: Any) -> Evidence:
    # The rates are Gaussian with mean zero, which fixes the error of their mean square.
    error = predicted * np.sqrt(2 / len(rates))
    allowance = predicted * ((_NOISY_STEP * fastest) ** 2 + ACCURACY)
    return estimated(x, predicted, np.mean(rates**2, axis=0), error, allowance)
