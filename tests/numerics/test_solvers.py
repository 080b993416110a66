"""GMRES, Arnoldi, Newton and power iteration on their own, against NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxnet.numerics import newton
from jaxnet.numerics.arnoldi import rightmost, ritz_values
from jaxnet.numerics.gmres import gmres, solve
from jaxnet.numerics.power import fastest_rate, largest_growth


def products(matrices):
    return lambda rows: jnp.einsum("bij,bj->bi", jnp.asarray(matrices, float), rows)


def with_eigenvalues(values, seed=0):
    """A matrix that is not normal."""
    size = len(values)
    basis = np.eye(size) + np.random.default_rng(seed).normal(size=(size, size)) * 0.3 / size**0.5
    return basis * values @ np.linalg.inv(basis)


@pytest.mark.parametrize("size", [1, 7, 300])
def test_gmres_solves_each_row_in_its_own_units(size, dtype):
    rng = np.random.default_rng(size)
    matrices = np.eye(size) + 0.7 * rng.normal(size=(4, size, size)) / size**0.5
    targets = rng.normal(size=(4, size)) * np.array([[1], [1e-25], [1e12], [0]])
    found = jax.jit(lambda b: solve(products(matrices), b))(jnp.asarray(targets, dtype))
    for row, matrix, target in zip(found, matrices, targets, strict=True):
        exact = np.linalg.solve(matrix, target)
        assert_allclose(row, exact, atol=500 * np.finfo(dtype).eps * np.abs(exact).max())


def test_gmres_passes_the_stagnation_of_a_cyclic_shift():
    found, residual = gmres(lambda rows: jnp.roll(rows, 1, axis=1), jnp.eye(40)[:1], 1e-6)
    assert_allclose(found[0], np.eye(40)[-1], atol=1e-6)
    assert residual < 1e-6


def test_gmres_owns_up_to_a_system_with_no_solution():
    singular, target = products([np.diag([1.0, 0.0]), np.eye(2)]), jnp.array(2 * [[3.0, 4.0]])
    assert_allclose(gmres(singular, target, 1e-6)[1].ravel(), [0.8, 0], atol=1e-6)
    np.testing.assert_array_equal(np.isnan(solve(singular, target)).all(axis=1), [True, False])


def test_a_solve_has_the_gradient_of_the_inverse(float64):
    matrix, target = with_eigenvalues([1, 2, 3, 4]), np.arange(4.0)
    gradient = jax.grad(lambda m: solve(products(m[None]), target[None]).sum())(matrix)
    inverse = np.linalg.inv(matrix)
    assert_allclose(gradient, -np.outer(inverse.sum(axis=0), inverse @ target), atol=1e-12)


@pytest.mark.parametrize("size", [12, 150])
def test_arnoldi_finds_the_rightmost_mode_and_not_the_largest(size, dtype):
    tops = np.array([0.3, -0.2])
    matrices = [with_eigenvalues(np.r_[top, np.linspace(-9, -1, size - 1)]) for top in tops]
    mode = jax.jit(lambda: rightmost(products(matrices), jnp.zeros((2, size)), 1e-4))()
    assert mode.converged.all()
    assert_allclose(mode.value, tops, atol=2e-4)
    assert_allclose(products(matrices)(mode.vector), tops[:, None] * mode.vector, atol=1e-3)
    assert_allclose(mode.radius, 9, rtol=0.05)


def test_arnoldi_goes_on_when_its_basis_holds_the_whole_image():
    rotation = np.kron(np.eye(5), [[-1, 3], [-3, -1]])  # two vectors span all its images
    values = ritz_values(products([rotation]), jnp.zeros((1, 10)), 6)
    assert_allclose(np.sort(values.imag), [3 * [-3] + 3 * [3]], atol=1e-4)
    assert_allclose(values.real, -1, atol=1e-4)


def test_power_iteration_sizes_a_complex_pair_and_survives_zero():
    matrix = np.array([[0, 8, 0], [-2, 0, 0], [0, 0, 1.0]])
    assert float(fastest_rate(products([matrix]), jnp.ones((1, 3)))[0]) == pytest.approx(4, 0.01)
    assert largest_growth(lambda x: 1e200 * (matrix @ x), np.ones(3)) == pytest.approx(4e200, 0.01)
    assert largest_growth(np.eye(3, k=1).__matmul__, np.ones(3)) == 0


@jax.jit
def roots_of(method, guesses, offset):
    def flow(rows):
        x, y = rows.T
        return jnp.stack([x**2 + y**2 + offset, 1e3 * (x * y - 12)], axis=1)

    least = jnp.full((len(guesses), 1), 0.01)
    options = {"leak": jnp.zeros(2), "method": method, "iterations": jnp.array(100)}
    return newton.newton(flow, guesses, least, 0 * least, **options)


@pytest.mark.parametrize("method", [newton.SHIFTED, newton.PLAIN, newton.DAMPED, newton.DOGLEG])
def test_newton_reaches_the_nearest_root_to_rounding(method, float64):
    guesses = jnp.array([[2.9, 4.2], [4.1, 2.9], [-3.1, -3.9]])
    found = roots_of(method, guesses, -25.0)
    assert found.converged.all()
    assert_allclose(found.states, [[3, 4], [4, 3], [-3, -4]], rtol=1e-12)
    assert not roots_of(method, guesses, 1.0).converged.any()
