"""The Rosenbrock-W solver on its own."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

from jaxnet.simulation.rosenbrock import LowRankImplicit

MEAN, START = np.full((1, 4), 0.5), np.array([0.3, -1.0, 0.8, 2.0])


def field(time, state, xp=jnp):
    return xp.sin(xp.roll(state, 1)) - state - 3 * state.mean() + xp.cos(2 * time)


def step(field, modes, dt):
    solver, term = (
        LowRankImplicit(modes, jnp.ones(())),
        diffrax.ODETerm(lambda t, y, _: field(t, y)),
    )
    end, error, path, *_ = solver.step(term, 0.0, dt, jnp.asarray(START), None, None, False)
    return end, error, solver.interpolation_cls(t0=0.0, t1=dt, **path).evaluate(0.4 * dt)


@pytest.mark.parametrize("modes", [MEAN, np.eye(4)[:2]], ids=["right modes", "wrong modes"])
def test_its_orders_hold_whatever_the_modes(modes, float64):
    exact = scipy.integrate.solve_ivp(
        field, (0, 0.01), START, "DOP853", args=(np,), rtol=1e-13, atol=1e-15, dense_output=True
    ).sol

    def errors(dt):
        end, estimate, between = jax.jit(step, static_argnums=0)(field, modes, dt)
        return np.abs([end - exact(dt), estimate, between - exact(0.4 * dt)]).max(axis=1)

    np.testing.assert_allclose(np.log2(errors(0.01) / errors(0.005)), [4, 3, 3], atol=0.15)


def test_one_long_step_damps_a_stiff_mode(float64):
    end = step(lambda _, state: -state - 1e7 * state.mean(), MEAN, 0.1)[0]
    np.testing.assert_allclose(end, (START - START.mean()) * np.exp(-0.1), atol=1e-5)
