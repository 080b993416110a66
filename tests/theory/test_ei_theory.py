import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import jaxnet as jn
from jaxnet.theory import EIMeanField


def test_reference_fixed_points_and_their_range():
    points = EIMeanField().fixed_points()
    np.testing.assert_allclose(points.rate, [0.103236, 0.105540, 0.127849], atol=1e-6)
    np.testing.assert_allclose(points.overlap, [0, 0.124962, 0.953164], atol=1e-6)
    eigenvalues = [[-0.25938, -5.62890], [0.26457, -5.55055], [-0.88111, -2.49293]]
    np.testing.assert_allclose(points.eigenvalues, eigenvalues, atol=1e-5)
    assert EIMeanField().bistable_range() == pytest.approx((5.76565, 10.80170), abs=1e-5)


@pytest.mark.parametrize(
    ("strength", "stable"),
    [(0, [1]), (5.7656, [1]), (5.7657, [1, 0, 1]), (10.8, [1, 0, 1]), (10.81, [1, 0, 1])],
)
def test_fixed_points_are_found_right_up_to_a_bifurcation(strength, stable):
    field = EIMeanField(strength)
    points = field.fixed_points()
    assert points.stable.tolist() == stable
    assert points.stable[points.overlap == 0].item() == (strength < 10.8017)
    np.testing.assert_allclose(field.flow(points.rate, points.overlap), 0, atol=1e-11)


@pytest.mark.parametrize("spread", [0, 0.8])
def test_nullclines_and_branches_are_zeros_of_the_flow(spread):
    field, overlaps = EIMeanField(9, 0.2, 30, 4, spread), np.linspace(-1, 1, 9)
    assert np.abs(field.flow(field.rate_nullcline(overlaps), overlaps)[0]).max() < 1e-10
    assert np.abs(field.flow(*field.overlap_nullcline())[1]).max() < 1e-10
    for strength, rate, overlap, _ in list(zip(*field.branches()[1], strict=True))[::40]:
        flow = EIMeanField(strength, 0.2, 30, 4, spread).flow(rate, overlap)
        np.testing.assert_allclose(flow, 0, atol=1e-10)


@pytest.mark.parametrize("spread", [0.3, 2, 30])
def test_smoothed_gain_is_the_gaussian_average(spread):
    exact = quad(lambda z: expit(1.5 + spread * z) * norm.pdf(z), -9, 9, points=[0], limit=200)[0]
    assert jn.theory.smoothed_gain(1.5, spread) == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize(
    ("disorder", "load", "cued", "expected"),
    [
        (2, 0, False, (0.10352, 0, 0.21073)),
        (2, 0, True, (0.12974, 0.94455, 0.62485)),
        (0, 0.02, True, (0.12866, 0.95304, 0.42793)),
        (2, 0.02, True, (0.13063, 0.94455, 0.76396)),
    ],
)
def test_reference_disordered_states(disorder, load, cued, expected):
    state = jn.theory.ei_disordered_state(disorder=disorder, load=load, cued=cued)
    assert state[:3] == pytest.approx(expected, abs=1e-5)
    assert state.stable


def test_the_background_gives_way_at_its_capacity():
    capacity = jn.theory.ei_background_capacity()
    assert capacity == pytest.approx(0.02624, abs=1e-5)
    below, above = (
        jn.theory.ei_disordered_state(load=x * capacity, cued=False) for x in (0.9, 1.1)
    )
    assert below.stable and below.spread == 0
    assert not above.stable


def test_balanced_couplings_reduce_to_what_was_asked():
    couplings = jn.EICouplings.balanced(777, inhibition=20.0, drive=-1.0)
    assert jn.theory.ei_reduction(777, couplings) == pytest.approx((20, -1))


def test_what_the_theory_cannot_answer_is_refused():
    with pytest.raises(jn.InputError, match="inhibition"):
        EIMeanField(inhibition=-1)
    with pytest.raises(jn.SolveError, match="no steady state"):
        jn.theory.ei_disordered_state(load=1.0)


@pytest.mark.parametrize(("strength", "marked"), [(8, 3), (2, 1)])
def test_figures_show_every_fixed_point(strength, marked):
    field = EIMeanField(strength)
    plane = jn.plot.phase_plane(field, *field.trajectory(0.1, 0.3, np.linspace(0, 5)))
    assert sum(len(line.get_xdata()) for line in plane.lines if line.get_marker() == "o") == marked
    top = np.nanmax(
        [np.nanmax([0, *line.get_ydata()]) for line in jn.plot.bifurcation(field).lines]
    )
    assert top == pytest.approx(0.968, abs=1e-3)
    plt.close("all")
