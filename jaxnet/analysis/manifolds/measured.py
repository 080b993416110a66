"""What `drift` and its kin predict, measured from batches of simulated trials."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxnet.analysis.manifolds.charts import AbstractChart
from jaxnet.analysis.manifolds.drift import (
    as_change,
    check_manifold,
    diffusion,
    drift,
    drift_offset,
    resting_points,
)
from jaxnet.analysis.manifolds.manifold import Manifold, per_axis
from jaxnet.core.checks import as_count, as_floats, as_number
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon
from jaxnet.core.results import Result
from jaxnet.networks.base import as_network
from jaxnet.simulation.simulate import Run, simulate

_SIMPSON = np.array([1, 4, 2, 4, 2, 4, 2, 4, 1]) / 24


class Comparison(Result):
    """Simulation beside theory, one entry for each coordinate that was asked for.

    Attributes:
        quantity: What was measured.
        axes: 1 for a curve, and 2 for a torus, whose coordinates are pairs.
        coordinates: Where it was measured.
        measured: From simulation.
        predicted: From first-order theory, at the same place.
        error: The measurement's uncertainty, one standard error if it comes from noise.
        floor: The size below which a measurement is only rounding.
    """

    quantity: str = eqx.field(static=True)
    axes: int = eqx.field(static=True)
    coordinates: np.ndarray
    measured: np.ndarray
    predicted: np.ndarray
    error: np.ndarray
    floor: float


def measure_drift(
    manifold: Manifold,
    coordinates: ArrayLike,
    weights: Any = None,
    bias: ArrayLike | None = None,
    *,
    net: Any = None,
    input: Any = None,
    settle: float | None = None,
    duration: float | None = None,
) -> Comparison:
    """Simulate the changed network from each coordinate, and time its memory's drift.

    Each trial runs for `settle`, and is then timed over `duration`; both default to
    `10 / manifold.gap`. The prediction is `drift`, whose arguments these are, averaged over the
    path that was timed. The result's `coordinates` are the middles of those paths. Its `error` is
    the difference between the distance covered and the speeds read from the vector field.

    >>> net = jn.ring(128)
    >>> both = jn.measure_drift(jn.slow_manifold(net), 1.0, bias=0.01 * jnp.cos(net.positions))
    >>> round(float(both.measured / both.predicted), 2)
    1.0
    """
    changed = as_change(manifold, weights, bias, net, input).applied(manifold.net)
    settle = _time("settle", settle, manifold, 10, or_zero=True, whole=1)
    duration = _time("duration", duration, manifold, 10, whole=8)
    times = settle + np.linspace(0, duration, len(_SIMPSON))
    run = _follow(manifold, coordinates, times, *changed, with_speed=True)
    path, speeds = (_by_time(manifold, part) for part in run.states)
    predicted = np.asarray(drift(manifold, path, weights, bias, net=net, input=input), float)
    # Taking the expected step off first lets a fast bump go more than halfway round in one.
    expected = speeds[1:] * np.diff(times)[0]
    measured = (expected + manifold.separation(path[1:] - expected, path[:-1])).sum(0) / duration
    predicted, read = (np.tensordot(_SIMPSON, values, 1) for values in (predicted, speeds))
    floor = float(manifold.floor) + 2 * epsilon() * np.abs(path).max() / duration
    return Comparison(
        "drift",
        manifold.axes,
        path[len(path) // 2],
        measured,
        predicted,
        abs(measured - read),
        floor,
    )


def measure_offset(
    manifold: Manifold,
    coordinates: ArrayLike,
    weights: Any = None,
    bias: ArrayLike | None = None,
    *,
    net: Any = None,
    input: Any = None,
    settle: float | None = None,
) -> Comparison:
    """Simulate the changed network for `settle`, and see how far off the manifold it runs.

    `measured` and `predicted` are (..., N), as from `drift_offset`, with the parts of a pytree
    state laid end to end. `error` is how much their difference was still changing.

    >>> both = jn.measure_offset(jn.slow_manifold(jn.ring(128)), 0.0, bias=0.01)
    >>> round(float(both.measured.max() / both.predicted.max()), 2)
    1.0
    """
    changed, received = as_change(manifold, weights, bias, net, input).applied(manifold.net)
    settle, field = _time("settle", settle, manifold, 20), manifold._chart.field

    def flat(states: PyTree) -> np.ndarray:
        return np.asarray(field.pack(states)).reshape(*field.batch(states), field.size)

    times = [9 * settle / 10, settle]
    states = simulate(changed, manifold.at(coordinates), settle, received, times=times).states
    path = manifold.decode(states)
    offsets = flat(states) - flat(manifold.at(path))
    predicted = flat(drift_offset(manifold, path, weights, bias, net=net, input=input))
    error = np.ptp(offsets - predicted, axis=-2)
    floor = 10 * epsilon() * float(np.abs(flat(states)).max())
    reached = _by_time(manifold, path)[-1]
    return Comparison(
        "offset", manifold.axes, reached, offsets[..., 1, :], predicted[..., 1, :], error, floor
    )


def measure_resting_points(
    manifold: Manifold,
    coordinates: ArrayLike,
    weights: Any = None,
    bias: ArrayLike | None = None,
    *,
    net: Any = None,
    input: Any = None,
    duration: float | None = None,
) -> Comparison:
    """Simulate the changed network from each coordinate until it stops, and see where it ends.

    The prediction is the one of `resting_points` in whose basin the trial starts, and NaN where
    none lies ahead. `error` is how far the trial moved over the last tenth of `duration`, which
    by default would let a typical memory cross the manifold twice.

    >>> net = jn.ring(128)
    >>> both = jn.measure_resting_points(jn.slow_manifold(net), 0.0, bias=jnp.sin(net.positions))
    >>> round(float(both.measured), 3), round(float(both.predicted), 3)
    (1.571, 1.571)
    """
    changed = as_change(manifold, weights, bias, net, input).applied(manifold.net)
    stable = np.asarray(resting_points(manifold, weights, bias, net=net, input=input).stable, float)
    if not stable.size:
        raise InputError("There is no stable point to end at: the drift is zero, or all one way.")
    sample = np.asarray(manifold.coordinates)
    typical = np.abs(drift(manifold, sample, weights, bias, net=net, input=input)).mean()
    duration = _time(
        "duration", duration, manifold, 20 + 2 * np.ptp(sample) / typical * manifold.gap
    )
    run = _follow(manifold, coordinates, np.array([9, 10]) * duration / 10, *changed)
    earlier, ends = _by_time(manifold, run.states)

    starts = np.asarray(as_floats("coordinates", coordinates), float)
    heading = np.where(drift(manifold, starts, weights, bias, net=net, input=input) < 0, -1, 1)[
        ..., None
    ]
    # The allowance keeps a start that is already at a stable point from passing it.
    ahead = heading * (stable - starts[..., None]) + 1e-3 * np.ptp(sample)
    ahead = ahead % manifold.periods[0] if manifold.closed else np.where(ahead < 0, np.inf, ahead)
    predicted = np.where(np.isfinite(ahead.min(axis=-1)), stable[ahead.argmin(axis=-1)], np.nan)
    moved = abs(manifold.separation(ends, earlier))
    floor = float(manifold.floor / typical)
    return Comparison("resting point", manifold.axes, starts, ends, predicted, moved, floor)


def measure_diffusion(
    manifold: Manifold, coordinates: ArrayLike, noise: Any, key: PRNGKeyArray, *, trials: int = 1000
) -> Comparison:
    """Simulate noisy trials from each coordinate, and measure how fast their memories spread.

    D is half the slope of the variance of the displacement between lags of 8 and 16 times
    `1 / manifold.gap`, which leaves out the jitter that doesn't last. 1000 trials give about 3%.
    Wells that hold the memory within such a lag lower it below the prediction, `diffusion`.

    >>> manifold = jn.slow_manifold(jn.ring(64))
    >>> both = jn.measure_diffusion(manifold, 0.0, 0.02, jax.random.key(0), trials=50)
    >>> bool(abs(both.measured - both.predicted) < 4 * both.error)
    True
    """
    check_manifold(manifold)
    predicted = np.asarray(diffusion(manifold, coordinates, noise), float)
    starts, lag = np.asarray(coordinates, float), _time("lag", None, manifold, 8, whole=1)
    repeated = np.broadcast_to(starts, (as_count("trials", trials, minimum=2), *starts.shape))
    run = _follow(manifold, repeated, lag * np.arange(1, 11), manifold.net, noise=noise, key=key)
    path = _by_time(manifold, run.states)
    steps = manifold.separation(path[1:] - lag * np.asarray(drift(manifold, starts)), path[:-1])
    steps = (steps - steps.mean(axis=1, keepdims=True)) * math.sqrt(trials / (trials - 1))
    first, second = steps[:-1], steps[1:]
    per_trial = ((first + second) ** 2 - (first**2 + second**2) / 2).mean(axis=0) / (2 * lag)
    error = per_trial.std(axis=0, ddof=1) / math.sqrt(trials)
    floor = (epsilon() * float(np.abs(manifold.coordinates).max())) ** 2 / lag
    return Comparison(
        "diffusion", manifold.axes, starts, per_trial.mean(axis=0), predicted, error, floor
    )


class _Reading(eqx.Module):
    """What is kept of a state: its coordinate and, given a network and its input, its speed."""

    chart: AbstractChart
    driven: tuple[Any, Any] | None

    def __call__(self, state: PyTree) -> Array | tuple[Array, Array]:
        def decode(state: PyTree) -> Array:
            return per_axis(self.chart.decode(self.chart.field.pack(state)))[0]

        if self.driven is None:
            return decode(state)
        net, input = self.driven
        return jax.jvp(decode, (state,), (net.vector_field(state, input),))


def _follow(
    manifold: Manifold,
    coordinates: Any,
    times: np.ndarray,
    net: Any,
    input: Any = 0.0,
    *,
    with_speed: bool = False,
    **noise: Any,
) -> Run:
    observe = _Reading(manifold._chart, (net, input) if with_speed else None)
    initial = manifold.at(coordinates)
    run = simulate(net, initial, times[-1], input, times=times, observe=observe, **noise)
    path, ends = np.asarray(jax.tree.leaves(run.states)[0]), np.asarray(manifold.coordinates)
    if not manifold.closed and (path.min() <= ends[0] or path.max() >= ends[-1]):
        raise SolveError(
            f"A trial reached an end of the manifold, which runs from {ends[0]:.4g} to "
            f"{ends[-1]:.4g}. Start further inside, or measure for less time."
        )
    return run


def _by_time(manifold: Manifold, values: Any) -> np.ndarray:
    return np.moveaxis(np.asarray(values, float), -manifold.axes, 0)


def _time(
    name: str,
    given: Any,
    manifold: Manifold,
    relaxations: Any,
    *,
    or_zero: bool = False,
    whole: int = 10,
) -> float:
    """For a map, it is rounded up to a multiple of `whole`, so that its parts are whole steps."""
    time = relaxations / float(manifold.gap) if given is None else given
    time = as_number(name, time, or_zero=or_zero)
    return whole * math.ceil(time / whole) if as_network(manifold.net).is_discrete else time
