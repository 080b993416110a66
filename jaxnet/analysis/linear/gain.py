"""How much a stable network can amplify a state before it decays."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.optimize import minimize_scalar

from jaxnet.analysis.linearisation import Linearisation, linearize
from jaxnet.core.checks import as_number
from jaxnet.core.devices import few_threads
from jaxnet.core.errors import SolveError
from jaxnet.core.results import Result
from jaxnet.numerics.exponential import Exponential
from jaxnet.numerics.lanczos import largest_singular, random_start

# The scan may miss the top of a peak by this fraction, so all peaks that close are refined.
_SLACK = 0.02
_MOST_STEPS = 50_000


class TransientGain(Result):
    """The gain `|exp(A t)|`: the most that any state of length one can grow to by time t.

    Attributes:
        peak: The largest gain.
        time: When it is reached.
        initial_state: (N,), of length one: the state that reaches it.
        times: (T,), unevenly spaced, the time of the peak among them.
        gains: (T,). Above 2,000 neurons, these are lower bounds away from the peak.
    """

    peak: float
    time: float
    initial_state: np.ndarray
    times: np.ndarray
    gains: np.ndarray


class _Sample(NamedTuple):
    time: float
    gain: float
    state: np.ndarray


@few_threads
def transient_gain(
    net: Any, state: Any = None, *, input: Any = None, duration: float | None = None
) -> TransientGain:
    """The peak over time of `|exp(A t)|`, and the state that is amplified most.

    `A` is `(W - I) / tau`, or the Jacobian at `state`. No dense matrix is built above 2,000
    neurons. A network that isn't stable has no peak unless `duration` limits the time.

    >>> gain = jn.transient_gain(jn.feedforward_chain(2, weight=8))
    >>> round(gain.peak, 4), round(gain.time, 4)
    (2.9898, 0.9682)
    """
    system = linearize(net, state, input)
    end = np.inf if duration is None else as_number("duration", duration)
    if system.amplifies and duration is None:
        system.require_stable("peak gain", "Pass `duration=` for the peak up to that time.")

    exponential = Exponential(system.operator)
    with np.errstate(over="ignore", invalid="ignore"):
        basis, horizon = (None, 0.0) if exponential.dense else _probe(system, exponential, end)
        samples = [_Sample(0.0, 1.0, system.steepest_growth[1])]
        _scan(system.operator, exponential, samples, basis, horizon, end)
        candidates = _candidates(samples) if system.amplifies else []
        peaks = [_refine(exponential, samples, index, basis, end) for index in candidates]
    best = max([samples[0], *peaks], key=lambda sample: sample.gain)
    curve = {sample.time: sample.gain for sample in (*samples, best)}
    times, gains = np.array(sorted(curve.items())).T
    sign = np.sign(best.state[np.abs(best.state).argmax()])
    return TransientGain(best.gain, best.time, sign * best.state, times, gains)


def _gain_at(exponential: Exponential, time: float, start: np.ndarray, tolerance: float) -> _Sample:
    forward = functools.partial(exponential, time)
    backward = functools.partial(exponential, time, transposed=True)
    gain, state = largest_singular(forward, backward, start, tolerance)
    _require_finite(gain, time)
    return _Sample(time, gain, state)


def _require_finite(gain: float, time: float) -> None:
    if not np.isfinite(gain):
        raise SolveError(
            f"The gain is beyond the range of floats by time {time:.4g}. "
            "Scale the weights down, or pass a shorter `duration`."
        )


def _probe(system: Linearisation, exponential: Exponential, end: float) -> tuple[np.ndarray, float]:
    """A basis for the most amplified states over a range of times, and a time past the peak."""
    start, samples = random_start(system.size), []
    for level in range(1, 64):
        samples.append(_gain_at(exponential, min(exponential.step * 2**level, end), start, 0.03))
        if samples[-1].time == end or samples[-1].gain <= 1 + 1e-5:
            break
    horizon, highest = samples[-1].time, max(sample.gain for sample in samples)
    # A deep chain has a narrow peak, which can rise between two of those times.
    for early, late in itertools.pairwise(list(samples)):
        if highest > 1 + 1e-5 and max(early.gain, late.gain) > 0.8 * highest:
            between = np.geomspace(early.time, late.time, 4)[1:-1]
            samples += [_gain_at(exponential, time, start, 0.03) for time in between]
    states = [system.steepest_growth[1], *(sample.state for sample in samples)]
    return scipy.linalg.orth(np.transpose(states)), horizon


def _scan(
    operator: Any,
    exponential: Exponential,
    samples: list[_Sample],
    basis: np.ndarray | None,
    horizon: float,
    end: float,
) -> None:
    """Sample the gain of the states in `basis`, or of all, so finely that no peak is missed."""
    starts: np.ndarray = np.eye(operator.shape[0]) if basis is None else basis
    images, time, steps, best, past_peak = starts, 0.0, 1, 1.0, 0
    while time < end and past_peak < 24 and (not past_peak or samples[-1].gain > 0.2):
        if len(samples) > _MOST_STEPS:
            raise SolveError(
                f"The gain still oscillates above 1 at time {time:.4g}, with a peak so far of "
                f"{best:.6g}. Pass `duration=` to stop the search earlier."
            )
        span = min(steps * exponential.step, end - time)
        images, time = exponential(span, images), min(time + steps * exponential.step, end)
        gain, direction = _norm(images, 1e-3)
        curvature = _norm(images, 0.1, operator)[0] or 1e-200
        _require_finite(gain + curvature, time)
        samples.append(_Sample(time, gain, starts @ direction))
        best = max(best, gain)
        # Since gain(s + t) <= gain(s) gain(t), nothing higher follows a gain below one.
        past_peak += bool(past_peak) or (gain <= 1 + 1e-6 and time >= horizon)

        # From a peak, the gain falls no faster than a parabola of curvature |A^2 exp(A t)|.
        safe = min(np.sqrt(8 * (_SLACK * best + max(0, best - gain) / 2) / curvature), time / 4)
        steps = 2 ** int(np.log2(max(1, safe / exponential.step)))
        if len(samples) % 32 == 0:  # states that have died away need not be followed
            squares, directions = np.linalg.eigh(images.T @ images)
            alive = directions[:, squares >= min(1e-10, squares[-1])]
            images, starts = images @ alive, starts @ alive


def _norm(images: np.ndarray, tolerance: float, twice: Any = None) -> tuple[float, np.ndarray]:
    """The norm of `images`, or of `twice @ twice @ images`, and its right singular vector."""
    if images.shape[1] > 48:
        factors = [images] if twice is None else [images, twice, twice]
        return largest_singular(
            lambda x: functools.reduce(lambda x, factor: factor @ x, factors, x),
            lambda x: functools.reduce(lambda x, factor: factor.T @ x, factors[::-1], x),
            random_start(images.shape[1]),
            tolerance,
        )
    images = images if twice is None else twice @ (twice @ images)
    if not np.isfinite(gram := images.T @ images).all():
        return np.inf, gram[0]
    squares, directions = np.linalg.eigh(gram)
    return float(np.sqrt(squares[-1])), directions[:, -1]


def _candidates(samples: list[_Sample]) -> list[int]:
    """The few samples that may stand beside the highest peak."""
    times, gains = (np.array([sample[field] for sample in samples]) for field in (0, 1))
    padded = np.pad(gains, 1)
    tops = (gains >= padded[:-2]) & (gains >= padded[2:]) & (gains > (1 - _SLACK) * gains.max())

    def height(index: int) -> float:
        if index in (0, len(samples) - 1):
            return gains[index]
        near = slice(index - 1, index + 2)
        a, b, c = np.polyfit(times[near] - times[index], gains[near], 2)
        return c - b * b / (4 * a) if a < 0 else c

    return sorted(np.flatnonzero(tops).tolist(), key=height, reverse=True)[:4]


def _refine(
    exponential: Exponential,
    samples: list[_Sample],
    index: int,
    basis: np.ndarray | None,
    end: float,
) -> _Sample:
    """Find the best time for a few good states, add the best state at that time, and repeat."""
    near, best = samples[max(0, index - 1) : index + 2], samples[index]
    reach = max(abs(sample.time - best.time) for sample in near)
    states = [sample.state for sample in near] if basis is None else list(basis.T)
    tolerance = 1e-6 if exponential.dense else 1e-3
    for attempt in range(12):
        span = scipy.linalg.orth(np.transpose(states), rcond=1e-10)
        window = max(0, best.time - reach), min(end, best.time + reach)
        time, direction = _best_time(exponential, span, *window, tolerance / 10)
        if attempt and abs(time - best.time) <= 10 * tolerance * time:
            break
        best = _gain_at(exponential, time, span @ direction[:, None], tolerance)
        states.append(best.state)
    return best


def _best_time(
    exponential: Exponential, span: np.ndarray, first: float, last: float, tolerance: float
) -> tuple[float, np.ndarray]:
    images = exponential(first, span)

    @functools.cache
    def norm(time: float) -> tuple[float, np.ndarray]:
        return _norm(exponential(time - first, images), tolerance)

    options = {"xatol": tolerance * (last - first)}
    found: Any = minimize_scalar(lambda t: -norm(t)[0], bounds=(first, last), options=options)
    time = max(float(found.x), last, key=lambda time: norm(time)[0])
    return time, norm(time)[1]
