import jax
import numpy as np
import pytest

import jaxnet as jn

KEY = jax.random.key(0)


def matrix_of(net):
    return np.asarray(net.weights.as_matrix(), float)


def test_a_cascade_collapses_into_one_layer():
    random = np.random.default_rng(0)
    a, b, c, rates = (random.normal(size=shape) for shape in [(2, 5), (4, 2), (3, 4), (6, 5)])
    cascade = jn.Cascade([a, b, c])
    np.testing.assert_allclose(cascade(rates), rates @ (c @ b @ a).T, atol=1e-5)
    np.testing.assert_allclose(cascade.collapse().matrix, c @ b @ a, atol=1e-5)
    with pytest.raises(jn.InputError, match="as many inputs"):
        jn.Cascade([a, c])


def test_prescribed_spectra():
    symmetric = matrix_of(jn.symmetric_network(KEY, [-1, 0, 0.5, 0.9]))
    np.testing.assert_array_equal(symmetric, symmetric.T)
    np.testing.assert_allclose(np.linalg.eigvalsh(symmetric), [-1, 0, 0.5, 0.9], atol=1e-6)
    rotating = matrix_of(jn.antisymmetric_network(KEY, [1, 3]))
    np.testing.assert_array_equal(rotating, -rotating.T)
    np.testing.assert_allclose(np.linalg.eigvalsh(1j * rotating), [-3, -1, 1, 3], atol=1e-5)


def test_random_weights_fill_a_disc():
    assert jn.spectral_radius(jn.random_network(KEY, 300, 0.7)) == pytest.approx(0.7, rel=0.08)


def test_dale_networks_are_exact_and_balanced():
    net = jn.dale_network(KEY, 300, mean=3, deviations=(1, 2))
    matrix = matrix_of(net)
    assert jn.check_dale(net).signs.tolist() == 240 * [1] + 60 * [-1]
    np.testing.assert_allclose(matrix.sum(axis=1), 0, atol=1e-4)
    for columns, moments in ((matrix[:, :240], (3, 1)), (matrix[:, 240:], (-12, 2))):
        assert (columns.mean(), columns.std()) == pytest.approx(np.divide(moments, 300**0.5), 0.03)
    assert jn.spectral_radius(net) == pytest.approx(jn.theory.dale_radius(0.8, (1, 2)), rel=0.07)
    assert jn.modes(net).has_eigenbasis
    inhibited = matrix_of(jn.dale_network(KEY, 300, inhibition=1.5))
    np.testing.assert_allclose(inhibited[:, 240:].sum(1), -1.5 * inhibited[:, :240].sum(1), 1e-5)
