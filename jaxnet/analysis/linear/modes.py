"""Eigenmodes, the Schur form, and the covariance that noise leaves."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.linalg
from jax.flatten_util import ravel_pytree

from jaxnet.analysis.linearisation import Linearisation, linearize
from jaxnet.core.checks import as_count, as_floats, check_neurons
from jaxnet.core.devices import few_threads
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon
from jaxnet.core.results import Result
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.driven import driven
from jaxnet.networks.states import as_states
from jaxnet.simulation.noise import as_noise


class Modes(Result):
    """The modes of `A`, slowest first. A mode's amplitude goes as `exp(eigenvalue t)`.

    Attributes:
        eigenvalues: (K,) complex. An eigenvalue mu of `W` is `(mu - 1) / tau` here.
        time_constants: (K,): negative for a mode that grows, infinite for one that persists.
        frequencies: (K,), in radians per unit time.
        stability: `"stable"`, `"marginal"` or `"unstable"`.
        has_eigenbasis: False if modes coincide to rounding, as in a chain: `A` is defective.
    """

    eigenvalues: np.ndarray
    time_constants: np.ndarray
    frequencies: np.ndarray
    stability: str = eqx.field(static=True)
    has_eigenbasis: bool = eqx.field(static=True)
    _vectors: np.ndarray | None
    _system: Linearisation = eqx.field(static=True)

    @property
    def patterns(self) -> np.ndarray:
        """(K, N): each mode's pattern of activity, of length one."""
        if self._vectors is None:
            raise SolveError(
                "The matrix is defective: some of its modes coincide, to rounding, so it has no "
                "eigenbasis. `jn.schur_form` gives orthogonal patterns for any matrix."
            )
        return self._vectors.T

    @few_threads
    def project(self, activity: Any) -> np.ndarray:
        """Each mode's complex amplitude, (..., K), in activity of shape (..., N).

        With all N modes, `amplitudes @ patterns` is the activity again.
        """
        patterns, activity = self.patterns, np.asarray(as_floats("activity", activity))
        check_neurons("activity", activity, patterns.shape[1])
        left = _left_vectors(self._system, len(patterns))
        return activity @ np.linalg.solve(left @ patterns.T, left).T


class SchurForm(Result):
    """`A = U (diag(eigenvalues) + feedforward) U*`, where U is `patterns.T`.

    Attributes:
        eigenvalues: (N,): each pattern's effect on itself.
        feedforward: (N, N), strictly upper triangular: `[i, j]` is the weight from pattern j to
            pattern i, over tau. It is zero for a normal matrix.
        patterns: (N, N), orthonormal rows. All three are real if the eigenvalues are.
    """

    eigenvalues: np.ndarray
    feedforward: np.ndarray
    patterns: np.ndarray


@few_threads
def modes(net: Any, state: Any = None, *, input: Any = None, k: int | None = None) -> Modes:
    """The modes of `A = (W - I) / tau`, or of the Jacobian at `state`: all, or the `k` slowest.

    With `k`, no dense matrix is built above 2,000 neurons.

    >>> jn.modes(jn.linear_network(jn.Diagonal([0.5, 0.9]), tau=2)).time_constants.round(3)
    array([20.,  4.])
    """
    system = linearize(net, state, input)
    count = system.size if k is None else min(as_count("k", k), system.size)
    right, values = _right_vectors(system, count), system.slowest(count)
    lifetimes, frequencies = system.time_constants(values), np.abs(values.imag)
    return Modes(values, lifetimes, frequencies, system.stability, right is not None, right, system)


@few_threads
def schur_form(net: Any, state: Any = None, *, input: Any = None) -> SchurForm:
    """Any network as a feedforward one between orthonormal patterns. The form is not unique.

    >>> abs(jn.schur_form(jn.balanced_pair(4, 1.1)).feedforward).round(3).tolist()
    [[0.0, 8.4], [0.0, 0.0]]
    """
    triangle, basis = linearize(net, state, input).schur
    if not triangle.imag.any():
        triangle, basis = triangle.real, basis.real
    return SchurForm(triangle.diagonal().copy(), np.triu(triangle, 1), basis.T.copy())


@few_threads
def stationary_covariance(
    net: Any, state: Any = None, *, input: Any = None, noise: Any
) -> np.ndarray:
    """The (N, N) covariance `C` that noise maintains in a stable network.

        tau dr = (W - I) r dt + B dxi,      A C + C A^T + B B^T / tau^2 = 0

    `noise` is as in `simulate`, or an (N, M) matrix `B` that mixes M independent sources.

    >>> jn.stationary_covariance(jn.balanced_pair(4, 1.1), noise=1).round(3).tolist()
    [[7.429, 5.179], [5.179, 3.929]]
    """
    system = linearize(net, state, input)
    triangle, basis = system.real_schur
    system.require_stable("stationary covariance")
    sources = basis.T @ _noise_matrix(driven(net, input), state, noise, system.size)
    solution = _sylvester(triangle, triangle, -(sources @ sources.T))
    covariance = basis @ solution @ basis.T
    return (covariance + covariance.T) / 2


def _noise_matrix(net: Network, state: Any, noise: Any, size: int) -> np.ndarray:
    """How each independent source moves d(state)/dt."""
    mixing = None
    if not isinstance(noise, tuple) and np.ndim(noise) == 2:
        mixing, noise = np.asarray(as_floats("noise", noise), float), 1.0
        if len(mixing) != size:
            raise InputError(f"A `noise` matrix must be ({size}, M), not {mixing.shape}.")
    state = as_states("state", net, np.zeros(size) if state is None else state)[0]
    spread, sources = as_noise(noise).spread(as_network(net), state)
    flat, unflatten = ravel_pytree(sources)
    white = np.eye(len(flat), dtype=flat.dtype)
    matrix = np.asarray(jax.vmap(lambda row: ravel_pytree(spread(unflatten(row)))[0])(white)).T
    return matrix if mixing is None else matrix @ mixing


def _sylvester(left: np.ndarray, right: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve `L X + X R^T = target` for L and R in real Schur form, by halves.

    LAPACK's own routine takes one entry at a time, and is many times slower on large matrices.
    """
    if max(target.shape) <= 48:
        (trsyl,) = scipy.linalg.get_lapack_funcs(["trsyl"], [target])
        solution, scale, _ = trsyl(left, right, target, tranb="T")
        return solution / scale
    if len(left) < len(right):
        return _sylvester(right, left, target.T).T
    half = len(left) // 2
    half += bool(left[half, half - 1])  # keep a 2 x 2 block whole
    lower = _sylvester(left[half:, half:], right, target[half:])
    upper = _sylvester(left[:half, :half], right, target[:half] - left[:half, half:] @ lower)
    return np.vstack([upper, lower])


def _right_vectors(system: Linearisation, count: int) -> np.ndarray | None:
    """Unit eigenvectors (N, K) of the slowest modes, if they exist."""
    vectors = system.slowest_vectors(count) if system.is_iterative(count) else None
    # A search that failed has left the Schur form in its place.
    if system.is_iterative(count) or not system.schur_resolves(count):
        return vectors
    (triangle, basis), chosen = system.schur, system.order[:count]
    vectors, exist = _triangular_vectors(triangle, chosen, system.tolerance)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(vectors, axis=0)
        # Rounding splits a defective eigenvalue into several, which rounding could merge again.
        gaps = np.abs(triangle.diagonal()[:, None] - triangle.diagonal()[chosen])
        gaps = np.where(gaps > system.tolerance, gaps, np.inf).min(axis=0)
        jitter = 1.5 * max(epsilon(), 1e-14) * np.linalg.norm(triangle) / system.size
        distinct = lengths < np.clip(gaps / jitter, 100, 1e8)
        return basis @ (vectors / lengths) if exist and distinct.all() else None


def _left_vectors(system: Linearisation, count: int) -> np.ndarray:
    """(K, N), in any scaling."""
    vectors = system.slowest_vectors(count, left=True) if system.is_iterative(count) else None
    if system.is_iterative(count):
        if vectors is None:
            raise SolveError("The modes are too nearly parallel to tell their amplitudes apart.")
        return vectors.T
    triangle, basis = system.schur
    flipped, places = triangle.T[::-1, ::-1].copy(), system.size - 1 - system.order[:count]
    return _triangular_vectors(flipped, places, system.tolerance)[0][::-1].T @ basis.conj().T


def _triangular_vectors(
    triangle: np.ndarray, chosen: np.ndarray, tolerance: float
) -> tuple[np.ndarray, bool]:
    """Back substitution. Unlike LAPACK's, it keeps the vectors of a repeated eigenvalue apart."""
    vectors, exist = np.eye(len(triangle), dtype=complex)[:, chosen], True
    eigenvalues, largest = triangle.diagonal()[chosen], np.ones(len(chosen))
    with np.errstate(all="ignore"):
        for row in reversed(range(chosen.max())):
            drive = triangle[row, row + 1 :] @ vectors[row + 1 :]
            gap = eigenvalues - triangle[row, row]
            repeated = np.abs(gap) <= tolerance
            exist &= not np.any(repeated & (np.abs(drive) > 16 * tolerance * largest))
            vectors[row] += np.where(repeated, 0, drive / gap)
            largest = np.maximum(largest, np.abs(vectors[row]))
    return vectors, exist
