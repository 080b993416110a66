"""The GPU kernel without a GPU: it must lower for CUDA, and match XLA in Pallas's interpreter."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxnet as jn
from jaxnet.core.hardware import assume
from jaxnet.simulation.fused import kernel

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs Pallas's interpreter")
RNG = np.random.default_rng(0)


def moving_cue(size, trials):
    angles, speeds = np.arange(size) * 2 * np.pi / size, np.linspace(1, 9, trials)[:, None]
    return lambda t: 10 * jnp.exp(-(((angles - speeds * t + np.pi) % (2 * np.pi) - np.pi) ** 2))


def low_rank(gain=jnp.tanh):
    weights = jn.LowRank(*RNG.normal(size=(2, 128, 2)) / 10) + jn.Diagonal(RNG.random(128))
    return jn.RateNetwork(weights, gain, RNG.normal(size=128), RNG.uniform(1, 2, 128), "voltage")


CASES = {
    "cosine ring": lambda: (jn.cosine_ring(4096), 1, {"solver": diffrax.Euler()}),
    "Gaussian ring": lambda: (jn.gaussian_ring(1024), 2, {"inputs": moving_cue(1024, 2)}),
    "steered ring": lambda: (
        jn.ring(2048),
        2,
        {"inputs": jn.Velocity([0.5, -1]), "solver": diffrax.Euler()},
    ),
    "low rank": lambda: (
        low_rank(),
        3,
        {"inputs": jn.Pulse(RNG.normal(size=(3, 128)), 0.05, 0.12)},
    ),
}


@pytest.fixture(autouse=True)
def hopper(h100):
    with assume(h100):
        yield


def runner(net, trials, options, fused=True):
    start = np.float32(np.random.default_rng(1).random((trials, net.size)) / 8)
    return jax.jit(
        lambda: (
            jn.simulate(
                net, start, 0.2, dt=0.05, times=[0.1], throw=False, fused=fused, **options
            ).final
        )
    )


def uses_kernel(run):
    return "mosaic_gpu" in run.trace().lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_lowers_for_cuda(case):
    assert uses_kernel(runner(*CASES[case]()))


@pytest.mark.parametrize("case", CASES)
def test_the_interpreted_kernel_matches_xla(case, monkeypatch):
    problem = CASES[case]()
    expected = runner(*problem, fused=False)()
    launches = []
    monkeypatch.setattr(kernel, "_require_lowering", lambda *_: launches.append(1))
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        got = runner(*problem)()
    assert launches
    np.testing.assert_allclose(got, expected, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("case", ["Gaussian ring", "low rank"])
def test_constants_that_the_registers_cannot_hold_are_read_at_each_use(case, monkeypatch):
    body = kernel._body
    monkeypatch.setattr(
        kernel, "_body", lambda program, tile, _, *refs: body(program, tile, False, *refs)
    )
    jax.clear_caches()
    test_the_interpreted_kernel_matches_xla(case, monkeypatch)


@pytest.mark.parametrize(
    "problem",
    [
        lambda: (low_rank(jnp.cumsum), 2, {}),
        lambda: (low_rank(), 2, {"noise": 0.1, "key": jax.random.key(0)}),
        lambda: (jn.cosine_ring(100), 2, {}),
        lambda: (jn.ring(4096), 2, {"solver": diffrax.Tsit5()}),
    ],
    ids=["unusual gain", "noise", "odd size", "too many stages"],
)
def test_what_the_kernel_cannot_do_is_left_to_xla(problem):
    with pytest.warns(UserWarning, match="not fused"):
        assert not uses_kernel(runner(*problem()))


def test_gradients_go_through_a_fused_run():
    def gradient(fused):
        def loss(net):
            return jn.simulate(net, np.ones(128), 0.2, dt=0.1, times=[0.2], fused=fused).final.sum()

        return eqx.filter_grad(loss)(net).bias

    net = low_rank()
    np.testing.assert_allclose(gradient(True), gradient(False), rtol=1e-6)
