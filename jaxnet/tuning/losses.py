"""Ready-made losses for `fit`. Each is called as `loss(model, key)`."""

from collections.abc import Callable, Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxnet.analysis.field import flat_field, rate_near
from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.core.checks import as_count, as_floats, as_key, as_number
from jaxnet.core.errors import InputError
from jaxnet.core.functions import as_module
from jaxnet.networks.base import Network, as_network
from jaxnet.simulation.simulate import simulate
from jaxnet.tuning.targets import (
    as_manifolds,
    joined,
    settling_time,
    spread,
    states_at,
    time_constant,
)

_POOL = 8  # states to draw from, for each trial of a step
_PULL = 0.15  # of the way towards another map


class TrajectoryLoss(eqx.Module):
    """The mean squared difference between a simulation and recorded activity.

    Args:
        initial: (..., N), or a pytree: the state of each trial at time zero.
        times: (T,), when the activity was recorded.
        recorded: (..., T, N), with NaN for a missing value. With `neurons` it is (..., T, K), and
            with `observe` it has the form of `run.states`.
        inputs: What the trials received, as `simulate` takes it.
        neurons: The K neurons that were recorded, as indices or a mask. By default, all.
        observe: Maps one state to what was recorded, such as `lambda state: state.rates`.
        dt: A fixed step, which is faster to differentiate than the default adaptive one.

    >>> net = jn.RateNetwork(np.zeros((2, 2)), gain=jnp.tanh)  # decays as exp(-t)
    >>> loss = jn.TrajectoryLoss(jnp.ones(2), [1.0], [[np.exp(-1) + 0.1]], neurons=[0])
    >>> round(float(loss(net)), 4)
    0.01
    """

    initial: PyTree
    recorded: PyTree
    inputs: Any
    neurons: Array | None
    observe: Callable[[PyTree], PyTree] | None
    # Steps are planned before compiling, so these must stay known under `jit`.
    times: tuple[float, ...] = eqx.field(static=True)
    dt: float | None = eqx.field(static=True)

    def __init__(
        self,
        initial: PyTree,
        times: Any,
        recorded: PyTree,
        inputs: Any = None,
        *,
        neurons: Any = None,
        observe: Callable[[PyTree], PyTree] | None = None,
        dt: float | None = None,
    ) -> None:
        self.initial, self.inputs, self.observe = initial, inputs, observe
        self.recorded = _each_array(_as_recording, recorded)
        self.neurons = None if neurons is None else _as_indices(neurons, initial)
        self.times, self.dt = _as_times(times), None if dt is None else as_number("dt", dt)

    def __call__(self, model: Any, key: PRNGKeyArray | None = None) -> Array:
        times, observe = np.array(self.times), self._observed
        run = simulate(
            model, self.initial, times[-1], self.inputs, times=times, observe=observe, dt=self.dt
        )
        advice = "If only part of the state was recorded, say which with `neurons` or `observe`."
        return _mean_square("`recorded`", run.states, self.recorded, advice)

    def _observed(self, state: PyTree) -> PyTree:
        seen = state if self.observe is None else self.observe(state)
        if (neurons := self.neurons) is None:
            return seen
        return jax.tree.map(lambda part: jnp.take(part, neurons, axis=-1), seen)


class TaskLoss(eqx.Module):
    """The mean squared error of a network's `output` on a task, with fresh trials at each step.

    Args:
        task: Maps a random key to a batch of trials: `(initial, inputs, targets)`. The first two
            are as in `simulate`. The targets are (..., T, M), and NaN where any output will do.
        times: (T,), when the output is read.
        output: Maps the model and one state to what is compared; by default `model.output(state)`.
        options: For `simulate`, such as `dt`, `solver` and `noise`.

    >>> def copy(key):  # the output should be the input
    ...     inputs = jax.random.normal(key, (8, 1))
    ...     return jnp.zeros(1), inputs, inputs[:, None]
    >>> net = jn.RateNetwork([[0.0]], jax.nn.identity, readout=[[0.2]])
    >>> loss = jn.TaskLoss(copy, [20.0], dt=0.5)
    >>> fitted = jn.fit(net, loss, lambda net: net.readout, progress=False)
    >>> round(fitted.model.readout.item(), 2)
    1.0
    """

    task: Callable[[PRNGKeyArray], tuple[PyTree, Any, PyTree]]
    output: Callable[[Any, PyTree], PyTree] | None
    noise: Any
    # Steps are planned before compiling, so these must stay known under `jit`.
    times: tuple[float, ...] = eqx.field(static=True)
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __init__(
        self,
        task: Callable[[PRNGKeyArray], tuple[PyTree, Any, PyTree]],
        times: Any,
        *,
        output: Callable[[Any, PyTree], PyTree] | None = None,
        **options: Any,
    ) -> None:
        if not callable(task):
            raise InputError(f"`task` must be a function of a random key, not {task!r:.60}.")
        self.task, self.output, self.times = (
            as_module(task),
            output and as_module(output),
            _as_times(times),
        )
        self.noise, self.options = options.pop("noise", None), tuple(options.items())

    def __call__(self, model: Network, key: PRNGKeyArray) -> Array:
        trials_key, noise_key = jax.random.split(as_key(key, "`TaskLoss`"))
        if not isinstance(trials := self.task(trials_key), tuple) or len(trials) != 3:
            raise InputError("`task` must return three things: (initial, inputs, targets).")

        def observe(state: PyTree) -> PyTree:
            return self.output(model, state) if self.output else as_network(model).output(state)

        (initial, inputs, targets), times = trials, np.array(self.times)
        given = inputs, self.noise, noise_key, times, observe
        run = simulate(model, initial, times[-1], *given, **dict(self.options))
        advice = "Give the network a `readout`, or the loss an `output`."
        return _mean_square("The targets", run.states, targets, advice)


class FixedPointLoss(eqx.Module):
    """The mean square of `vector_field(state)` over `states`, of shape (..., N).

    It is zero when they are all fixed points. It says nothing of their stability, which
    `ManifoldLoss` and `TrajectoryLoss` do train.

    >>> net = jn.RateNetwork(np.zeros((2, 2)))  # rests at 0.5
    >>> float(jn.FixedPointLoss([[0.5, 0.5], [1.0, 1.0]])(net))
    0.125
    """

    states: PyTree

    def __init__(self, states: PyTree) -> None:
        self.states = _each_array(lambda part: jnp.atleast_1d(as_floats("states", part)), states)

    def __call__(self, model: Any, key: PRNGKeyArray | None = None) -> Array:
        field, states = flat_field("states", model, self.states)
        return jnp.square(field(field.pack(states))).mean()


class ManifoldLoss(eqx.Module):
    """How far a simulation strays from the states f of one or more manifolds, and how it moves.

        loss = log mean (|r(T) - f|^2 + stillness |r(T) - r(T/2)|^2) / mean |f - mean f|^2

    Each call starts `trials` trials on each manifold, spread along it with random offsets. The
    first term stops the network from going still by collapsing, and the logarithm keeps the
    gradient in scale as the loss falls. With several manifolds, each trial starts a little way
    towards another one, so that the network learns to return.

    T is `duration`: by default 10 time constants, or more if the target settles slowly. Raise
    `stillness` to about 100 if the trained parameters are too few to restore the shape of f.

    >>> ring = jn.ring(64)
    >>> loss = jn.ManifoldLoss(jn.slow_manifold(ring))
    >>> bool(loss(ring, jax.random.key(0)) < -20)
    True
    """

    states: PyTree  # (manifolds, trials, pool, N)
    variance: Array
    stillness: Array
    duration: float = eqx.field(static=True)
    dt: float = eqx.field(static=True)

    def __init__(
        self,
        target: Manifold | Sequence[Manifold],
        *,
        duration: float | None = None,
        stillness: float = 0.0,
        trials: int = 32,
    ) -> None:
        manifolds, count = as_manifolds(target), _POOL * as_count("trials", trials)
        states = states_at(manifolds, [spread(manifold, count) for manifold in manifolds])
        self.variance = as_floats("variance", np.asarray(joined(states)).var(axis=1).mean())
        shape = len(manifolds), trials, _POOL, -1
        self.states = jax.tree.map(lambda part: jnp.asarray(part.reshape(shape)), states)
        self.stillness = jnp.asarray(as_number("stillness", stillness, or_zero=True), float)
        self.duration = as_number(
            "duration", settling_time(manifolds) if duration is None else duration
        )
        # Fixed points don't depend on the step, so long Euler steps do, if they are stable.
        field, first = manifolds[0]._chart.field, jax.tree.map(lambda x: x[0, :, 0], self.states)
        fastest = float(rate_near(field, field.pack(first)))
        self.dt = min(0.5 * time_constant(field.net), 0.7 / fastest)

    def __call__(self, model: Any, key: PRNGKeyArray) -> Array:
        maps, trials = jax.tree.leaves(self.states)[0].shape[:2]
        draws = jax.random.randint(as_key(key, "`ManifoldLoss`"), (3, maps, trials), 0, 2**20)
        own, trial = np.ogrid[:maps, :trials]
        held = starts = jax.tree.map(lambda pool: pool[own, trial, draws[0] % _POOL], self.states)
        if maps > 1:
            rival = (own + 1 + draws[1] % (maps - 1)) % maps, draws[2] % trials
            starts = jax.tree.map(lambda part: part + _PULL * (part[rival] - part), held)
        end, steps = self.duration, {"dt": self.dt, "solver": diffrax.Euler()}
        steps = {} if as_network(model).is_discrete else steps
        run = simulate(model, starts, end, times=[end / 2], throw=False, **steps)
        final = joined(run.final)
        strayed, moved = final - joined(held), final - joined(run.states)[..., 0, :]
        error = jnp.mean(strayed**2 + self.stillness * moved**2) / self.variance
        return jnp.log(error + jnp.finfo(error.dtype).eps ** 2)


def _mean_square(name: str, simulated: PyTree, wanted: PyTree, advice: str) -> Array:
    """Of their difference, wherever `wanted` is not NaN."""
    shape, given = (jax.tree.map(jnp.shape, tree) for tree in (simulated, wanted))
    if shape != given:
        raise InputError(f"{name} must have the simulation's shape, {shape}, not {given}. {advice}")
    pairs = list(zip(*map(jax.tree.leaves, (simulated, wanted)), strict=True))
    squares = sum(jnp.square(jnp.where(jnp.isnan(b), 0, a - b)).sum() for a, b in pairs)
    return jnp.divide(squares, sum((~jnp.isnan(b)).sum(dtype=float) for _, b in pairs))


def _each_array(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, list))


def _as_times(times: Any) -> tuple[float, ...]:
    times = np.asarray(as_floats("times", times))
    if times.ndim != 1 or not times.size or times[-1] <= 0:
        raise InputError("`times` must have shape (T,), and end after time zero.")
    return tuple(times.tolist())


def _as_recording(values: Any) -> Array:
    missing = np.asarray(values) != np.asarray(values)  # NaN, in an array of any type
    if missing.all():
        raise InputError("`recorded` holds no values.")
    return jnp.where(missing, jnp.nan, as_floats("recorded", np.where(missing, 0, values)))


def _as_indices(neurons: Any, initial: PyTree) -> Array:
    size = max(jax.tree.leaves(_each_array(lambda part: np.shape(part)[-1:], initial)), default=0)
    try:
        indices = np.arange(size)[np.asarray(neurons) if np.ndim(neurons) else neurons]
    except IndexError as error:
        raise InputError(f"`neurons` must pick among the {size} neurons: {error}") from None
    return jnp.asarray(indices).ravel()
