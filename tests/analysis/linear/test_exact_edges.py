"""The exact solution at an input's edges."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnet as jn


def test_edges_that_coincide_each_have_their_own_derivative(dtype):
    def final(stop, start):
        inputs = jn.Pulse([2.0], 0.5, stop) + jn.Pulse([-5.0], start, 2.5)
        return jn.exact_solution(jn.linear_network([[0.0]]), np.zeros(1), 3.0, inputs)[0]

    assert_allclose(jax.grad(final, (0, 1))(1.5, 1.5), np.exp(-1.5) * np.array([2, 5]), rtol=1e-4)


def test_a_brief_late_pulse_keeps_its_area():
    pulse = jn.Pulse([400.0], 5000.0, 5000.0025)
    final = jn.exact_solution(jn.linear_network([[1.0]]), np.zeros(1), 5100.0, pulse)
    assert final.item() == pytest.approx(1, rel=1e-3)
