"""Taking trained networks apart: their manifolds, their fixed points, and bifurcations."""

import contextlib
import functools
import importlib.util
import io
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

import jaxnet as jn
from benchmarks.harness import Figure, Job, Rival, Timing, time_call

FLIP_FLOP = Path(__file__).parents[1] / "tests/analysis/trained/flipflop.npz"
SIZE, STEPS, TIMES = 64, 2500, np.arange(1.0, 41.0)


def integration(key: Array, trials: int = 32) -> tuple[Array, Any, Array]:
    """A cue gives an angle. Then, now and then, a velocity turns it."""
    start_key, speed_key, pause_key = jax.random.split(key, 3)
    start = jax.random.uniform(start_key, (trials, 1), maxval=2 * np.pi)
    moving = jax.random.bernoulli(pause_key, 0.75, (trials, 8)) * (np.arange(8) > 0)
    # One speed for each trial, so that many go all the way round.
    speeds = jnp.repeat(jax.random.uniform(speed_key, (trials, 1), float, -0.3, 0.3) * moving, 5, 1)
    angles = start + speeds.cumsum(axis=1)
    targets = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    inputs = jnp.dstack([5 * speeds, targets * (TIMES <= 2)[:, None]])
    wanted = jnp.where((TIMES > 4)[:, None], targets, jnp.nan)
    return jnp.zeros(SIZE), jn.Sampled(TIMES - 1, inputs), wanted


def train(seed: int) -> jn.RateNetwork:
    """Rectified for an odd seed, and tanh for an even one."""
    normal = np.random.default_rng(seed).normal
    # The cue's plane starts with feedback. Without it, most tanh networks learn an open spiral.
    plane, velocity = normal(size=(SIZE, 2)), normal(size=(SIZE, 1))
    net = jn.RateNetwork(
        0.7 * normal(size=(SIZE, SIZE)) / SIZE**0.5 + 1.5 * plane @ plane.T / SIZE,
        (jnp.tanh, jax.nn.relu)[seed % 2],
        0.3 * normal(size=SIZE),
        input_weights=0.5 * np.hstack([velocity, plane]),
        readout=plane.T / SIZE,
    )
    loss = jn.TaskLoss(integration, TIMES, dt=0.5, solver=diffrax.Euler(), noise=0.03)
    adam = optax.adam(optax.cosine_decay_schedule(4e-3, STEPS))
    optimizer, key = optax.chain(optax.clip_by_global_norm(0.3), adam), jax.random.key(seed)
    return jn.fit(net, loss, None, STEPS, optimizer, key=key, progress=False).model


def angle_of(net: jn.RateNetwork, states: Array) -> Array:
    output = net.output(states)
    return jnp.arctan2(output[..., 1], output[..., 0])


def after_trials(net: jn.RateNetwork, seed: int, count: int, rest: float) -> Array:
    initial, inputs, _ = integration(jax.random.key(seed), count)
    final = jn.simulate(net, initial, TIMES[-1], inputs, times=[0], dt=0.1).final
    return jn.simulate(net, final, rest, times=[0], dt=0.1).final


def holds_memory(net: jn.RateNetwork) -> bool:
    """Whether it follows two whole turns each way, and then keeps its angle for 50 tau."""
    starts, turn = after_trials(net, 102, 32, 1), np.array([[[1.0, 0, 0]], [[-1.0, 0, 0]]])
    times = [*np.linspace(0, 65, 60), 115]
    run = jn.simulate(net, starts, 115, jn.Pulse(turn, stop=63), times=times, dt=0.1)
    angles = np.unwrap(angle_of(net, run.states))
    turns = (angles[..., -2] - angles[..., 0]) / (2 * np.pi) * np.array([[1], [-1]])
    return bool(turns.min() > 1.5 and np.sqrt(np.mean(np.diff(angles)[..., -1] ** 2)) < 0.3)


def examine(net: jn.RateNetwork) -> dict[str, float]:
    """How well `slow_manifold` describes it."""
    found, fresh = {"closed": 0.0}, after_trials(net, 101, 200, 50)
    starts, began = after_trials(net, 100, 24, 1), time.perf_counter()
    try:
        manifold = jn.slow_manifold(net, starts)
    except jn.SolveError:
        return found
    found |= {"closed": float(manifold.closed), "seconds": time.perf_counter() - began}
    states = np.asarray(manifold.states)
    radius = np.sqrt(states.var(axis=0).sum())

    def distances(rows: Any, others: Any) -> np.ndarray:
        return np.linalg.norm(rows[:, None] - others, axis=-1).min(axis=1, initial=9) / radius

    ends = jn.simulate(net, fresh[:64], 20_000, times=[0], dt=0.4, solver=diffrax.Euler()).final
    ended = distances(np.asarray(ends), np.asarray(manifold.at(manifold.stable))) < 0.05
    near = distances(np.asarray(fresh), states) < 0.05
    return found | {"near": near.mean(), "ended": ended.mean() if len(manifold.stable) else np.nan}


@functools.cache
def examined(count: int) -> list[dict[str, float]]:
    return list(map(examine, filter(holds_memory, map(train, range(count)))))


@functools.cache
def flip_flop() -> tuple[jn.RateNetwork, np.ndarray, np.ndarray]:
    """The network, its 27 fixed points, and states from trials in which pulses flip its bits."""
    file, random = np.load(FLIP_FLOP), np.random.default_rng(0)
    net = jn.RateNetwork(file["W"], jnp.tanh, file["b"], form="voltage")
    corners = file["P"][np.asarray(jn.spectrum(net, file["P"], k=1).real[:, 0] < 0)]
    starts, goals = corners[random.integers(8, size=(2, 128))]
    run = jn.simulate(
        net, starts, 8.0, jn.Pulse(0.5 * (goals - starts), stop=2.0), times=[1, 1.5, 2, 3]
    )
    return net, file["P"], np.asarray(run.states).reshape(-1, net.size)


def found_among(states: Any) -> int:
    """How many of the 27 points are among `states`, with a speed under 1e-5."""
    (net, points, _), states = flip_flop(), np.asarray(states)
    states = states[np.linalg.norm(net.vector_field(states), axis=1) < 1e-5]
    return np.sum(np.linalg.norm(points[:, None] - states, axis=-1).min(axis=1) < 0.01)


@functools.cache
def timed_search(finder: str) -> Timing:
    net, _, states = flip_flop()
    if finder == "canns":
        return time_call(points_by_canns())
    return time_call(lambda: jn.fixed_points(net, states, throw=False).states)


def points_by_canns() -> Callable[[], np.ndarray]:
    import brainpy
    from canns.analyzer.slow_points import FixedPointFinder

    net, _, states = flip_flop()

    class Step(brainpy.DynamicalSystem):
        def __call__(self, inputs: Array, hidden: Array) -> tuple[Array, Array]:
            following = hidden + net.vector_field(jnp.asarray(hidden))
            return following[:, None], following

    def find() -> np.ndarray:
        options = {"do_compute_jacobians": False, "do_decompose_jacobians": False, "verbose": False}
        # With more steps than these, its optimiser leaves the points that it had reached.
        finder = FixedPointFinder(Step(), tol_q=5e-11, max_iters=300, **options)
        return finder.find_fixed_points(states[None], np.zeros((1, 1)), len(states))[1].xstar

    return find


class Decision(eqx.Module):
    """Wong and Wang's two populations."""

    mu: Array

    def vector_field(self, state: Array, input: Any = 0.0) -> Array:
        return opening(state, state[::-1], self.mu)


def opening(own: Array, other: Array, mu: Array) -> Array:
    drive = 270 * (0.2609 * own - 0.0497 * other + 0.3255 + 0.00052 * mu) - 108
    return -own / 0.1 + (1 - own) * 0.641 * drive / -jnp.expm1(-0.154 * drive)


def highest(parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.array([values[np.abs(parameters - mu) <= 1].max() for mu in (-15, 0, 30, 75)])


def diagram() -> np.ndarray:
    branches = jn.bifurcations(lambda mu: Decision(jnp.asarray(mu)), (-20, 80), [0.1, 0.1]).branches
    parameters, values = np.hstack([[b.parameter, b.states.max(axis=1)] for b in branches])
    return highest(parameters, values)


def diagram_by_brainpy() -> np.ndarray:
    import brainpy

    first = brainpy.odeint(lambda s1, t, s2, mu: opening(s1, s2, mu))
    second = brainpy.odeint(lambda s2, t, s1, mu: opening(s2, s1, mu))
    ranges = {"target_vars": {"s1": [0, 1], "s2": [0, 1]}, "target_pars": {"mu": [-20, 80]}}
    with jax.enable_x64(True), contextlib.redirect_stderr(io.StringIO()):
        analysis = brainpy.analysis.Bifurcation2D(
            [first, second], resolutions={"mu": 1.0}, **ranges
        )
        states, parameters, _ = analysis.plot_bifurcation(
            with_plot=False, with_return=True, num_rank=50
        )
    return highest(np.ravel(parameters), np.max(states, axis=1))


def jobs(full: bool) -> Iterator[Job | Figure]:
    name = "Fixed points of a flip-flop, of 27, from 512 states along its trials"
    yield Figure(name, lambda: found_among(timed_search("jaxnet").answer), 27)
    if importlib.util.find_spec("canns"):
        yield Figure("Those that canns finds", lambda: found_among(timed_search("canns").answer))
        yield Figure(
            "canns' time for that flip-flop, over jaxnet's",
            lambda: timed_search("canns").warm_seconds / timed_search("jaxnet").warm_seconds,
            at_least=2,
        )
    yield Job(
        "Bifurcation diagram of the decision network",
        lambda: diagram,
        {"BrainPy, at 100 values": Rival(lambda: diagram_by_brainpy, must=2, needs="brainpy")},
        0.03,
    )
    count = 24 if full else 2

    def each(name: str) -> list[float]:
        return [found[name] for found in examined(count) if name in found]

    yield Figure(
        f"Of {count} trained integrators, those that hold their memory", lambda: len(each("closed"))
    )
    yield Figure("The share of those whose ring is closed", lambda: np.mean(each("closed")), 0.9)
    yield Figure("Fresh trials within 5% of the ring, at worst", lambda: min(each("near")), 0.95)
    name = "Long runs that end within 5% of a stable point, at worst"
    yield Figure(name, lambda: np.nanmin(each("ended")), 0.9)
    yield Figure("Seconds to find a ring, at worst", lambda: max(each("seconds")), at_most=8)
