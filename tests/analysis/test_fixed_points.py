import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxnet as jn

ANGLES = np.linspace(-3.1, 3.1, 32)


class Exchange(eqx.Module):
    """Two pools that trade without loss: `x + weight * y` is conserved."""

    weight: jax.Array

    def vector_field(self, state, input):
        flux = jnp.tanh(state["x"]) - state["y"]
        return {"x": -self.weight * flux, "y": flux}


def test_every_bump_of_a_ring_is_marginal(dtype):
    net = jn.ring(128)
    guesses = jn.bump(net, ANGLES) + np.random.default_rng(0).normal(0, 0.02, (32, 128))
    points = jn.fixed_points(net, guesses)
    assert points.stability.tolist() == 32 * ["marginal"]
    assert points.residual.max() < 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(jn.decode_angle(points.states), ANGLES, atol=0.03)


def test_a_barely_perturbed_ring_gives_all_its_points():
    ring = jn.ring(128)
    net = ring.perturbed(weights=0.1 / 128 * np.random.default_rng(1).normal(size=(128, 128)))
    points = jn.fixed_points(net, jn.bump(ring, ANGLES))
    in_order = points.stability[np.argsort(jn.decode_angle(points.states))]
    assert len(in_order) == 8 and set(in_order[::2]) ^ set(in_order[1::2]) == {"stable", "unstable"}


def test_a_neuron_exactly_at_threshold_does_not_decide_stability():
    net = jn.cosine_ring(128)
    points = jn.fixed_points(net, jn.bump(net, 2 * np.pi * np.arange(32) / 32))
    assert points.stability.tolist() == 32 * ["marginal"]


def test_duplicates_merge_and_lost_guesses_are_reported():
    guesses = [[-3.0], [0.1], [1.0], [2.0]]
    points = jn.fixed_points(jn.RateNetwork([[2.0]], gain=jnp.tanh), guesses)
    np.testing.assert_allclose(points.states[:, 0], [-0.957504, 0, 0.957504], atol=1e-6)
    assert points.stability.tolist() == ["stable", "unstable", "stable"]
    assert points.reached.tolist() == [0, 1, 2, 2]
    assert jn.plot.fixed_points(points).get_legend_handles_labels()[1] == ["stable", "unstable"]

    restless = jn.RateNetwork([[1.0]], gain=jax.nn.identity, bias=1.0)
    with pytest.raises(jn.SolveError, match="4 of 4 guesses"):
        jn.fixed_points(restless, guesses)
    assert jn.fixed_points(restless, guesses, throw=False).reached.tolist() == 4 * [-1]


def test_leading_eigenvalues_keep_their_repeats():
    from scipy.special import iv

    net, uniform = jn.ring(1000), 0.140540
    expected = uniform * (1 - uniform) * 15 * iv([1, 1, 2, 2, 3], 3) / iv(0, 3) - 1
    np.testing.assert_allclose(jn.spectrum(net, np.full(1000, uniform), k=5), expected, atol=1e-4)


def test_the_whole_spectrum_is_in_order():
    net = jn.ring(128)
    values = jn.spectrum(net, jn.bump(net, ANGLES)[0])
    np.testing.assert_allclose(
        values[np.r_[:3, -1]], [0, -0.765221, -0.903108, -1.323305], atol=1e-5
    )


@pytest.mark.slow
def test_null_vectors_of_a_torus_match_the_dense_ones_and_need_k():
    net = jn.torus(20)
    state = jn.bump(net, [0.3, 1.0])
    right, left = map(np.asarray, jn.null_vectors(net, state, k=2))
    rates = np.asarray(net.firing_rates(state))
    jacobian = (rates * (1 - rates))[:, None] * np.asarray(net.weights.as_matrix()) - np.eye(400)
    values, lefts, rights = scipy.linalg.eig(jacobian, left=True)
    slow = np.argsort(-values.real)[:2]
    assert scipy.linalg.subspace_angles(right.T, rights[:, slow].real).max() < 1e-4
    assert scipy.linalg.subspace_angles(left.T, lefts[:, slow].real).max() < 1e-4
    np.testing.assert_allclose(left @ right.T, np.eye(2), atol=1e-5)
    moved = jn.decode_angle(state + 0.01 * right[1], net.positions) - np.array([0.3, 1.0])
    assert moved[1] > 100 * abs(moved[0])
    with pytest.raises(jn.SolveError, match="not a fixed point"):
        jn.null_vectors(net, state / 2, k=2)
    with pytest.raises(jn.SolveError, match="no isolated slow mode"):
        jn.null_vectors(net.perturbed(weights=-net.weights), np.full(400, 0.7310586), k=2)


def test_null_vectors_of_a_pytree_state_have_exact_gradients(float64):
    state = {"x": jnp.array([0.5]), "y": jnp.tanh(jnp.array([0.5]))}
    slope = 1 / np.cosh(0.5) ** 2

    def left_y(weight):
        return jn.null_vectors(Exchange(weight), state)[1]["y"][0]

    value, gradient = jax.value_and_grad(left_y)(jnp.array(3.0))
    length = np.hypot(1, slope)
    np.testing.assert_allclose(value, 3 * length / (1 + 3 * slope), rtol=1e-12)
    np.testing.assert_allclose(gradient, length / (1 + 3 * slope) ** 2, rtol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.fixed_points(jn.ring(8), np.zeros((2, 7))), "`guesses` must have shape"),
        (lambda: jn.fixed_points(jn.ring(8), np.zeros((0, 8))), "empty"),
        (lambda: jn.spectrum(jn.ring(8), np.zeros(8), k=9), "at most"),
        (lambda: jn.null_vectors(jn.ring(8), np.zeros(8), k=0), "at least 1"),
        (lambda: jn.spectrum(np.eye(2), np.zeros(2)), "vector_field"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()


def test_a_whole_spectrum_that_cannot_fit_is_refused():
    with pytest.raises(jn.TooLargeError, match="`k`"):
        jn.spectrum(jn.ring(2**19), np.zeros(2**19))


def test_null_vectors_of_two_linear_neurons():
    right, left = jn.null_vectors(jn.linear_network([[1.0, 0.0], [1.0, 0.2]]), np.zeros(2))
    np.testing.assert_allclose(right, np.array([0.8, 1]) / np.hypot(0.8, 1), atol=1e-6)
    np.testing.assert_allclose(left, [np.hypot(0.8, 1) / 0.8, 0], atol=1e-6)
