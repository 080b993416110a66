"""A function that has come to compute something else never gets its old compiled program."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnet as jn

SETTINGS = {}


def scaled(drive):
    return SETTINGS["scale"] * jnp.tanh(drive) + SETTINGS["offsets"]


class ScaledGain(eqx.Module):
    def __call__(self, drive):
        return scaled(drive)


class Model(eqx.Module):
    def vector_field(self, state, input):
        return scaled(0.4 + input["drive"] if isinstance(input, dict) else 0.4) - state


def network(gain):
    return jn.RateNetwork(np.zeros((2, 2)), gain, bias=0.4)


def settled(net):
    inputs = {"drive": np.zeros(2)} if isinstance(net, Model) else None
    return jn.simulate(net, np.zeros(2), 25.0, inputs, dt=0.25, times=[25.0]).final


@pytest.mark.parametrize(
    ("net", "solve"),
    [
        (network(scaled), settled),
        (network(ScaledGain()), lambda net: jax.jit(lambda: settled(net))()),
        (Model(), settled),
        (network(scaled), lambda net: jn.fixed_points(net, np.zeros(2)).states[0]),
    ],
    ids=["function", "module under jit", "model", "analysis"],
)
def test_a_changed_global_is_seen(net, solve, monkeypatch):
    cleared, clear = [], jax.clear_caches
    SETTINGS.update(scale=2.0, offsets=np.zeros(2, np.float32))
    solve(net)
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(clear()))
    assert_allclose(solve(net), 2 * np.tanh(0.4), rtol=1e-5)
    assert not cleared
    SETTINGS["scale"] = -5.0
    assert_allclose(solve(net), -5 * np.tanh(0.4), rtol=1e-5)
    SETTINGS["offsets"][1] = 3
    assert_allclose(solve(net), -5 * np.tanh(0.4) + np.array([0, 3]), rtol=1e-5)


def test_callbacks_and_derivative_rules_are_not_taken_for_changes(monkeypatch):
    def gain(drive):
        jax.debug.callback(lambda _: None, drive)
        return by_vjp(2.0)(eqx.error_if(jax.nn.relu(drive), drive[0] > 9, "too high"))

    monkeypatch.setattr(jax, "clear_caches", lambda: pytest.fail("the caches were emptied"))
    for _ in range(2):
        assert_allclose(settled(network(gain)), 0.4, rtol=1e-5)


def by_jvp(slope):
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda primals, tangents: (same(*primals), slope * tangents[0]))
    return same


def by_vjp(slope):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (same(x), None), lambda _, cotangent: (slope * cotangent,))
    return same


@pytest.mark.parametrize("rule", [by_jvp, by_vjp])
@pytest.mark.parametrize("kind", [float, lambda slope: np.full(1, slope, np.float32)])
def test_each_derivative_rule_gets_its_own_gradient(rule, kind, caplog):
    def gradient(slope):
        def seen(start):
            observe, net = rule(kind(slope)), jn.linear_network([[0.0]])
            return jn.simulate(net, start, 1.0, dt=0.01, times=[1.0], observe=observe).states.sum()

        return jax.grad(seen)(jnp.ones(1))

    assert_allclose([gradient(3), gradient(-7)], np.exp(-1) * np.array([[3], [-7]]), rtol=1e-4)
    with jax.log_compiles():
        gradient(3)
    assert "_solve" not in caplog.text
