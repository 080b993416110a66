import numpy as np
import pytest
from scipy.stats import norm

from jaxnet.studies.sparse_capacity import climb
from jaxnet.studies.transitions import (
    extrapolate,
    find_crossing,
    find_window,
    fit_probit,
    fit_transition,
)


def test_expected_counts_give_back_the_curve():
    x, trials = np.array([0.14, 0.15, 0.17, 0.18]), np.full(4, 1000)
    fit = fit_transition(x, trials * norm.sf((x - 0.163) / 0.02), trials)
    assert (fit.midpoint, fit.width) == pytest.approx((0.163, 0.02), rel=1e-8)


@pytest.mark.parametrize("scatter", [0.0, 0.5])
def test_the_error_bar_matches_the_spread_even_if_pattern_sets_differ(scatter):
    random, x = np.random.default_rng(0), np.repeat(np.linspace(-1, 1, 5), 16)
    fits = [
        fit_transition(
            x, random.binomial(64, norm.sf(x + scatter * random.normal(size=80))), np.full(80, 64)
        )
        for _ in range(300)
    ]
    midpoints, errors, _ = np.array(fits).T
    assert errors.mean() == pytest.approx(midpoints.std(), rel=0.15)


@pytest.mark.parametrize(
    ("successes", "midpoint"),
    [
        ([8, 8, 0], 2.5),
        ([8, 4, 0], 2.0),
        ([8, 8, 4], 3.0),
        ([8, 7, 5], np.nan),
        ([0, 0, 0], np.nan),
        ([1, 4, 7], np.nan),
    ],
)
def test_a_step_is_interpolated_and_a_missed_transition_is_not_guessed(successes, midpoint):
    fit = fit_transition(np.array([1.0, 2, 3]), np.array(successes), np.full(3, 8))
    np.testing.assert_allclose(fit.midpoint, midpoint)


@pytest.mark.parametrize(("trials", "span"), [(8, 1), (2, 3), (1, 5)])
def test_a_step_seen_in_few_trials_is_uncertain(trials, span):
    x = np.arange(6.0)
    assert fit_transition(x, trials * (x < 3), np.full(6, trials)).error == span / np.sqrt(12)


def test_extrapolation_through_two_points():
    limit = extrapolate(np.array([1.0, 2, 3]), np.array([3, 5, np.nan]), np.array([0.3, 0.8, 1]))
    assert limit == pytest.approx((1, np.hypot(2 * 0.3, 0.8), 2, 0, 0))


@pytest.mark.parametrize("start", [1, 30, 1000, 9000])
def test_the_window_closes_on_the_transition_from_anywhere(start):
    low, high = find_window(lambda count: norm.sf((count - 1000) / 40), start, highest=10_000)
    assert 900 < low <= 967 and 1033 <= high < 1100


@pytest.mark.parametrize(("fraction", "end"), [(0.0, 1), (1.0, 10**6), (0.6, 10**6)])
def test_the_search_soon_ends_if_there_is_no_transition(fraction, end):
    tried = []
    assert find_window(lambda count: tried.append(count) or fraction, 1000, highest=10**6) is None
    assert end in tried and len(tried) <= 9


def test_a_long_tail_does_not_move_the_midpoint():
    x, trials = np.linspace(0.6, 1.8, 5), np.full(5, 10**4)
    successes = trials * norm.sf(2.5 * np.log(x))
    assert fit_transition(x, successes, trials).midpoint > 1.05
    assert fit_transition(x, successes, trials, skewed=True).midpoint == pytest.approx(1, abs=0.02)


def crossing_of(widths, draw):
    """Curves that all pass through 0.9 at x = 0.14, each measured within a width of its middle."""
    curves = []
    for width in widths:
        middle = 0.14 + norm.ppf(0.9) * width
        x = np.repeat(middle + width * np.linspace(-1, 1, 5), 16)
        curves.append(fit_probit(x, draw(norm.sf((x - middle) / width)), np.full(80, 64)))
    return find_crossing(curves)


def test_the_crossing_and_its_error_bar():
    exact = crossing_of([0.02, 0.01, 0.005], lambda chance: 64 * chance)
    assert (exact.place, exact.fraction, exact.chi_squared) == pytest.approx((0.14, 0.9, 0))
    random = np.random.default_rng(0)
    noisy = [crossing_of([0.02, 0.01, 0.005], lambda p: random.binomial(64, p)) for _ in range(200)]
    places, errors, _, misfits, _ = np.array(noisy).T
    assert errors.mean() == pytest.approx(places.std(), rel=0.15)
    assert misfits.mean() == pytest.approx(1, abs=0.3)


def test_parallel_curves_have_no_crossing():
    assert np.isnan(crossing_of([0.02, 0.0199], lambda chance: 64 * chance).place)


@pytest.mark.parametrize("start", [100, 5000])
def test_the_climb_finds_where_the_working_thresholds_run_out(start):
    def retrieves(count, threshold):
        return 0.02 * count**0.5 <= threshold <= 0.9 - 0.01 * count**0.5

    count, threshold = climb(retrieves, start, ceiling=0.9)
    assert 850 < count <= 900 and threshold == pytest.approx(0.6)
