import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import jaxnet as jn
from jaxnet.analysis import linearisation as system
from jaxnet.analysis.linear import structure
from jaxnet.numerics import leading


def rotation(size):
    return np.linalg.qr(np.random.default_rng(5).normal(size=(size, size)))[0]


def cycle(weights):
    index = np.arange(len(weights))
    return scipy.sparse.csr_array((weights, (index, np.roll(index, 1))))


@pytest.fixture
def large(monkeypatch):
    """Treat a network of more than 40 neurons as large."""
    for module in leading, structure, system:
        monkeypatch.setattr(module, "DENSE_SIZE", 40)
    monkeypatch.setattr(system, "SMALL_SIZE", 40)


@pytest.mark.parametrize("size", [120, 230])
def test_a_chain_with_weak_feedback_keeps_its_eigenvalues(dtype, size):
    order = np.random.default_rng(0).permutation(size)
    weights = (4 * np.eye(size, k=-1) + np.eye(size, k=1) / 64)[order][:, order]
    expected = 0.5 * np.cos(np.pi * np.arange(1, size + 1) / (size + 1)) - 1
    net, rest = jn.linear_network(weights), np.zeros(size)
    found = jn.modes(net)
    assert found.stability == "stable"
    np.testing.assert_allclose(found.time_constants, -1 / expected, rtol=1e-6)
    np.testing.assert_allclose(jn.spectrum(net, rest, k=2), expected[:2], atol=1e-6)
    assert jn.spectral_radius(weights) == pytest.approx(expected[0] + 1)


@pytest.mark.parametrize("size", [260, 2300])
def test_the_leading_eigenvalue_of_a_long_chain(size):
    values = jn.spectrum(jn.feedforward_chain(size, 1.7, tau=4), np.zeros(size), k=1)
    np.testing.assert_allclose(values, -0.25)


def test_a_hidden_chain_is_stable_only_if_rounding_leaves_it_so(dtype):
    def verdict(weight):
        hidden = rotation(24) @ (weight * np.eye(24, k=-1)) @ rotation(24).T
        return jn.modes(jn.linear_network(hidden)).stability

    # Rounding by e scatters the eigenvalues to a distance of weight * e^(1/24) from -1.
    assert verdict(1.0) == "stable"
    assert verdict(2.5) == ("marginal" if dtype is np.float32 else "stable")
    assert verdict(8.0) == "marginal"


def test_coinciding_modes_are_not_marginal(dtype):
    found = jn.modes(jn.balanced_pair(30, 1.0))
    assert found.stability == "stable"
    np.testing.assert_allclose(found.time_constants, 1, rtol=1e-5)


def test_a_slow_neuron_settles_inside_jit_as_outside(dtype):
    net = jn.linear_network([[0, 0.5], [0.5, 0.25]], tau=[1, 1e7])
    for settle in jn.steady_state, jax.jit(jn.steady_state):
        np.testing.assert_allclose(settle(net, jnp.array([1.0, 0])), [1.5, 1], rtol=1e-5)
    np.testing.assert_allclose(jn.frequency_response(net, [1, 0], [0])[0], [1.5, 1], rtol=1e-5)


def test_a_slow_neuron_in_a_large_network_settles_inside_jit():
    net = jn.linear_network(jn.Diagonal(np.full(2200, 0.75)), tau=np.r_[np.ones(2199), 1e6])
    np.testing.assert_allclose(jax.jit(jn.steady_state)(net, jnp.ones(2200)), 4, rtol=1e-3)


def test_one_network_has_one_verdict(dtype):
    net = jn.linear_network(np.diag([1 - 2.0**-17, 0.3]))
    assert jn.fixed_points(net, [1.0, 1.0]).stability[0] == jn.modes(net).stability == "stable"


def test_leading_eigenvalues_among_fast_rotations(dtype):
    decays, speeds = np.linspace(0.1, 0.12, 110), np.random.default_rng(0).uniform(1, 40, 110)
    planes = [[[1 - g, -w], [w, 1 - g]] for g, w in zip(decays, speeds, strict=True)]
    weights = rotation(220) @ scipy.linalg.block_diag(*planes) @ rotation(220).T
    values = jn.spectrum(jn.linear_network(weights), np.zeros(220), k=2)
    np.testing.assert_allclose(values, -0.1 + np.array([1j, -1j]) * speeds[0], atol=2e-5)


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, np.asarray])
def test_a_large_bank_of_oscillators_has_a_gain(large, form):
    random = np.random.default_rng(4)
    decays, speeds = random.uniform(0.8, 1, 25), random.uniform(1, 60, 25)
    planes = [[[-g, -3 * w], [w / 3, -g]] for g, w in zip(decays, speeds, strict=True)]
    net = jn.linear_network(form(scipy.linalg.block_diag(*planes) + np.eye(50)))
    # A plane's gain peaks at 3 after a quarter turn, less what has decayed by then.
    expected = 3 * np.exp(-decays * np.pi / (2 * speeds)).max()
    assert jn.transient_gain(net).peak == pytest.approx(expected, rel=0.01)
    found = jn.modes(net, k=2)
    np.testing.assert_allclose(found.time_constants, 1 / decays.min(), rtol=1e-5)
    np.testing.assert_allclose(abs(found.project(2 * found.patterns[0].real)), 1, atol=1e-5)


@pytest.mark.slow
def test_a_search_that_cannot_be_replaced_is_refused(large, monkeypatch):
    monkeypatch.setattr(leading, "LARGEST_DECOMPOSED", 50)
    net = jn.RateNetwork(2 * np.eye(80, k=-1), jnp.tanh)
    with pytest.raises(jn.SolveError, match="limited to 50"):
        jn.spectrum(net, np.zeros(80), k=1)


def test_the_radius_of_a_crowded_rim(large, dtype):
    weights = np.random.default_rng(0).uniform(0.5, 2, 300) * np.resize([1, -1, 1], 300)
    expected = np.exp(np.log(np.abs(weights)).mean())
    assert jn.spectral_radius(cycle(weights)) == pytest.approx(expected, rel=1e-6)
    assert jn.spectral_radius(cycle(weights).toarray()) == pytest.approx(expected, rel=1e-5)
    shift = cycle(np.ones(3000))
    assert jn.spectral_radius(0.7 * shift + 0.2 * shift @ shift) == pytest.approx(0.9, rel=1e-4)


def test_under_jit_a_long_chain_keeps_its_eigenvalues(dtype):
    def rightmost(feedback):
        weights = 4 * jnp.eye(60, k=-1) + feedback * jnp.eye(60, k=1)
        return jn.spectrum(jn.linear_network(weights), jnp.zeros(60), k=1)[0]

    exact = 2 * np.sqrt(4 * 0.01) * np.cos(np.pi / 61) - 1
    assert complex(jax.jit(rightmost)(0.01)) == pytest.approx(
        exact, abs=100 * float(np.finfo(dtype).eps)
    )


def test_under_jit_large_structured_weights_get_a_checked_verdict():
    size = 2048
    shift = np.eye(size)[1]

    @jax.jit
    def settled(kernel):
        return jn.steady_state(jn.linear_network(jn.Circulant(kernel)), jnp.ones(size))

    # Strong rotations, which would hide a slow mode from a short search.
    rotating = 5 * (shift - np.roll(shift, -2))
    np.testing.assert_allclose(settled(rotating / 10 + 0.5 / size), 2, rtol=1e-4)
    for kernel in rotating + 1.05 / size, np.full(size, 1.05 / size):
        with pytest.raises(Exception, match=r"is not stable|could not tell"):
            settled(kernel)
