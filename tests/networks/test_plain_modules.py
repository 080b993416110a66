"""What the defaults make of modules that declare nothing, however they are written."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnet as jn

KEY = jax.random.key(2)


class Pair(NamedTuple):
    tired: jax.Array
    voltage: jax.Array


LAYOUTS = {
    "tuple": (lambda state: (*state,), lambda u, a: (u, a)),
    "named": (lambda state: (state.voltage, state.tired), lambda u, a: Pair(a, u)),
    "joined": (lambda state: jnp.split(state, 2), lambda u, a: jnp.concatenate([u, a])),
}


class Adapting(eqx.Module):
    ring: jn.RateNetwork
    m: jax.Array
    layout: str = eqx.field(static=True, default="tuple")

    def vector_field(self, state, input=0.0):
        split, join = LAYOUTS[self.layout]
        u, a = split(state)
        return join(self.ring.vector_field(u, input - a), (self.m * u - a) / 10)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_form_of_the_state_is_found(layout):
    state = jn.bump(Adapting(jn.gaussian_ring(48), jnp.array(0.05), layout), 1.0)
    u, a = LAYOUTS[layout][0](state)
    # With a = m u, the bump is that of weights divided by 1 + m.
    assert_allclose(u, jn.bump(jn.gaussian_ring(48, strength=4 / 1.05), 1.0), atol=2e-5)
    assert_allclose(a, 0.05 * u, atol=2e-6)


@pytest.mark.slow
def test_a_bump_that_cannot_stay_still_gives_its_speed_of_travel():
    net = Adapting(jn.gaussian_ring(48), jnp.array(0.2))
    manifold = jn.slow_manifold(net)
    run = jn.simulate(net, manifold.at(0.0), 200.0, observe=lambda state: jn.decode_angle(state[0]))
    assert abs(manifold.flow[0]) > 0.03
    assert_allclose(np.unwrap(run.states), manifold.flow[0] * run.times, rtol=1e-3, atol=1e-3)


class Inhibited(eqx.Module):
    """Its own equations, with a plain matrix and one shared inhibitory variable."""

    weights: jax.Array
    positions: jax.Array

    def vector_field(self, state, input=0.0):
        rates = jax.nn.sigmoid(self.weights @ state[:-1] - 20 * state[-1] + 1 + input)
        return jnp.append(rates - state[:-1], 10 * (state[:-1].mean() - state[-1]))


class DeclaredInhibited(Inhibited, jn.AbstractNetwork):
    def initial_state(self):
        return np.zeros(len(self.weights) + 1)

    def activity(self, state):
        return state[:-1]


@pytest.mark.slow
def test_a_plain_matrix_and_a_shared_variable_go_through_drift_and_tuning():
    ring, angles = jn.ring(40), np.array([-1.0, 2.0])
    net = DeclaredInhibited(ring.weights.as_matrix() + 20 / 40, ring.positions)
    assert_allclose(jn.bump(net, angles)[:, :-1], jn.bump(ring, angles), atol=1e-4)
    manifold, errors = jn.slow_manifold(net), np.random.default_rng(0).normal(size=(40, 40)) / 40
    expected = jn.drift(jn.slow_manifold(ring), angles, weights=errors)
    assert_allclose(jn.drift(manifold, angles, weights=errors), expected, rtol=0.01)
    noisy = eqx.tree_at(lambda net: net.weights, net, net.weights + errors)
    tuned = jn.tune_drift(noisy, manifold, progress=False)
    assert tuned.reduction > 100 and isinstance(tuned.model.weights, jax.Array)


@pytest.mark.slow
def test_an_asymmetry_that_only_the_code_shows_is_not_missed():
    class Tilted(eqx.Module):
        ring: jn.RateNetwork

        def vector_field(self, state, input=0.0):
            return self.ring.vector_field(state, input + 0.02 * jnp.cos(self.ring.positions - 1))

    manifold = jn.slow_manifold(Tilted(jn.ring(32)))
    assert_allclose([*manifold.stable, *manifold.unstable], [1, 1 - np.pi], atol=0.01)


def test_spikes_drive_the_synapses_of_a_conductance_network():
    net = jn.ConductanceNetwork(np.zeros((3, 3)), 0.0, bias=15.0, synaptic_tau=4.0)  # half open
    covariance = jn.stationary_covariance(net, net.state(-50.0), noise=jn.Poisson(20))
    assert_allclose(covariance.diagonal(), np.repeat([0, 0.5 / 20 / (2 * 4)], 3), atol=1e-7)


def test_what_cannot_be_found_is_asked_for():
    class Twice(eqx.Module):
        ring: jn.RateNetwork

        def vector_field(self, state, input=0.0):
            return tuple(self.ring.vector_field(part, input) for part in state)

    class Decay(eqx.Module):
        def vector_field(self, state, input=0.0):
            return -state

    ring, zeros = jn.ring(8), np.zeros(8)
    noisy = {"noise": jn.Poisson(5), "key": KEY, "dt": 0.1}
    for call, message in [
        (lambda: jn.bump(Decay(), 0.0), "needs a field `positions`"),
        (lambda: jn.cue(Decay(), 0.0), "needs a field `positions`"),
        (lambda: jn.bump(Inhibited(jnp.eye(8), ring.positions), 0.0), r"`initial_state\(self\)`"),
        (lambda: jn.simulate(Decay(), zeros, 1.0, jn.Velocity(1.0)), "needs a ring or torus"),
        (lambda: jn.simulate(Decay(), zeros, 1.0, **noisy), "which rates spike"),
        (lambda: jn.simulate(Twice(ring), (zeros, zeros), 1.0, **noisy), "for its one state"),
    ]:
        with pytest.raises(jn.InputError, match=message):
            call()
