"""Tuning: how far drift falls, what `fit` recovers, the largest margins, and the cost of a step.

Each figure is the worst of three seeds.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

import jaxnet as jn
from benchmarks.harness import Figure, Job, Rival

SEEDS = range(3)
STEPS = 500


def noisy_ring(seed: int, train: str) -> jn.Tuning:
    ring, noise = jn.ring(128), np.random.default_rng(seed).normal(size=(128, 128))
    net = ring.perturbed(weights=2 * noise / 128)
    return jn.tune_drift(net, jn.slow_manifold(ring), train, progress=False)


def pruned_ring(seed: int) -> jn.Tuning:
    ring, kept = jn.ei_ring(128), np.random.default_rng(seed).random((256, 256)) < 0.5
    net = ring.perturbed(weights=ring.weights.as_matrix() * (2 * kept - 1))
    rules = jn.Dale(np.repeat([1, -1], 128)), jn.Mask(kept)
    return jn.tune_drift(net, jn.slow_manifold(ring), constraints=rules, progress=False)


def many_maps(seed: int, maps: int) -> jn.Tuning:
    net = jn.multi_ring(jax.random.key(seed), 256, maps)
    targets = [jn.slow_manifold(jn.single_map(net, index)) for index in range(maps)]
    return jn.tune_drift(net, targets, progress=False)


def mistuned_integrator(seed: int) -> jn.Tuning:
    # Nothing here is random, so the seeds stand for a leak, a runaway, and another size.
    size, mistuning = [(40, -0.01), (40, 0.01), (64, 0.01)][seed]
    target = jn.slow_manifold(jn.integrator(size))
    return jn.tune_drift(jn.integrator(size, mistuning), target, progress=False)


DRIFT_CASES = {
    "noisy ring, weights": (functools.partial(noisy_ring, train="weights"), 1000),
    "noisy ring, cells": (functools.partial(noisy_ring, train="cells"), 50),
    "pruned excitatory-inhibitory ring, Dale's law": (pruned_ring, 100),
    "3 maps": (functools.partial(many_maps, maps=3), 500),
    "8 maps": (functools.partial(many_maps, maps=8), 5),
    "integrator mistuned by 1%": (mistuned_integrator, 300),
}


@functools.cache
def reductions_and_seconds(case: str) -> tuple[list[float], list[float]]:
    reductions, seconds = [], []
    for seed in SEEDS:
        start = time.perf_counter()
        reductions.append(DRIFT_CASES[case][0](seed).reduction)
        seconds.append(time.perf_counter() - start)
    return reductions, seconds


def recording(seed: int) -> tuple[np.ndarray, jn.RateNetwork, jn.TrajectoryLoss]:
    """A tanh network's weights, a blank network, and the loss of 32 noisy trials of 10 tau."""
    random, times = np.random.default_rng(seed), np.linspace(0.1, 10, 100)
    weights = random.normal(0, 1.2 / np.sqrt(50), (50, 50))
    inputs = jn.Sampled(np.arange(10), random.normal(size=(32, 10, 50)))
    initial = random.uniform(-1, 1, (32, 50))
    run = jn.simulate(jn.RateNetwork(weights, jax.nn.tanh), initial, 10, inputs, times=times)
    recorded = run.states + random.normal(0, 0.05, run.states.shape)
    loss = jn.TrajectoryLoss(initial, times, recorded, inputs, dt=0.1)
    return weights, jn.RateNetwork(np.zeros((50, 50)), jax.nn.tanh), loss


def recovery(seed: int) -> float:
    weights, blank, loss = recording(seed)
    fitted = jn.fit(blank, loss, lambda net: net.weights, steps=300, progress=False)
    return np.corrcoef(weights.ravel(), fitted.model.weights.matrix.ravel())[0, 1]


def stored(seed: int, load: float) -> tuple[jn.Hopfield, jax.Array]:
    patterns = jn.random_patterns(jax.random.key(seed), round(200 * load), 200)
    return jn.Hopfield(patterns, rule=jn.margin_rule), patterns


def distance_from_gardner(seed: int, load: float) -> float:
    return abs(jn.margins(*stored(seed, load)).min(axis=0).mean() - jn.theory.gardner_margin(load))


def fraction_held(seed: int) -> float:
    memory, patterns = stored(seed, 1.5)
    return float((jn.recall(memory, patterns).states == patterns).all(axis=1).mean())


def fitting() -> Callable[[], Any]:
    _, blank, loss = recording(0)
    return lambda: jn.fit(blank, loss, lambda net: net.weights, STEPS, progress=False).losses[0]


def bare_gradients() -> Callable[[], Any]:
    _, blank, loss = recording(0)

    def with_weights(weights: jn.Dense) -> jax.Array:
        return loss(eqx.tree_at(lambda net: net.weights, blank, weights))

    gradient = jax.jit(jax.value_and_grad(with_weights))
    return lambda: [gradient(blank.weights) for _ in range(STEPS)][-1][0]


def jobs(full: bool) -> Iterator[Job | Figure]:
    yield Job(
        f"fit: {STEPS} steps through 32 trials of 50 neurons",
        fitting,
        {"the bare jitted gradient": Rival(bare_gradients, must=1 / 1.1)},
        tolerance=1e-5,
    )
    yield Figure("fit: correlation of recovered weights", lambda: min(map(recovery, SEEDS)), 0.99)
    yield Figure("margin rule: held at load 1.5", lambda: min(map(fraction_held, SEEDS)), 1)
    for load in (0.5, 1, 1.5):
        yield Figure(
            f"margin rule: distance from Gardner's curve at load {load}",
            lambda load=load: max(distance_from_gardner(seed, load) for seed in SEEDS),
            at_most=0.06,
        )
    for case, (_, wanted) in DRIFT_CASES.items():
        if full or "8 maps" not in case:
            measured = functools.partial(reductions_and_seconds, case)
            yield Figure(f"drift reduction: {case}", lambda m=measured: min(m()[0]), wanted)
            yield Figure(f"seconds to tune: {case}", lambda m=measured: max(m()[1]), at_most=120)
