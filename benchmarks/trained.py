"""Taking trained networks apart: their manifolds, their fixed points, and bifurcations."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

import jaxnet as jn
from benchmarks.harness import Figure, Job

SIZE, TIMES = 64, np.arange(1.0, 41.0)


def integration(key: Array, trials: int = 32) -> tuple[Array, Any, Array]:
    """A cue gives an angle. Then, now and then, a velocity turns it."""
    start_key, speed_key, pause_key = jax.random.split(key, 3)
    start = jax.random.uniform(start_key, (trials, 1), maxval=2 * np.pi)
    moving = jax.random.bernoulli(pause_key, 0.6, (trials, 8)) * (np.arange(8) > 0)
    speeds = jnp.repeat(0.3 * jax.random.normal(speed_key, (trials, 8)) * moving, 5, axis=1)
    angles = start + speeds.cumsum(axis=1)
    targets = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    inputs = jnp.dstack([3 * speeds, targets * (TIMES <= 2)[:, None]])
    wanted = jnp.where((TIMES > 4)[:, None], targets, jnp.nan)
    return jnp.zeros(SIZE), jn.Sampled(TIMES - 1, inputs), wanted


def train(seed: int, steps: int = 1500) -> jn.RateNetwork:
    """Rectified for an odd seed, and tanh for an even one."""
    normal = np.random.default_rng(seed).normal
    net = jn.RateNetwork(
        normal(size=(SIZE, SIZE)) / SIZE**0.5,
        (jnp.tanh, jax.nn.relu)[seed % 2],
        np.zeros(SIZE),
        input_weights=0.5 * normal(size=(SIZE, 3)),
        readout=normal(size=(2, SIZE)) / SIZE,
    )
    loss = jn.TaskLoss(integration, TIMES, dt=0.5, solver=diffrax.Euler(), noise=0.03)
    rate = optax.cosine_decay_schedule(4e-3, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(0.3), optax.adam(rate))
    return jn.fit(net, loss, None, steps, optimizer, key=jax.random.key(seed), progress=False).model


def angle_of(net: jn.RateNetwork, states: Array) -> Array:
    output = net.output(states)
    return jnp.arctan2(output[..., 1], output[..., 0])


def after_trials(net: jn.RateNetwork, seed: int, count: int, rest: float) -> Array:
    initial, inputs, _ = integration(jax.random.key(seed), count)
    final = jn.simulate(net, initial, TIMES[-1], inputs, times=[0], dt=0.1).final
    return jn.simulate(net, final, rest, times=[0], dt=0.1).final


def examine(net: jn.RateNetwork) -> dict[str, float]:
    """Whether it holds its memory, and how well `slow_manifold` describes it."""
    early, fresh = (after_trials(net, 101, 200, rest) for rest in (0.1, 50))
    lost = np.angle(np.exp(1j * np.asarray(angle_of(net, fresh) - angle_of(net, early))))
    found = {"holds": float(np.sqrt(np.mean(lost**2)) < 0.3), "closed": 0.0}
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
    return [found for seed in range(count) if (found := examine(train(seed)))["holds"]]


def jobs(full: bool) -> Iterator[Job | Figure]:
    count = 24 if full else 4

    def each(name: str) -> list[float]:
        return [found[name] for found in examined(count) if name in found]

    yield Figure(
        f"Of {count} trained integrators, those that hold an angle", lambda: len(each("holds"))
    )
    yield Figure("The share of those whose ring is closed", lambda: np.mean(each("closed")), 0.9)
    yield Figure("Fresh trials within 5% of the ring, at worst", lambda: min(each("near")), 0.95)
    name = "Long runs that end within 5% of a stable point, at worst"
    yield Figure(name, lambda: np.nanmin(each("ended")), 0.9)
    yield Figure("Seconds to find a ring, at worst", lambda: max(each("seconds")), at_most=8)
