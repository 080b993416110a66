"""What trained networks have: inputs and readouts, maps, slow points and chaos."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxnet as jn
from jaxnet.sweeps.fingerprints import fingerprint

KEY = jax.random.key(0)
WEIGHTS, INTO, OUT = (np.random.default_rng(1).normal(size=s) / 4 for s in [(5, 5), (5, 2), (3, 5)])


def test_inputs_pass_through_the_input_weights_everywhere(dtype, tmp_path):
    net = jn.RateNetwork(WEIGHTS, jax.nn.identity, input_weights=INTO, readout=OUT)
    input = np.array([1.0, -2.0])
    rest = np.linalg.solve(np.eye(5) - WEIGHTS, INTO @ input)
    for state in (
        jn.simulate(net, np.zeros(5), 60, input).final,
        jn.exact_solution(net, np.zeros(5), 60, input),
        jn.steady_state(net, input),
        jn.frequency_response(net, input, [0.0])[0].real,
        jn.fixed_points(net, np.zeros(5), input).states[0],
    ):
        assert_allclose(net.output(state), OUT @ rest, atol=1e-5)
    assert_allclose(jn.impulse_response(net, input, 0.0), INTO @ input, atol=1e-6)
    jn.save(tmp_path / "net.jaxnet", net)
    assert eqx.tree_equal(jn.load(tmp_path / "net.jaxnet"), net)
    with pytest.raises(jn.InputError, match=r"\(\.\.\., 2\), one for each column"):
        jn.simulate(net, np.zeros(5), 1, np.ones(5))


def test_a_network_without_them_keeps_the_digest_that_sweep_folders_hold():
    assert fingerprint(jn.RateNetwork([[0.5]], jnp.tanh)) == "ca2832a113b902f7"


def test_every_analysis_is_at_its_input():
    net, state = jn.RateNetwork(WEIGHTS, jnp.tanh, input_weights=INTO), np.ones(5)
    input = np.array([3.0, 1.0])
    biased = jn.RateNetwork(WEIGHTS, jnp.tanh, INTO @ input)
    for analysis in (
        lambda *a, **k: jn.spectrum(*a, **k),
        lambda *a, **k: jn.modes(*a, **k).eigenvalues,
        lambda *a, **k: jn.transient_gain(*a, **k).gains[-1],
        lambda *a, **k: jn.stationary_covariance(*a, noise=1.0, **k),
        lambda *a, **k: jn.departure_from_normality(*a, **k),
        lambda *a, **k: jn.schur_form(*a, **k).eigenvalues.real.max(),
    ):
        assert_allclose(analysis(net, state, input=input), analysis(biased, state), atol=1e-5)
    with pytest.raises(jn.InputError, match="one constant input"):
        jn.spectrum(net, state, input=np.ones((4, 2)))


@pytest.mark.parametrize("kind", [eqx.nn.GRUCell, eqx.nn.LSTMCell])
def test_a_cell_is_iterated_step_for_step(kind, dtype):
    cell, inputs = kind(2, 4, key=KEY), np.random.default_rng(0).normal(size=(3, 7, 2))
    net = jn.Discrete(cell)
    pulse, state = jn.Pulse([1.0, 0], 1.5, 3.2), net.initial_state()
    run = jn.simulate(net, state, 7, jn.Sampled(np.arange(7), inputs) + pulse)
    for step in range(7):
        state = cell(inputs[1, step] + np.array([step in (2, 3), 0]), state)
        recorded = jax.tree.map(lambda part, step=step: part[1, step + 1], run.states)
        assert_allclose(recorded, state, atol=8 * np.finfo(dtype).eps)

    def loss(cell):
        return jax.tree.leaves(jn.simulate(jn.Discrete(cell), state, 2, inputs[0, 0]).final)[
            0
        ].sum()

    def by_hand(cell):
        return jax.tree.leaves(cell(inputs[0, 0], cell(inputs[0, 0], state)))[0].sum()

    assert_allclose(*(eqx.filter_grad(f)(cell).weight_hh for f in (loss, by_hand)), atol=1e-6)


@pytest.mark.parametrize("size", [3, 90])
def test_a_map_is_unstable_by_magnitude_and_not_by_real_part(size):
    def verdict(first):
        multipliers = np.r_[first, np.linspace(0.1, 0.5, size - 1)]
        net = jn.Discrete(eqx.Partial(lambda m, input, x: m * x, jnp.asarray(multipliers)))
        assert_allclose(jn.spectrum(net, np.zeros(size), 2), [first, 0.5], atol=1e-6)
        points = jn.fixed_points(net, np.full(size, 0.1))
        assert points.growth_rate[0] == pytest.approx(np.log(-first), abs=1e-6)
        return points.stability[0], points.unstable_modes[0]

    assert list(map(verdict, [-1.2, -1.0, -0.9])) == [
        ("unstable", 1),
        ("marginal", 0),
        ("stable", 0),
    ]


def test_what_a_map_cannot_do_is_refused():
    net = jn.Discrete(lambda input, x: x / 2)
    for call, message in [
        (lambda: jn.simulate(net, [1.0], 2.5), "must be whole"),
        (lambda: jn.simulate(net, [1.0], 2, dt=0.1), "leave out `dt`"),
        (lambda: jn.modes(net, [0.0]), "multipliers"),
        (lambda: jn.simulate(jn.Discrete(lambda input, x: (x, x)), [1.0], 2), "state's shape"),
    ]:
        with pytest.raises(jn.InputError, match=message):
            call()


def test_all_the_points_of_a_flip_flop_come_from_its_trajectories():
    file, random = np.load(Path(__file__).parent / "trained/flipflop.npz"), np.random.default_rng(0)
    net = jn.RateNetwork(file["W"], jnp.tanh, file["b"], form="voltage")
    corners = jn.fixed_points(net, jn.simulate(net, random.normal(size=(64, 48)), 50).final).states
    starts, goals = np.asarray(corners)[random.integers(8, size=(2, 128))]
    run = jn.simulate(net, starts, 3, jn.Pulse((goals - starts) / 2, stop=2), times=[1, 1.5, 2, 3])
    for points in jn.fixed_points(net, run.states, throw=False), jn.slow_points(net, run.states):
        assert np.bincount(points.unstable_modes).tolist() == [8, 12, 6, 1]
        assert np.abs(file["P"][:, None] - points.states).max(axis=-1).min(axis=1).max() < 1e-4


def test_a_ghost_is_where_scipy_finds_the_least_speed(dtype):
    weights, bias = np.array([[2.0, 0.3], [-0.2, 0.1]]), np.array([0.62, 0.1])
    found = jn.slow_points(
        jn.RateNetwork(weights, jnp.tanh), [[-0.9, 0], [1, 0], [-0.5, 0.5]], bias
    )
    ghost = scipy.optimize.minimize(
        lambda x: np.linalg.norm(np.tanh(weights @ x + bias) - x), [-0.7, 0], tol=1e-12
    )
    assert found.reached.tolist() == [1, 0, 1] and found.speed[0] < 1e-9 < 0.01 < ghost.fun
    assert_allclose([*found.states[1], found.speed[1]], [*ghost.x, ghost.fun], atol=1e-5)


def test_lorenz_exponents_for_a_batch():
    class Lorenz(eqx.Module):
        def vector_field(self, state, input=0.0):
            x, y, z = state
            return jnp.array([10 * (y - x), x * (input - z) - y, x * y - 8 / 3 * z])

    exponents = jn.lyapunov(
        Lorenz(), np.random.default_rng(0).normal(size=(2, 4, 3)), 150, 3, input=28
    )
    assert_allclose(exponents.mean(axis=(0, 1)), [0.9056, 0, -14.572], atol=0.03)
    assert_allclose(exponents.sum(axis=-1), np.full((2, 4), -41 / 3), rtol=1e-3)


def test_henon_exponents_are_per_step():
    henon = jn.Discrete(lambda input, x: jnp.array([1 - 1.4 * x[0] ** 2 + x[1], 0.3 * x[0]]))
    assert_allclose(
        jn.lyapunov(henon, [0.1, 0.1], 20_000, 2), [0.419, np.log(0.3) - 0.419], atol=0.01
    )
    with pytest.raises(jn.SolveError, match="run failed"):
        jn.lyapunov(henon, [9.0, 9.0], 20_000, 2)


@pytest.mark.slow
def test_a_random_network_is_chaotic_only_when_strong():
    random = np.random.default_rng(0)
    weights, start = random.normal(size=(200, 200)) / 200**0.5, random.normal(size=(4, 200))
    weak, strong = (
        jn.lyapunov(jn.RateNetwork(g * weights, jnp.tanh, form="voltage"), start, 1000)
        for g in (0.5, 3)
    )
    assert_allclose(weak, -0.475606, atol=2e-3)
    assert strong.mean() == pytest.approx(0.13, abs=0.03)


def test_a_task_is_learned_from_fresh_trials():
    def accumulate(key):
        inputs = jax.random.normal(key, (16, 5, 1))
        return (
            jnp.zeros(1),
            jn.Sampled(np.arange(5), inputs),
            inputs.cumsum(axis=1).at[:, 0].set(np.nan),
        )

    net = jn.RateNetwork([[0.5]], jax.nn.identity, input_weights=[[0.3]])
    loss = jn.TaskLoss(accumulate, np.arange(1, 6), dt=0.5)
    assert loss(net, KEY) != loss(net, jax.random.key(1))
    model = jn.fit(net, loss, steps=600, progress=False).model
    assert_allclose([model.weights.matrix, model.input_weights], 1, atol=0.01)
    with pytest.raises(jn.InputError, match="The targets must have"):
        jn.TaskLoss(accumulate, [1, 2], dt=0.5)(net, KEY)
