import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.stats import norm

import jaxnet as jn
from jaxnet import theory

LOADS = [0.02, 0.05, 0.10, 0.12, 0.13]
LEVELS, THRESHOLDS = [0.1, 0.05, 0.02, 0.01], [0.56, 0.62, 0.66, 0.68]

REFERENCE = [
    ("hopfield_capacity", (), 0.1379056, 1e-7),
    ("hopfield_capacity", ([1.0, 3.0],), [0, 0], 0),
    ("hopfield_overlap", (LOADS,), [1.0, 0.999992, 0.997999, 0.993223, 0.987212], 1e-6),
    ("hopfield_overlap", ([0.0, 0.139, 0.0], [0.0, 0.0, 1.0]), [1, 0, 0], 0),
    (
        "hopfield_overlap",
        ([0.02, 0.02, 0.05, 0.05, 0.10], [0.5, 0.6, 0.3, 0.4, 0.2]),
        [0.945004, 0.879290, 0.991165, 0.966187, 0.989085],
        1e-6,
    ),
    ("retrieval_temperature", (LOADS,), [0.71648, 0.54226, 0.31543, 0.21509, 0.14892], 1e-5),
    ("retrieval_temperature", ([0.0, 0.14],), [1.0, np.nan], 0),
    ("spin_glass_temperature", (0.09,), 1.3, 1e-12),
    ("mixture_capacity", (), 0.029942, 1e-6),
    ("mixture_temperature", (), 0.459794, 1e-6),
    ("mixture_overlap", (0.0, [0.0, 0.3, 0.47]), [0.5, 0.480439, 0.0], 1e-6),
    ("mixture_overlap", ([0.005, 0.031],), [0.5, 0.0], 1e-6),
    ("signal_to_noise_capacity", (), 2 / np.pi, 1e-10),
    (
        "signal_to_noise_overlap",
        ([0, 0.2, 0.4, 0.5, 0.8],),
        [1, 0.969899, 0.786118, 0.617447, 0],
        1e-6,
    ),
    ("signal_to_noise_step", ([0.3, 0.5], [0.1, 0.2]), [0.657218, 0.736448], 1e-6),
    (
        "second_step_overlap",
        ([0.3, 0.5, 0.5], [0.1, 0.1, 0.2]),
        [0.709025, 0.950469, 0.737533],
        1e-6,
    ),
    ("amari_maginu_capacity", (), 0.159608, 1e-6),
    ("amari_maginu_basin", ([0.03, 0.08, 0.12, 0.17],), [0.0495, 0.1543, 0.2787, np.nan], 1e-4),
    ("gardner_capacity", ([0, 0.5, 1, 2],), [2, 0.961205, 0.519572, 0.200231], 1e-6),
    ("gardner_margin", ([0.5, 1, 1.5, 2, 3],), [1.034, 0.471, 0.186, 0, np.nan], 1e-3),
    ("pseudoinverse_margin", (0.2,), 2.0, 1e-12),
    ("dense_bit_error", (100, 600, 3), norm.sf(np.sqrt(100**2 / (3 * 600))), 1e-12),
    ("dense_capacity", (100, [2, 4]), np.array([100, 100**3 / 15]) / (2 * np.log(100)), 1e-8),
    ("sparse_threshold", (LEVELS,), THRESHOLDS, 1e-12),
    ("sparse_capacity", (LEVELS, THRESHOLDS), [0.4409, 0.9299, 2.1828, 4.0882], 2e-4),
    ("sparse_envelope", (LEVELS,), [0.4410, 0.9429, 2.3141, 4.3677], 1e-4),
    (
        "sparse_overlap",
        ([0.22, 0.47, 1.16, 2.18], LEVELS, THRESHOLDS),
        [0.985526, 0.979143, 0.976533, 0.976491],
        1e-6,
    ),
    ("sparse_overlap", ([0.0, 0.45], 0.1, 0.56), [1, 0], 1e-12),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "arguments", "expected", "tolerance"), REFERENCE)
def test_reference_values(name, arguments, expected, tolerance):
    assert_allclose(getattr(theory, name)(*arguments), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("load", "temperature"), [(0.13, 0.02), (0.08, 0.33), (0.001, 0.9)])
def test_the_overlap_is_where_plain_iteration_of_the_equations_ends(load, temperature):
    def average(power, m, noise):
        def integrand(z):
            return np.tanh((m + noise * z) / temperature) ** power * np.exp(-z * z / 2)

        edge = max(-m / noise, -8.9)
        return quad(integrand, -9, 9, points=[edge], epsabs=1e-12)[0] / np.sqrt(2 * np.pi)

    m, q = 1.0, 1.0
    for _ in range(150):
        noise = np.sqrt(load * q) / (1 - (1 - q) / temperature)
        m, q = average(1, m, noise), average(2, m, noise)
    assert theory.hopfield_overlap(load, temperature) == pytest.approx(m, abs=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_phase_diagram_has_retrieval_exactly_below_its_boundary():
    loads, temperatures = np.linspace(0, 0.137, 20), np.linspace(0, 1.2, 24)[:, None]
    overlaps = theory.hopfield_overlap(loads, temperatures)
    assert np.array_equal(overlaps > 0, temperatures < theory.retrieval_temperature(loads))


def test_unbiased_coding_at_zero_threshold_is_half_a_hopfield_network():
    # With 0/1 neurons the mean activity adds as much noise again, which about halves capacity.
    assert theory.sparse_capacity(0.5, 0.0) == pytest.approx(
        theory.hopfield_capacity() / 2, rel=0.1
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.hopfield_overlap(-0.1), "`load` must be finite"),
        (lambda: theory.hopfield_overlap(0.1, np.nan), "`temperature`"),
        (lambda: theory.hopfield_overlap([0.1, 0.2], [0, 0, 0]), "broadcast"),
        (lambda: theory.gardner_capacity("wide"), "real numbers"),
        (lambda: theory.mixture_overlap(0.01, 0.1), "only at zero"),
        (lambda: theory.sparse_capacity(0.1, 0.95), "must lie between"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()
