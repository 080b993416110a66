import diffrax
import jax
import numpy as np
import pytest
import scipy.stats

import jaxnet as jn
from jaxnet.simulation.noise import spike_counts

KEY = jax.random.key(0)


def test_additive_noise_has_the_stationary_variance_and_no_correlations(dtype):
    # The second neuron is forty times faster than its time constant suggests.
    net = jn.RateNetwork(np.diag([0.0, -39, 0]), jax.nn.identity, tau=[1, 1, 0.5])
    run = jn.simulate(net, np.zeros((4000, 3)), 5, noise=0.3, key=KEY, times=[5])
    expected = 0.3**2 / 2 * np.array([1, 1 / 40, 2])
    scaled = np.cov(run.final.T) / np.sqrt(np.outer(expected, expected))
    np.testing.assert_allclose(scaled, np.eye(3), atol=0.08)


def test_the_default_step_allows_for_stiffness_that_comes_later():
    # The network is slow until the pulse lifts it above threshold.
    net = jn.RateNetwork([[-19.0]], jax.nn.relu, bias=-10.0)
    run = jn.simulate(net, np.zeros((4000, 1)), 9, jn.Pulse([30.0], 3, 4), 0.1, KEY, times=[4])
    assert float(run.states.var()) == pytest.approx(0.1**2 / 40, rel=0.08)


@pytest.mark.parametrize("solver", [diffrax.Euler(), None, diffrax.EulerHeun()])
def test_noise_builds_up_with_time_between_steps_too(solver):
    net = jn.RateNetwork(jn.Diagonal(np.ones(5000)), jax.nn.identity)
    run = jn.simulate(
        net, np.zeros(5000), 1, noise=1, key=KEY, times=[0.05, 0.1, 1], dt=0.5, solver=solver
    )
    np.testing.assert_allclose(
        np.diff(run.states, axis=0, prepend=0).var(1), [0.05, 0.05, 0.9], rtol=0.07
    )


def test_a_stochastic_solver_gets_the_levy_area_that_its_order_needs():
    net = jn.RateNetwork(jn.Diagonal(np.zeros(10**5)), jax.nn.identity)
    run = jn.simulate(
        net, np.zeros(10**5), 1, noise=1, key=KEY, times=[1], dt=1, solver=diffrax.ShARK()
    )
    # Its one step is (W - H) / 2, where W has variance 1 and the area H has 1/12.
    assert float(run.final.var()) == pytest.approx(13 / 48, rel=0.02)


def test_a_key_fixes_the_noise_whatever_is_saved_or_run_alongside():
    net = jn.RateNetwork(np.zeros((3, 3)))

    def final(trials, key=KEY, times=None):
        return jn.simulate(
            net, np.zeros((trials, 3)), 1, noise=1, key=key, times=times, dt=0.01
        ).final

    np.testing.assert_allclose(final(2), final(4, times=[0.5])[:2], atol=1e-5)
    assert np.abs(final(2) - final(2, jax.random.key(1))).min() > 1e-3


@pytest.mark.parametrize("form", ["rate", "voltage"])
def test_poisson_noise_has_the_moments_of_shot_noise(form):
    rate, tau, level = 4.0, 0.5, 0.7
    weights = jn.Diagonal(np.full(20_000, 2.0))
    net = jn.RateNetwork(weights, lambda x: 0 * x + level, tau=tau, form=form)
    final = jn.simulate(net, np.zeros(20_000), 5, noise=jn.Poisson(rate), key=KEY, times=[5]).final
    size = 1 if form == "rate" else 2
    assert final.mean() == pytest.approx(size * level, rel=0.02)
    assert final.var() == pytest.approx(size**2 * level / (2 * rate * tau), rel=0.05)
    assert np.mean((final - final.mean()) ** 3) == pytest.approx(
        size**3 * level / (3 * (rate * tau) ** 2), rel=0.15
    )


def test_poisson_noise_refuses_negative_rates():
    with pytest.raises(jn.SolveError, match="negative rate"):
        jn.simulate(
            jn.RateNetwork([[0.0]], jax.nn.identity, -1), [0.0], 1, noise=jn.Poisson(5), key=KEY
        )


def test_spike_counts_are_the_poisson_quantiles_of_their_uniform_draws(dtype):
    means = np.repeat(dtype([[0], [1e-3], [0.5], [5], [12], [12.1], [80], [5000]]), 50_000, axis=1)
    counts = jax.jit(spike_counts)(KEY, means)
    uniform = np.asarray(jax.random.uniform(KEY, means.shape, dtype), float)
    below, upto = (scipy.stats.poisson.cdf(counts - fewer, means) for fewer in (1, 0))
    assert np.all((below - 5e-5 <= uniform) & (uniform <= upto + 5e-5))
