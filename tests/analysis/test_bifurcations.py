import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnet as jn


class Decision(eqx.Module):
    def vector_field(self, s, input=0.0):
        y = 270 * (0.2609 * s - 0.0497 * s[::-1] + 0.3255 + 0.00052 * input) - 108
        return -s / 0.1 + (1 - s) * 0.641 * y / -jnp.expm1(-0.154 * y)


class FitzHugh(eqx.Module):
    """With its voltage in units a thousand times smaller than its recovery's."""

    current: jax.Array

    def vector_field(self, state, input=0.0):
        v, w = state["v"] / 1e3, state["w"]
        return {"v": 1e3 * (v - v**3 / 3 - w + self.current), "w": (v + 0.7 - 0.8 * w) / 12.5}


def summary(found):
    return [point.kind for point in found.points], [point.parameter for point in found.points]


def test_one_guess_gives_the_whole_diagram_of_the_decision_network(dtype):
    found = jn.bifurcations(lambda _: Decision(), (-20, 80), [0.1, 0.1], input=lambda mu: mu)
    kinds, values = summary(found)
    assert kinds == ["fold", "fold", "branch", "branch", "fold", "fold"]
    assert_allclose(values, [-7.73183, -7.73183, 10.67681, 43.01819, 65.68199, 65.68199], atol=1e-4)
    assert_allclose(
        [found.points[2].state, found.points[3].state], [2 * [0.144011], 2 * [0.530901]], atol=1e-5
    )
    assert_allclose(found.points[0].state, found.points[1].state[::-1], atol=1e-5)
    symmetric = found.branches[0]
    assert_allclose(symmetric.unstable_modes, abs(symmetric.parameter - 26.8475) < 16.1707)
    labels = jn.plot.bifurcation(found).get_legend_handles_labels()[1]
    assert set(labels) == {"stable", "unstable", "fold", "branch"}


def test_hopf_points_and_their_frequency_in_unlike_units():
    found = jn.bifurcations(lambda i: FitzHugh(jnp.asarray(i)), (0, 2), {"v": [0.0], "w": [0.0]})
    v = np.sqrt(1 - 0.8 / 12.5) * np.array([-1, 1])  # where the trace is zero
    assert summary(found)[0] == ["hopf", "hopf"]
    assert_allclose(summary(found)[1], (v + 0.7) / 0.8 - v + v**3 / 3, atol=1e-6)
    assert found.points[0].frequency == pytest.approx(np.sqrt(1 / 12.5 - 0.064**2), rel=1e-5)


def test_a_map_is_judged_by_its_multipliers():
    class Delayed(eqx.Module):
        rate: jax.Array

        def __call__(self, input, x):
            return jnp.array([self.rate * x[0] * (1 - x[1]), x[0], -0.4 * self.rate * x[2]])

    found = jn.bifurcations(
        lambda r: jn.Discrete(Delayed(jnp.asarray(r))), (1.5, 2.7), [0.5, 0.5, 0]
    )
    assert summary(found)[0] == ["hopf", "flip"]
    assert_allclose([*summary(found)[1], found.points[0].frequency], [2, 2.5, np.pi / 3], atol=1e-6)


@pytest.mark.parametrize("size", [48, pytest.param(2000, marks=pytest.mark.slow)])
def test_the_cosine_ring_gains_its_bump_at_two_and_nowhere_else(size):
    guess = jn.cue(jn.ring(size), 0.3)
    found = jn.bifurcations(lambda j1: jn.cosine_ring(size, j1=j1), (1.5, 2.4), guess)
    assert summary(found) == (["branch"], [pytest.approx(2, abs=1e-6)])
    assert any((branch.states.min(axis=1) < 1e-9).any() for branch in found.branches)


@pytest.mark.slow
def test_the_adapting_ring_starts_to_travel_where_theory_says():
    class Adapting(eqx.Module):
        m: jax.Array

        def vector_field(self, state, input=0.0):
            u, a = state
            return ring.vector_field(u, -a), (self.m * u - a) / 16

    ring = jn.gaussian_ring(60, tau=2.0)  # a global, so that nothing is known of its symmetry
    bump = jn.bump(ring, 0.4)
    found = jn.bifurcations(lambda m: Adapting(jnp.asarray(m)), (0.03, 0.2), (bump, 0.1 * bump))
    assert summary(found) == (["branch"], [pytest.approx(2 / 16, abs=1e-4)])


@pytest.mark.slow
def test_the_balanced_memory_is_bistable_over_its_mean_fields_range():
    def memory(strength):
        return jn.ei_memory(np.arange(60) < 6, strength)

    kinds, values = summary(jn.bifurcations(memory, (3, 13), memory(8).state()))
    assert kinds == ["fold", "branch"]
    assert_allclose(values, jn.theory.EIMeanField().bistable_range(), atol=1e-4)


def test_the_phase_plane_has_the_nullclines_of_any_model():
    net, start = FitzHugh(jnp.array(0.5)), {"v": np.zeros((3, 1)), "w": np.arange(3.0)[:, None]}
    ax = jn.plot.phase_plane(net, jn.simulate(net, start, 50), jn.fixed_points(net, start))
    v, w = ax.collections[-1].get_paths()[0].vertices.T
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("v", "w")
    assert_allclose(w, (v / 1e3 + 0.7) / 0.8, atol=1e-4)
    assert jn.plot.phase_plane(Decision(), limits=((0, 1), (0, 1)), input=30).get_xlim() == (0, 1)
    ring = jn.ring(16)
    ax = jn.plot.phase_plane(ring, jn.simulate(ring, jn.cue(ring, np.arange(6.0)), 5))
    assert ax.get_xlabel() == "first principal component"
    plt.close("all")


def test_bad_requests_name_their_cause():
    def net(bias):
        return jn.RateNetwork([[2.0]], jnp.tanh, bias)

    for call, message in [
        (lambda: jn.bifurcations(net, (1, -1), [0.0]), "low below high"),
        (lambda: jn.bifurcations(net(0), (0, 1), [0.0]), "make_net"),
        (lambda: jn.bifurcations(lambda b: net(np.sin(b)), (0, 1), [0.0]), "jax.numpy"),
        (lambda: jn.plot.phase_plane(jn.ring(8), limits=((0, 1), (0, 1))), "has 8 variables"),
        (lambda: jn.plot.phase_plane(Decision()), "needs `limits`"),
    ]:
        with pytest.raises(jn.InputError, match=message):
            call()
