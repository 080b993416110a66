"""A user's model, and a user's options, are read as meant or refused."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnet as jn
from jaxnet.core.hardware import assume

KEY = jax.random.key(0)


class Learning(eqx.Module):
    def vector_field(self, state, input=0.0):
        rates, weights = state["r"], state["W"].reshape(*state["W"].shape[:-1], -1)
        return {"r": weights @ rates - rates, "W": -weights * rates}


class Adapting(eqx.Module):
    def vector_field(self, state, input=0.0):
        return {"u": -state["u"], "a": state["u"] - state["a"]}


class Wrapper(eqx.Module):
    nets: tuple

    def vector_field(self, state, input=0.0):
        return sum(net.vector_field(state, input) for net in self.nets) / len(self.nets)


def leak(tau):
    return jn.linear_network(np.zeros((3, 3)), tau=tau)


@pytest.mark.parametrize("batch", [(), (5,), (2,)])
def test_a_matrix_in_the_state_is_not_taken_for_a_batch(batch):
    state = {"r": np.ones((*batch, 5)), "W": np.ones((*batch, 5, 5))}
    for call in (
        lambda: jn.simulate(Learning(), state, 1.0),
        lambda: jn.spectrum(Learning(), state),
    ):
        with pytest.raises(jn.InputError, match="define `initial_state`"):
            call()


def test_a_part_that_can_only_be_a_batch_is_broadcast():
    starts = np.arange(6.0).reshape(2, 3)
    run = jn.simulate(Adapting(), {"u": starts, "a": np.zeros(3)}, 1.0)
    assert_allclose(run.final["a"], starts / np.e, atol=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_a_wrapped_network_keeps_its_noise(count, dtype):
    net = Wrapper(count * (leak(0.02),))
    run = jn.simulate(net, np.zeros((2000, 3)), 0.2, noise=0.3, key=KEY, dt=0.001, times=[0.2])
    assert run.final.var() == pytest.approx(0.3**2 / (2 * 0.02), rel=0.06)


def test_networks_that_disagree_on_tau_need_the_module_to_say():
    with pytest.raises(Exception, match="Give the module its own"):
        jn.simulate(Wrapper((leak(1.0), leak(4.0))), np.zeros(3), 1.0, noise=0.3, key=KEY, dt=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dt": 0.1, "tolerance": 1e-3}, "for adaptive steps"),
        ({"noise": 0.1, "key": KEY, "tolerance": 1e-3}, "for adaptive steps"),
        ({"dt": 0.1, "adjoint": "backwards"}, "With fixed steps `adjoint`"),
        ({"adjoint": diffrax.BacksolveAdjoint()}, "With adaptive steps `adjoint`"),
        ({"fused": True}, "for fixed steps"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(options, message):
    with pytest.raises(jn.InputError, match=message):
        jn.simulate(leak(1.0), np.ones(3), 1.0, **options)


class Product(eqx.Module):
    def vector_field(self, state, input=0.0):
        return jnp.outer(state, state) @ state - state


@pytest.mark.parametrize("chosen", [None, "tensorfloat32"])
def test_a_users_products_are_accurate_on_a_gpu_unless_they_choose_otherwise(chosen, h100):
    with assume(h100), jax.default_matmul_precision(chosen):
        program = jax.make_jaxpr(lambda x: jn.simulate(Product(), x, 1.0, dt=0.1).final)(
            jnp.ones(3)
        )
    assert ("HIGHEST" in str(program)) == (chosen is None)
