"""The contract of `AbstractNetwork`: a ring of two variables gets all that `jn.ring` gets."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn

SIZE, ANGLES, KEY = 48, np.array([-2.0, 0.3, 1.7]), jax.random.key(5)
TAU, SYNAPTIC_TAU = 0.02, 0.06  # in seconds


class State(NamedTuple):
    synapses: jax.Array
    rates: jax.Array


def synaptic_ring():
    """Its own equations. It has the bumps of `jn.ring`, which move (tau + tau_s) / tau slower."""

    class SynapticRing(jn.AbstractNetwork):
        weights: jn.AbstractWeights
        positions: jax.Array
        tau: State

        def vector_field(self, state, input=0.0):
            return State(
                (state.rates - state.synapses) / self.tau.synapses,
                (self.firing_rates(state, input) - state.rates) / self.tau.rates,
            )

        def firing_rates(self, state, input=0.0):
            return jax.nn.sigmoid(self.weights.apply(state.synapses) + 1 + input)

        def initial_state(self):
            return State(jnp.zeros(SIZE), jnp.zeros(SIZE))

        def activity(self, state):
            return state.synapses

    ring = jn.ring(SIZE)
    return SynapticRing(ring.weights, ring.positions, State(*jnp.array([SYNAPTIC_TAU, TAU])))


class AdaptingRing(eqx.Module):
    """A plain module around a built-in ring, which declares nothing."""

    ring: jn.RateNetwork
    m: jax.Array = eqx.field(converter=jnp.asarray)
    tau_a: jax.Array = eqx.field(converter=jnp.asarray, default=10.0)

    def vector_field(self, state, input=0.0):
        u, a = state["u"], state["a"]
        return {"u": self.ring.vector_field(u, input - a), "a": (self.m * u - a) / self.tau_a}


class Case(NamedTuple):
    net: eqx.Module
    tau: float
    activity: object
    weights: object
    size: float  # of a weak input

    def angle(self, state):
        return jn.decode_angle(self.activity(state))

    def noisy(self, strength):
        errors = strength / SIZE * np.random.default_rng(3).normal(size=(SIZE, SIZE))
        return eqx.tree_at(self.weights, self.net, self.weights(self.net) + errors), errors


WRAPPERS = [
    pytest.param(f"{form} form inside", marks=pytest.mark.slow) for form in ("voltage", "rate")
]


@pytest.fixture(scope="module", params=["own equations", *WRAPPERS])
def case(request):
    if request.param == "own equations":
        return Case(synaptic_ring(), SYNAPTIC_TAU, lambda x: x.rates, lambda m: m.weights, 0.02)
    ring, m, size = jn.gaussian_ring(SIZE), 0.04, 2e-4
    if request.param == "rate form inside":
        ring, m, size = jn.ring(SIZE), 0.3, 0.01
    return Case(AdaptingRing(ring, m), 10.0, lambda x: x["u"], lambda m: m.ring.weights, size)


@pytest.fixture(scope="module")
def manifold(case):
    return jn.slow_manifold(case.net)


def test_a_bump_is_a_fixed_point_at_its_angle(case):
    bumps = jn.bump(case.net, ANGLES)
    np.testing.assert_allclose(case.angle(bumps), ANGLES, atol=1e-5)
    run = jn.simulate(case.net, bumps, 10 * case.tau)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), run.final, bumps)
    assert set(jn.fixed_points(case.net, bumps).stability) == {"marginal"}


def test_a_cue_draws_the_bump(case):
    cue = 20 * case.size * jn.cue(case.net, 0.8)
    run = jn.simulate(case.net, jn.bump(case.net, 0.3), 500 * case.tau, cue)
    assert case.angle(run.final) == pytest.approx(0.8, abs=2e-3)


@pytest.mark.parametrize("fixed", [False, True], ids=["adaptive", "fixed"])
def test_a_velocity_moves_it_exactly(case, fixed):
    speeds, span = np.array([0.1, -0.25]) / case.tau, 4 * case.tau
    velocity = jn.Velocity(jn.Pulse(speeds, stop=span))
    dt = case.tau / 100 if fixed else None
    run = jn.simulate(case.net, jn.bump(case.net, 0.2), 3 * span, velocity, dt=dt)
    np.testing.assert_allclose(case.angle(run.final), 0.2 + speeds * span, atol=1e-3)


def test_the_manifold_has_the_angle_as_its_coordinate(case, manifold):
    assert manifold.closed and manifold.is_continuum and manifold.net is not None
    np.testing.assert_allclose(manifold.decode(jn.bump(case.net, ANGLES)), ANGLES, atol=1e-5)
    traced = jn.slow_manifold(case.net, jn.bump(case.net, np.linspace(-3, 3, 12)))
    np.testing.assert_allclose(case.angle(traced.at(ANGLES)), ANGLES, atol=1e-3)
    assert traced.gap == pytest.approx(float(manifold.gap), rel=0.03)


def test_the_null_vector_points_to_larger_angles(case):
    state = jn.bump(case.net, ANGLES)
    right, _ = jn.null_vectors(case.net, state)
    assert np.all(jax.jvp(case.angle, (state,), (right,))[1] > 0)


@pytest.mark.slow
def test_drift_is_what_simulation_measures(case, manifold):
    cue = case.size * np.cos(np.arange(SIZE) * 2 * np.pi / SIZE)
    for change in {"bias": cue}, {"weights": case.noisy(5 * case.size)[1]}:
        both = jn.measure_drift(manifold, ANGLES, **change)
        largest = np.abs(both.predicted).max()
        np.testing.assert_allclose(both.measured, both.predicted, atol=0.04 * largest)
    np.testing.assert_allclose(jn.resting_points(manifold, bias=cue).stable, 0, atol=1e-2)


@pytest.mark.slow
def test_poisson_noise_spreads_it_as_predicted(case, manifold):
    noise = jn.Poisson(2e4 / case.tau)
    both = jn.measure_diffusion(manifold, 0.3, noise, KEY, trials=150)
    assert both.measured == pytest.approx(both.predicted, abs=4 * both.error)
    assert both.error < 0.15 * both.predicted


@pytest.mark.slow
def test_slow_synapses_slow_the_drift_and_the_diffusion_as_theory_says(float64):
    slow, plain = jn.slow_manifold(synaptic_ring()), jn.slow_manifold(jn.ring(SIZE, tau=TAU))
    share, cue = TAU / (TAU + SYNAPTIC_TAU), 0.1 * jn.cue(plain.net, 1.0)
    for quantity, power in [
        (lambda manifold: jn.drift(manifold, ANGLES[1:], bias=cue), 1),
        (lambda manifold: jn.diffusion(manifold, ANGLES, jn.Poisson(40)), 2),
    ]:
        np.testing.assert_allclose(quantity(slow), share**power * quantity(plain), rtol=1e-3)


@pytest.mark.slow
def test_drift_has_a_gradient_under_jit():
    def speed(tau):
        net = eqx.tree_at(lambda net: net.tau.synapses, net0, tau)
        return jn.drift(jn.slow_manifold(net), 0.5, bias=0.1 * jn.cue(net, 1.0))

    net0 = synaptic_ring()
    value, slope = jax.jit(jax.value_and_grad(speed))(jnp.asarray(SYNAPTIC_TAU))
    assert slope == pytest.approx(-float(value) / (TAU + SYNAPTIC_TAU), rel=2e-3)


@pytest.mark.slow
def test_tuning_stills_it_and_the_result_can_be_saved(case, manifold, tmp_path):
    noisy, _ = case.noisy(50 * case.size)
    tuned = jn.tune_drift(noisy, manifold, steps=300, progress=False)
    assert type(tuned.model) is type(case.net) and tuned.reduction > 100

    custom = {"ring": type(case.net), "state": State}
    jn.save(tmp_path / "ring.jaxnet", tuned.model, custom=custom)
    loaded = jn.load(tmp_path / "ring.jaxnet", custom=custom)
    assert eqx.tree_equal(loaded, tuned.model)
    ends = [
        case.angle(jn.simulate(net, manifold.at(ANGLES), 100 * case.tau).final)
        for net in (noisy, loaded)
    ]
    assert np.abs(ends[1] - ANGLES).max() < 0.1 * np.abs(ends[0] - ANGLES).max()
