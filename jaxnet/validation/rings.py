"""Rings: the shape of the bump, and how it is driven, drifts and diffuses."""

import functools
from collections.abc import Callable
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

STARTS = np.linspace(-np.pi, np.pi, 64, endpoint=False)
_SAMPLES = 128
_WEAK_NOISE, _CUE = 0.25, 0.02
_COSINE, _WIDTH = (-10.0, 6.0), 0.35
_DRIFT = "tau d(angle)/dt = v . S / (v . f'),   S = sigmoid' (V f + input)"
_SECOND_ORDER = "the second order, smaller by the largest change in a neuron's input"


@case(
    "Profile of the threshold-linear ring's bump",
    against="angle",
    equation="r = a max(cos x - cos c, 0),   J1 (c - sin c cos c) = 2 pi",
    allows_for="summing over a kink, the square of the neurons' spacing",
)
def cosine_profile(setting: Setting) -> Evidence:
    net, state = _settled(jn.cosine_ring, _closed_form_size(setting), *_COSINE)
    predicted = theory.cosine_bump(*_COSINE).profile(_angles(net) - np.pi)
    return exact(_angles(net), predicted, state, (2 * np.pi / net.size) ** 2 + ACCURACY)


@case(
    "Eigenvalues of the threshold-linear bump's width and height",
    against="mode",
    equation="[[J0 c, J1 sin c], [J0 sin c, J1 (c + sin c cos c) / 2]] / pi - I",
    allows_for="one neuron at each edge of the bump, 2 (|J0| + J1) / N",
)
def cosine_eigenvalues(setting: Setting) -> Evidence:
    net, state = _settled(jn.cosine_ring, _closed_form_size(setting), *_COSINE)
    predicted = np.sort(np.real(theory.cosine_bump(*_COSINE).eigenvalues))[::-1]
    measured = np.take(np.real(jn.spectrum(net, state)), [1, -1])
    return exact([1, 2], predicted, measured, 2 * np.abs(_COSINE).sum() / net.size)


@case(
    "Profile of the Gaussian ring's bump",
    against="angle",
    equation="u = U exp(-x^2 / (4 a^2)),   U = (1 + sqrt(1 - k / k_c)) J / (4 sqrt(pi) a k)",
)
def gaussian_profile(setting: Setting) -> Evidence:
    net, state = _settled(jn.gaussian_ring, _closed_form_size(setting), _WIDTH)
    predicted = theory.gaussian_bump(net.size, _WIDTH).profile(_angles(net) - np.pi)
    return exact(_angles(net), predicted, state)


@case(
    "Leading eigenvalues of the Gaussian ring's bump",
    against="mode n",
    equation="eigenvalue = 2^(1 - n) - 1",
)
def gaussian_eigenvalues(setting: Setting) -> Evidence:
    net, state = _settled(jn.gaussian_ring, _closed_form_size(setting), _WIDTH)
    predicted = theory.gaussian_bump(net.size, _WIDTH).eigenvalues[1:5]
    return exact(np.arange(1, 5), predicted, np.real(jn.spectrum(net, state))[:4])


@case(
    "Leading eigenvalue of a ring of six neurons at each optimal excitation",
    against="excitation",
    equation="a continuum at J_E = 2 N / (n - sin(2 pi n / N) / sin(2 pi / N))",
)
def small_ring(setting: Setting) -> Evidence:
    def leading(excitation: float) -> float:
        net = jn.small_ring(6, excitation)
        final = jn.simulate(net, 0.1 * np.cos(_angles(net) - 0.3), 60.0, dt=0.02).final
        return float(np.real(jn.spectrum(net, final))[0])

    excitations = theory.optimal_excitations(6)
    return exact(excitations, 0, [leading(excitation) for excitation in excitations], ACCURACY)


@case(
    "Speed of a bump under a velocity input",
    against="commanded speed",
    equation="d(angle)/dt = the commanded speed",
)
def commanded_speed(setting: Setting) -> Evidence:
    manifold, speeds = smooth_ring(setting), np.array([-1.0, -0.1, 0.5, 1.0])
    measured = motion(manifold.net, manifold.at(0.0), jn.Velocity(speeds), dt=None)[1]
    return exact(speeds, speeds, measured)


@case("Drift towards a weak cue", against="angle", equation=_DRIFT, allows_for=_SECOND_ORDER)
def cue_drift(setting: Setting) -> Evidence:
    manifold = smooth_ring(setting)
    cue = _weak_cue(manifold)
    angles, speeds = motion(manifold.net, manifold.at(STARTS), cue)
    predicted = np.asarray(jn.drift(manifold, angles, bias=cue))
    return exact(angles, predicted, speeds, _CUE * np.abs(predicted).max())


@case(
    "Drift from errors in the weights", against="angle", equation=_DRIFT, allows_for=_SECOND_ORDER
)
def weight_drift(setting: Setting) -> Evidence:
    manifold = smooth_ring(setting)
    errors = frozen_noise(setting.rng("weight drift"), manifold.net.size, _WEAK_NOISE)
    angles, predicted, speeds, change = _drift_under(manifold, errors)
    return exact(angles, predicted, speeds, change * np.abs(predicted).max())


@case(
    "Fall in the drift theory's error when the perturbation halves",
    against="perturbation",
    equation="error ~ perturbation^2, so it falls fourfold",
    allows_for="the third order, smaller by the largest change in a neuron's input",
)
def second_order_error(setting: Setting) -> Evidence:
    manifold, strength = smooth_ring(setting), 0.4
    x = _angles(manifold.net)
    shape = (np.cos(2 * x[:, None] - x) + np.sin(x[:, None] + 2 * x + 1)) / len(x)
    whole, half = (_drift_under(manifold, size * shape) for size in (strength, strength / 2))
    ratio = np.linalg.norm(whole[1] - whole[2]) / np.linalg.norm(half[1] - half[2])
    return exact(strength, 4, ratio, 4 * whole[3])


@case(
    "How far a weak cue holds a bump off its ring",
    against="neuron's angle",
    equation="J offset - f' tau d(angle)/dt = -S",
    allows_for=_SECOND_ORDER,
)
def offset(setting: Setting) -> Evidence:
    manifold = smooth_ring(setting)
    both = jn.measure_offset(manifold, 2.0, bias=_weak_cue(manifold))
    allowance = _CUE * np.abs(both.predicted).max()
    return exact(manifold.net.positions, both.predicted, both.measured, allowance)


@case(
    "Drift of the excitatory-inhibitory ring under an input to E (0) or I (1)",
    against="population",
    equation=_DRIFT,
    allows_for=_SECOND_ORDER,
)
def asymmetric_drift(setting: Setting) -> Evidence:
    net, strength = jn.ei_ring(_size(setting)), 0.01
    manifold = jn.slow_manifold(net)
    cues = strength * np.sin(_angles(net)) * np.repeat(np.eye(2), net.size // 2, axis=1)
    angles, speeds = motion(net, manifold.at(0.0), cues)
    predicted = np.array(
        [jn.drift(manifold, at, bias=cue) for at, cue in zip(angles, cues, strict=True)]
    )
    return exact([0, 1], predicted, speeds, strength * np.abs(predicted).max())


@case(
    "Mean square drift under frozen noise sigma / N in the weights",
    against="neurons",
    equation="rms d(angle)/dt = |sigmoid' v| |f| sigma / N",
    allows_for="the second order in the change of the inputs, sigma / sqrt(N)",
)
def drift_against_size(setting: Setting) -> Evidence:
    sizes = _size(setting) * np.array([1, 3])
    predicted = theory.frozen_noise_drift(sizes, _WEAK_NOISE) ** 2
    samples = np.transpose([np.mean(_noisy_rings(setting, size) ** 2, axis=1) for size in sizes])
    return sampled(sizes, predicted, samples, predicted * _WEAK_NOISE / np.sqrt(sizes))


@case(
    "Number of points that a noisy ring collapses onto",
    against="neurons",
    equation="count = sqrt(|f''|^2 / |f'|^2 + |f'|^2 / |f|^2)",
    allows_for="pairs of zeros that fall between two starts",
)
def attractor_count(setting: Setting) -> Evidence:
    predicted, speeds = theory.frozen_noise_wells(), _noisy_rings(setting, _size(setting))
    counts = np.sum((speeds > 0) & (np.roll(speeds, -1, axis=1) <= 0), axis=1)
    return sampled(
        _size(setting),
        predicted,
        counts,
        predicted * (2 * np.pi * predicted / len(STARTS)) ** 2 / 6,
    )


@case(
    "Mean square drift from the cross-talk among three maps",
    against="neurons",
    equation="rms = |sigmoid' v| |f - <f>| sqrt(2 (L - 1) sum (k / (1 - <sigmoid'> k))^2) / N",
    allows_for="the second order, smaller by the rms change in a neuron's input",
)
def crosstalk(setting: Setting) -> Evidence:
    size, maps = setting.size(2048, full=32_768), 3
    bumps = _resized_bumps(setting, size)[::8]

    def starts(net: Any) -> np.ndarray:
        """Bumps in every map: (start, map, N)."""
        return bumps[:, np.round(np.asarray(net.positions) * size / (2 * np.pi)).astype(int)]

    nets = [jn.multi_ring(key, size, maps) for key in setting.keys("maps", 48)]
    samples = [np.mean(motion(net, starts(net))[1] ** 2) for net in nets]
    others = nets[0].weights - jn.single_map(nets[0], 0).weights
    predicted = theory.crosstalk_drift(size, maps) ** 2
    return sampled(
        size, predicted, samples, predicted * np.std(others.apply(starts(nets[0])[:, 0]))
    )


@case(
    "Diffusion under additive noise",
    against="noise s",
    equation="<change^2> = 2 D t,   D = s^2 |v|^2 / (2 tau^2)",
    allows_for="the next order in the noise, the variance of a neuron's input",
)
def additive_diffusion(setting: Setting) -> Evidence:
    predicted = theory.ring_diffusion(_size(setting), 0.02)
    return _diffusion(setting, 0.02, 0.02, predicted, variance=0.02**2 / 2)


@case(
    "Diffusion under Poisson spiking",
    against="spikes per tau",
    equation="<change^2> = 2 D t,   D = sum(v^2 f) / (2 nu tau^2)",
    allows_for="the next order in the noise, the variance of a neuron's input",
)
def spiking_diffusion(setting: Setting) -> Evidence:
    predicted = theory.ring_diffusion(_size(setting), rate=50.0)
    return _diffusion(setting, 50.0, jn.Poisson(50.0), predicted, variance=1 / (2 * 50))


@case(
    "Diffusion from the network's own null vector, under both kinds of noise",
    against="additive (0) or Poisson (1)",
    equation="D = sum(v^2 variance of each neuron's noise) / (2 tau^2)",
)
def diffusion_from_null_vector(setting: Setting) -> Evidence:
    size, manifold = _size(setting), smooth_ring(setting)
    predicted = theory.ring_diffusion(size, 0.1), theory.ring_diffusion(size, rate=50.0)
    return exact(
        [0, 1], predicted, [jn.diffusion(manifold, 0.0, s) for s in (0.1, jn.Poisson(50.0))]
    )


@functools.lru_cache(maxsize=1)
def smooth_ring(setting: Setting) -> Any:
    """The manifold of the reference ring."""
    return jn.slow_manifold(jn.ring(_size(setting)))


def frozen_noise(rng: np.random.Generator, size: int, strength: float) -> np.ndarray:
    return rng.standard_normal((size, size), np.float32) * (strength / size)


def motion(net: Any, starts: Any, inputs: Any = None, *, dt: float | None = 0.2) -> Any:
    """Each bump's angle and speed, once it has settled. Several maps are a last batch axis."""
    run = jn.simulate(net, starts, 14.0, inputs, times=[10.0, 12.0, 14.0], dt=dt)
    waves = np.exp(1j * np.asarray(net.positions))
    angles = np.angle(np.asarray(run.states) @ waves[..., None])[..., 0]
    return angles[..., 1], np.diff(np.unwrap(angles)[..., ::2])[..., 0] / 4


def _size(setting: Setting) -> int:
    return setting.size(64, full=1024)


def _closed_form_size(setting: Setting) -> int:
    return setting.size(128, full=2048)


def _angles(net: Any) -> np.ndarray:
    return np.asarray(net.positions)


@functools.lru_cache(maxsize=2)
def _settled(build: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """A ring, and its bump at the angle pi."""
    net = build(*arguments)
    return net, jn.simulate(net, np.maximum(-np.cos(_angles(net)), 0), 40.0, dt=0.1).final


def _weak_cue(manifold: Any) -> np.ndarray:
    return _CUE * np.cos(_angles(manifold.net))


def _drift_under(manifold: Any, errors: np.ndarray) -> tuple[Any, Any, Any, float]:
    """Angles, the predicted and measured speeds there, and the largest change in an input."""
    starts = np.asarray(manifold.at(STARTS))
    angles, speeds = motion(manifold.net.perturbed(errors), starts)
    predicted = np.asarray(jn.drift(manifold, angles, errors))
    return angles, predicted, speeds, np.abs(starts @ errors.T).max()


def _resized_bumps(setting: Setting, size: int) -> np.ndarray:
    """The smooth ring's bumps at `STARTS`, on a ring of another size."""
    states = np.asarray(smooth_ring(setting).at(STARTS))
    return np.fft.irfft(np.fft.rfft(states, norm="forward"), size, norm="forward")


@functools.lru_cache(maxsize=2)
def _noisy_rings(setting: Setting, size: int) -> np.ndarray:
    """The speed of bumps, by sample and start."""
    net, starts, rng = jn.ring(size), _resized_bumps(setting, size), setting.rng(f"rings of {size}")
    nets = (net.perturbed(frozen_noise(rng, size, _WEAK_NOISE)) for _ in range(_SAMPLES))
    return np.array([motion(net, starts)[1] for net in nets])


def _diffusion(
    setting: Setting, x: float, noise: Any, predicted: Any, *, variance: float
) -> Evidence:
    """`variance` is the most that the noise gives one neuron's rate."""
    manifold, trials = smooth_ring(setting), setting.size(600, full=10_000)
    both = jn.measure_diffusion(manifold, 0.0, noise, setting.key(f"noise {x}"), trials=trials)
    allowance = predicted * variance * np.sum(np.square(manifold.net.weights.kernel))
    return estimated(x, predicted, both.measured, both.error, allowance, samples=trials)
