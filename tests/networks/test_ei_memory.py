import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import expit

import jaxnet as jn

N = 10_000
PATTERN = np.random.default_rng(0).permutation(N) < N // 10
SMALL = np.arange(100) < 10
TIMES = np.linspace(0, 1000, 101)


def measures(net, states):
    return np.stack([net.mean_rate(states), net.overlaps(states)[..., 0]], axis=-1)


def three_groups(start, times, strength=8.0, n=N):
    """The full network from a state that is even within each group, by SciPy's Radau."""
    ee, ei, ie, ii, drive_e, drive_i = np.sqrt(n) * np.array(jn.EICouplings.balanced(n))

    def field(_, y):
        rate, overlap, inhibitory = y
        outside, inside = expit(
            ee * rate - ei * inhibitory + drive_e + np.r_[0, strength * overlap]
        )
        return [
            (0.9 * outside + 0.1 * inside - rate) / 10,
            (inside - outside - overlap) / 10,
            (max(ie * rate - ii * inhibitory + drive_i, 0) - inhibitory) / 5,
        ]

    return solve_ivp(field, (0, times[-1]), start, "Radau", times, rtol=1e-11, atol=1e-13).y.T


def test_vector_field_is_the_stated_equation(dtype):
    rng, n = np.random.default_rng(1), 36
    patterns, state = rng.random((3, n)) < 0.4, rng.random(2 * n)
    couplings = jn.EICouplings(1.1, 1.7, 0.9, 0.8, 0.4, 0.2)
    key = jax.random.key(0)
    net = jn.ei_memory(patterns, 3.0, couplings=couplings, disorder=0.5, key=key, tau=7.0)
    (e, i), levels = np.split(state, 2), patterns.mean(axis=1, keepdims=True)
    overlaps = ((patterns - levels) / (n * levels * (1 - levels))) @ e
    drive = 6 * (1.1 * e.mean() - 1.7 * i.mean() + 0.4) + 3 * overlaps @ patterns
    drive += 0.5 / 6 * np.asarray(jax.random.normal(key, (n, n))) @ e
    inhibitory = max(6 * (0.9 * e.mean() - 0.8 * i.mean() + 0.2), 0)
    expected = np.r_[(expit(drive) - e) / 7, (inhibitory - i) / 5]
    np.testing.assert_allclose(net.vector_field(state), expected, atol=50 * np.finfo(dtype).eps)
    np.testing.assert_allclose(net.overlaps(state), overlaps, atol=1e-6)


def test_default_settings_follow_the_stiff_network_to_the_reference_state(dtype):
    net = jn.ei_memory(PATTERN)
    run = jn.simulate(net, net.state(0.1, 0.3), 1000.0)
    # Summed in float64, since a float32 sum of 10,000 rates may itself be off by 2e-6.
    rates = np.asarray(run.final[:N], float)
    reached = rates.mean(), rates[PATTERN].mean() - rates[~PATTERN].mean()
    np.testing.assert_allclose(reached, [0.127849, 0.953164], atol=1e-6)
    exact = three_groups([0.1, 0.3, 0.2], TIMES)
    tolerance = 1e-5 if dtype is np.float32 else 1e-8
    np.testing.assert_allclose(measures(net, run.states), exact[:, :2], atol=tolerance)
    np.testing.assert_allclose(run.states[:, -1], exact[:, 2], atol=3 * tolerance)


def test_a_memory_too_weak_to_hold_fades_to_nothing():
    net = jn.ei_memory(PATTERN, strength=4.0)
    assert abs(net.overlaps(jn.simulate(net, net.state(0.1, 0.9), 1000.0).final)[0]) < 2e-6


def test_the_three_levels_agree():
    reduced = jn.ei_memory(PATTERN, reduced=True)
    path = measures(reduced, jn.simulate(reduced, reduced.state(0.1, 0.3), 1000.0).states)
    assert reduced.size == N
    mean_field = jn.theory.EIMeanField().trajectory(0.1, 0.3, TIMES / 10)
    np.testing.assert_allclose(path.T, mean_field, atol=1e-5)
    np.testing.assert_allclose(path, three_groups([0.1, 0.3, 0.2], TIMES)[:, :2], atol=1e-3)


def test_cues_switch_the_chosen_memory_on_and_off_in_each_trial():
    patterns = np.arange(400) // 40 == np.arange(2)[:, None]
    net = jn.ei_memory(patterns)
    on = jn.Pulse(jnp.stack([net.cue(2.0, 0), net.cue(2.0, 1), net.cue(0.0)]), 50, 100)
    off = jn.Pulse(net.cue(-8.0, 0), 400, 450)
    overlaps = net.overlaps(jn.simulate(net, net.state(), 1000, on + off, times=[399, 1000]).states)
    active = [[[1, 0], [0, 0]], [[0, 1], [0, 1]], [[0, 0], [0, 0]]]
    np.testing.assert_array_equal(overlaps > 0.9, active)
    assert np.abs(overlaps[::2, 1]).max() < 1e-4


def test_a_fixed_step_past_the_stability_limit_is_refused():
    net = jn.ei_memory(PATTERN)
    euler = {"solver": diffrax.Euler(), "times": [200.0]}
    for start in (net.state(0.1, 0.3), net.state(), np.zeros(2 * N)):
        with pytest.raises(jn.SolveError, match="`dt` is too large"):
            jn.simulate(net, start, 200, dt=0.11, **euler)
    final = jn.simulate(net, net.state(0.1, 0.3), 200, dt=0.05, **euler).final
    np.testing.assert_allclose(measures(net, final), [0.127849, 0.953164], atol=2e-5)


@pytest.mark.slow
def test_gradient_through_the_stiff_solver(float64):
    def overlap(strength):
        net = jn.ei_memory(SMALL, strength)
        return net.overlaps(jn.simulate(net, net.state(0.1, 0.3), 30.0, times=[30.0]).final)[0]

    lower, upper = (three_groups([0.1, 0.3, 0.2], [30], 8 + h, 100)[0, 1] for h in (-1e-4, 1e-4))
    assert jax.grad(overlap)(8.0) == pytest.approx((upper - lower) / 2e-4, rel=1e-5)


def test_fixed_points_are_the_mean_fields():
    net = jn.ei_memory(SMALL)
    guesses = net.state(np.r_[0.1, 0.105, 0.13], np.r_[0, 0.12, 0.9], inhibitory_rate=0.21)
    points, expected = jn.fixed_points(net, guesses), jn.theory.EIMeanField().fixed_points()
    assert points.stability.tolist() == ["stable", "unstable", "stable"]
    np.testing.assert_allclose(
        measures(net, points.states).T, [expected.rate, expected.overlap], atol=1e-4
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.ei_memory([1, -1, 1]), "0 and 1"),
        (lambda: jn.ei_memory([[1, 0], [0, 0]]), "number 1 has only one"),
        (lambda: jn.ei_memory(SMALL, disorder=1.0), "random key"),
        (lambda: jn.ei_memory(SMALL, [1, 2]), "one number"),
        (lambda: jn.ei_memory(SMALL, couplings=jn.EICouplings(1, -1, 1, 1, 0, 0)), "`ei` must"),
        (
            lambda: jn.ei_memory(SMALL, reduced=True, couplings=jn.EICouplings(1, 2, 1, 1, 1, -1)),
            "fall silent",
        ),
        (lambda: jn.ei_memory(SMALL).state(np.ones(2), np.ones(3)), "broadcast"),
        (lambda: jn.ei_memory(SMALL).cue(1.0, memory=1), "below the number stored"),
        (lambda: jn.ei_memory(SMALL).overlaps(np.zeros(100)), r"\(\.\.\., 200\)"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(jn.InputError, match=message):
        build()


def test_a_step_that_is_unstable_only_while_the_memory_is_on_is_refused():
    net = jn.ei_memory(PATTERN)
    cues = jn.Pulse(net.cue(2.0), 20, 70) + jn.Pulse(net.cue(-8.0), 150, 200)
    with pytest.raises(jn.SolveError, match="`dt` is too large"):
        jn.simulate(net, net.state(), 300, cues, times=[140.0], dt=0.105, solver=diffrax.Euler())
