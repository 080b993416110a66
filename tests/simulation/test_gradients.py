from contextlib import nullcontext

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxnet as jn
from jaxnet.core.hardware import assume
from jaxnet.simulation.schedule import plan_chunks, plan_steps

RNG = np.random.default_rng(0)
SHAPES = {
    "matrix": (5, 5),
    "kernel": (5,),
    "bias": (5,),
    "tau": (5,),
    "pulse": (5,),
    "samples": (3, 5),
    "wave": (),
    "steepness": (),
    "initial": (2, 5),
}
POINT = {name: RNG.uniform(0.3, 1, shape) for name, shape in SHAPES.items()}
MODES = {
    "adaptive": {},
    "fixed": {"dt": 0.013},
    "noisy": {"noise": 0.1, "key": jax.random.key(0)},
}


def loss(p, **options):
    weights = jn.Circulant(p["kernel"]) - p["matrix"]
    net = jn.RateNetwork(weights, lambda x: jnp.tanh(p["steepness"] * x), p["bias"], p["tau"])
    inputs = (
        jn.Pulse(p["pulse"], 0.3, 0.9)
        + jn.Sampled([0, 0.5, 1.1], p["samples"])
        + (lambda t: jnp.sin(p["wave"] * t))
    )
    run = jn.simulate(net, p["initial"], 2, inputs, times=[0, 0.4, 0.41, 1.5, 2], **options)
    return jnp.sum(jnp.square(run.states)) + run.final.sum()


@pytest.mark.parametrize("mode", MODES)
def test_gradients_reach_everything_and_match_finite_differences(float64, mode):
    value = jax.jit(lambda p: loss(p, **MODES[mode]))
    gradient = jax.jit(jax.grad(value))(POINT)
    for name, shape in SHAPES.items():
        nudge = 1e-5 * np.random.default_rng(1).normal(size=shape)
        change = value(POINT | {name: POINT[name] + nudge}) - value(
            POINT | {name: POINT[name] - nudge}
        )
        assert np.sum(gradient[name] * nudge) == pytest.approx(float(change) / 2, rel=1e-4), name


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("dt", [None, 0.01])
def test_derivatives_at_an_exact_fixed_point_are_the_linear_response(transform, dt):
    matrix = np.array([[1.0, 3], [0, -6]])
    net = jn.RateNetwork(matrix, jnp.tanh)
    response = transform(lambda start: jn.simulate(net, start, 30, dt=dt).final)(jnp.zeros(2))
    np.testing.assert_allclose(response, scipy.linalg.expm(30 * (matrix - np.eye(2))), atol=1e-4)


@pytest.mark.parametrize("dt", [None, 0.01])
@pytest.mark.slow
def test_gradients_reach_the_timing_of_a_pulse(dt):
    def final(start):
        return jn.simulate(
            jn.RateNetwork([[0.0]], jax.nn.identity), [0.0], 2, jn.Pulse([1.0], start, 1.5), dt=dt
        ).final[0]

    assert jax.grad(final)(0.705) == pytest.approx(-np.exp(0.705 - 2), rel=1e-3)


def test_forward_mode_goes_through_a_jitted_run_when_asked():
    @jax.jit
    def final(tau):
        net = jn.RateNetwork([[0.0]], jnp.tanh, tau=tau)
        return jn.simulate(net, [1.0], 1, adjoint=diffrax.ForwardMode()).final[0]

    assert jax.jacfwd(final)(2.0) == pytest.approx(np.exp(-0.5) / 4, rel=1e-4)


def test_a_rough_direction_of_a_smooth_kernel_has_its_gradient():
    smooth = jn.cosine_ring(64).weights.kernel
    start = np.random.default_rng(0).random(64)

    def final(weights):
        return jn.simulate(jn.RateNetwork(weights), start, 1, dt=0.1, times=[1]).final[0]

    by_kernel = jax.grad(lambda kernel: final(jn.Circulant(kernel)))(smooth)
    by_matrix = jax.grad(final)(jn.Circulant(smooth).as_matrix())
    along_diagonals = [np.trace(np.roll(by_matrix, -shift, axis=0)) for shift in range(64)]
    np.testing.assert_allclose(by_kernel, along_diagonals, atol=1e-6)


@pytest.mark.parametrize("saves", [1, 101])
def test_gradient_memory_grows_with_the_root_of_the_steps(saves):
    net, start = jn.cosine_ring(512), jnp.ones((8, 512))

    def memory(steps):
        def total(net):
            times = np.linspace(10, 0, saves)[::-1]
            return jn.simulate(
                net, start, 10, dt=10 / steps, times=times, observe=jnp.mean, throw=False
            ).states.sum()

        return jax.jit(jax.grad(total)).lower(net).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**6) < 11 * memory(10**4) < 11 * 600 * start.nbytes


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_every_step_once_and_begin_at_every_save(seed, h100):
    rng = np.random.default_rng(seed)
    times = np.sort(
        np.append(rng.random(rng.integers(1, 300)) ** rng.integers(1, 9), [0, 1][: seed % 3])
    )
    schedule = plan_steps(
        1.0, 10 ** rng.uniform(-4, 0), [rng.random(3)], times, land_on_saves=seed % 2
    )
    with assume(h100) if seed % 4 > 1 else nullcontext():
        chunks = plan_chunks(schedule)
    assert chunks.longest % chunks.unrolled == 0
    starts, lengths, saves = chunks.bounds[:-1], np.diff(chunks.bounds), chunks.saves
    assert (starts[0], chunks.bounds[-1], len(saves) % chunks.groups) == (0, schedule.total, 0)
    begun = saves < len(times)
    assert [*saves[begun], *chunks.final_saves] == list(range(len(times)))
    saved = [*starts[begun], *[schedule.total] * len(chunks.final_saves)]
    np.testing.assert_array_equal(saved, schedule.save_steps)
    assert 0 <= lengths.min() <= lengths.max() <= chunks.longest
    assert lengths.size * chunks.longest <= 4 * (schedule.total + len(times))
