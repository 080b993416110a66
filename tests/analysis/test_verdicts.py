import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxnet as jn


class Flow(eqx.Module):
    velocity: object = eqx.field(static=True)

    def vector_field(self, state, input=0.0):
        return self.velocity(state)


@pytest.mark.parametrize("size", [24, 90])
def test_a_strong_chain_is_stable(dtype, size):
    net = jn.RateNetwork(3 * np.eye(size, k=-1) + 0.25 * np.eye(size), jnp.tanh)
    points = jn.fixed_points(net, np.zeros(size))
    assert points.stability.tolist() == ["stable"]
    np.testing.assert_allclose(points.growth_rate, -0.75)


@pytest.mark.parametrize("size", [2, 70])
@pytest.mark.parametrize(("own", "word"), [(0.5, "stable"), (0.75, "marginal"), (1, "unstable")])
def test_a_slow_variable_is_judged_by_its_own_rate(dtype, size, own, word):
    # The last neuron hears itself through the first, which adds 0.25 to its own weight.
    weights, tau = np.zeros((size, size)), np.r_[np.ones(size - 1), 3e6]
    weights[0, -1], weights[-1, 0], weights[-1, -1] = 0.5, 0.5, own
    net, rest = jn.RateNetwork(weights, jnp.tanh, tau=tau), np.zeros(size)
    points = jn.fixed_points(net, rest)
    assert (points.stability[0], jn.modes(net, rest).stability) == (word, word)
    np.testing.assert_allclose(points.growth_rate, (own - 0.75) / 3e6, atol=1e-11)


def test_slow_flow_is_not_rest(dtype):
    guesses = np.column_stack([np.ones(9), np.linspace(0.5, 5.5, 9)])
    waves = Flow(lambda x: jnp.stack([1 - x[0], 1e-7 * jnp.sin(x[1])]))
    points = jn.fixed_points(waves, guesses)
    turns = np.asarray(points.states[:, 1]) / np.pi
    np.testing.assert_allclose(turns, turns.round(), atol=1e-5)
    assert len(set(turns.round())) == len(turns) >= 3
    assert points.stability.tolist() == ["stable" if k % 2 else "unstable" for k in turns.round()]

    creeping = Flow(lambda x: jnp.stack([1 - x[0], 1e-7 * (1.5 + jnp.sin(x[1]))]))
    assert not len(jn.fixed_points(creeping, guesses, throw=False).stability)


def test_a_faintly_perturbed_ring_has_the_points_that_theory_gives():
    ring, errors = jn.ring(96), 0.002 / 96 * np.random.default_rng(3).normal(size=(96, 96))
    points = jn.fixed_points(ring.perturbed(weights=errors), jn.bump(ring, np.linspace(-3, 3, 60)))
    expected = jn.resting_points(jn.slow_manifold(ring), weights=1000 * errors)
    angles = np.asarray(jn.decode_angle(points.states))
    assert len(angles) == len(expected.stable) + len(expected.unstable)
    for word in "stable", "unstable":
        found = np.sort(angles[points.stability == word])
        np.testing.assert_allclose(found, getattr(expected, word), atol=0.02)


def test_rounding_its_weights_does_not_break_a_line():
    mode = np.array([2, -1, 3]) / 14**0.5
    guesses = np.outer([-2, 0.7, 1, 5], mode)
    points = jn.fixed_points(jn.linear_network(np.outer(mode, mode)), guesses + np.r_[0.1, 0.2, 0])
    assert points.stability.tolist() == 4 * ["marginal"]
    np.testing.assert_allclose(points.states, guesses, atol=1e-3)


def test_points_that_differ_only_in_a_small_variable_stay_apart(dtype):
    net = Flow(lambda x: jnp.stack([3e3 - x[0], x[1] - 1e6 * x[1] ** 3]))
    points = jn.fixed_points(net, [[3e3, -9e-4], [2e3, 1e-4], [3e3, 2e-3], [1e3, 1.5e-3]])
    np.testing.assert_allclose(points.states[:, 1], [-1e-3, 0, 1e-3], atol=1e-9)
    assert points.stability.tolist() == ["stable", "unstable", "stable"]


def test_a_degenerate_point_is_one_point(dtype):
    points = jn.fixed_points(jn.RateNetwork([[1.0]], jnp.tanh), [[-1.0], [0.5], [2.0]])
    assert points.stability.tolist() == ["marginal"]


def test_saddles_are_found_as_often_as_by_newton_or_scipy(dtype):
    counts = np.zeros(2, int)
    for seed in range(20, 26):
        random = np.random.default_rng(seed)
        weights = np.asarray(np.eye(6) * 1.5 + random.normal(size=(6, 6)), dtype)
        guesses = random.uniform(-1, 1, (16, 6))

        def field(x, weights=weights):
            rates = np.tanh(weights @ x)
            return rates - x, (1 - rates**2)[:, None] * weights - np.eye(6)

        def newton(x):
            for _ in range(15):
                x = x - np.linalg.solve(*field(x)[::-1])
            return x

        points = jn.fixed_points(jn.RateNetwork(weights, jnp.tanh), guesses, throw=False)
        states = np.asarray(points.states, float)
        for root in map(newton, guesses):
            assert np.abs(field(root)[0]).max() > 1e-9 or abs(states - root).max(1).min() < 1e-5
        growth = [np.linalg.eigvals(field(state)[1]).real.max() for state in states]
        np.testing.assert_allclose(points.growth_rate, growth, atol=1e-4)
        roots = [scipy.optimize.root(field, guess, jac=True) for guess in guesses]
        roots = {tuple(root.x.round(4)) for root in roots if np.abs(root.fun).max() < 1e-8}
        counts += len(states), len(roots)
    assert counts[0] >= counts[1] > 20


def test_a_weak_saddle_among_fast_modes_is_found_from_nearby(dtype):
    net = Flow(lambda x: jnp.stack([x[1] - 200 * x[0], x[1] - x[1] ** 3]))
    points = jn.fixed_points(net, [[0.5, 0.3], [0.5, -0.2]])
    np.testing.assert_allclose(points.states[points.reached], 0, atol=1e-6)


@pytest.mark.slow
def test_a_pinned_ring_is_no_continuum_under_jit(float64):
    manifold = jax.jit(jn.slow_manifold)(jn.cosine_ring(14, -9, 4.5))
    assert np.abs(manifold.flow).max() > 1e-4 and not manifold.is_continuum


@pytest.mark.slow
def test_a_pinned_torus_is_no_continuum(float64):
    a, b = np.meshgrid(*[2 * np.pi * np.arange(6) / 6] * 2, indexing="ij")
    weights = jn.Circulant((-9 + 4.5 * (np.cos(a) + np.cos(b))) / 36).as_matrix()
    net = jn.RateNetwork(weights, jax.nn.relu, 1.0, positions=np.stack([a.ravel(), b.ravel()]))
    manifold = jn.slow_manifold(net)
    assert not manifold.is_continuum and manifold.speed > 0.5 * np.abs(manifold.flow).max()


def test_a_comparison_draws_predictions_only_where_they_were_made():
    from jaxnet.analysis.manifolds.measured import Comparison

    places = np.array([-2.0, 0.5, 3.0])
    both = Comparison("drift", 1, places, np.sin(places), np.cos(places), 0 * places, 0.0)
    (line,) = (x for x in jn.plot.comparison(both).lines if x.get_label() == "predicted")
    assert line.get_linestyle() == "None"
    np.testing.assert_array_equal(line.get_ydata(), np.cos(places))
