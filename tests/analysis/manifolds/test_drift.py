import json

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import jaxnet as jn
from jaxnet.cli.main import main

GRID = 2 * np.pi * np.arange(128) / 128
ANGLES = GRID[::4]
SKEW = (np.cos(2 * GRID[:, None] - GRID) + np.sin(GRID[:, None] + 2 * GRID + 1)) / 128
NOISE = np.random.default_rng(0).normal(size=(128, 128)) / 128
STARTS = np.random.default_rng(1).uniform(size=(16, 128))


@pytest.fixture(scope="module")
def ring():
    yield jn.slow_manifold(jn.ring(128))
    plt.close("all")


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def shuffled(extra):
    """The smooth ring plus `extra`, as a bare matrix with its neurons in no order."""
    order = np.random.default_rng(2).permutation(128)
    weights = np.asarray(jn.ring(128).weights.as_matrix()) + extra
    return jn.RateNetwork(weights[order][:, order], bias=1.0), GRID[order]


def test_the_smooth_ring_is_a_continuum_with_its_reference_responses(ring):
    assert ring.closed and ring.is_continuum and not len(ring.stable)
    np.testing.assert_allclose(ring.gap, 0.765221, atol=1e-4)
    np.testing.assert_allclose(ring.decode(ring.states), ring.coordinates, atol=1e-5)
    np.testing.assert_allclose(jn.drift(ring, 1.0, weights=SKEW), -0.02852723, rtol=1e-5)
    pull = jn.drift(ring, ANGLES, bias=np.cos(GRID))
    np.testing.assert_allclose(pull, -0.086970 * np.sin(ANGLES), atol=1e-6)


def test_drift_has_the_gradient_of_its_formula(ring):
    gradient = jax.jit(jax.grad(lambda weights, m: jn.drift(m, 1.0, weights)))(SKEW, ring)
    frame = ring.frame(1.0)
    slope = frame.states * (1 - frame.states)
    np.testing.assert_allclose(gradient, jnp.outer(slope * frame.left, frame.states), atol=1e-7)
    np.testing.assert_allclose(jnp.linalg.norm(gradient), 0.11939, rtol=1e-4)


def test_asymmetric_weights_need_the_true_left_vector(float64):
    manifold = jn.slow_manifold(jn.ei_ring(128))
    into_e, into_i = np.r_[np.sin(GRID), 0 * GRID], np.r_[0 * GRID, np.sin(GRID)]
    np.testing.assert_allclose(jn.drift(manifold, 0.0, bias=into_e), 0.110370, atol=1e-6)
    np.testing.assert_allclose(jn.drift(manifold, 0.0, bias=into_i), -0.051238, atol=1e-6)


@pytest.mark.slow
def test_rounding_does_not_decide_the_drift_where_neurons_sit_on_the_kink():
    manifold = jn.slow_manifold(jn.cosine_ring(128))
    on, past = (jn.drift(manifold, ANGLES + shift, bias=np.cos(GRID)) for shift in (0, 1e-3))
    np.testing.assert_allclose(on, past, atol=2e-3)
    np.testing.assert_allclose(on, -np.sin(ANGLES) / jn.theory.cosine_bump().amplitude, atol=0.02)


def test_the_error_of_the_drift_is_of_second_order(ring):
    for size, speed, error in [(0.2, 3.83e-3, 2.52e-5), (0.1, 1.93e-3, 6.34e-6)]:
        both = jn.measure_drift(ring, ANGLES, size * SKEW, settle=24, duration=2)
        np.testing.assert_allclose(rms(both.measured), speed, rtol=0.01)
        np.testing.assert_allclose(rms(both.measured - both.predicted), error, rtol=0.05)
        assert both.error.max() < both.floor < error
    assert jn.plot.comparison(both).get_ylabel() == "drift"


def test_the_offset_matches_simulation(ring):
    both = jn.measure_offset(ring, ANGLES, 0.1 * SKEW)
    np.testing.assert_allclose(rms(both.measured), 7.56e-4, rtol=0.01)
    np.testing.assert_allclose(rms(both.measured - both.predicted), 1.16e-5, rtol=0.05)


def test_diffusion_matches_its_reference_values_and_simulation(ring):
    np.testing.assert_allclose(jn.diffusion(ring, 0.0, jn.Poisson(50)), 1.056e-4, rtol=1e-3)
    both = jn.measure_diffusion(ring, 0.0, 0.02, jax.random.key(0), trials=200)
    np.testing.assert_allclose(both.predicted, 5.80e-6, rtol=1e-3)
    assert abs(both.measured - both.predicted) < 3 * both.error < 0.25 * both.predicted


def test_the_laws_have_their_reference_constants():
    theory = jn.theory
    np.testing.assert_allclose(theory.frozen_noise_drift(128, 2), 0.11939 / 64, rtol=1e-4)
    np.testing.assert_allclose(theory.frozen_noise_wells(), 4.073, atol=1e-3)
    np.testing.assert_allclose(
        theory.crosstalk_drift([1024, 4096], [4, 8]), [6.66e-3, 2.54e-3], 3e-3
    )
    np.testing.assert_allclose(theory.crosstalk_drift(1, 2, amplified=False), 2.04, atol=5e-3)
    np.testing.assert_allclose(theory.ring_diffusion(128, 0.02, rate=50), 1.114e-4, rtol=1e-3)


def test_a_shuffled_noisy_ring_is_traced_from_random_starts(ring):
    net, positions = shuffled(2 * NOISE)
    manifold = jn.slow_manifold(net, STARTS)
    assert manifold.closed and not manifold.is_continuum
    np.testing.assert_allclose(manifold.decode(manifold.states), manifold.coordinates, atol=1e-4)
    for name in ("stable", "unstable"):
        states = manifold.at(getattr(manifold, name))
        assert np.abs(net.vector_field(states)).max() < 5e-5
        angles = np.sort(np.angle(np.asarray(states) @ np.exp(1j * positions)))
        first_order = getattr(jn.resting_points(ring, 2 * NOISE), name)
        np.testing.assert_allclose(angles, first_order, atol=0.03)
    assert "stable" in jn.plot.flow(manifold).get_legend_handles_labels()[1]


@pytest.mark.parametrize("speed", [0.0, 0.1, 0.5])
def test_a_travelling_bump_is_a_ring_without_resting_points(speed):
    slope = np.asarray(jn.ring(128).weights.slopes()[0].as_matrix())
    manifold = jn.slow_manifold(shuffled(-speed * slope)[0], STARTS)
    assert manifold.closed and not len(manifold.stable) and manifold.is_continuum == (speed == 0)
    np.testing.assert_allclose(np.abs(manifold.flow), speed, atol=1e-6, rtol=1e-3)
    np.testing.assert_allclose(manifold.gap, 0.77, rtol=0.15)


def test_point_attractors_are_no_manifold():
    with pytest.raises(jn.SolveError, match="no slow manifold: of 16 starts, 16 came to rest"):
        jn.slow_manifold(shuffled(40 * NOISE)[0], STARTS)


def test_the_integrator_is_a_line_in_eye_position():
    net = jn.integrator()
    line = jn.slow_manifold(net)
    assert not line.closed and (len(line.stable), len(line.unstable)) == (5, 4)
    np.testing.assert_allclose(line.coordinates[np.r_[0, -1]], [-1.55, 1.62], atol=0.05)
    positions = np.linspace(-1, 1, 128)
    exact = net.eye_position(net.vector_field(net.tuning_curves(positions)))
    np.testing.assert_allclose(jn.drift(line, positions), exact, atol=2e-5)
    np.testing.assert_allclose(line.frame(0.5).left, net.decoder, atol=1e-4)
    with pytest.raises(jn.SolveError, match="beyond the ends"):
        line.at(np.full(128, 3.0))


@pytest.mark.slow
def test_the_command_puts_theory_beside_simulation(tmp_path, capsys):
    assert main(["drift", "--size", "128", "--samples", "6", "--json", "--out", str(tmp_path)]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["measured_speed"] == pytest.approx(row["predicted_speed"], rel=0.02)
    assert abs(row["measured_speed"] - row["theory_speed"]) < 4 * row["speed_error"]
    assert row["ended_as_predicted"] > 0.8
    assert xr.load_dataset(tmp_path / "drift.nc")["measured"].shape == (1, 6, 32)
    assert (tmp_path / "drift.png").stat().st_size > 5000
    assert main(["drift", "--maps", "3"]) == 1
    assert "--network maps" in capsys.readouterr().err


def test_a_bump_is_drawn_and_animated_in_the_order_of_its_neurons(ring, tmp_path):
    run = jn.simulate(ring.net, ring.at(ANGLES), 1.0)
    mesh = jn.plot.bump(run, trial=8).collections[0]
    assert mesh.get_array()[:, 0].argmax() in (95, 96)  # a quarter turn up from the middle
    short = jax.tree.map(lambda part: part[:2] if part is run.times else part, run)
    jn.plot.animate_bump(short).save(tmp_path / "bump.gif", dpi=30)
    assert (tmp_path / "bump.gif").stat().st_size > 500


def test_bad_input_is_explained(ring):
    calls = {
        "needs `starts`": lambda: jn.slow_manifold(jn.Discrete(lambda input, state: state)),
        "must come from `slow_manifold": lambda: jn.drift(ring.net, 0.0),
        "the network's shape": lambda: jn.drift(ring, 0.0, weights=np.eye(3)),
        "`bias` must be a scalar": lambda: jn.drift(ring, 0.0, bias=np.ones(3)),
        "no stable point": lambda: jn.measure_resting_points(ring, 0.0),
        "at least 32": lambda: jn.drift_study(sizes=[8]),
    }
    for message, call in calls.items():
        with pytest.raises(jn.InputError, match=message):
            call()
