"""Manifolds of networks that come with no coordinates: trained, rectified, open or flat."""

import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnet as jn
from jaxnet.cli.main import main

TRAINED = Path(__file__).parents[1] / "trained"
RANDOM = np.random.default_rng(0)


def rectified(name):
    file = np.load(TRAINED / f"{name}.npz")
    return jn.RateNetwork(file["W"], jax.nn.relu, file["b"], readout=file["Wout"]), file["starts"]


def run_on(net, states, duration):
    """In NumPy, for a rectified network."""
    weights, bias, states = (np.asarray(x, float) for x in (net.weights.matrix, net.bias, states))
    for _ in range(round(duration / 0.2)):
        states = states + 0.2 * (np.maximum(states @ weights.T + bias, 0) - states)
    return states


def distances(states, others):
    others = np.asarray(others)
    nearest = np.linalg.norm(states[:, None] - others, axis=-1).min(axis=1)
    return nearest / np.sqrt(others.var(axis=0).sum())


@pytest.mark.parametrize("name", ["relu0", "relu1"])
@pytest.mark.parametrize("given", ["shuffled", "a quarter", "none"])
def test_a_rectified_ring_is_closed_through_its_kinks(name, given):
    net, cued = rectified(name)
    starts = {"shuffled": np.random.default_rng(1).permutation(cued), "a quarter": cued[:4]}
    manifold = jn.slow_manifold(net, starts.get(given))
    assert manifold.closed and manifold.invariance < 0.01 and not len(manifold.doubled)
    fresh = run_on(net, (cued + np.roll(cued, 1, axis=0)) / 2, 40)
    assert distances(fresh, manifold.states).max() < 0.02
    assert distances(run_on(net, fresh, 3000), manifold.at(manifold.stable)).max() < 0.03


def test_results_come_in_the_units_and_direction_of_the_coordinates():
    net, starts = rectified("relu0")

    def clockwise_degrees(state):
        return -jnp.degrees(jnp.arctan2(*net.output(state)[::-1])) % 360

    manifold = jn.slow_manifold(net, starts, clockwise_degrees)
    angles = np.arange(5.0, 360, 10)
    assert manifold.periods == (360,) and 0 <= manifold.stable.min() < manifold.stable.max() < 360
    assert_allclose(jax.vmap(clockwise_degrees)(manifold.at(angles + 720)), angles, atol=0.01)
    both = jn.measure_drift(manifold, angles, settle=0, duration=5)
    assert_allclose(both.measured, both.predicted, atol=0.05 * np.abs(both.predicted).max())

    holds = np.asarray(manifold.theory_holds(angles))
    assert 0.5 < holds.mean() < 1
    with pytest.warns(UserWarning, match=f"doesn't hold at {np.sum(~holds)} of these 36"):
        jn.diffusion(manifold, angles, 0.01)
    with pytest.raises(jn.InputError, match="goes once round"):
        jn.slow_manifold(net, starts, lambda state: net.output(state)[0])


def test_a_ring_with_a_stretch_that_has_no_gap_is_closed(dtype):
    net = jn.RateNetwork(np.loadtxt(TRAINED / "tanh_ring.csv", delimiter=","), jnp.tanh)
    manifold = jn.slow_manifold(net, RANDOM.normal(size=(12, 12)))
    points = jn.fixed_points(net, manifold.at(np.r_[manifold.stable, manifold.unstable]))
    assert manifold.closed and points.stability.tolist() == 2 * ["stable"] + 2 * ["unstable"]
    assert_allclose(points.states[:2], manifold.at(manifold.stable), atol=1e-3)


@pytest.mark.parametrize("strength", [3.0, 1.3])
def test_point_attractors_are_told_from_the_curve_that_joins_them(strength):
    corners = [[1.0, 1], [-1, 1], [-1, -1], [1, -1]]
    with pytest.raises(jn.SolveError, match="4 came to rest"):
        jn.slow_manifold(jn.RateNetwork(strength * np.eye(2), jnp.tanh), corners)


class Helix(eqx.Module):
    """States fall onto (cos z, sin z, z), and leave it quickly beyond |z| = 5. In milliseconds."""

    def vector_field(self, state, input=0.0):
        x, y, z = state / 1e-3
        rise = input + 0.01 * jnp.sin(z) - jnp.sign(z) * jax.nn.relu(jnp.abs(z) - 5) ** 2
        change = jnp.array(
            [jnp.cos(z) - x - rise * jnp.sin(z), jnp.sin(z) - y + rise * jnp.cos(z), rise]
        )
        return change * 1e-3 / 20


def test_an_open_curve_is_followed_far_beyond_its_starts_to_its_own_ends():
    starts = 1e-3 * RANDOM.normal(size=(12, 3))
    line = jn.slow_manifold(Helix(), starts, lambda state: state[2] / 1e-3, input=0.002)
    assert not (line.closed or line.is_cut_short)
    assert_allclose(line.coordinates[np.r_[0, -1]], [-5.15, 5.15], atol=0.1)
    heights = np.linspace(-4, 4, 9)
    assert_allclose(jn.drift(line, heights), (0.002 + 0.01 * np.sin(heights)) / 20, atol=1e-6)
    assert_allclose(jn.drift(line, 0.0, input=0.003), 0.005 / 20, rtol=1e-2)
    assert_allclose(line.stable, np.array([-np.pi, np.pi]) + np.arcsin(0.2), atol=1e-3)


def test_a_line_without_ends_is_said_to_be_cut_short():
    with pytest.warns(UserWarning, match="only part of a curve"):
        assert jn.slow_manifold(jn.linear_network([[1, 1], [0, 0]])).is_cut_short


class Cylinder(eqx.Module):
    """A radius of one attracts. The angle drifts with the height, and the height leaks."""

    def vector_field(self, state, input=0.0):
        x, y, z = state
        growth, turn = 1 - x**2 - y**2, 0.02 * z
        return jnp.array([growth * x - turn * y, growth * y + turn * x, -0.01 * z]) + input


def test_two_coordinates_find_a_surface():
    def place(state):
        return jnp.arctan2(state[1], state[0]), state[2]

    surface = jn.slow_manifold(Cylinder(), RANDOM.uniform(-1, 1, (40, 3)), place)
    assert surface.periods == (2 * np.pi, 0) and surface.gap == pytest.approx(2, rel=0.02)
    angle, height = places = np.array([[3.1, -2.0, 0.4], [0.5, -0.3, 0.1]])
    assert_allclose(surface.at(places.T).T, [np.cos(angle), np.sin(angle), height], atol=1e-3)
    pushed = [0.02 * height - 0.1 * np.sin(angle), -0.01 * height]
    assert_allclose(jn.drift(surface, places.T, bias=np.array([0.1, 0, 0])).T, pushed, atol=2e-3)
    assert_allclose(jn.diffusion(surface, places.T, 0.1), 0.1**2 / 2, rtol=0.02)
    assert len(jn.plot.state_space(surface, dimensions=3).lines) == 64


def test_a_map_has_a_manifold_in_steps():
    def cell(input, state):
        return state * (0.5 + 0.5 / jnp.linalg.norm(state)) + input

    ring = jn.slow_manifold(
        jn.Discrete(cell), RANDOM.normal(size=(12, 2)), lambda x: jnp.arctan2(x[1], x[0])
    )
    assert ring.is_continuum and ring.gap == pytest.approx(np.log(2), rel=0.01)
    both = jn.measure_drift(ring, [1.0, -2.0], input=np.array([0.002, 0]))
    assert_allclose(both.measured, -0.002 * np.sin(both.coordinates), rtol=0.02)
    spread = jn.measure_diffusion(ring, 0.0, 0.02, jax.random.key(0), trials=200)
    assert spread.measured == pytest.approx(0.02**2 / 2, abs=4 * spread.error)


@pytest.mark.slow
def test_the_commands_take_a_file_and_find_their_own_starts(tmp_path, capsys):
    def table(*arguments):
        assert main([*map(str, arguments), "--json", "--out", str(tmp_path)]) == 0
        return {row.pop("quantity"): row for row in json.loads(capsys.readouterr().out)}

    weights = [TRAINED / "relu1.npz", "--name", "W", "--rows", "post", "--gain", "relu"]
    found = table("drift", *weights, "--bias", "b")
    assert found["shape"]["value"] == "ring" and len(found["stable points"]["value"]) > 10
    predicted, measured = (
        found[f"{kind} drift (rms)"]["value"] for kind in ("predicted", "measured")
    )
    assert measured == pytest.approx(predicted, rel=0.1)

    net = jn.RateNetwork(np.loadtxt(TRAINED / "tanh_ring.csv", delimiter=","), jnp.tanh)
    jn.save(tmp_path / "ring.jaxnet", net)
    assert table("tune", tmp_path / "ring.jaxnet")["reduction"]["simulation"] > 20
    assert jn.load(tmp_path / "tuned.jaxnet").size == 12


def test_the_commands_say_what_a_file_lacks(tmp_path, capsys):
    jn.save(model := tmp_path / "ring.jaxnet", jn.ring(8))
    weights = [TRAINED / "relu1.npz", "--name", "W", "--rows", "post"]
    for arguments, message in [
        (["drift", *weights], "need a --gain"),
        (["tune", *weights, "--gain", "relu", "--bias", "c"], "--bias takes a file, or a variable"),
        (["drift", *weights, "--gain", "relu", "--bias", "Wout"], "`bias` must be a scalar"),
        (["drift", model, "--gain", "tanh"], "leave out --gain"),
        (["drift", model, "--sigma", "2"], "--sigma is for the built-in"),
        (["tune", "--gain", "tanh"], "--gain needs a FILE"),
        (["drift", tmp_path / "absent.npy", "--gain", "tanh"], "absent.npy"),
    ]:
        assert main(list(map(str, arguments))) == 1
        assert message in capsys.readouterr().err
