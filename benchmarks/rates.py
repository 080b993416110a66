"""`simulate`, beside plain JAX, canns, BrainPy and SciPy."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.sparse
from jaxtyping import Array

import jaxnet as jn
from benchmarks import moving_bump
from benchmarks.harness import ON_GPU, Figure, Job, Rival
from jaxnet.core.precision import full_precision

DT = 0.1
Call = Callable[[], Any]
Product = Callable[[Any, Array], Array]


def random_states(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(0).random(shape), jnp.float32)


def dense_network(size: int) -> jn.RateNetwork:
    return jn.RateNetwork(
        np.random.default_rng(1).normal(0, 0.9 / size**0.5, (size, size)), jnp.tanh, 0.5
    )


def sparse_matrix(size: int, inputs: int) -> scipy.sparse.csr_array:
    rng = np.random.default_rng(1)
    draw = partial(rng.normal, 0, 0.9 / inputs**0.5)
    return scipy.sparse.random_array(
        (size, size),
        density=inputs / size,
        format="csr",
        dtype=np.float32,
        rng=rng,
        data_sampler=draw,
    )


def by_euler(
    net: jn.RateNetwork, trials: int, steps: int, *, saves: bool = False, **options: Any
) -> Call:
    start, duration = random_states(trials, net.size), steps * DT
    times = None if saves else [duration]

    def run(net: jn.RateNetwork, start: Array) -> Array:
        out = jn.simulate(
            net, start, duration, times=times, dt=DT, solver=diffrax.Euler(), **options
        )
        return out.states if saves else out.final

    # As the rivals are. On a CPU the call's cost is a small part, or is what the job is to show.
    return partial(eqx.filter_jit(run) if ON_GPU else run, net, start)


def by_scan(
    net: jn.RateNetwork,
    trials: int,
    steps: int,
    product: Product,
    weights: Any,
    *,
    saves: bool = False,
) -> Call:
    """The loop that a user would otherwise write."""

    @jax.jit
    def run(start: Array, weights: Any) -> Array:
        def step(_: Array, rates: Array) -> Array:
            return rates + DT * (net.gain(product(weights, rates) + net.bias) - rates)

        if not saves:
            return jax.lax.fori_loop(0, steps, step, start)
        path = jax.lax.scan(
            lambda r, _: (jax.lax.fori_loop(0, steps // 100, step, r), r), start, length=101
        )[1]
        return path.swapaxes(0, 1)

    return partial(run, random_states(trials, net.size), weights)


def by_fft(net: jn.RateNetwork, trials: int, steps: int, **options: bool) -> Call:
    def convolve(spectrum: Array, rates: Array) -> Array:
        return jnp.fft.irfft(jnp.fft.rfft(rates) * spectrum, net.size)

    return by_scan(net, trials, steps, convolve, jnp.fft.rfft(net.weights.kernel), **options)


def by_matrix(net: jn.RateNetwork, trials: int, steps: int) -> Call:
    return by_scan(
        net,
        trials,
        steps,
        lambda w, r: jnp.matmul(r, w, precision=full_precision()),
        net.weights.as_matrix().T,
    )


def by_scipy_sparse(matrix: Any, trials: int, steps: int) -> Call:
    def run() -> np.ndarray:
        rates = start.copy()
        for _ in range(steps):
            rates += np.float32(DT) * (np.tanh(matrix @ rates + 0.5) - rates)
        return rates.T

    start = np.asarray(random_states(trials, matrix.shape[0])).T
    return run


def adaptive_jobs(size: int, trials: int) -> Job:
    def ours() -> Call:
        run = partial(jn.simulate, jn.ring(size), start(), 20.0)
        return lambda: run().states

    def start() -> Array:
        return jn.cue(jn.ring(size), np.linspace(0, 6, trials), width=1.0)

    def field(xp: Any, rates: Any, spectrum: Any) -> Any:
        return 1 / (1 + xp.exp(-1 - xp.fft.irfft(xp.fft.rfft(rates) * spectrum, size))) - rates

    def by_diffrax() -> Call:
        @jax.jit
        def run(start: Array, spectrum: Array) -> Array:
            return diffrax.diffeqsolve(
                diffrax.ODETerm(lambda _, rates, __: field(jnp, rates, spectrum)),
                diffrax.Tsit5(),
                0,
                20,
                None,
                start,
                saveat=diffrax.SaveAt(ts=jnp.linspace(0, 20, 101)),
                stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-7),
            ).ys.swapaxes(0, 1)

        return partial(run, start(), jnp.fft.rfft(jn.ring(size).weights.kernel))

    def by_scipy() -> Call:
        spectrum, first = np.fft.rfft(np.float64(jn.ring(size).weights.kernel)), np.ravel(start())

        def flat(_: float, rates: np.ndarray) -> np.ndarray:
            return field(np, rates.reshape(trials, size), spectrum).ravel()

        solve = partial(
            scipy.integrate.solve_ivp,
            flat,
            (0, 20),
            first,
            t_eval=np.linspace(0, 20, 101),
            rtol=1e-6,
            atol=1e-7,
        )
        return lambda: solve().y.reshape(trials, size, -1).swapaxes(1, 2)

    rivals = {"diffrax with FFT": Rival(by_diffrax), "SciPy with FFT": Rival(by_scipy)}
    return Job(
        f"Ring with default steps and saves, N {size}, batch of {trials}, 20 tau",
        ours,
        rivals,
        1e-4,
    )


def ring_job(
    name: str,
    build: Callable[[int], jn.RateNetwork],
    size: int,
    trials: int,
    steps: int,
    *,
    saves: bool = False,
    fused: bool = False,
    **targets: float,
) -> Job:
    return Job(
        f"{name}, N {size:,}, batch of {trials:,}, {steps} Euler steps"
        + ", 101 saves" * saves
        + ", fused" * fused,
        lambda: by_euler(build(size), trials, steps, saves=saves, fused=fused),
        {
            "plain JAX, FFT": Rival(
                lambda: by_fft(build(size), trials, steps, saves=saves), **targets
            )
        },
        2e-3,
    )


def dense_job(size: int, trials: int, steps: int, **targets: float) -> Job:
    return Job(
        f"Dense network, N {size}, batch of {trials}, {steps} Euler steps",
        lambda: by_euler(dense_network(size), trials, steps),
        {"plain JAX": Rival(lambda: by_matrix(dense_network(size), trials, steps), **targets)},
        1e-5,
    )


def sparse_job(size: int, trials: int, steps: int) -> Job:
    return Job(
        f"Sparse network, N {size:,}, 50 inputs each, batch of {trials}, {steps} Euler steps",
        lambda: by_euler(jn.RateNetwork(sparse_matrix(size, 50), jnp.tanh, 0.5), trials, steps),
        {"SciPy": Rival(lambda: by_scipy_sparse(sparse_matrix(size, 50), trials, steps))},
        1e-5,
    )


def bump_gradient(build: Callable[[int], moving_bump.Final], trials: int) -> Any:
    final = build(trials)
    return jax.jit(jax.grad(lambda speeds: jnp.mean(final(speeds) * np.cos(moving_bump.ANGLES))))


def bump_job(trials: int, *, gradient: bool, must: float, goal: float, **options: bool) -> Job:
    speeds = moving_bump.speeds_for(trials)

    def call(build: Callable[[int], moving_bump.Final]) -> Call:
        return partial(bump_gradient(build, trials) if gradient else jax.jit(build(trials)), speeds)

    ours = partial(moving_bump.with_jaxnet, **options)
    what = "Gradient of a ring" if gradient else "Ring"
    return Job(
        f"{what} following a cue, N 1024, batch of {trials}, 1000 Euler steps"
        + ", fused" * bool(options),
        partial(call, ours),
        {
            "canns": Rival(partial(call, moving_bump.with_canns), must, goal, "canns"),
            "BrainPy, low rank": Rival(
                partial(call, moving_bump.with_brainpy), must, goal, "brainpy"
            ),
            "plain JAX, low rank": Rival(partial(call, moving_bump.with_plain_jax)),
        }
        | (
            {} if gradient else {"jaxnet outside jit": Rival(lambda: partial(ours(trials), speeds))}
        ),
        1e-3 if gradient else 1e-5,
    )


def gradient_memory_ratio(trials: int) -> float:
    theirs, ours = (
        bump_gradient(build, trials)
        .lower(moving_bump.speeds_for(trials))
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for build in (moving_bump.with_canns, moving_bump.with_jaxnet)
    )
    return theirs / ours


def with_targets() -> Iterator[Job | Figure]:
    trials = 1024 if ON_GPU else 64
    if ON_GPU:
        yield dense_job(4096, trials, 200, must=3, goal=4)
        for options in ({}, {"fused": True}):
            yield ring_job(
                "Cosine ring", jn.cosine_ring, 4096, trials, 1000, must=4, goal=12, **options
            )
            yield bump_job(2, gradient=False, must=3, goal=10, **options)
            yield bump_job(trials, gradient=False, must=3, goal=5, **options)
    else:
        yield ring_job("Cosine ring", jn.cosine_ring, 1024, trials, 1000, must=5, goal=12)
        yield dense_job(1024, trials, 200, must=0.91, goal=1)
        yield bump_job(trials, gradient=False, must=1, goal=2)
    yield bump_job(trials, gradient=True, must=1, goal=3 if ON_GPU else 2)
    if importlib.util.find_spec("canns"):
        name = "Memory of that gradient in canns, over that in jaxnet"
        yield Figure(name, partial(gradient_memory_ratio, trials), at_least=30 if ON_GPU else 10)


def jobs(full: bool) -> Iterator[Job | Figure]:
    yield from with_targets()
    yield ring_job("Cosine ring", jn.cosine_ring, 777, 1, 1000)
    yield ring_job("Cosine ring", jn.cosine_ring, 1000, 50, 1000, saves=True)
    yield ring_job("Ring", jn.ring, 300, 10_000, 100)
    yield ring_job("Ring", jn.ring, 10**6, 1, 50)
    yield dense_job(101, 1, 1000)
    yield dense_job(1501, 1, 200)
    yield sparse_job(30_000, 1, 100)
    yield sparse_job(30_000, 40, 20)
    yield adaptive_jobs(501, 1)
    yield adaptive_jobs(501, 100)
    for name, noise in (("additive", 0.02), ("Poisson", jn.Poisson(50))):
        yield Job(
            f"Ring with {name} noise, N 500, batch of 200, 200 Euler steps",
            lambda noise=noise: by_euler(
                jn.ring(500), 200, 200, noise=noise, key=jax.random.key(0)
            ),
        )
