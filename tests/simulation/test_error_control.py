"""Default steps against closed forms and SciPy, where a careless step goes wrong in silence."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import jaxnet as jn
from jaxnet.simulation.inputs import edges_of, remainders_of
from jaxnet.simulation.schedule import plan_steps

KEY = jax.random.key(3)
SEEDS = given(seed=st.integers(0, 2**32))
STEPS = pytest.mark.parametrize("dt", [None, 0.01], ids=["adaptive", "fixed"])


def linear(matrix, **options):
    return jn.RateNetwork(np.atleast_2d(matrix), jax.nn.identity, **options)


def rotation(damping, frequency):
    return np.array([[1 - damping, -frequency], [frequency, 1 - damping]])


def accuracy(dtype):
    return 2e-4 if dtype is np.float32 else 2e-7


@pytest.mark.parametrize(("large", "small"), [(3e5, 1), (1, 1e-9), (2e7, 1e-5)])
def test_a_small_rhythm_is_followed_beside_a_large_neuron(dtype, large, small):
    net = linear(scipy.linalg.block_diag(1, rotation(0.2, 7)))
    run = jn.simulate(net, [large, small, 0], 6)
    times = np.asarray(run.times, float)
    expected = np.exp((7j - 0.2) * times)
    np.testing.assert_allclose(run.states[:, 1] / small, expected.real, atol=accuracy(dtype))


def test_neurons_that_cancel_to_zero_do_not_stall_the_run():
    angles = 2 * np.pi * np.arange(512) / 512
    net = linear(np.cos(angles[:, None] - angles) / 256)
    run = jn.simulate(net, np.sin(angles), 3000, times=[3000])
    np.testing.assert_allclose(run.final, np.sin(angles), atol=2e-3)


@pytest.mark.parametrize(("slope", "neighbour"), [(0.3, 0), (2e-7, 0), (5e4, 0), (1, 1e7)])
def test_a_ramp_wakes_a_silent_neuron(dtype, slope, neighbour):
    net = jn.RateNetwork(np.diag([0, 1]), jax.nn.relu, bias=[-2.5 * slope, 0])
    run = jn.simulate(net, [0, neighbour], 7, lambda t: t * jnp.array([slope, 0]))
    awake = np.maximum(np.asarray(run.times, float) - 2.5, 0)
    expected = awake - 1 + np.exp(-awake)
    np.testing.assert_allclose(run.states[:, 0] / slope, expected, atol=accuracy(dtype))


def test_one_variable_wakes_another_from_rest(dtype):
    class Timer(eqx.Module):
        def vector_field(self, state, input):
            return {"clock": jnp.ones(1), "rate": jax.nn.relu(state["clock"] - 3) - state["rate"]}

    run = jn.simulate(Timer(), {"clock": np.zeros(1), "rate": np.zeros(1)}, 5)
    assert run.final["rate"][0] == pytest.approx(1 + np.exp(-2), abs=accuracy(dtype))


@pytest.mark.parametrize(("start", "width"), [(7200, 0.0013), (5e6, 0.7), (0.1, 2e-8)])
@pytest.mark.parametrize("after", [1, 1e5], ids=["at the end", "well before"])
def test_a_brief_pulse_keeps_its_area(dtype, start, width, after):
    pulse = jn.Pulse([3 / width], start, start + width)
    run = jn.simulate(linear(1.0), [0.0], start + (1 + after) * width, pulse)
    assert run.final[0] == pytest.approx(3, rel=1e-5)


def test_a_brief_late_sample_keeps_its_area():
    recorded = jn.Sampled([9000, 9000.003, 9000.005], [[1000], [500], [0]])
    assert jn.simulate(linear(1.0), [0.0], 9100, recorded).final[0] == pytest.approx(4, rel=1e-5)


def test_a_response_faster_than_the_rounding_of_a_late_time_is_followed(dtype):
    # float32 times are 0.25 apart here. The second neuron sums the first.
    net = linear([[0, 0], [1, 1]], tau=0.1)
    run = jn.simulate(net, [0, 0], 3e6 + 1, jn.Pulse([1, 0], 3e6, 3e6 + 0.25), times=[3e6 + 0.25])
    expected = [1 - np.exp(-2.5), 1.5 + np.exp(-2.5)]
    np.testing.assert_allclose(run.states[0], expected, atol=accuracy(dtype))


@pytest.mark.parametrize("noise", [None, 0.0])
def test_fixed_steps_take_a_pulse_of_two_roundings_and_a_save_within_it(noise):
    pulse, times = jn.Pulse([4.0], 2e6, 2e6 + 0.25), [2e6, 2e6 + 0.125, 2.1e6]
    run = jn.simulate(linear(1.0), [0.0], 2.1e6, pulse, noise, KEY, times, dt=1e4)
    np.testing.assert_allclose(run.states[:, 0], [0, 0.5, 1], atol=1e-6)


def test_fixed_steps_span_a_pulses_width_before_rounding():
    pulse = jn.Pulse([1.0], 8e5, 8e5 + 0.09)
    schedule = plan_steps(
        9e5, 1e3, edges_of(pulse), [9e5], land_on_saves=False, remainders=remainders_of(pulse)
    )
    assert np.diff(schedule.first_steps)[1] * schedule.step_sizes[1] == pytest.approx(0.09)


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev])
@STEPS
def test_edges_that_coincide_each_have_their_derivative(dtype, transform, dt):
    def states(edges):
        first, second = jn.Pulse([2.0], edges[0], edges[1]), jn.Pulse([-5.0], edges[2], edges[3])
        return jn.simulate(linear(0.0), [0.0], 3, first + second, times=[0, 3], dt=dt).states[:, 0]

    edges = np.array([0, 1.25, 1.25, 2.5])
    expected = [np.zeros(4), np.array([-2, 2, 5, -5]) * np.exp(edges - 3)]
    np.testing.assert_allclose(transform(states)(jnp.asarray(edges)), expected, atol=3e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": diffrax.Kvaerno5()}, {"dt": 0.01}, {"noise": 0.0, "key": KEY, "dt": 0.01}],
    ids=["adaptive", "implicit", "fixed", "noisy"],
)
def test_the_time_of_a_switch_between_pulses_has_its_derivative(options):
    def final(switch):
        inputs = jn.Pulse([0.5], 0, switch) + jn.Pulse([2.0], switch, 9)
        return jn.simulate(jn.RateNetwork([[0.0]], jnp.tanh), [0.0], 2, inputs, **options).final[0]

    expected = (np.tanh(0.5) - np.tanh(2)) * np.exp(-1)
    assert jax.grad(final)(1.0) == pytest.approx(expected, rel=2e-3)


def test_traced_edges_leave_the_noise_as_it_was():
    def final(edge):
        inputs = jn.Pulse([1.0], 0, edge) + jn.Pulse([2.0], edge, 2)
        return jn.simulate(linear(0.0), [0.0], 2, inputs, 1.0, KEY, [0, 1, 2], dt=0.125).states

    np.testing.assert_allclose(jax.jit(final)(1.0), final(1.0), atol=1e-5)


def test_a_noisy_rhythm_has_its_variance_and_phase(dtype):
    run = jn.simulate(
        linear(rotation(0.06, 6)), np.tile([20, 0], (1000, 1)), 25, noise=0.2, key=KEY
    )
    mean = 20 * np.exp((6j - 0.06) * 25)
    assert abs(complex(*run.final.mean(axis=0)) - mean) < 0.06 * abs(mean)
    assert run.final.var(axis=0).mean() == pytest.approx(0.2**2 / 0.12 * (1 - np.exp(-3)), rel=0.1)


@pytest.mark.parametrize("frequency", [25, 50, 200, 173.3])
def test_noisy_steps_follow_a_fast_input(dtype, frequency):
    speed = 2 * np.pi * frequency
    run = jn.simulate(linear(0.0, tau=0.2), [0.0], 4, lambda t: jnp.cos(speed * t), 0.0, KEY)
    times, gain = np.asarray(run.times, float), 1 / (1 + 0.2j * speed)
    expected = (gain * (np.exp(1j * speed * times) - np.exp(-times / 0.2))).real
    np.testing.assert_allclose(run.states[:, 0], expected, atol=0.03 * abs(gain))


def test_an_ordinary_noisy_run_keeps_a_step_of_a_tenth_of_tau():
    net = jn.ring(64)
    arguments = net, jn.bump(net, 0.0), 20, lambda t: jn.cue(net, 0.05 * t), 0.05, KEY
    np.testing.assert_allclose(
        jn.simulate(*arguments).final, jn.simulate(*arguments, dt=0.1).final, atol=1e-5
    )


@pytest.mark.parametrize("gain", [jax.nn.relu, jnp.tanh], ids=["relu", "tanh"])
@SEEDS
def test_random_networks_in_random_units_follow_scipy(gain, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(5, 5)) * (rng.random((5, 5)) < 0.5) * 0.6
    bias, wave, pattern, start = rng.normal(size=(4, 5))
    start, speed = start * rng.integers(2), 10 ** rng.uniform(-0.5, 1.5)
    taus, (on, off) = 10 ** rng.uniform(-0.7, 0.3, 5), np.sort(rng.uniform(0, 4, 2))
    units, second = 10 ** rng.uniform(-5, 5, 5), 10 ** rng.uniform(-3, 3)
    plain = np.tanh if gain is jnp.tanh else lambda x: np.maximum(x, 0)

    def field(t, y, level):
        return (plain(matrix @ y + bias + wave * np.sin(speed * t) + level * pattern) - y) / taus

    expected, peak = start, np.zeros(5)
    for span, level in [((0, on), 0), ((on, off), 1), ((off, 4), 0)]:
        path = scipy.integrate.solve_ivp(
            field, span, expected, "DOP853", args=(level,), rtol=1e-10, atol=1e-12, max_step=0.02
        ).y
        expected, peak = path[:, -1], np.maximum(peak, np.abs(path).max(axis=1))

    net = _InUnits(jn.RateNetwork(matrix, gain, bias, taus * second), jnp.asarray(units))
    rate, wave32 = speed / second, jnp.asarray(wave)
    inputs = jn.Pulse(pattern, on * second, off * second) + (lambda t: wave32 * jnp.sin(rate * t))
    final = jn.simulate(net, start * units, 4 * second, inputs).final / units
    allowed = 5e-4 if gain is jnp.tanh else 2e-3  # Tsit5 underrates its error at each kink
    np.testing.assert_array_less(np.abs(final - expected), allowed * peak + 1e-5)


class _InUnits(eqx.Module):
    net: jn.RateNetwork
    units: jax.Array

    def vector_field(self, state, input):
        return self.units * self.net.vector_field(state / self.units, input)


@SEEDS
def test_random_noisy_linear_networks_have_their_exact_covariance(seed):
    rng = np.random.default_rng(seed)
    turn, mix = rng.normal(size=(2, 3, 3))
    jacobian = 10 ** rng.uniform(-0.5, 0.7) * (turn - turn.T) + 0.3 * mix
    slowest = np.linalg.eigvals(jacobian).real.max()
    jacobian -= (slowest + 10 ** rng.uniform(-1.5, 0)) * np.eye(3)
    steady = scipy.linalg.solve_continuous_lyapunov(jacobian, -np.eye(3))
    flow = scipy.linalg.expm(10 * jacobian)
    whiten = np.linalg.inv(np.linalg.cholesky(steady - flow @ steady @ flow.T))
    net = linear(jacobian + np.eye(3))
    run = jn.simulate(net, np.zeros((2000, 3)), 10, noise=1.0, key=KEY, times=[10])
    np.testing.assert_allclose(np.cov(whiten @ np.asarray(run.final).T), np.eye(3), atol=0.12)


def _response(point, dt):
    matrix, patterns, edges = point
    inputs = jn.Pulse(patterns[0], edges[0], edges[1]) + jn.Sampled(edges[2:], patterns[1:])
    run = jn.simulate(jn.RateNetwork(matrix, jnp.tanh), jnp.zeros(3), 2, inputs, times=[2], dt=dt)
    return run.final.sum()


_response_and_gradient = eqx.filter_jit(jax.value_and_grad(_response))


@pytest.mark.parametrize("dt", [None, 0.0013], ids=["adaptive", "fixed"])
@SEEDS
def test_random_gradients_match_finite_differences(float64, dt, seed):
    rng = np.random.default_rng(seed)
    # Edges on a coarse grid often coincide. Those that do are moved later, in the order given.
    edges = np.concatenate([np.sort(rng.choice(4, 2, replace=False)) for _ in range(2)]) / 2
    point = *rng.normal(size=(2, 3, 3)), edges
    way = *rng.normal(size=(2, 3, 3)), np.sort(rng.random(4))
    value, gradient = _response_and_gradient(point, dt)
    moved = tuple(part + 1e-5 * step for part, step in zip(point, way, strict=True))
    slope = (_response_and_gradient(moved, dt)[0] - value) / 1e-5
    assert sum(map(np.vdot, gradient, way)) == pytest.approx(float(slope), abs=3e-3)


BRIEF_EVENTS = {  # each with an area of 3 before time 40
    "box": lambda t, w: jnp.where((t > 23.337) & (t < 23.337 + w), 3 / w, 0),
    "window": lambda t, w: (abs(t - 17.771) < w / 2) * (3 / w),
    "bell": lambda t, w: jnp.exp(-0.5 * ((t - 31.337) / w) ** 2) * 3 / (w * (2 * np.pi) ** 0.5),
    "train": lambda t, w: jnp.where((t + 5.31) % 13 < w, 1 / w, 0),
}


@pytest.mark.parametrize("event", BRIEF_EVENTS)
def test_a_brief_event_inside_a_function_keeps_its_area(dtype, event):
    width = 4e-3 if dtype is np.float32 else 1e-6
    run = jn.simulate(linear(1), [0.0], 40, lambda t: BRIEF_EVENTS[event](t, width))
    np.testing.assert_allclose(run.final, 3, rtol=1e-2 if dtype is np.float32 else 1e-5)


@pytest.mark.parametrize("event", ["box", "bell"])
def test_the_step_with_noise_resolves_a_brief_event_inside_a_function(float64, event):
    run = jn.simulate(linear(1), [0.0], 40, lambda t: BRIEF_EVENTS[event](t, 2e-3), 1e-6, KEY)
    np.testing.assert_allclose(run.final, 3, rtol=0.03)


def test_a_tiny_seed_grows_at_its_own_rate_beside_a_large_neuron(dtype):
    run = jn.simulate(linear(np.diag([1.0, 4.0])), [1e4, 1e-17], 9)
    np.testing.assert_allclose(run.final[1], 1e-17 * np.exp(27), rtol=accuracy(dtype))
