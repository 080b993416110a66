from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn

TIMES = np.array([0.5, 1.0, 2.0])
START = np.array([[1.0, 2.0, 3.0], [-1.0, 0.0, 1.0]])
DECAY = START[:, None] * np.exp(-TIMES)[:, None]


def decaying():
    return jn.RateNetwork(np.zeros((3, 3)), gain=jnp.tanh)


def test_the_trajectory_loss_is_the_mean_square_over_what_was_recorded(dtype):
    noise = np.random.default_rng(0).normal(size=(2, 3, 2))
    noise[0, 1, 0] = np.nan
    loss = jn.TrajectoryLoss(START, TIMES, DECAY[..., [2, 0]] + noise, neurons=[2, 0], dt=0.01)
    value, gradient = eqx.filter_value_and_grad(loss)(decaying())
    assert value == pytest.approx(np.nanmean(noise**2), rel=1e-4)
    assert np.isfinite(gradient.weights.matrix).all()


def test_fit_recovers_the_weights_behind_noisy_trajectories():
    random, times = np.random.default_rng(0), np.linspace(0.2, 5, 25)
    weights = random.normal(0, 1.2 / np.sqrt(10), (10, 10))
    initial, inputs = random.uniform(-1, 1, (32, 10)), random.normal(size=(32, 10))
    net = jn.RateNetwork(weights, jnp.tanh)
    states = jn.simulate(net, initial, 5, inputs, times=times, dt=0.1).states
    recorded = states + random.normal(0, 0.05, states.shape)
    loss = jn.TrajectoryLoss(initial, times, recorded, inputs, dt=0.1)
    blank = jn.RateNetwork(np.zeros((10, 10)), jnp.tanh)
    fitted = jn.fit(blank, loss, lambda net: net.weights, steps=400, progress=False)
    assert np.corrcoef(weights.ravel(), fitted.model.weights.matrix.ravel())[0, 1] > 0.99
    assert fitted.losses[-1] == pytest.approx(0.05**2, rel=0.1)
    assert jn.plot.losses(fitted).lines[0].get_ydata().shape == (400,)


class State(NamedTuple):
    rates: jax.Array
    fatigue: jax.Array


class Oscillator(eqx.Module):
    strength: float

    def vector_field(self, state, input):
        return State(-self.strength * state.fatigue, state.rates)


def test_a_users_own_module_is_fitted_from_part_of_its_state():
    recorded = np.cos(1.5 * TIMES)[:, None]
    initial = State(jnp.ones(1), jnp.zeros(1))
    loss = jn.TrajectoryLoss(initial, TIMES, recorded, observe=lambda state: state.rates)
    fitted = jn.fit(Oscillator(1.0), loss, steps=200, optimizer=optax.adam(0.05), progress=False)
    assert fitted.model.strength == pytest.approx(1.5**2, rel=1e-3)


def test_the_fixed_point_loss_is_the_mean_squared_flow(dtype):
    assert jn.FixedPointLoss(START)(decaying()) == pytest.approx(np.mean(START**2))
    loss = jn.FixedPointLoss(State(jnp.array([1.0]), jnp.array([3.0])))
    assert loss(Oscillator(2.0)) == pytest.approx((36 + 1) / 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recorded": DECAY[0]}, "simulation's shape"),
        ({"recorded": DECAY * np.nan}, "no values"),
        ({"recorded": DECAY + np.inf}, "finite"),
        ({"neurons": [3]}, "among the 3 neurons"),
        ({"times": TIMES[::-1]}, "in order"),
    ],
)
def test_a_recording_that_does_not_match_is_refused(changes, message):
    with pytest.raises(jn.InputError, match=message):
        arguments = {"initial": START, "times": TIMES, "recorded": DECAY, "dt": 0.01}
        jax.eval_shape(jn.TrajectoryLoss(**arguments | changes), decaying())
