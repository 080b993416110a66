"""A user's own weights, inputs, solver and state shapes."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxnet as jn


class Kronecker(jn.AbstractWeights):
    outer: jax.Array
    inner: jax.Array

    @property
    def shape(self):
        return tuple(np.multiply(self.outer.shape, self.inner.shape).tolist())

    def multiply(self, rates):
        return (self.outer @ rates.reshape(self.outer.shape[1], -1) @ self.inner.T).ravel()


def kronecker(*shapes):
    factors = [0.4 * np.random.default_rng(sum(shape)).normal(size=shape) for shape in shapes]
    return Kronecker(*map(jnp.asarray, factors)), np.kron(*factors)


def test_own_weights_do_the_arithmetic_of_their_matrix(dtype, tmp_path):
    weights, matrix = kronecker((2, 3), (4, 1))
    changed = (2 * weights - np.ones((8, 3))).T / 4
    assert_allclose(changed.as_matrix(), (2 * matrix - 1).T / 4, atol=1e-6)
    assert_allclose(changed.T.apply(np.ones((5, 2, 3)))[4, 1], matrix.sum(1) / 2 - 0.75, atol=1e-6)
    jn.save(tmp_path / "w.jaxnet", changed, custom={"Kronecker": Kronecker})
    assert eqx.tree_equal(jn.load(tmp_path / "w.jaxnet", custom={"Kronecker": Kronecker}), changed)


def test_own_weights_are_simulated_analysed_and_differentiated():
    weights, matrix = kronecker((2, 2), (3, 3))
    net, starts = jn.linear_network(weights, 0.5), np.arange(12.0).reshape(2, 6)
    generator = (matrix - np.eye(6)) / 0.5
    exact = starts @ scipy.linalg.expm(generator).T
    assert_allclose(jn.simulate(net, starts, 1.0).final, exact, atol=1e-4)
    assert_allclose(
        jn.modes(net).eigenvalues[0].real, np.linalg.eigvals(generator).real.max(), 1e-5
    )

    def total(outer, build):
        return jn.simulate(jn.linear_network(build(outer)), starts, 1.0, dt=0.1).final.sum()

    builds = (lambda a: Kronecker(a, weights.inner)), (lambda a: jnp.kron(a, weights.inner))
    assert_allclose(*(jax.grad(total)(weights.outer, build) for build in builds), rtol=1e-4)


def test_own_weights_may_read_a_global():
    class Uniform(jn.AbstractWeights):
        shape = (1, 1)

        def multiply(self, rates):
            return strength * rates

    for strength in (0.5, -1.0):
        final = jn.simulate(jn.linear_network(Uniform()), [1.0], 1.0, dt=0.01).final
        assert_allclose(final, np.exp(strength - 1), rtol=1e-3)


class Ramp(jn.AbstractInput):
    """Rises from `height` at the start, with unit slope, and is cut off at the stop."""

    height: jax.Array
    start: jax.Array
    stop: jax.Array

    def at(self, time):
        return jnp.where((time >= self.start) & (time < self.stop), self.height + time, 0)

    def jumps(self):
        return [self.stop, self.start]


@pytest.mark.parametrize("dt", [None, 0.7])
def test_own_input_is_integrated_exactly_with_the_derivatives_of_its_jumps(dt, dtype):
    def area(start, stop):
        inputs = Ramp(jnp.array([[5.0], [-1.0]]), start, stop) + jn.Pulse([1.0], 2.0, 2.5)
        return jn.simulate(jn.linear_network([[1.0]]), [0.0], 3.0, inputs, dt=dt).final[:, 0]

    assert_allclose(area(0.3, 1.1), np.array([5, -1]) * 0.8 + (1.21 - 0.09) / 2 + 0.5, atol=1e-5)
    slopes = jax.grad(lambda *edges: area(*edges)[0], (0, 1))(0.3, 1.1)
    assert_allclose(slopes, [-5.3, 6.1], rtol=1e-4)


def test_parts_that_lack_their_method_name_it():
    class Empty(jn.AbstractWeights):
        shape = (2, 2)

    class Short(Empty):
        def multiply(self, rates):
            return rates[:1]

    for weights, message in (Empty(), "must define `multiply"), (Short(), r"shape \(\.\.\., 2\)"):
        with pytest.raises(jn.InputError, match=message):
            weights.as_matrix()
    with pytest.raises(jn.InputError, match="must define `at"):
        jn.simulate(jn.linear_network([[1.0]]), [0.0], 1.0, jn.AbstractInput())


def test_fixed_steps_call_a_solvers_own_step():
    class Clipped(diffrax.Heun):
        def step(self, *arguments):
            state, *rest = super().step(*arguments)
            return jnp.minimum(state, 2.0), *rest

    run = jn.simulate(jn.linear_network([[2.0]]), [1.0], 3.0, dt=0.01, solver=Clipped())
    assert_allclose(run.states[:, 0], np.minimum(np.exp(run.times), 2), rtol=1e-4)


class Hebbian(jn.AbstractNetwork):
    def vector_field(self, state, input=0.0):
        rates = state["r"]
        return {"r": input - rates, "W": jnp.outer(rates, rates), "age": jnp.ones(())}

    def initial_state(self):
        return {"r": np.zeros(3), "W": np.zeros((3, 3)), "age": 0.0}


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_declared_shapes_tell_a_matrix_from_a_batch(batch):
    rates = np.random.default_rng(0).normal(size=(*batch, 3))
    state = Hebbian().initial_state() | {"r": rates}
    run = jn.simulate(Hebbian(), state, 2.0, observe=lambda state: jnp.trace(state["W"]))
    learned = rates[..., None] * rates[..., None, :] * (1 - np.exp(-4)) / 2
    assert_allclose(run.final["W"], learned, atol=1e-5)
    assert_allclose(run.states[..., -1], np.trace(learned, axis1=-2, axis2=-1), rtol=1e-5)
    assert_allclose(run.final["age"], np.full(batch, 2.0), rtol=1e-6)
    assert_allclose(jn.spectrum(Hebbian(), state).sum(axis=-1), np.full(batch, -3))
    with pytest.raises(jn.InputError, match=r"'W': \(\.\.\., 3, 3\)"):
        jn.simulate(Hebbian(), state | {"W": np.zeros(9)}, 1.0)
