"""Continuous attractors: the time that analysis takes, and theory against simulation."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxnet as jn
from benchmarks.harness import ON_GPU, Figure, Job, Rival

Call = Callable[[], Any]

GRID = 2 * np.pi * np.arange(128) / 128


def null_vectors(full: bool) -> Iterator[Job]:
    eig = Rival(dense_left_vector, *((30, 100) if ON_GPU else (100, 1000)))
    yield Job("Left null vector, N 2048", lambda: left_vector(2048), {"eig": eig}, 1e-3)
    if full or ON_GPU:
        limit = 0.05 if ON_GPU else None
        yield Job("Left null vector, N 2^20", lambda: left_vector(2**20), within_seconds=limit)


def jobs(full: bool) -> Iterator[Job | Figure]:
    yield from null_vectors(full)
    if full or ON_GPU:
        yield Job("Bump, N 2^20", lambda: functools.partial(jn.bump, jn.ring(2**20), 1.0))
    yield Job("Bumps at 1000 angles, N 3001", lambda: bumps(3001, 1000))
    yield Job("Drift at 256 angles, dense perturbation, N 1001", lambda: drift_curve(1001))
    yield Job(
        "Fixed points from 50 guesses, dense, N 301",
        lambda: roots,
        {"SciPy's root with the Jacobian": Rival(lambda: scipy_roots, must=2)},
        tolerance=1e-3,
    )
    yield Job("Slow manifold from 16 starts, dense, N 301", lambda: from_starts(301))
    yield from accuracy()
    if full:
        yield Job("Slow manifold from 16 starts, dense, N 1501", lambda: from_starts(1501))
        for size, maps in ((1024, 4), (4096, 2), (4096, 8)):
            yield ratio(f"Cross-talk, N {size}, {maps} maps", crosstalk, size, maps, within=0.25)


def accuracy() -> Iterator[Figure]:
    yield Figure("Drift's error over that at half the perturbation", error_ratio, 3.8, 4.2)
    for population, expected in enumerate((0.110370, -0.051238)):
        name = f"E-I ring, measured drift for input to {'EI'[population]}, over {expected}"
        yield Figure(name, lambda p=population, e=expected: ei_drift(p) / e, 0.995, 1.005)
    yield Figure("Gradient of the final angle against the left null vector", adjoint, at_most=1e-3)
    yield Figure("Commanded speed, largest relative error", commanded_speed, at_most=1e-4)
    yield Figure("Exponent of drift against N, 64 to 512", size_exponent, -1.1, -0.9)
    yield ratio("Diffusion, additive noise", diffusion, 0.02, within=0.08)
    yield ratio("Diffusion, Poisson noise", lambda: diffusion(jn.Poisson(50)), within=0.08)
    for mistuning in (-0.01, 0.01):
        name = f"Integrator's time constant at {mistuning:+.0%}, seconds"
        yield Figure(name, functools.partial(time_constant, mistuning), 9.8, 10.2)
    yield ratio("Cross-talk, N 1024, 2 maps", crosstalk, 1024, 2, within=0.25)


def ratio(name: str, measure: Callable[..., float], *arguments: Any, within: float) -> Figure:
    measure = functools.partial(measure, *arguments)
    return Figure(f"{name}, measured over predicted", measure, 1 - within, 1 + within)


def left_vector(size: int) -> Call:
    net = jn.ring(size)
    state = jn.bump(net, 1.0)
    return lambda: jn.null_vectors(net, state)[1]


def dense_left_vector() -> Call:
    net, xp = jn.ring(2048), jnp if ON_GPU else np
    state = jn.bump(net, 1.0)
    jacobian = xp.asarray(jax.jacfwd(net.vector_field)(state))
    tangent = jn.slow_manifold(net).frame(1.0).tangents

    def call() -> Any:
        values, vectors = xp.linalg.eig(jacobian.T)
        left = vectors[:, values.real.argmax()].real
        return left * jnp.linalg.norm(tangent) / (left * tangent).sum()

    return call


def bumps(size: int, count: int) -> Call:
    return functools.partial(jn.bump, jn.ring(size), np.linspace(-3, 3, count))


def frozen_noise(size: int, sigma: float, seed: int = 0) -> np.ndarray:
    return sigma / size * np.random.default_rng(seed).normal(size=(size, size))


def drift_curve(size: int) -> Call:
    manifold, weights = jn.slow_manifold(jn.ring(size)), jn.Dense(frozen_noise(size, 1))
    return functools.partial(jn.drift, manifold, np.linspace(-3, 3, 256), weights)


@functools.cache
def memory() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    patterns = random.choice([-1.0, 1.0], (10, 301))
    return 2 * patterns.T @ patterns / 301, np.tile(patterns, (5, 1)) + random.normal(
        0, 0.3, (50, 301)
    )


def roots() -> Any:
    weights, guesses = memory()
    points = jn.fixed_points(jn.RateNetwork(weights, jnp.tanh), guesses)
    return np.asarray(points.states)[points.reached]


def scipy_roots() -> Any:
    weights, guesses = memory()

    def field(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rates = np.tanh(weights @ state)
        return rates - state, (1 - rates**2)[:, None] * weights - np.eye(len(state))

    return np.stack([scipy.optimize.root(field, guess, jac=True).x for guess in guesses])


def from_starts(size: int) -> Call:
    random = np.random.default_rng(0)
    order, starts = random.permutation(size), random.uniform(size=(16, size))
    weights = np.asarray(jn.ring(size).weights.as_matrix()) + frozen_noise(size, 5)
    net = jn.RateNetwork(weights[order][:, order], bias=1.0)
    return lambda: jn.slow_manifold(net, starts).stable


def rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def error_ratio() -> float:
    manifold = jn.slow_manifold(jn.ring(128))
    skew = (np.cos(2 * GRID[:, None] - GRID) + np.sin(GRID[:, None] + 2 * GRID + 1)) / 128
    large, small = (jn.measure_drift(manifold, GRID[::4], size * skew) for size in (0.2, 0.1))
    return rms(large.measured - large.predicted) / rms(small.measured - small.predicted)


def ei_drift(population: int) -> float:
    bias = np.roll(np.r_[0.005 * np.sin(GRID), np.zeros(128)], 128 * population)
    return (
        float(jn.measure_drift(jn.slow_manifold(jn.ei_ring(128)), 0.0, bias=bias).measured) / 0.005
    )


def adjoint() -> float:
    net = jn.ei_ring(128)
    frame = jn.slow_manifold(net).frame(1.0)

    def final_angle(state: jax.Array) -> jax.Array:
        return jn.decode_angle(jn.simulate(net, state, 30, dt=0.1).final, net.positions)

    return rms(jax.grad(final_angle)(frame.states) - frame.left) / rms(frame.left)


def commanded_speed() -> float:
    net, speeds = jn.ring(128), np.array([0.1, 0.5, 2.0])
    run = jn.simulate(net, jn.bump(net, 0.0), 50, jn.Velocity(speeds), observe=jn.decode_angle)
    return float(np.abs(np.unwrap(np.asarray(run.states, float))[:, -1] / (50 * speeds) - 1).max())


def size_exponent() -> float:
    def speed(size: int) -> float:
        manifold = jn.slow_manifold(jn.ring(size))
        draws = (frozen_noise(size, 1, seed) for seed in range(20))
        return rms([jn.measure_drift(manifold, GRID[::4], noise).measured for noise in draws])

    sizes = [64, 128, 512]
    return float(np.polyfit(np.log(sizes), np.log([speed(size) for size in sizes]), 1)[0])


def diffusion(noise: Any) -> float:
    both = jn.measure_diffusion(jn.slow_manifold(jn.ring(128)), 0.0, noise, jax.random.key(0))
    return float(both.measured / both.predicted)


def time_constant(mistuning: float) -> float:
    net = jn.integrator(mistuning=mistuning)
    final = jn.simulate(net, net.tuning_curves(0.5), 5.0).final
    return float(5 / abs(np.log(net.eye_position(final) / 0.5)))


def crosstalk(size: int, maps: int) -> float:
    data = jn.drift_study("maps", [size], maps, samples=12, progress=False)
    return (data["measured_speed"] / data["theory_speed"]).item()
