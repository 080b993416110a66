"""How far a network is from normal: pseudospectra, and the bounds that come from them."""

from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import minimize

from jaxnet.analysis.linearisation import Complexes, Linearisation, linearize
from jaxnet.core.checks import as_entries
from jaxnet.core.devices import few_threads
from jaxnet.core.errors import InputError
from jaxnet.core.results import Result
from jaxnet.numerics.lanczos import largest_eigenvalue, random_start


class Pseudospectrum(Result):
    """For each point `z = real + i imag`, the smallest change to `A` that makes it an eigenvalue.

    Attributes:
        real: (X,).
        imag: (Y,).
        distance: (Y, X): the smallest singular value of `z I - A`, to about 1%. The
            epsilon-pseudospectrum is where it is below epsilon.
        eigenvalues: (N,).
    """

    real: np.ndarray
    imag: np.ndarray
    distance: np.ndarray
    eigenvalues: np.ndarray


@few_threads
def pseudospectrum(
    net: Any, state: Any = None, *, input: Any = None, real: Any = None, imag: Any = None
) -> Pseudospectrum:
    """The pseudospectra of `A`, on a grid that by default surrounds its eigenvalues and zero.

    >>> jn.pseudospectrum(jn.feedforward_chain(2, 8), real=[2], imag=[0]).distance.round(3)
    array([[1.]])
    """
    system = linearize(net, state, input)
    eigenvalues = system.eigenvalues
    left, right = min(eigenvalues.real.min(), 0), max(eigenvalues.real.max(), 0)
    margin = 0.3 * (max(right - left, eigenvalues.imag.max()) or 1)
    # Where a non-normal matrix's eigenvalues huddle together, its pseudospectra reach further.
    margin = max(margin, min(system.steepest_growth[0] - right, 2 * (right - left)) + margin / 2)
    top = max(eigenvalues.imag.max(), (right - left) / 4) + margin
    real = _axis("real", real, np.linspace(left - margin, right + margin, 44))
    imag = _axis("imag", imag, top * np.arange(-20, 21) / 20)
    # A real matrix's pseudospectra are symmetric about the real axis.
    heights, mirrored = np.unique(np.abs(imag), return_inverse=True)
    distance = _distances(system.schur[0], real + 1j * heights[:, None])[mirrored]
    return Pseudospectrum(real, imag, distance, eigenvalues)


@few_threads
def numerical_abscissa(net: Any, state: Any = None, *, input: Any = None) -> float:
    """The fastest rate at which any state's length can grow: the top eigenvalue of (A + A^T)/2.

    A stable network amplifies if, and only if, this is above zero.

    >>> round(jn.numerical_abscissa(jn.feedforward_chain(2, 8)), 6)
    3.0
    """
    return linearize(net, state, input).steepest_growth[0]


@few_threads
def departure_from_normality(net: Any, state: Any = None, *, input: Any = None) -> float:
    """Henrici's measure: the Frobenius norm of the feedforward part of `A`'s Schur form.

    >>> round(jn.departure_from_normality(jn.feedforward_chain(2, 8)), 6)
    8.0
    """
    return float(np.linalg.norm(np.triu(linearize(net, state, input).schur[0], 1)))


@few_threads
def kreiss_constant(net: Any, state: Any = None, *, input: Any = None) -> float:
    """`K = max over Re z > 0 of Re z |(z I - A)^-1|`. The peak gain lies between K and e N K.

    >>> round(jn.kreiss_constant(jn.feedforward_chain(2, 8)), 6)
    2.125
    """
    system = linearize(net, state, input)
    if not system.amplifies:
        return 1.0
    system.require_stable("Kreiss constant")
    points = _kreiss_grid(system)
    with np.errstate(divide="ignore"):
        ratios = points.real / _distances(system.schur[0], points)
    if np.isinf(ratios).any():
        return np.inf
    # The best points of the few best rows, since each frequency can have a peak of its own.
    rows = [row for row in np.argsort(-ratios.max(1))[:3] if ratios[row].max() > 0.8 * ratios.max()]
    return max(
        1.0, *(_climb(system.schur[0], complex(points[row, ratios[row].argmax()])) for row in rows)
    )


def solve_shifted(triangle: np.ndarray, shifts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Solve `(z I - T) x = b` for upper triangular T, with its own z for each column b.

    Only the diagonal differs between the columns, so nearly all the work is in shared products.
    """
    columns = np.array(columns, complex, order="C")

    def substitute(start: int, stop: int) -> None:
        if stop - start == 1:
            columns[start] /= shifts - triangle[start, start]
            return
        middle = (start + stop) // 2
        substitute(middle, stop)
        columns[start:middle] += triangle[start:middle, middle:stop] @ columns[middle:stop]
        substitute(start, middle)

    substitute(0, len(triangle))
    return columns


def _axis(name: str, given: Any, default: np.ndarray) -> np.ndarray:
    if given is None:
        return default
    if as_entries(name, given, 1).size > 10_000:
        raise InputError(f"`{name}` may have at most 10,000 points.")
    return np.asarray(given, float)


def _distances(triangle: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The smallest singular value of `z I - T` at each point."""
    # Reversing both axes makes the adjoint upper triangular too.
    adjoint = np.ascontiguousarray(triangle.conj().T[::-1, ::-1])

    def batch(shifts: np.ndarray) -> np.ndarray:
        def product(columns: np.ndarray) -> np.ndarray:
            columns = solve_shifted(triangle, shifts, columns)
            return solve_shifted(adjoint, shifts.conj(), columns[::-1])[::-1]

        start = random_start(len(triangle)).repeat(len(shifts), axis=1)
        return largest_eigenvalue(product, start, 0.03)[0] ** -0.5

    # Points near the spectrum converge first, so they are batched together.
    flat = points.ravel()
    order = np.argsort([np.abs(triangle.diagonal() - point).min() for point in flat])
    distances = np.empty(flat.shape)
    for part in np.array_split(order, 1 + flat.size // 320):
        distances[part] = batch(flat[part])
    return distances.reshape(points.shape)


def _kreiss_grid(system: Linearisation) -> Complexes:
    """Rows of points, at the frequencies of the slowest modes and evenly over all the rest."""
    eigenvalues = system.eigenvalues
    slowest = eigenvalues.imag[eigenvalues.imag > 0][:10]
    heights = np.unique([*slowest, *np.linspace(0, eigenvalues.imag.max(), 10)])
    nearest, furthest = -eigenvalues[0].real / 8, 4 * np.abs(eigenvalues).max()
    return np.geomspace(nearest, furthest, 12) + 1j * heights[:, None]


def _climb(triangle: np.ndarray, point: complex) -> float:
    """The local maximum of `Re z |(z I - T)^-1|` near a point."""
    shifted, vector = np.asfortranarray(-triangle), random_start(len(triangle))[:, 0]

    def solve(columns: np.ndarray, transpose: Any = "N") -> np.ndarray:
        return scipy.linalg.solve_triangular(shifted, columns, transpose, check_finite=False)

    def descent(position: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal vector
        z = point.real * complex(np.exp(position[0]), position[1]) + 1j * point.imag
        np.fill_diagonal(shifted, z - triangle.diagonal())
        (square,), vector = largest_eigenvalue(
            lambda x: solve(solve(x), "C"), vector[:, None], 1e-4
        )
        slope = np.vdot(vector, solve(vector))  # minus d log|resolvent| / dz
        gradient = np.array([z.real * slope.real - 1, -point.real * slope.imag])
        return -np.log(z.real * np.sqrt(square)), gradient

    # Just off the row, because the real axis is level by symmetry even where it is no ridge.
    options = {"gtol": 1e-6, "ftol": 1e-9}
    found = minimize(descent, [0, 0.05], jac=True, bounds=[(-12, 12), (-50, 50)], options=options)
    return float(np.exp(-found.fun))
