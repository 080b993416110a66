"""Memories other than Hebb's, against their definitions."""

import itertools
import math

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from plain_spins import by_matrix, hebb, noisy_cues, orders, signs, trajectory

import jaxnet as jn

KEY = jax.random.key(0)
PATTERNS = signs(0, 40, 151)
CUES = noisy_cues(1, PATTERNS, 9)


def assert_follows(memory, rule, cues, update, sweeps=6):
    out = jn.recall(memory, cues, update, key=KEY, max_sweeps=sweeps)
    final = trajectory(rule, cues, orders(update, KEY, cues.shape[1], sweeps))[:, -1]
    assert_array_equal(out.states, final)
    assert (final != cues).any()
    return out, final


def test_storkey_weights_follow_the_local_rule(dtype):
    matrix = np.zeros((151, 151))
    for pattern in PATTERNS[:37]:
        local = (matrix @ pattern)[:, None] - matrix * pattern  # h_ij, without k = j
        change = np.outer(pattern, pattern) - pattern[:, None] * local.T - local * pattern
        matrix += change / 151
        np.fill_diagonal(matrix, 0)
    weights = jn.Hopfield(PATTERNS, "storkey", count=37).weights.as_matrix()
    assert_allclose(weights, matrix, atol=10 * np.finfo(dtype).eps)


def test_pseudoinverse_weights_project_even_with_repeats(dtype):
    patterns = PATTERNS.copy()
    patterns[1], patterns[2], patterns[3] = patterns[0], -patterns[0], patterns[4]
    patterns[3, 7] *= -1  # so that neuron 7 alone tells two patterns apart
    matrix = np.linalg.pinv(patterns, 1e-10) @ patterns
    np.fill_diagonal(matrix, 0)
    memory = jn.Hopfield(patterns, "pseudoinverse")
    assert_allclose(memory.weights.as_matrix(), matrix, atol=20 * np.finfo(dtype).eps)
    assert_array_equal(jn.recall(memory, patterns[:9]).states, patterns[:9])


def test_real_digits_are_lost_by_hebb_and_kept_by_the_pseudoinverse(published):
    rows = np.loadtxt(published / "mnist_5k.csv.gz", delimiter=",", dtype=np.uint8)
    first = np.unique(rows[:, -1], return_index=True)[1]
    digits = np.where(rows[first, :-1] > 127, 1, -1)
    assert len(digits) == 10
    kept = {
        rule: (jn.recall(jn.Hopfield(digits, rule), digits).states == digits).all(1).sum()
        for rule in ("hebb", "pseudoinverse")
    }
    assert kept == {"hebb": 0, "pseudoinverse": 10}


def asymmetric_weights(structure):
    """Multiples of 1/7, so that exact ties are common and rounding would break them."""
    random = np.random.default_rng(2)
    matrix = random.integers(-2, 3, (151, 151)) * (random.random((151, 151)) < 0.1)
    if structure == "dense":
        return matrix / 7, matrix
    if structure == "sparse":
        matrix[5] = 0
        return scipy.sparse.coo_array(matrix / 7), matrix
    kernel = jn.Circulant(matrix[0])
    return (kernel + jn.Diagonal(matrix[1])) / 7, np.asarray(kernel.as_matrix()) + np.diag(
        matrix[1]
    )


@pytest.mark.parametrize(
    ("structure", "update", "plan"),
    [
        ("dense", "sequential", {"block": 64, "stages": ((9, 9), (4, 2))}),
        ("dense", "parallel", {}),
        ("sparse", "random", {"block": 64}),
        ("sparse", "parallel", {"on_gpu": True}),
        ("sum", "sequential", {"block": 64}),
    ],
)
def test_a_users_weights_equal_the_plain_loop(replan, structure, update, plan):
    replan(**plan)
    weights, matrix = asymmetric_weights(structure)
    out, final = assert_follows(jn.Hopfield(PATTERNS, weights), by_matrix(matrix), CUES, update)
    assert_allclose(out.overlaps, final @ PATTERNS.T / 151, atol=1e-6)
    assert_allclose(out.energy, -(final @ matrix * final).sum(1) / 14, atol=1e-3)


def test_a_users_rule_sees_only_the_stored_patterns():
    memory = jn.Hopfield(PATTERNS, lambda patterns: hebb(np.asarray(patterns)) / 151, count=20)
    assert_follows(memory, by_matrix(hebb(PATTERNS[:20])), CUES, "parallel")


def test_weights_that_never_settle_stop_at_a_finite_limit():
    out = jn.recall(jn.Hopfield([[1, 1]], [[0, 1], [-1, 0]]), [1, 1], "parallel")
    assert (out.sweeps, out.converged, out.cycling) == (1000, False, False)


@pytest.mark.parametrize("inputs", [10, 150])
def test_diluted_weights_are_hebbian_on_exactly_k_inputs(inputs):
    memory = jn.Hopfield(PATTERNS[:5], jn.diluted_rule(KEY, inputs=inputs))
    matrix = np.asarray(memory.weights.as_matrix())
    assert ((matrix != 0).sum(1) == inputs).all()
    assert_allclose(matrix * inputs, hebb(PATTERNS[:5]) * (matrix != 0), atol=1e-5)


def test_a_diluted_network_follows_the_signal_to_noise_map():
    patterns = jn.random_patterns(KEY, 20, 5000)
    memory = jn.Hopfield(patterns, jn.diluted_rule(KEY, inputs=50))
    out, overlap = jn.recall(memory, patterns, "parallel", max_sweeps=10), 1.0
    for _ in range(10):
        overlap = math.erf(overlap / math.sqrt(2 * 0.4))
    assert np.diagonal(out.overlaps).mean() == pytest.approx(overlap, abs=0.04)


def lower_energy(patterns, degree):
    def rule(states, i):
        rest = (states @ patterns.T - np.outer(states[:, i], patterns[:, i])).astype(object)
        gap = ((rest + patterns[:, i]) ** degree - (rest - patterns[:, i]) ** degree).sum(1)
        return np.where(gap == 0, states[:, i], np.where(gap > 0, 1, -1))

    return rule


@pytest.mark.parametrize(("degree", "update"), [(3, "sequential"), (4, "random"), (32, "parallel")])
def test_polynomial_spins_take_their_lower_energy(degree, update):
    memory = jn.PolynomialMemory(PATTERNS, degree, count=33)
    cues = signs(5, 4, 151)
    out, final = assert_follows(memory, lower_energy(PATTERNS[:33], degree), cues, update, 2)
    energy = -151 / degree * ((final @ PATTERNS[:33].T / 151) ** degree).sum(1)
    assert_allclose(out.energy, energy, rtol=1e-4)


def test_degree_two_is_the_hebb_rule_at_any_temperature(float64):
    memories = jn.PolynomialMemory(PATTERNS, 2), jn.Hopfield(PATTERNS)
    one, other = (jn.recall(memory, CUES, "parallel", 0.4, KEY, 5) for memory in memories)
    assert_array_equal(one.states, other.states)


def covariance(patterns, level):
    matrix = (patterns - level).T @ (patterns - level) / (patterns.shape[1] * level * (1 - level))
    np.fill_diagonal(matrix, 0)
    return matrix


@pytest.mark.parametrize("update", ["sequential", "parallel"])
def test_sparse_coding_equals_the_plain_loop(replan, update):
    replan(block=64, on_gpu=update == "parallel")
    patterns = jn.sparse_patterns(KEY, 90, 151, coding_level=0.1)
    memory = jn.SparseMemory(patterns, threshold=0.4321, coding_level=0.1, count=70)
    stored = patterns[:70].toarray()
    matrix = covariance(stored, 0.1)
    out, final = assert_follows(memory, lambda s, i: s @ matrix[i] > 0.4321, stored[:9], update)
    assert_allclose(out.overlaps[:, :70], final @ (stored - 0.1).T / (151 * 0.09), atol=1e-5)
    energy = 0.4321 * final.sum(1) - (final @ matrix * final).sum(1) / 2
    assert_allclose(out.energy, energy, atol=1e-3)


def test_sparse_coding_visits_follow_the_boltzmann_distribution(float64):
    patterns, trials = np.array([[1, 1, 0, 0], [0, 1, 1, 0]]), 40_000
    memory = jn.SparseMemory(patterns, threshold=0.1)
    out = jn.recall(memory, np.zeros((trials, 4)), "random", 0.5, KEY, 30)
    states = np.array(list(itertools.product([0, 1], repeat=4)))
    energy = 0.1 * states.sum(1) - (states @ covariance(patterns, 0.5) * states).sum(1) / 2
    expected = trials * np.exp(-energy / 0.5) / np.exp(-energy / 0.5).sum()
    visits = np.bincount(np.asarray(out.states, int) @ [8, 4, 2, 1], minlength=16)
    assert ((visits - expected) ** 2 / expected).sum() < 37.7  # chi-squared, p = 0.001


def test_neurons_below_threshold_fire_with_the_background_probability():
    patterns = jn.sparse_patterns(KEY, 1, 2000, coding_level=0.1, exact=1).toarray()
    memory = jn.SparseMemory(patterns, threshold=0.5, background=0.05)
    out = jn.recall(memory, np.repeat(patterns, 20, 0), "parallel", key=KEY, max_sweeps=3)
    states = np.asarray(out.states)
    assert states[:, patterns[0] == 1].all()
    assert states[:, patterns[0] == 0].mean() == pytest.approx(0.05, abs=0.004)


def test_a_graded_memory_recalls_and_has_gradients():
    patterns = signs(0, 40, 2000)
    memory, cues = jn.Hopfield(patterns), noisy_cues(1, patterns, 4, 0.1)

    @jax.jit
    @jax.value_and_grad
    def overlap(net):
        final = jn.simulate(net, cues, 20.0, dt=0.25).final
        return (net.gain(final) * patterns[:4]).mean()

    net = memory.graded(2.0)
    value, gradient = overlap(net)
    assert float(value) == pytest.approx(0.947, abs=0.005)
    # Scaling the weights is scaling the gain's slope, but for the start, which is forgotten.
    low_rank, diagonal = net.weights.terms
    slope = (gradient.weights.terms[0].left * low_rank.left).sum()
    slope += (gradient.weights.terms[1].values * diagonal.values).sum()
    more, less = (overlap(memory.graded(2 * scale))[0] for scale in (1.02, 0.98))
    assert float(slope) == pytest.approx(float(more - less) / 0.04, rel=0.02)


def test_hebbian_weights_stay_factored():
    weights = jn.Hopfield(PATTERNS, count=7).weights
    assert [type(term) for term in weights.terms] == [jn.LowRank, jn.Diagonal]
    assert_allclose(weights.as_matrix(), hebb(PATTERNS[:7]) / 151, atol=1e-6)
