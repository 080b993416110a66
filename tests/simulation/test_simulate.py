import gc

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
from jaxnet.simulation.fixed import repeat_steps

RNG = np.random.default_rng(0)
W, BIAS, TAU = RNG.normal(size=(4, 4)), RNG.normal(size=4), RNG.uniform(0.5, 2, 4)
STARTS = RNG.normal(size=(3, 4))
STEPS = pytest.mark.parametrize("dt", [None, 0.01], ids=["adaptive", "fixed"])


def identity(drive):
    return drive


def linear(matrix, **options):
    return jn.RateNetwork(np.atleast_2d(matrix), identity, **options)


def tanh_network(form="rate"):
    return jn.RateNetwork(W, jnp.tanh, BIAS, TAU, form)


def by_scipy(field, start, times):
    solution = scipy.integrate.solve_ivp(
        field, (0, times[-1]), start, "DOP853", times, rtol=1e-11, atol=1e-12
    )
    return solution.y.T


@pytest.fixture
def compilations(caplog):
    with jax.log_compiles():
        yield lambda: sum(record.message.startswith("Compiling") for record in caplog.records)


@pytest.mark.parametrize("form", ["rate", "voltage"])
def test_adaptive_steps_follow_scipy(dtype, form):
    def field(_, y):
        return ((np.tanh(W @ y + BIAS) if form == "rate" else W @ np.tanh(y) + BIAS) - y) / TAU

    run = jn.simulate(tanh_network(form), STARTS, 10)
    expected = [by_scipy(field, start, np.linspace(0, 10, 101)) for start in STARTS]
    assert run.states.dtype == dtype
    np.testing.assert_allclose(run.states, expected, atol=2e-5 if dtype is np.float32 else 2e-8)
    np.testing.assert_allclose(run.final, run.states[:, -1], atol=1e-6)


def test_a_trained_network_follows_scipy(published):
    with np.load(published / "saved_weights.npz") as saved:
        weights, bias, w_in, start = (saved[k] for k in ("W_rec", "b_rec", "W_in", "init_state"))
    drive = w_in @ np.array([0.8, 0.2])
    net = jn.RateNetwork(weights, jax.nn.relu, bias, tau=100.0, form="voltage")
    run = jn.simulate(net, start[0], 2000, drive)
    expected = by_scipy(
        lambda _, x: (weights @ np.maximum(x, 0) - x + drive + bias) / 100,
        np.float64(start[0]),
        np.linspace(0, 2000, 101),
    )
    np.testing.assert_allclose(run.states, expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_accuracy_does_not_depend_on_the_units_of_the_state(scale):
    rotation = np.array([[0.9, -3], [3, 0.9]])
    run = jn.simulate(linear(rotation), [scale, 0], 10)
    expected = scipy.linalg.expm(10 * (rotation - np.eye(2)))[:, 0]
    np.testing.assert_allclose(run.final / scale, expected, atol=1e-5)


def test_euler_steps_equal_a_plain_loop_wherever_the_saves_fall(dtype):
    def euler(y, h):
        return y + h * (np.tanh(y @ W.T + BIAS) - y) / TAU

    path = [STARTS]
    for _ in range(30):
        path.append(euler(path[-1], 0.1))
    run = jn.simulate(
        tanh_network(), STARTS, 3, times=[0, 0.7, 0.72, 0.75], dt=0.1, solver=diffrax.Euler()
    )
    expected = np.stack([path[0], path[7], euler(path[7], 0.02), euler(path[7], 0.05)], 1)
    np.testing.assert_allclose(run.states, expected, atol=20 * np.finfo(dtype).eps)
    np.testing.assert_allclose(run.final, path[30], atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("solver", "order"),
    [(None, 2), (diffrax.Bosh3(), 3), (diffrax.ImplicitEuler(), 1), (diffrax.Sil3(), 2)],
)
def test_fixed_steps_converge_at_the_solvers_order(float64, solver, order):
    def error(dt):
        run = jn.simulate(linear(0.0), [[0.0], [1.0]], 2, jnp.cos, times=[2], dt=dt, solver=solver)
        return abs(run.final[1, 0] - (np.cos(2) + np.sin(2) + np.exp(-2)) / 2)

    assert np.log2(error(0.04) / error(0.02)) == pytest.approx(order, abs=0.1)


def test_an_implicit_solver_takes_a_stiff_batch_with_its_own_inputs():
    run = jn.simulate(
        linear(np.diag([-1e6, 0])), np.zeros(2), 5, [[1e6, 1], [2e6, 2]], solver=diffrax.Kvaerno5()
    )
    np.testing.assert_allclose(run.final, np.outer([1, 2], [1, 1 - np.exp(-5)]), rtol=1e-4)


@pytest.mark.parametrize("dt", [None, 0.7], ids=["adaptive", "fixed"])
def test_no_pulse_or_sample_is_stepped_over(dt):
    pulses = jn.Pulse([8.0], start=50, stop=50.125) + jn.Pulse([1.0], start=50.125, stop=52.125)
    recorded = jn.Sampled([10, 10.25, 11], [[[4], [-4], [0]], [[8], [0], [0]]])
    run = jn.simulate(
        linear(1.0),
        [0.0],
        100,
        pulses + recorded + np.array([0.01]),
        times=[10, 50.125, 100],
        dt=dt,
    )
    np.testing.assert_allclose(
        run.states[..., 0], [[0.1, -0.49875, 2], [0.1, 3.50125, 6]], atol=1e-4
    )


def test_no_time_is_lost_at_the_edges_of_many_samples():
    recorded = jn.Sampled(500 + np.arange(2000) / 64, np.ones((2000, 1)))
    assert float(jn.simulate(linear(1.0), [0.0], 532, recorded).final[0]) == pytest.approx(
        32, rel=2e-5
    )


def test_a_million_neurons_hold_their_angle():
    net = jn.ring(10**6)
    run = jn.simulate(net, jn.cue(net, 1.0), 1, times=[1], observe=jn.decode_angle, dt=0.25)
    assert float(run.states[0]) == pytest.approx(1, abs=1e-5)


def test_a_brief_jump_in_a_function_is_found():
    run = jn.simulate(linear(1.0), [0.0], 100, lambda t: jnp.where((t > 50) & (t < 50.1), 10.0, 0))
    assert run.final[0] == pytest.approx(1, abs=1e-3)


@STEPS
@given(seed=st.integers(0, 2**32))
def test_a_batch_equals_its_trials_run_alone(dt, seed):
    starts, drives = np.random.default_rng(seed).normal(size=(2, 3, 4))
    together = jn.simulate(tanh_network(), starts[:, None], 2, drives[:2], dt=dt)
    assert together.states.shape == (3, 2, 101, 4)
    for i, j in [(0, 1), (2, 0)]:
        alone = jn.simulate(tanh_network(), starts[i], 2, drives[j], dt=dt)
        np.testing.assert_allclose(together.states[i, j], alone.states, atol=2e-5)


@STEPS
def test_networks_batch_under_vmap_and_jit(dt):
    nets = jax.vmap(lambda w: jn.RateNetwork(w[None, None], identity))(jnp.array([0.0, 0.5]))
    finals = jax.jit(jax.vmap(lambda net: jn.simulate(net, [1.0], 2, dt=dt).final))(nets)
    np.testing.assert_allclose(finals[:, 0], np.exp([-2, -1]), rtol=1e-4)


@pytest.mark.parametrize("build", [jn.ring, jn.gaussian_ring], ids=["rate", "voltage"])
def test_a_bump_follows_a_changing_speed_exactly(build):
    net, speeds = build(128, tau=2.0), np.array([[0.5, -0.2, 0], [0.05, 0.3, 0.1]])
    velocity = jn.Velocity(jn.Sampled([0, 2, 5], speeds))
    run = jn.simulate(net, jn.bump(net, 0.0), 6, velocity, times=[2, 5, 6], observe=jn.decode_angle)
    np.testing.assert_allclose(run.states, np.cumsum(speeds * [2, 3, 1], axis=1), atol=2e-5)


def test_zhangs_whole_kernel_smears_a_rate_bump_as_theory_says():
    net = jn.ring(512)
    run = jn.simulate(
        net.perturbed(weights=-0.5 * net.weights.slopes()[0]), jn.cue(net, 0.0), 40, times=[38, 40]
    )
    assert float(run.final.max()) == pytest.approx(0.863, abs=1e-3)
    assert np.diff(np.unwrap(jn.decode_angle(run.states)))[0] == pytest.approx(1, abs=1e-4)


def test_a_users_module_may_have_pytrees_for_state_and_input():
    class Oscillator(eqx.Module):
        frequency: jax.Array

        def vector_field(self, state, input):
            return {"x": state["v"], "v": input["push"] - self.frequency**2 * state["x"]}

    start = {"x": np.array([[1.0], [3.0]]), "v": np.zeros(1)}
    run = jn.simulate(
        Oscillator(jnp.array(2.0)), start, 1, {"push": jn.Pulse([4.0])}, observe=lambda s: s["x"][0]
    )
    np.testing.assert_allclose(run.states, 1 + np.outer([0, 2], np.cos(2 * run.times)), atol=1e-5)
    assert run.final["v"].shape == (2, 1)


def test_new_values_and_new_lambdas_never_recompile_or_leak(compilations):
    def run(value):
        drive = jn.Pulse([value], start=value / 7, stop=value) + (lambda t: jax.nn.relu(value * t))
        net = linear(1.0, bias=value)
        return jn.simulate(net, [0.0], value, drive, observe=lambda y: value * y, dt=0.013).states

    run(1.0)
    gc.collect()
    before, arrays = compilations(), len(jax.live_arrays())
    for value in np.linspace(1.5, 3, 100).tolist():
        expected = value * (value**2 * 13 / 7 + value**3 / 2)
        assert np.asarray(run(value))[-1, 0] == pytest.approx(expected, rel=1e-4)
    gc.collect()
    assert compilations() == before > 0
    assert len(jax.live_arrays()) <= arrays


def test_a_function_that_reads_a_changed_variable_is_not_stale():
    levels = [1.0]

    def drive(t):
        return levels[0] * jnp.ones(1)

    first = jn.simulate(linear(1.0), [0.0], 1, drive, dt=0.01).final
    levels[0] = 2.0
    np.testing.assert_allclose(
        [first, jn.simulate(linear(1.0), [0.0], 1, drive, dt=0.01).final], [[1], [2]], rtol=1e-5
    )


@STEPS
def test_a_blow_up_is_an_error_or_a_status_that_spares_the_other_trials(dt):
    net, starts = jn.RateNetwork([[1.0]], jnp.square), [[0.5], [2.0], [0.9]]
    with pytest.raises(jn.SolveError, match=r"blew up.*1 of 3 trials failed, first \[1\]"):
        jn.simulate(net, starts, 3, dt=dt)
    run = jn.simulate(net, starts, 3, dt=dt, throw=False)
    assert run.status.tolist() == [jn.Status.OK, jn.Status.BLEW_UP, jn.Status.OK]
    np.testing.assert_allclose(
        run.final[::2, 0], 1 / (1 + np.array([1, 1 / 9]) * np.exp(3)), rtol=1e-4
    )


def test_a_blow_up_is_an_error_under_jit():
    with pytest.raises(Exception, match="blew up"):
        eqx.filter_jit(lambda net: jn.simulate(net, [1.0], 100, dt=0.1).final)(linear(2.0))


@pytest.mark.parametrize("solver", [diffrax.Euler(), diffrax.Heun()])
def test_a_step_that_gives_a_bounded_wrong_answer_is_refused(solver):
    net = jn.RateNetwork([[-30.0]], jnp.tanh, bias=1.0)
    assert jn.simulate(net, [0.5], 50, dt=0.05, solver=solver).final[0] == pytest.approx(
        1 / 31, rel=1e-3
    )
    with pytest.raises(jn.SolveError, match="`dt` is too large"):
        jn.simulate(net, [0.5], 50, dt=0.08, solver=solver)


def test_a_step_that_is_too_large_for_only_part_of_the_run_is_refused():
    # Below threshold the network is slow; the pulse lifts it to where it is stiff.
    net, options = (
        jn.RateNetwork([[-30.0]], jax.nn.relu, bias=-1.0),
        {"dt": 0.07, "times": [50], "solver": diffrax.Euler()},
    )
    assert jn.simulate(net, [0.0], 50, jn.Pulse([0.5], 10, 20), **options).ok
    with pytest.raises(jn.SolveError, match="`dt` is too large"):
        jn.simulate(net, [0.0], 50, jn.Pulse([2.0], 10, 20), **options)


def test_unrolled_steps_visit_each_index_once():
    def visited(stop):
        return repeat_steps(
            lambda i, seen: seen.at[i].add(1), jnp.zeros(30), jnp.int32(3), stop, 10
        )

    for stop in (3, 9, 13, 27):
        np.testing.assert_array_equal(
            jax.jit(visited)(jnp.int32(stop)), np.isin(range(30), range(3, stop))
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial": np.zeros(5)}, r"`initial` must have shape \(\.\.\., 4\)"),
        ({"initial": [0, np.nan, 0, 0]}, "`initial` must be finite"),
        ({"initial": np.zeros((0, 4))}, "no trials"),
        ({"duration": 0}, "`duration` must be positive"),
        ({"dt": -0.1}, "`dt` must be positive"),
        ({"dt": 1e-12}, "steps"),
        ({"times": [0, 2]}, "between 0 and the duration"),
        ({"times": [0.5, 0.2]}, "in order"),
        ({"inputs": np.zeros(5)}, "`input` must have shape"),
        ({"inputs": np.zeros((2, 4))}, "batch axes"),
        ({"inputs": lambda t: 1.0 if t > 0.5 else 0.0}, "jnp.where"),
        ({"inputs": jn.Sampled([0, 1], np.zeros((4, 2)))}, r"\(\.\.\., 2, N\)"),
        ({"inputs": jn.Velocity(0.1)}, "needs a ring"),
        ({"noise": 0.1}, "random key"),
        ({"noise": -1, "key": jax.random.key(0)}, "`noise` must be zero or positive"),
        ({"solver": "rk4"}, "diffrax solver"),
        ({"solver": diffrax.Euler()}, "give `dt`"),
        ({"tolerance": 1e-12}, "rounding of float32"),
        ({"net": W}, "vector_field"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(jn.InputError, match=message):
        jn.simulate(**{"net": tanh_network(), "initial": STARTS, "duration": 1.0} | changes)


def test_a_run_beyond_memory_is_refused_with_its_size():
    with pytest.raises(jn.TooLargeError, match=r"GiB.*observe"):
        jn.simulate(jn.cosine_ring(10**5), np.zeros(10**5), 1, times=np.linspace(0, 1, 10**6))
