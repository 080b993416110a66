import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.special import expit

import jaxnet as jn

RNG = np.random.default_rng(0)
N = 6
WEIGHTS, REVERSAL = RNG.random((N, N)) / 2, np.repeat([0.0, -80.0], N // 2)
START = RNG.uniform(-70, -40, (2, N))


def cubic(voltage):
    return -65 - voltage - (voltage + 65) ** 3 / 1000


def test_a_batch_with_a_users_neuron_follows_plain_numpy(dtype):
    net = jn.ConductanceNetwork(WEIGHTS, REVERSAL, cubic, bias=5.0, synaptic_tau=3.0)
    run = jn.simulate(net, net.state(START), 40.0, jn.Pulse(np.full(N, 10.0), stop=15))

    def field(time, y):
        voltage, synapses = y.reshape(2, N)
        synaptic = (WEIGHTS * synapses * (voltage[:, None] - REVERSAL)).sum(axis=1)
        current = cubic(voltage) - synaptic + 5 + 10 * (time < 15)
        return np.r_[current / 10, (expit((voltage + 50) / 5) - synapses) / 3]

    start = np.r_[START[1], expit((START[1] + 50) / 5)]
    exact = solve_ivp(field, (0, 40), start, rtol=1e-12, atol=1e-12).y[:, -1]
    assert run.states.voltage.shape == (2, 101, N)
    tolerance = 1e-4 if dtype is np.float32 else 1e-7
    np.testing.assert_allclose(np.hstack(run.final)[1], exact, rtol=tolerance)


def test_random_conductances_are_gaussian_and_smooth_the_gain():
    n, rng = 1500, np.random.default_rng(1)
    reversal, mean, deviation = np.repeat([0.0, -80.0], n // 2), 4 / n, 0.7 / np.sqrt(n)
    weights = rng.gamma((mean / deviation) ** 2, deviation**2 / mean, (n, n))
    net = jn.ConductanceNetwork(weights, reversal, bias=5.0)
    final = jn.simulate(net, net.state(-65.0), 300.0, times=[300.0]).final
    expected = jn.theory.conductance_mean_field(reversal, mean, deviation, rest=-60.0)
    conductance = np.asarray(net.conductance(final))
    assert conductance.mean() == pytest.approx(expected.mean, rel=0.03)
    assert conductance.var() == pytest.approx(expected.variance, rel=0.15)
    assert stats.kstest(stats.zscore(conductance), "norm").statistic < 0.05
    assert net.firing_rates(final).mean() == pytest.approx(expected.rate, abs=0.01)
    unsmoothed = jn.theory.conductance_mean_field(reversal, mean, 0.0, rest=-60.0)
    assert abs(unsmoothed.rate - expected.rate) > 0.03


def test_growing_driving_forces_approach_the_current_based_network():
    signs, options = np.sign(REVERSAL + 40), {"threshold": 0.0, "width": 1.0}
    current_based = jn.RateNetwork(WEIGHTS * signs, tau=10.0, form="voltage")
    limit = jn.simulate(current_based, np.zeros(N), 400.0).final
    gaps = []
    for force in (10.0, 100.0, 1000.0):
        net = jn.ConductanceNetwork(WEIGHTS / force, signs * force, jn.Leak(0.0), **options)
        full, frozen = (
            jn.simulate(model, net.state(0.0), 400.0) for model in (net, net.current_based(0.0))
        )
        np.testing.assert_allclose(frozen.final.voltage, limit, atol=1e-5)
        gaps.append(np.abs(full.states.voltage - frozen.states.voltage).max())
    np.testing.assert_allclose(np.diff(np.log10(gaps)), -1, atol=0.06)


def test_fixed_points_of_a_bistable_cell():
    net = jn.ConductanceNetwork([[2.0]], 0.0, width=2.0)
    points = jn.fixed_points(net, net.state(np.array([[-65.0], [-54.0], [-20.0]])))
    assert points.stability.tolist() == ["stable", "unstable", "stable"]
    voltage = np.asarray(points.states.voltage, float)
    np.testing.assert_allclose(voltage * (1 + 2 * expit((voltage + 50) / 2)), -65, rtol=1e-5)


def test_fit_trains_conductances_and_keeps_them_positive():
    net, target = jn.ConductanceNetwork(WEIGHTS, REVERSAL, bias=10.0), np.linspace(-58, -48, N)

    def loss(net, key):
        final = jn.simulate(net, net.state(-55.0), 50.0, dt=1.0, times=[50.0]).final
        return jnp.mean((final.voltage - target) ** 2)

    constraint = jn.Dale(np.ones(N))
    fitted = jn.fit(net, loss, lambda m: m.weights, 400, constraints=constraint, progress=False)
    assert fitted.losses[-1] < 1e-3 * fitted.losses[0]
    assert fitted.model.weights.matrix.min() >= 0


def test_noise_in_the_voltage_alone_has_the_membranes_variance():
    net = jn.ConductanceNetwork(jn.Diagonal(np.zeros(4000)), 0.0)
    noise, key = jn.ConductanceState(6.0, 0.0), jax.random.key(0)
    final = jn.simulate(net, net.state(-65.0), 60.0, noise=noise, key=key, times=[60.0]).final
    assert final.voltage.var() == pytest.approx(6**2 / (2 * 10), rel=0.1)
    assert final.synapses.min() > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.ConductanceNetwork(-WEIGHTS, 0.0), "can't be negative"),
        (lambda: jn.ConductanceNetwork(WEIGHTS, np.zeros(3)), "`reversal` must be a scalar"),
        (lambda: jn.ConductanceNetwork(WEIGHTS, 0.0, width=0.0), "`width` must be positive"),
        (lambda: jn.simulate(jn.ConductanceNetwork(WEIGHTS, 0.0), START, 1.0), "net.state"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(jn.InputError, match=message):
        build()
