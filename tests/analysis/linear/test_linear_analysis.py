import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse

import jaxnet as jn
from jaxnet.analysis import linearisation as system
from jaxnet.numerics import leading

RANDOM = np.random.default_rng(0).normal(size=(60, 60)) / 60**0.5
ROTATION = np.linalg.qr(RANDOM)[0]
SKEWED = 0.6 * RANDOM + 1.2 * np.triu(RANDOM, 1)
TAUS = np.linspace(0.5, 2, 60)


def generator(net):
    return (np.asarray(net.weights.as_matrix(), float) - np.eye(net.size)) / np.array(
        net.tau, float
    ).reshape(-1, 1)


def gain_at(matrix, time):
    return np.linalg.norm(scipy.linalg.expm(matrix * time), 2)


def brute_peak(matrix, times):
    step, power, gains = scipy.linalg.expm(matrix * times[1]), np.eye(len(matrix)), []
    for _ in times:
        gains.append(np.linalg.norm(power, 2))
        power = power @ step
    near = times[np.argmax(gains)] + times[1] * np.array([-1, 1])
    found = scipy.optimize.minimize_scalar(lambda t: -gain_at(matrix, t), bounds=near.clip(0))
    return -found.fun, found.x


@pytest.fixture
def matrix_free(monkeypatch):
    """Treat even a small network as too large for dense methods."""
    monkeypatch.setattr(system, "DENSE_SIZE", 10)
    monkeypatch.setattr(system, "SMALL_SIZE", 10)
    monkeypatch.setattr(leading, "DENSE_SIZE", 10)
    monkeypatch.setattr(system.Linearisation, "matrix", None)


@pytest.mark.parametrize(
    ("build", "peak", "time", "abscissa", "departure", "kreiss"),
    [
        (lambda: jn.feedforward_chain(2, 8), 2.989754, 0.96825, 3, 8, 2.125),
        (lambda: jn.feedforward_chain(10, 1.5), 8.732512, 7.65257, 0.439239, 4.5, 3.397611),
        (lambda: jn.balanced_pair(4, 1.1), 2.642518, 0.80650, 3.004759, 8.4, 1.905101),
    ],
)
def test_reference_values(dtype, build, peak, time, abscissa, departure, kreiss):
    net = build()
    gain = jn.transient_gain(net)
    found = jn.numerical_abscissa(net), jn.departure_from_normality(net), jn.kreiss_constant(net)
    assert (gain.peak, *found) == pytest.approx((peak, abscissa, departure, kreiss), abs=1e-6)
    assert gain.time == pytest.approx(time, abs=1e-4)
    reached = scipy.linalg.expm(generator(net) * gain.time) @ gain.initial_state
    assert np.linalg.norm(reached) == pytest.approx(gain.peak)


@pytest.mark.parametrize("weight", [1.0, 2.01, 3.0, 1000.0])
def test_two_unit_chain_against_theory(float64, weight):
    net = jn.feedforward_chain(2, weight, tau=0.02)
    gain, (peak, time) = jn.transient_gain(net), jn.theory.two_chain_gain(weight)
    assert (gain.peak, gain.time) == pytest.approx((peak, 0.02 * time), rel=1e-4)
    assert jn.kreiss_constant(net) == pytest.approx(jn.theory.two_chain_kreiss(weight), rel=2e-5)
    assert 0.02 * jn.numerical_abscissa(net) == pytest.approx(jn.theory.chain_abscissa(2, weight))


@pytest.mark.parametrize(
    ("blocks", "end"),
    [
        ([[[-1, 20], [0, -1]], [[-0.01, 0.21], [0, -0.01]]], 200),  # a later, higher peak
        ([[[-0.001, 30], [-3, -0.001]]], 2),  # hundreds of nearly equal peaks
        ([[[-0.05, 9, 1, 0], [-4, -0.05, 0, 1], [0, 0, -0.05, 9], [0, 0, -4, -0.05]]], 40),
        ([[[-1000, 9000], [0, -1000]], [[-0.1, 0.5], [0, -0.1]]], 0.02),  # stiff
        ([(SKEWED - np.eye(60)) / TAUS[:, None]], 20),
    ],
)
def test_the_highest_of_many_peaks_is_found(float64, blocks, end):
    matrix = scipy.linalg.block_diag(*blocks)
    gain = jn.transient_gain(jn.linear_network(matrix + np.eye(len(matrix))))
    expected = brute_peak(matrix, np.linspace(0, end, 8000 // len(matrix)))
    assert gain.peak >= expected[0] * (1 - 1e-6)
    reached = scipy.linalg.expm(matrix * gain.time) @ gain.initial_state
    assert np.linalg.norm(reached) == pytest.approx(gain.peak, rel=1e-6)
    assert gain.gains[5] == pytest.approx(gain_at(matrix, gain.times[5]), rel=1e-4)


def test_a_normal_network_never_amplifies(dtype):
    for weights in (0.3 * (RANDOM + RANDOM.T), np.eye(60) + RANDOM - RANDOM.T, np.eye(60)):
        net = jn.linear_network(weights)
        gain = jn.transient_gain(net)
        assert (gain.peak, gain.time, jn.kreiss_constant(net)) == (1, 0, 1)
        assert jn.departure_from_normality(net) < 1e-5


@pytest.mark.parametrize(("own", "word"), [(1.5, "unstable"), (1.0, "marginal")])
def test_without_stability_there_is_no_number(own, word):
    net = jn.linear_network([[own, 3], [0, 0.5]])
    assert jn.modes(net).stability == word
    for analysis in (jn.transient_gain, jn.kreiss_constant):
        with pytest.raises(jn.SolveError, match=word):
            analysis(net)
    with pytest.raises(jn.SolveError, match=word):
        jn.stationary_covariance(net, noise=1.0)
    gain = jn.transient_gain(net, duration=3)
    assert (gain.peak, gain.time) == pytest.approx((gain_at(generator(net), 3), 3))


def test_an_astronomical_gain_is_refused():
    with pytest.raises(jn.SolveError, match="beyond"):
        jn.transient_gain(jn.feedforward_chain(20, 1e12))


def test_modes(dtype):
    net = jn.linear_network([[0.5, -2, 1], [2, 0.5, 0], [0, 0, 0.9]], tau=2)
    found = jn.modes(net)
    np.testing.assert_allclose(found.time_constants, [20, 4, 4], rtol=1e-6)
    np.testing.assert_allclose(found.frequencies, [0, 1, 1])

    net = jn.linear_network(SKEWED, TAUS)
    found, matrix, activity = jn.modes(net), generator(net), RANDOM[:3]
    later = (found.project(activity) * np.exp(2 * found.eigenvalues)) @ found.patterns
    np.testing.assert_allclose(later, activity @ scipy.linalg.expm(2 * matrix).T, atol=1e-6)
    np.testing.assert_allclose(jn.modes(net, k=3).project(activity), found.project(activity)[:, :3])


def test_which_matrices_have_an_eigenbasis(dtype):
    jordan = np.diag(np.r_[0.5, 0.5, np.linspace(-1, 0, 58)])
    jordan[0, 1] = 1
    for weights in ([[0, 0], [1, 0]], [[4.1, -4.1], [4.1, -4.1]], ROTATION @ jordan @ ROTATION.T):
        found = jn.modes(jn.linear_network(weights))
        assert not found.has_eigenbasis
        with pytest.raises(jn.SolveError, match="no eigenbasis"):
            found.project(np.ones(len(weights)))
    # Repeated eigenvalues are no defect.
    for weights in (np.zeros((60, 60)), np.ones((60, 60)), RANDOM[:, :2] @ RANDOM[:2]):
        found = jn.modes(jn.linear_network(weights))
        np.testing.assert_allclose(found.project(RANDOM) @ found.patterns, RANDOM, atol=1e-7)


def test_schur_form():
    net = jn.linear_network(SKEWED)
    form = jn.schur_form(net)
    rebuilt = (
        form.patterns.T @ (np.diag(form.eigenvalues) + form.feedforward) @ form.patterns.conj()
    )
    np.testing.assert_allclose(rebuilt, generator(net), atol=1e-12)
    np.testing.assert_allclose(form.patterns @ form.patterns.conj().T, np.eye(60), atol=1e-12)
    assert not np.tril(form.feedforward).any()


@pytest.mark.parametrize("weights", [SKEWED, 2 * np.eye(60, k=-1), np.zeros((1, 1))])
def test_pseudospectrum(weights):
    net = jn.linear_network(weights)
    grid = jn.pseudospectrum(net, real=np.linspace(-3, 1, 9), imag=[-1, 0, 0.3, 1])
    shifted = (grid.real + 1j * grid.imag[:, None])[..., None, None] * np.eye(net.size) - generator(
        net
    )
    np.testing.assert_allclose(grid.distance, np.linalg.svdvals(shifted)[..., -1], 0.03, 1e-12)


def test_kreiss_constant_off_the_real_axis(float64):
    matrix = scipy.linalg.block_diag([[-0.05, 30], [-1, -0.05]], [[-1, 5], [0, -1]])

    def ratio(point):
        return -point[0] / np.linalg.svdvals(complex(*point) * np.eye(4) - matrix)[-1]

    best = scipy.optimize.minimize(ratio, [1, 5.5], method="Nelder-Mead")
    assert jn.kreiss_constant(jn.linear_network(matrix + np.eye(4))) == pytest.approx(
        -best.fun, 1e-5
    )


def test_stationary_covariance(dtype):
    expected = np.array([[7.428571, 5.178571], [5.178571, 3.928571]])
    np.testing.assert_allclose(jn.theory.balanced_covariance(4, 1.1), expected, atol=1e-6)
    found = jn.stationary_covariance(jn.balanced_pair(4, 1.1, tau=2), noise=3.0)
    np.testing.assert_allclose(found, expected * 9 / 2, rtol=1e-6)

    net = jn.linear_network(SKEWED, TAUS)
    for noise, mixing in ((TAUS**2, np.diag(TAUS**2)), (RANDOM[:, :3], RANDOM[:, :3])):
        sources = mixing / TAUS[:, None]
        expected = scipy.linalg.solve_continuous_lyapunov(generator(net), -sources @ sources.T)
        np.testing.assert_allclose(jn.stationary_covariance(net, noise=noise), expected, 1e-5, 1e-4)


def test_a_network_is_linearised_at_a_state():
    net, state = jn.RateNetwork(SKEWED, jnp.tanh, form="voltage"), RANDOM[0] * 3
    twin = jn.linear_network(SKEWED / np.cosh(state) ** 2)
    assert jn.transient_gain(net, state).peak == pytest.approx(jn.transient_gain(twin).peak, 1e-5)
    with pytest.raises(jn.InputError, match="pass the `state`"):
        jn.transient_gain(net)

    ring = jn.ring(128)
    found = jn.modes(ring, jn.bump(ring, 0.3), k=2)
    assert found.stability == "marginal"
    np.testing.assert_allclose(found.time_constants, [np.inf, 1 / 0.765221], rtol=1e-4)


def test_a_module_with_a_pytree_state():
    class Adapting(eqx.Module):
        def vector_field(self, state, input=0.0):
            return {"a": state["r"] - state["a"], "r": -2 * state["r"] - 9 * state["a"]}

    state, matrix = {"a": jnp.zeros(1), "r": jnp.zeros(1)}, np.array([[-1, 1], [-9, -2]])
    found = jn.stationary_covariance(Adapting(), state, noise={"a": 0.0, "r": 1.0})
    np.testing.assert_allclose(
        found, scipy.linalg.solve_continuous_lyapunov(matrix, -np.diag([0, 1]))
    )


@pytest.mark.parametrize("structure", ["sparse", "low rank"])
def test_large_networks_need_no_matrix(matrix_free, structure):
    left, right = RANDOM[:, :3] * 2, RANDOM[:3].T
    weights = jn.Sparse(SKEWED) if structure == "sparse" else jn.LowRank(left, right)
    net = jn.linear_network(weights, TAUS)
    matrix, gain, found = generator(net), jn.transient_gain(net), jn.modes(net, k=2)
    peak, time = brute_peak(matrix, np.linspace(0, 20, 100))
    assert gain.peak == pytest.approx(peak, rel=1e-4)
    assert gain.time == pytest.approx(time, rel=1e-2)
    np.testing.assert_allclose(
        found.eigenvalues.real, np.sort(np.linalg.eigvals(matrix).real)[:-3:-1], 1e-5
    )
    np.testing.assert_allclose(found.project(found.patterns[0].real).sum(), 1, atol=1e-4)


@pytest.mark.parametrize("length", [9, 12])
def test_a_narrow_peak_between_broad_ones_is_found(matrix_free, length):
    narrow = jn.feedforward_chain(length, 3.0)
    peak, time = brute_peak(generator(narrow), np.linspace(0, 30, 100))
    broad = 0.97 * np.e * peak * np.eye(2, k=-1)
    blocks = 3 * np.eye(length, k=-1), broad, broad, np.zeros((20, 20))
    weights = jn.Sparse(scipy.linalg.block_diag(*blocks))
    taus = np.repeat([1, time / 1.5, time * 1.5, 1], [length, 2, 2, 20])
    assert jn.transient_gain(jn.linear_network(weights, taus)).peak == pytest.approx(peak, 1e-4)


def test_a_large_chain_keeps_its_eigenvalues(matrix_free):
    net = jn.feedforward_chain(60, 1.5)
    found = jn.modes(net, k=2)
    np.testing.assert_allclose(found.eigenvalues, -1)
    assert not found.has_eigenbasis
    assert jn.transient_gain(net).peak == pytest.approx(
        brute_peak(generator(net), np.arange(80.0))[0], 1e-4
    )


def test_a_crowded_edge_of_the_spectrum_converges():
    found = jn.numerical_abscissa(jn.feedforward_chain(3001, 0.9))
    assert found == pytest.approx(jn.theory.chain_abscissa(3001, 0.9), abs=1e-4)


def test_too_large_to_decompose():
    with pytest.raises(jn.TooLargeError, match="transient_gain"):
        jn.schur_form(jn.linear_network(scipy.sparse.eye_array(10**5)))


def test_analysis_says_that_it_cannot_be_traced():
    with pytest.raises(jn.InputError, match="outside `jit`"):
        jax.jit(jn.transient_gain)(jn.balanced_pair())


@pytest.mark.parametrize(
    ("weights", "kind"),
    [
        (np.diag(TAUS), "diagonal"),
        (ROTATION * TAUS @ ROTATION.T, "symmetric"),
        (RANDOM - RANDOM.T, "antisymmetric"),
        (ROTATION, "normal"),
        (ROTATION[:, :2] @ ROTATION[:2], "non-normal"),
        (np.triu(RANDOM)[::-1, ::-1], "feedforward"),
    ],
)
def test_matrix_class(dtype, weights, kind):
    assert jn.matrix_class(weights) == jn.matrix_class(scipy.sparse.csr_array(weights)) == kind


def test_dale_check_names_the_offenders():
    weights = np.array([[1, -1, 0, 2], [1, 1e-9, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]) * [1, 1, 1, -1]
    for form in (weights, scipy.sparse.csr_array(weights)):
        found = jn.check_dale(form, list("ABCD"))
        assert (found.obeyed, found.offenders, found.signs.tolist()) == (
            False,
            ("B",),
            [1, 0, 0, -1],
        )


def test_rescale():
    scaled = np.asarray(jn.rescale(SKEWED, 0.9).as_matrix())
    assert np.abs(np.linalg.eigvals(scaled)).max() == pytest.approx(0.9, rel=1e-5)
    with pytest.raises(jn.InputError, match="eigenvalues are zero"):
        jn.rescale(jn.balanced_pair(4, 1), 0.9)
    loop = scipy.sparse.block_diag([scipy.sparse.eye_array(3000, k=1) * 5, SKEWED])
    assert jn.spectral_radius(loop) == pytest.approx(jn.spectral_radius(SKEWED), rel=1e-5)
