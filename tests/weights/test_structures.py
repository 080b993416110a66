import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet as jn
from jaxnet.weights.circulant import cheapest_circulant
from jaxnet.weights.prepared import prepared
from jaxnet.weights.products import product_from_halves


def structures(rng, n=15):
    """Each structure beside its matrix, built by NumPy alone. None is symmetric."""
    matrix, left, right = rng.normal(size=(n, n)), *rng.normal(size=(2, n, 2))
    kernel, sheet = rng.normal(size=n), rng.normal(size=(3, n // 3))
    thinned = matrix * (rng.random((n, n)) < 0.2)
    d = 2 * np.pi * np.subtract.outer(np.arange(n), np.arange(n)) / n
    a, b = rng.normal(size=(2, 3))
    torus = np.stack([np.roll(sheet, cell, (0, 1)).ravel() for cell in np.ndindex(sheet.shape)], 1)
    circulant = scipy.linalg.circulant(kernel)
    return {
        "dense": (jn.Dense(matrix), matrix),
        "sparse": (jn.Sparse(scipy.sparse.csc_array(thinned)), thinned),
        "diagonal": (jn.Diagonal(kernel), np.diag(kernel)),
        "low rank": (jn.LowRank(left, right), left @ right.T),
        "circulant": (jn.Circulant(kernel), circulant),
        "torus": (jn.Circulant(sheet), torus),
        "harmonics": (
            jn.Harmonics(n, a, b),
            sum(a[k] * np.cos(k * d) + b[k] * np.sin(k * d) for k in range(3)),
        ),
        "blocks": (
            jn.Blocks([[jn.Circulant(kernel[:4]), matrix[:4, 4:]], [None, matrix[4:, 4:]]]),
            np.block(
                [
                    [scipy.linalg.circulant(kernel[:4]), matrix[:4, 4:]],
                    [np.zeros((n - 4, 4)), matrix[4:, 4:]],
                ]
            ),
        ),
        "sum": (matrix + jn.Circulant(kernel), circulant + matrix),
    }


@jax.jit
def views(weights, rates):
    in_loops = prepared(weights).apply(rates[0, 0]), prepared(weights, 6).apply(rates)
    return weights.as_matrix(), weights.apply(rates), (weights / -2).T.apply(rates[0, 0]), *in_loops


@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_every_structure_equals_its_matrix(dtype, seed):
    rng = np.random.default_rng(seed)
    rates = rng.normal(size=(2, 3, 15))
    for name, (weights, matrix) in structures(rng).items():
        expected = matrix, rates @ matrix.T, rates[0, 0] @ matrix / -2
        expected += matrix @ rates[0, 0], rates @ matrix.T
        for got, wanted in zip(views(weights, rates), expected, strict=True):
            assert got.dtype == dtype
            np.testing.assert_allclose(got, wanted, atol=200 * np.finfo(dtype).eps, err_msg=name)


def test_sums_keep_their_structure_and_equal_the_sum_of_matrices():
    cases = structures(np.random.default_rng(0))
    for name in ["dense", "diagonal", "low rank", "circulant", "torus", "harmonics"]:
        weights, matrix = cases[name]
        assert type(weights + 0.5 * weights) is type(weights)
        np.testing.assert_allclose((weights + 0.5 * weights).as_matrix(), 1.5 * matrix, atol=1e-5)
    everything = sum(weights for weights, _ in cases.values()) - cases["sparse"][1]
    expected = sum(matrix for name, (_, matrix) in cases.items() if name != "sparse")
    np.testing.assert_allclose(everything.as_matrix(), expected, atol=1e-5)


def test_a_perturbed_ring_is_a_sum_and_not_a_circulant():
    net, noise = jn.ring(64), np.random.default_rng(0).normal(size=(64, 64))
    changed = net.perturbed(weights=noise, bias=0.5)
    assert [type(term) for term in changed.weights.terms] == [jn.Harmonics, jn.Dense]
    np.testing.assert_allclose(
        changed.weights.as_matrix(), net.weights.as_matrix() + noise, atol=1e-6
    )
    assert (changed.bias, net.bias) == (1.5, 1)


@pytest.mark.parametrize("n", [5, 16, 127, 20_011])
def test_the_cheapest_form_is_exact_to_rounding(dtype, n):
    angles = 2 * np.pi * np.arange(n) / n
    kernel = np.exp(2 * np.cos(angles - 0.3)) / n
    weights = cheapest_circulant(kernel)
    rates = np.random.default_rng(0).random((2, n))
    expected = np.fft.irfft(np.fft.rfft(rates) * np.fft.rfft(kernel), n)
    assert isinstance(weights, jn.Harmonics) or n == 16
    got = jax.jit(lambda weights: weights.apply(rates))(weights)
    np.testing.assert_allclose(got, expected, rtol=50 * np.finfo(dtype).eps)


def test_sparse_rows_of_any_length_are_bundled_correctly():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(300, 200)) * (rng.random((300, 200)) < rng.random((300, 1)) ** 20)
    rates = rng.normal(size=200)
    got = jax.jit(lambda weights: prepared(weights).apply(rates))(jn.Sparse(matrix))
    np.testing.assert_allclose(got, matrix @ rates, atol=1e-5)


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
@pytest.mark.parametrize("size", [1024, 10_001, 10**6])
def test_long_sums_of_like_signed_terms_keep_five_digits(batch, size):
    rates, even = np.full((*batch, size), 0.1), np.full((size, 2), 0.5 / size)
    forms = jn.LowRank(np.ones((3, 2)), even), jn.Harmonics(size, [1 / size, 0])
    for received in jax.jit(lambda forms, r: [w.apply(r) for w in forms])(forms, rates):
        np.testing.assert_allclose(received, 0.1, rtol=1e-5)


def test_repeated_sparse_entries_add_without_overflow():
    counts = scipy.sparse.coo_array((np.uint8([200, 200]), ([0, 0], [1, 1])), shape=(2, 2))
    assert jn.Sparse(counts).as_matrix().tolist() == [[0, 400], [0, 0]]


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_products_from_halves_keep_five_digits_at_any_scale(scale):
    rng = np.random.default_rng(0)
    matrix = np.float32(rng.normal(size=(64, 256)) * np.logspace(-6, 6, 64)[:, None])
    rates = np.float32(rng.random((4, 256)) * scale)
    rates[0] = 0
    got = jax.jit(lambda w, r: product_from_halves(w)(r))(matrix, rates)
    expected = np.float64(rates) @ np.float64(matrix).T
    assert np.all(np.abs(got - expected) <= 1e-6 * np.abs(np.float64(rates)) @ np.abs(matrix).T)


def test_products_from_halves_have_the_plain_gradient():
    matrix, rates = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)
    loss = eqx.filter_jit(jax.grad(lambda w, r: product_from_halves(w)(r).sum(), (0, 1)))
    by_matrix, by_rates = loss(jnp.asarray(matrix), jnp.asarray(rates))
    np.testing.assert_allclose(by_matrix, np.tile(rates.sum(0), (8, 1)), atol=1e-5)
    np.testing.assert_allclose(by_rates, np.tile(matrix.sum(0), (8, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.Dense([1.0, 2.0]), "2-D"),
        (lambda: jn.Dense([[1.0, np.nan]]), r"finite.*\[0, 1\]"),
        (lambda: jn.Dense([[1j]]), "real numbers"),
        (lambda: jn.LowRank(np.ones((4, 2)), np.ones((4, 3))), "same rank"),
        (lambda: jn.Blocks([[np.ones((2, 2)), np.ones((3, 2))]]), "row 0"),
        (lambda: jn.Diagonal([1, 2]) + jn.Diagonal([1]), "shapes"),
        (lambda: jn.Diagonal([1, 2]) * np.ones(2), "one number"),
        (lambda: jn.Diagonal([1, 2]).apply(np.ones(3)), r"\(\.\.\., 2\)"),
        (lambda: jn.RateNetwork(np.ones((2, 3))), "square"),
        (lambda: jn.RateNetwork(np.eye(2), tau=[1, 0]), "`tau` must be positive"),
        (lambda: jn.RateNetwork(np.eye(2), bias=np.ones(3)), "`bias`"),
        (lambda: jn.RateNetwork(np.eye(2), form="current"), "'voltage'"),
        (lambda: jn.RateNetwork(np.eye(2), gain="relu"), "function"),
        (lambda: jn.RateNetwork(np.eye(2), gain=jnp.sum).vector_field(np.ones(2)), "shape"),
        (lambda: jn.ring(64.5), "integer"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(jn.InputError, match=message):
        build()


def test_a_matrix_beyond_memory_is_refused():
    with pytest.raises(jn.TooLargeError, match="1,000,000 x 1,000,000"):
        jn.ring(10**6).weights.as_matrix()
