import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxnet as jn

ANGLES = np.linspace(-3.1, 3.1, 32)
GRID = 2 * np.pi * np.arange(128) / 128


def test_the_smooth_bump_has_its_reference_values_at_every_angle(dtype):
    net = jn.ring(128)
    states = jn.bump(net, ANGLES)
    rounding = 100 * np.finfo(dtype).eps
    assert states.dtype == dtype
    np.testing.assert_allclose(states.mean(axis=1), 0.231863, atol=1e-6)
    np.testing.assert_allclose(states.max(), 0.975401, atol=1e-5)
    np.testing.assert_allclose(jn.decode_angle(states), ANGLES, atol=rounding)
    np.testing.assert_allclose(net.vector_field(states), 0, atol=rounding)


def test_the_ring_holds_any_angle_for_a_thousand_time_constants():
    net = jn.ring(128)
    final = jn.simulate(net, jn.bump(net, ANGLES), 1000).final
    np.testing.assert_allclose(jn.decode_angle(final), ANGLES, atol=1e-4)


@given(seed=st.integers(0, 1000), shift=st.integers(1, 127))
def test_rotating_a_start_rotates_its_result(seed, shift):
    net, starts = jn.ring(128), np.random.default_rng(seed).uniform(size=(32, 128))
    plain, rolled = (jn.simulate(net, np.roll(starts, s, 1), 5).final for s in (0, shift))
    np.testing.assert_allclose(rolled, np.roll(plain, shift, 1), atol=2e-5)


def test_the_threshold_linear_ring_follows_its_closed_form():
    theory = jn.theory.cosine_bump(-10, 6)
    np.testing.assert_allclose(theory[:2], [1.302663, 0.586207], atol=1e-6)
    np.testing.assert_allclose(theory.critical_j0, -1.344277, atol=1e-6)
    np.testing.assert_allclose(theory.eigenvalues, [-0.8180, -3.8406], atol=1e-4)
    states = jn.bump(jn.cosine_ring(128, -10, 6), ANGLES)
    np.testing.assert_allclose(states, theory.profile(GRID - ANGLES[:, None]), atol=1e-3)


def test_the_truncated_gaussian_ring_follows_its_closed_form_at_every_angle():
    net, theory = jn.gaussian_ring(128), jn.theory.gaussian_bump(128)
    states = jn.bump(net, ANGLES)
    np.testing.assert_allclose(states, theory.profile(GRID - ANGLES[:, None]), atol=3e-5)
    np.testing.assert_allclose(net.vector_field(states), 0, atol=2e-6)
    leading = np.sort(theory.eigenvalues)[::-1][:5]
    np.testing.assert_allclose(jn.spectrum(net, states[0], k=5), leading, atol=1e-3)


@pytest.mark.parametrize(("j0", "j1"), [(-2, 1), (0.5, 4)])
def test_a_ring_without_a_bump_says_so(j0, j1):
    with pytest.raises(jn.SolveError, match="holds no bump"):
        jn.bump(jn.cosine_ring(128, j0, j1), ANGLES)
    with pytest.raises(jn.InputError, match=str(jn.theory.cosine_phase(j0, j1))):
        jn.theory.cosine_bump(j0, j1)


def test_a_travelling_bump_is_caught_as_it_passes():
    net = jn.ring(128)
    states = jn.bump(net.perturbed(weights=-0.5 * net.weights.slopes()[0]), ANGLES)
    numbers = np.arange(65)
    lagged = np.fft.irfft(np.fft.rfft(states) * (1 - 0.5j * numbers))
    still = jn.bump(net, ANGLES + np.arctan(0.5))
    np.testing.assert_allclose(lagged, still, atol=1e-4)


def test_each_map_holds_its_own_bumps():
    net = jn.multi_ring(jax.random.key(0), 256, 2)
    positions = np.asarray(net.positions)
    apart = positions[:, :, None] - positions[:, None]
    expected = (-20 + np.sum(15 * (np.exp(3 * np.cos(apart)) / np.i0(3) - 1), axis=0)) / 256
    np.testing.assert_allclose(net.weights.as_matrix(), expected, atol=1e-6)
    state = jn.bump(net, 1.0, map=1)
    other, own = jn.order_parameter(state, net.positions)
    assert own > 0.7 > 0.4 > other
    np.testing.assert_allclose(jn.decode_angle(state, net.positions)[1], 1.0, atol=1e-5)


def test_decoding_is_the_angle_of_the_population_vector():
    random = np.random.default_rng(0)
    states, positions = random.uniform(size=(2, 3, 7)), random.uniform(0, 6, size=(4, 7))
    vectors = states @ np.exp(1j * positions.T)
    np.testing.assert_allclose(jn.decode_angle(states, positions), np.angle(vectors), atol=1e-5)
    expected = np.abs(vectors) / states.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(jn.order_parameter(states, positions), expected, atol=1e-6)


def test_the_default_small_ring_is_optimal():
    np.testing.assert_allclose(jn.theory.optimal_excitations(6), [12, 4, 2.4])
    for n in (4, 7, 16):
        optimal = jn.theory.optimal_excitations(n)[n // 2 - 2]
        np.testing.assert_allclose(n * jn.small_ring(n).weights.cosines[1], optimal, rtol=1e-6)


def test_a_saccade_moves_the_eye_and_mistuning_sets_the_time_constant():
    net = jn.integrator()
    run = jn.simulate(net, net.tuning_curves(0.3), 0.2, jn.saccades(net, [0.1], [0.2]))
    np.testing.assert_allclose(net.eye_position(run.final), 0.5, atol=1e-3)
    for mistuning in (-0.01, 0.01):
        net = jn.integrator(mistuning=mistuning)
        run = jn.simulate(net, net.tuning_curves(0.5), 5.0, jn.saccades(net, [0.1], [0.0]))
        measured = 5 / abs(np.log(net.eye_position(run.final) / 0.5))
        np.testing.assert_allclose(measured, jn.theory.integrator_time_constant(mistuning), 0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.bump(jn.ring(8), np.nan), "finite"),
        (lambda: jn.bump(jn.torus(4), 0.0), r"\(\.\.\., 2\)"),
        (lambda: jn.bump(jn.ring(8), 0.0, map=1), "number of maps"),
        (lambda: jn.bump(np.eye(3), 0.0), "RateNetwork"),
        (lambda: jn.decode_angle(jnp.ones(5), np.ones(4)), "one value per neuron"),
        (lambda: jn.single_map(jn.ring(8), 0), "number of maps"),
        (lambda: jn.saccades(jn.integrator(), [0, 0.01], [1, 1]), "must increase"),
        (lambda: jn.theory.gaussian_bump(256, inhibition=66), "65.0175"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()


def test_too_many_bumps_are_refused_at_once():
    with pytest.raises(jn.TooLargeError, match="fewer angles"):
        jn.bump(jn.ring(2**16), np.zeros(10**7))
