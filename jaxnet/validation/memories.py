"""Binary memories. A sample is one set of patterns, so that its own luck counts as error."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxnet as jn
from jaxnet import theory
from jaxnet.validation.cases import Evidence, Setting, case, estimated, exact, sampled

_SAMPLES = 32
_CUES = 8
_CUE_OVERLAPS = np.array([0.2, 0.4, 0.6, 0.8])
_STEP_LOAD = 0.12


@case(
    "Overlap one parallel step after a cue",
    against="overlap of the cue",
    equation="m1 = erf(m0 / sqrt(2 P/N))",
    allows_for="the cued pattern's absence from the crosstalk, 1 / P",
)
def first_step(setting: Setting) -> Evidence:
    predicted = theory.signal_to_noise_step(_CUE_OVERLAPS, _STEP_LOAD)
    allowance = 1 / (_STEP_LOAD * _size(setting))
    return sampled(_CUE_OVERLAPS, predicted, _two_steps(setting)[:, 1], allowance)


@case(
    "Overlap two parallel steps after a cue",
    against="overlap of the cue",
    equation="m2 = sum over +- of (1 +- m0)/2 erf((m1 +- U P/N) / sqrt(2 r P/N))",
    allows_for="corrections of order 1 / P in each of two steps",
)
def second_step(setting: Setting) -> Evidence:
    predicted = theory.second_step_overlap(_CUE_OVERLAPS, _STEP_LOAD)
    allowance = 2 / (_STEP_LOAD * _size(setting))
    return sampled(_CUE_OVERLAPS, predicted, _two_steps(setting)[:, 2], allowance)


@case(
    "Overlap of a retrieved pattern at zero temperature",
    against="load P/N",
    equation="m = erf(y),   P/N = [erf(y) / y - (2 / sqrt(pi)) exp(-y^2)]^2 / 2",
    allows_for="one spin, 2 / N",
)
def retrieval_overlap(setting: Setting) -> Evidence:
    loads, size = np.array([0.06, 0.09, 0.11]), _size(setting)
    # The median leaves out the rare trial that a finite network loses.
    samples = [
        [np.median(_settled(patterns, load)) for load in loads]
        for patterns in _pattern_sets(setting, "retrieval")
    ]
    return sampled(loads, theory.hopfield_overlap(loads), samples, 2 / size)


@case(
    "Overlap of a retrieved pattern with noise, at load 0.02",
    against="temperature",
    equation="m = <tanh((m + s z) / T)>,   s^2 = (P/N) q / (1 - C)^2,   C = (1 - q) / T",
    allows_for="the cued pattern's absence from the crosstalk: one pattern's effect",
)
def thermal_overlap(setting: Setting) -> Evidence:
    temperatures, load, size = np.array([0.3, 0.45, 0.6]), 0.02, _size(setting)
    keys = iter(setting.keys("thermal noise", _SAMPLES * len(temperatures)))
    samples = [
        [
            _settled(patterns, load, temperature=temperature, key=next(keys), max_sweeps=15).mean()
            for temperature in temperatures
        ]
        for patterns in _pattern_sets(setting, "thermal", load)
    ]
    predicted, lighter = theory.hopfield_overlap([[load], [load - 1 / size]], temperatures)
    return sampled(temperatures, predicted, samples, lighter - predicted)


@case(
    "Load at which half the patterns are retrieved",
    against="neurons",
    equation="capacity = max over y of [erf(y) / y - (2 / sqrt(pi)) exp(-y^2)]^2 / 2",
    allows_for="the whole width of a finite network's transition, 1.2 / sqrt(N)",
)
def hopfield_capacity(setting: Setting) -> Evidence:
    size = _size(setting)
    loads = theory.hopfield_capacity() + np.linspace(0, 2, 5) / np.sqrt(size)
    data = jn.capacity([size], loads, samples=12, trials=16, seed=setting.seed, progress=False)
    measured, error = data["half_load"].item(), data["half_load_error"].item()
    return estimated(
        size, theory.hopfield_capacity(), measured, error, 1.2 / np.sqrt(size), samples=12
    )


@case(
    "Overlap of a mixture of three patterns with each",
    against="temperature",
    equation="m = [tanh(m / T) + tanh(3 m / T)] / 4",
    allows_for="the missing self-connections, P / N",
)
def mixture(setting: Setting) -> Evidence:
    temperatures, size = np.array([0.2, 0.3, 0.35]), _size(setting)
    # Orthogonal patterns, since chance overlaps would tip a finite mixture into one of them.
    patterns = 1 - 2 * (np.arange(size) >> np.arange(3)[:, None] & 1)
    memory, cues = jn.Hopfield(patterns), np.tile(np.sign(patterns.sum(axis=0)), (128, 1))
    samples = [
        np.mean(jn.recall(memory, cues, "random", temperature, key, 20).overlaps, axis=1)
        for temperature, key in zip(temperatures, setting.keys("mixture", 3), strict=True)
    ]
    predicted = theory.mixture_overlap(0, temperatures)
    return sampled(temperatures, predicted, np.transpose(samples), 3 / size)


@case(
    "Overlap in a network diluted to K inputs a neuron",
    against="load P/K",
    equation="m = erf(m / sqrt(2 P/K))",
    allows_for="finite K, the effect of two patterns; and reciprocal connections, K / N",
)
def dilution(setting: Setting) -> Evidence:
    loads, inputs, size = np.array([0.2, 0.4, 0.8]), 100, setting.size(10_000, full=100_000)
    patterns = _random_signs(setting.rng("dilution"), 80, size)
    rule, cues = jn.diluted_rule(setting.key("wiring"), inputs=inputs), patterns[:16]
    samples = [
        _own_overlaps(
            jn.Hopfield(patterns, rule, count=round(load * inputs)),
            cues,
            "parallel",
            max_sweeps=120,
        )
        for load in loads
    ]
    predicted, lighter = theory.signal_to_noise_overlap([loads, loads - 2 / inputs])
    return sampled(loads, predicted, np.transpose(samples), lighter - predicted + inputs / size)


@case(
    "Margin under the pseudo-inverse rule",
    against="load P/N",
    equation="margin = sqrt((1 - P/N) / (P/N))",
    allows_for="corrections of order 1 / P",
)
def pseudoinverse_margin(setting: Setting) -> Evidence:
    loads, size = np.array([0.25, 0.5, 0.75]), setting.size(200, full=2000)
    patterns = _random_signs(setting.rng("pseudoinverse"), round(loads[-1] * size), size)
    counts = np.round(loads * size).astype(int)
    # Margins average over every neuron and pattern, so one sample's own error is of that order too.
    measured = [
        np.asarray(jn.margins(jn.Hopfield(patterns, "pseudoinverse", count=count), patterns))[
            :count
        ].mean()
        for count in counts
    ]
    predicted = theory.pseudoinverse_margin(loads)
    return exact(loads, predicted, measured, 2 * predicted / counts)


@case(
    "Fraction of patterns that Storkey's rule holds without error",
    against="patterns over capacity",
    equation="all are held below P = N / sqrt(2 ln N)",
    allows_for="two patterns",
)
def storkey_capacity(setting: Setting) -> Evidence:
    shares, size = np.array([0.4, 0.6]), setting.size(400, full=2000)
    counts = np.round(shares * theory.storkey_capacity(size)).astype(int)
    patterns = _random_signs(setting.rng("storkey"), counts[-1], size)

    def held(count: int) -> float:
        memory = jn.Hopfield(patterns, "storkey", count=count)
        after = np.asarray(jn.recall(memory, patterns, "parallel", max_sweeps=1).states)
        return (after == patterns)[:count].all(axis=1).mean()

    return exact(shares, 1.0, [held(count) for count in counts], 2 / counts)


@case(
    "Bits flipped by one step of a cubic memory",
    against="patterns",
    equation="error = H(sqrt(N^2 / (3 P)))",
    allows_for="a neuron's absence from its own field: the effect of N - 2 for N",
)
def dense_bit_error(setting: Setting) -> Evidence:
    size, rng = setting.size(100, full=300), setting.rng("dense")
    counts = np.round(np.array([0.06, 0.1, 0.15]) * size**2).astype(int)

    def flipped(patterns: np.ndarray, count: int) -> float:
        memory, cues = jn.PolynomialMemory(patterns, 3, count=count), patterns[:128]
        return np.mean(np.asarray(jn.recall(memory, cues, "parallel", max_sweeps=1).states) != cues)

    sets = (_random_signs(rng, counts[-1], size) for _ in range(_SAMPLES))
    samples = [[flipped(patterns, count) for count in counts] for patterns in sets]
    predicted, smaller = theory.dense_bit_error([[size], [size - 2]], counts)
    return sampled(counts, predicted, samples, smaller - predicted)


@case(
    "Overlap in a sparse memory with coding level 0.1",
    against="load P/N",
    equation="m = H((t - (1 - f) m) / s) - H((t + f m) / s),   s = sqrt(q P/N) / (1 - C)",
    allows_for="two of a pattern's active neurons, 2 / (f N)",
)
def sparse_overlap(setting: Setting) -> Evidence:
    loads, level, size = np.array([0.15, 0.22]), 0.1, setting.size(4000, full=16_000)
    counts, threshold = np.round(loads * size).astype(int), theory.sparse_threshold(level)
    key = setting.key("sparse")
    patterns = jn.sparse_patterns(key, counts[-1], size, coding_level=level, exact=_SAMPLES)
    stored = functools.partial(jn.SparseMemory, patterns, threshold=threshold, coding_level=level)
    cues = patterns[:_SAMPLES].toarray()
    samples = [_own_overlaps(stored(count=count), cues) for count in counts]
    predicted = theory.sparse_overlap(loads, level, threshold)
    return sampled(loads, predicted, np.transpose(samples), 2 / (level * size))


def _size(setting: Setting) -> int:
    return setting.size(2000, full=16_000)


def _random_signs(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    return 2 * rng.integers(2, size=(count, size), dtype=np.int8) - 1


def _pattern_sets(setting: Setting, stream: str, load: float = _STEP_LOAD) -> Iterator[np.ndarray]:
    rng, size = setting.rng(stream), _size(setting)
    return (_random_signs(rng, round(load * size), size) for _ in range(_SAMPLES))


def _own_overlaps(memory: Any, patterns: np.ndarray, *options: Any, **named: Any) -> np.ndarray:
    """Start on each of the memory's first patterns, and give the final overlap with it."""
    return np.diagonal(jn.recall(memory, patterns, *options, **named).overlaps)


def _settled(patterns: np.ndarray, load: float, **options: Any) -> np.ndarray:
    memory = jn.Hopfield(patterns, count=round(load * patterns.shape[1]))
    return _own_overlaps(memory, patterns[:_CUES], **options)


@functools.lru_cache(maxsize=1)
def _two_steps(setting: Setting) -> np.ndarray:
    """The mean overlap, by sample, step and overlap of the cue."""

    def overlaps(patterns: np.ndarray, key: Any) -> np.ndarray:
        cued = np.tile(patterns[:_CUES], (len(_CUE_OVERLAPS), 1, 1))
        cues = jn.corrupt(key, cued, (1 - _CUE_OVERLAPS[:, None]) / 2)
        out = jn.recall(jn.Hopfield(patterns), cues, "parallel", max_sweeps=2, record="overlaps")
        return np.diagonal(np.asarray(out.history), axis1=1, axis2=3).mean(axis=-1).T

    keys = setting.keys("cues", _SAMPLES)
    return np.array(list(map(overlaps, _pattern_sets(setting, "steps"), keys)))
