import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxnet as jn
from jaxnet.analysis.linear import response

W = np.array([[0.2, -2, 0], [1.5, 0.4, 0.3], [3, 0, -0.5]])
TAU, START, PATTERN = np.array([0.5, 1, 2]), np.array([1, -1, 0.5]), np.array([0.5, 1, 0])
A = (W - np.eye(3)) / TAU[:, None]
TIMES = np.array([0, 4.3, 0.7, 2, 1.5])


def tolerance(dtype):
    return 1e-5 if dtype is np.float32 else 1e-11


def flow(state, input, time, matrix=A):
    augmented = np.block([[matrix, (input / TAU)[:, None]], [np.zeros((1, 4))]])
    return (scipy.linalg.expm(augmented * time) @ np.append(state, 1))[:3]


def pulsed(time, matrix=A):
    """The solution with a constant input of 0.1, and PATTERN from time 1 to 2."""
    state = START
    for begin, end, input in ((0, 1, 0 * PATTERN), (1, 2, PATTERN), (2, np.inf, 0 * PATTERN)):
        state = flow(state, input + 0.1, np.clip(time, begin, end) - begin, matrix)
    return state


def inputs():
    return jn.Pulse(PATTERN, start=1, stop=2) + 0.1


def test_singular_and_defective(dtype):
    net = jn.linear_network([[1, 2], [0, 1]])
    found = jn.exact_solution(net, [1, -1], 3, [0.5, 1])
    np.testing.assert_allclose(found, [5.5, 2], atol=tolerance(dtype))


def test_piecewise_input(dtype):
    net, expected = jn.linear_network(W, TAU), [pulsed(time) for time in TIMES]
    found = jn.exact_solution(net, START, TIMES, inputs())
    np.testing.assert_allclose(found, expected, atol=tolerance(dtype))


def test_batches_and_simulate_agree():
    net, times = jn.linear_network(W, TAU), np.sort(TIMES)
    sampled = jn.Sampled([0.5, 1, 3], np.random.default_rng(0).normal(size=(2, 3, 3)))
    exact = jn.exact_solution(net, START, times, sampled)
    assert exact.shape == (2, 5, 3)
    np.testing.assert_allclose(
        jn.simulate(net, START, 4.3, sampled, times=times).states, exact, atol=2e-4
    )


def test_long_times_and_tiny_values_keep_their_digits():
    net = jn.linear_network(jn.Diagonal([1, 1 - 2**-20, -1000]))
    found = jn.exact_solution(net, np.ones(3), 2.0**20, [2**-20, 0, 1001])
    np.testing.assert_allclose(found, [2, np.exp(-1), 1], rtol=1e-5)
    found = jn.impulse_response(jn.feedforward_chain(3, 1.5), [1, 0, 0], 10 * TIMES)
    np.testing.assert_allclose(found, jn.theory.chain_response(3, 1.5, 10 * TIMES), rtol=2e-5)


def test_balanced_pair_against_theory():
    times = np.array([0.6, 0.60291, 0.606])
    for inhibition in (1.0, 0.9, 1.1):
        found = jn.impulse_response(jn.balanced_pair(4, inhibition), [1, 0], times)
        np.testing.assert_allclose(found, jn.theory.balanced_response(4, inhibition, times), 2e-6)
    assert found[:, 0].argmax() == 1
    assert found[1, 0] == pytest.approx(1.719833, abs=2e-6)


@pytest.mark.parametrize("large", [False, True])
def test_gradients(float64, monkeypatch, large):
    monkeypatch.setattr(response, "DENSE_SIZE", 1 if large else 10)
    if large:
        monkeypatch.setattr(jn.Sparse, "_matrix", None)

    def final(scale):
        net = jn.linear_network(jn.Sparse(W) * scale, TAU)
        return jn.exact_solution(net, START, TIMES, inputs())[1].sum()

    def expected(scale):
        return pulsed(TIMES[1], (scale * W - np.eye(3)) / TAU[:, None]).sum()

    value, slope = jax.value_and_grad(final)(1.0)
    assert value == pytest.approx(expected(1), rel=1e-10)
    assert slope == pytest.approx((expected(1 + 1e-6) - expected(1 - 1e-6)) / 2e-6, rel=1e-6)
    if large:
        found = jax.jit(jn.steady_state)(jn.linear_network(jn.Sparse(W), TAU), PATTERN)
        np.testing.assert_allclose(found, np.linalg.solve(np.eye(3) - W, PATTERN))


def test_the_derivative_in_time_is_the_vector_field():
    net = jn.linear_network(W, TAU)
    state, slope = jax.jvp(lambda t: jn.exact_solution(net, START, t, PATTERN), (2.0,), (1.0,))
    np.testing.assert_allclose(slope, net.vector_field(state, PATTERN), atol=1e-5)


def test_steady_state_and_frequency_response():
    net, frequencies = jn.linear_network(W, TAU), np.array([0, 0.5, 3])
    expected = [np.linalg.solve(1j * f * np.eye(3) - A, PATTERN / TAU) for f in frequencies]
    np.testing.assert_allclose(jn.steady_state(net, PATTERN), expected[0].real, 1e-5)
    for respond in (jn.frequency_response, jax.jit(jn.frequency_response)):
        found = respond(net, np.stack([PATTERN, -PATTERN]), frequencies)
        np.testing.assert_allclose(found, [expected, -np.array(expected)], 1e-5)
    slope = jax.grad(lambda w: jn.steady_state(jn.feedforward_chain(3, w), jnp.eye(3)[0])[2])(2.0)
    assert slope == pytest.approx(4)


def test_an_integrator_has_no_steady_state():
    net = jn.linear_network([[1.0]])
    np.testing.assert_allclose(jn.frequency_response(net, [1], [2]), [[1 / 2j]])
    with pytest.raises(jn.SolveError, match="never decays"):
        jn.frequency_response(net, [1], [0])
    with pytest.raises(jn.SolveError, match="marginal"):
        jn.steady_state(net, [1])


def test_refusals():
    with pytest.raises(jn.InputError, match="linear_network"):
        jn.exact_solution(jn.RateNetwork(W), START, 1.0)
    with pytest.raises(jn.InputError, match="function of time"):
        jn.exact_solution(jn.linear_network(W), START, 1.0, jnp.sin)
    with pytest.raises(jn.SolveError, match="range of floats"):
        jn.exact_solution(jn.linear_network([[9, 2], [0, 1]]), [1, -1], 300, [0.5, 1])
