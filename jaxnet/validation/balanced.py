"""The excitatory-inhibitory memory, and the conductance-based network behind rate models."""

import functools
from typing import Any

import numpy as np
from scipy.special import logit, ndtr

import jaxnet as jn
from jaxnet import theory
from jaxnet.validation.cases import ACCURACY, Evidence, Setting, case, exact, sampled

_SAMPLES = 24
_TAU, _INHIBITORY_TAU = 10.0, 5.0
_DISORDERS = np.array([1.0, 2.0])
_BIASES = np.array([15.0, 25.0, 35.0])
_CONNECTED, _TOTAL_CONDUCTANCE, _WIDTH = 0.1, 4.0, 2.0
_SMOOTHED = "v = sigmoid(b - gamma v_E + beta eta m + sigma z)"


@case(
    "Overlap of the full network as a memory takes hold",
    against="time (ms)",
    equation="tau dm/dt = -m + phi_1 - phi_0,   tau dv_E/dt = -v_E + f phi_1 + (1 - f) phi_0",
    allows_for="the lag of inhibition, which adds w_EI tau_I dv_E/dt to the input at any n",
)
def mean_field_path(setting: Setting) -> Evidence:
    net = jn.ei_memory(_one_pattern(setting))
    run = jn.simulate(net, net.state(0.1, 0.3), 100.0)
    times, overlaps = np.asarray(run.times)[::5], np.asarray(net.overlaps(run.states))[::5, 0]
    rates, predicted = theory.EIMeanField().trajectory(0.1, 0.3, times / _TAU)
    kick = jn.EICouplings.balanced(net.size // 2).ei * _INHIBITORY_TAU / _TAU * np.ptp(rates)
    return exact(times, predicted, overlaps, kick / 4)  # the gain's slope is at most a quarter


@case(
    "Overlap at which the full network settles",
    against="memory strength",
    equation="m = sigmoid(u + beta m) - sigmoid(u),   u = b - gamma v_E",
)
def memory_branch(setting: Setting) -> Evidence:
    def settled(strength: float) -> float:
        net = jn.ei_memory(_one_pattern(setting), strength)
        return np.asarray(net.overlaps(jn.simulate(net, net.state(0.12, 0.9), 2e3).states))[-1, 0]

    strengths = [4.0, 5.5, 6.0, 8.0, 12.0]
    predicted = [theory.EIMeanField(strength).fixed_points().overlap[-1] for strength in strengths]
    return exact(strengths, predicted, [settled(strength) for strength in strengths])


@case(
    "Growth rate at the background, the saddle and the memory",
    against="overlap",
    equation="tau J = [[-1 - gamma <phi'>, f beta phi1'], [gamma (phi0' - phi1'), beta phi1' - 1]]",
)
def fixed_point_stability(setting: Setting) -> Evidence:
    points, net = theory.EIMeanField().fixed_points(), jn.ei_memory(np.arange(50) < 5, reduced=True)
    measured = np.real(jn.spectrum(net, net.state(points.rate, points.overlap)))[:, 0]
    return exact(points.overlap, np.real(points.eigenvalues[:, 0]), _TAU * measured)


@case(
    "Overlap of a memory among random weights",
    against="disorder",
    equation=f"{_SMOOTHED},   m = <v | eta = 1> - <v | eta = 0>",
    allows_for="corrections of order 1 / (f n)",
)
def smoothed_overlap(setting: Setting) -> Evidence:
    predicted = [theory.ei_disordered_state(disorder=value).overlap for value in _DISORDERS]
    allowance = 1 / (0.1 * _size(setting))
    return sampled(_DISORDERS, predicted, _among_random_weights(setting)[..., 0], allowance)


@case(
    "Spread of the inputs from random weights",
    against="disorder",
    equation=f"{_SMOOTHED},   sigma^2 = disorder^2 <v^2>",
    allows_for="corrections of order 1 / (f n)",
)
def random_spread(setting: Setting) -> Evidence:
    predicted = np.array(
        [theory.ei_disordered_state(disorder=value).spread for value in _DISORDERS]
    )
    allowance = predicted / (0.1 * _size(setting))
    return sampled(_DISORDERS, predicted, _among_random_weights(setting)[..., 1], allowance)


@case(
    "Spread of the inputs from other memories",
    against="load P/n",
    equation=f"{_SMOOTHED},   sigma^2 = load beta^2 var(v) / (1 - beta C)^2",
    allows_for="the cued pattern's absence from the crosstalk, and skew of the same order: 2 / P",
)
def crosstalk_spread(setting: Setting) -> Evidence:
    load, size = 0.02, 2 * _size(setting)
    count, predicted = round(load * size), theory.ei_disordered_state(load=load).spread
    samples = [
        _retrieved(jn.sparse_patterns(key, count, size, coding_level=0.1, exact=count))[1]
        for key in setting.keys("many memories", _SAMPLES)
    ]
    return sampled(load, predicted, samples, 2 * predicted / count)


@case(
    "Mean of the summed conductance",
    against="bias (mV)",
    equation="<G> = N <A> <g>",
    allows_for="corrections of order 1 / K, with K inputs a neuron",
)
def conductance_mean(setting: Setting) -> Evidence:
    return _moment(setting, "mean", _conductances(setting)[0].mean(axis=-1))


@case(
    "Variance of the summed conductance across neurons",
    against="bias (mV)",
    equation="var G = N var(A) <g^2>",
    allows_for="corrections of order 1 / K, with K inputs a neuron",
)
def conductance_variance(setting: Setting) -> Evidence:
    return _moment(setting, "variance", _conductances(setting)[0].var(axis=-1))


@case(
    "Distribution of the summed conductance",
    against="standard deviations from the mean",
    equation="Prob(G < <G> + z sqrt(var G)) = H(-z)",
    allows_for="the first Edgeworth term, skewness / 15",
)
def conductance_is_gaussian(setting: Setting) -> Evidence:
    z, (totals, rates) = np.linspace(-2, 2, 9), (part[:, -1] for part in _conductances(setting))
    scores = (totals - totals.mean(axis=1, keepdims=True)) / totals.std(axis=1, keepdims=True)
    inputs = _CONNECTED * _cells(setting)
    skewness = np.mean(rates**3) / np.mean(rates**2) ** 1.5 / np.sqrt(inputs)
    return sampled(z, ndtr(z), np.mean(scores[..., None] < z, axis=1), skewness / 15)


@case(
    "Population rate of a conductance-based network",
    against="bias (mV)",
    equation="<sigmoid((V - threshold) / width)>,   V = (rest + H) / (1 + G),   G, H Gaussian",
    allows_for="corrections of order 1 / K, with K inputs a neuron",
)
def conductance_rate(setting: Setting) -> Evidence:
    return _moment(setting, "rate", _conductances(setting)[1].mean(axis=-1))


@case(
    "Distance from the current-based network, times the driving force",
    against="driving force E",
    equation="E (V - u) -> -(I - W sigmoid'(u))^-1 [u (|W| sigmoid(u))],   u = W sigmoid(u) + bias",
    allows_for="the next order, of relative size 2 / E",
)
def current_based_limit(setting: Setting) -> Evidence:
    size, forces, rng = 20, np.array([10.0, 30.0, 100.0]), setting.rng("current-based")
    magnitudes, signs = rng.random((size, size)) * 2 / size, np.resize([1, -1], size)
    limit = jn.RateNetwork(magnitudes * signs, bias=1.0, form="voltage")
    u = np.asarray(jn.simulate(limit, np.zeros(size), 40.0, dt=0.5).final, float)
    rates = 1 / (1 + np.exp(-u))
    feedback = np.eye(size) - magnitudes * signs * rates * (1 - rates)
    predicted = np.linalg.norm(np.linalg.solve(feedback, u * (magnitudes @ rates)))

    def distance(force: float) -> float:
        net = jn.ConductanceNetwork(
            magnitudes / force, signs * force, jn.Leak(1.0), threshold=0.0, width=1.0
        )
        final = jn.simulate(net, net.state(0.0), 400.0, dt=4.0).final
        return force * float(np.linalg.norm(np.asarray(final.voltage) - u))

    measured = [distance(force) for force in forces]
    return exact(forces, predicted, measured, predicted * (2 / forces + ACCURACY * forces))


def _size(setting: Setting) -> int:
    return setting.size(1000, full=8000)


def _one_pattern(setting: Setting) -> np.ndarray:
    size = setting.size(10_000, full=250_000)
    return setting.rng("one pattern").permutation(size) < size // 10


def _retrieved(patterns: Any, **options: Any) -> tuple[float, float]:
    """The overlap with the first pattern, and the spread of inputs to the neurons outside it."""
    net = jn.ei_memory(patterns, reduced=True, **options)
    final = jn.simulate(net, net.state(0.13, 0.95), 150.0, times=[150.0], dt=2.0).final
    outside = np.asarray(final, float)[np.asarray(net.patterns)[0] == 0]
    return np.asarray(net.overlaps(final))[0], logit(outside).std()


@functools.lru_cache(maxsize=1)
def _among_random_weights(setting: Setting) -> np.ndarray:
    pattern = np.arange(_size(setting)) < _size(setting) // 10
    keys = setting.keys("random weights", _SAMPLES)
    return np.array(
        [[_retrieved(pattern, disorder=d, key=key) for d in _DISORDERS] for key in keys]
    )


def _cells(setting: Setting) -> int:
    return setting.size(600, full=8000)


def _reversal(setting: Setting) -> np.ndarray:
    return np.repeat([0.0, -90.0, -90.0, -90.0], _cells(setting) // 4)


@functools.lru_cache(maxsize=1)
def _conductances(setting: Setting) -> tuple[np.ndarray, np.ndarray]:
    """Each neuron's summed conductance and rate, by sample and bias."""
    size, rng, totals, rates = _cells(setting), setting.rng("conductances"), [], []
    for _ in range(_SAMPLES):
        synapses = rng.random((size, size), np.float32) < _CONNECTED
        weights = synapses * np.float32(_TOTAL_CONDUCTANCE / (_CONNECTED * size))
        net = jn.ConductanceNetwork(weights, _reversal(setting), width=_WIDTH)
        inputs = _BIASES[:, None]
        final = jn.simulate(net, net.state(-55.0), 80.0, inputs, times=[80.0], dt=2.0).final
        totals.append(net.conductance(final))
        rates.append(net.firing_rates(final))
    return np.array(totals, float), np.array(rates, float)


def _moment(setting: Setting, name: str, samples: np.ndarray) -> Evidence:
    mean, inputs = _TOTAL_CONDUCTANCE / _cells(setting), _CONNECTED * _cells(setting)
    deviation = mean * np.sqrt(1 / _CONNECTED - 1)
    fields = [
        theory.conductance_mean_field(
            _reversal(setting), mean, deviation, rest=bias - 65, width=_WIDTH
        )
        for bias in _BIASES
    ]
    predicted = np.array([getattr(field, name) for field in fields])
    return sampled(_BIASES, predicted, samples, predicted / inputs)
