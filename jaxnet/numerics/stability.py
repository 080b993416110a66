"""The verdict on stability: a mode is marginal if rounding could change its growth rate's sign.

Rounding changes each entry of the Jacobian by a share of that entry. So each mode has a margin of
its own: narrow if its variables are slow, and wide if its eigenvalue is ill-conditioned.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxnet.numerics.eigenvalues import blocks, rightmost_first
from jaxnet.numerics.power import largest_growth

NAMES = np.array(["stable", "marginal", "unstable"])
STABLE, MARGINAL, UNSTABLE = range(3)

_SOLVER_ERROR = 8 * np.finfo(float).eps
_MOST_RESOLVENTS = 6


def classify(growth: Any, margin: Any) -> Any:
    """`STABLE`, `MARGINAL` or `UNSTABLE` for each mode. A network's verdict is the largest."""
    return MARGINAL + 1 * (growth > margin) - 1 * (growth < -margin)


class Rounding(NamedTuple):
    """How well a Jacobian is known."""

    share: float  # the relative error of each entry
    leak: np.ndarray  # (n,): a rate on the diagonal, whose error stays when feedback cancels it
    is_discrete: bool = False  # then its eigenvalues are a map's multipliers, less one


def growth_of(values: np.ndarray, is_discrete: bool) -> np.ndarray:
    """How far each eigenvalue is on the unstable side of the edge."""
    return np.abs(1 + values) - 1 if is_discrete else values.real


class Spectrum(NamedTuple):
    """Eigenvalues, fastest growing first, and how far rounding could move each one's growth."""

    values: np.ndarray
    margins: np.ndarray
    is_discrete: bool = False

    @property
    def verdicts(self) -> np.ndarray:
        return classify(growth_of(self.values, self.is_discrete), self.margins)

    @property
    def verdict(self) -> int:
        return int(self.verdicts.max())

    @property
    def growth_rate(self) -> float:
        first = self.values[0]
        return np.log(abs(1 + first) or 1e-300) if self.is_discrete else first.real


def whole_spectrum(matrix: Any, rounding: Rounding) -> Spectrum:
    """Of an array, or of a SciPy matrix whose loops are each small enough to be one."""
    values = matrix.diagonal().astype(complex)
    rates = np.maximum(np.abs(values), rounding.leak)
    margins = rounding.share * rates
    for members, block in blocks(matrix):
        values[members], margins[members] = _block_spectrum(block, rates[members], rounding)
    order = rightmost_first(growth_of(values, rounding.is_discrete) + 1j * values.imag)
    return Spectrum(values[order], margins[order], rounding.is_discrete)


def row_rates(product: Callable[[Any], Any], shape: tuple[int, ...]) -> np.ndarray:
    """Roughly the length of each row of a matrix that is known by its products."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (4, *shape))
    return np.linalg.norm([product(probe) for probe in signs], axis=0) / len(signs) ** 0.5


def mode_margins(
    right: np.ndarray, left: np.ndarray, rates: np.ndarray, rounding: Rounding
) -> np.ndarray:
    """For well-conditioned modes, given as rows: by the `rates` of the variables that take part."""
    parts = np.abs(right * left) + 1e-300
    return rounding.share * np.sum(parts * np.maximum(rates, rounding.leak), -1) / parts.sum(-1)


def _block_spectrum(
    block: np.ndarray, rates: np.ndarray, rounding: Rounding
) -> tuple[np.ndarray, np.ndarray]:
    share, _, is_discrete = rounding
    decomposed: Any = scipy.linalg.eig(block, left=True)
    values, left, right = decomposed
    overlaps = np.maximum(np.abs(np.sum(left.conj() * right, axis=0)), 1e-100)
    left, right, squares = np.abs(left), np.abs(right), block**2
    error = _SOLVER_ERROR * np.linalg.norm(block)
    # Errors on the diagonal may all have one sign. The many others add as independent ones do.
    moves = rates @ (left * right) + np.sqrt(np.sum(left**2 * (squares @ right**2), axis=0))
    margins = (share * moves + error) / overlaps

    def closeness(point: complex) -> float:
        """Above 1 if rounding could put an eigenvalue at `point`."""
        try:
            resolvent = np.abs(np.linalg.inv(point * np.eye(len(block)) - block))
        except np.linalg.LinAlgError:
            return np.inf
        if not resolvent.max() < 1e100:
            return np.inf
        together = largest_growth(lambda x: resolvent @ (rates * x), np.ones(len(block)))
        apart = largest_growth(lambda x: resolvent**2 @ (squares @ x), np.ones(len(block)))
        return share * (together + apart**0.5) + error * float(np.linalg.norm(resolvent))

    # First order is far too gloomy where eigenvalues coincide. The pseudospectrum is not.
    upper, distances = (
        values.real + 1j * np.abs(values.imag),
        np.abs(growth_of(values, is_discrete)),
    )
    doubtful = (margins >= distances) & (overlaps < 0.01)
    edges = np.exp(1j * np.angle(1 + upper)) - 1 if is_discrete else 1j * upper.imag
    points = (upper + edges) / 2
    for _ in range(_MOST_RESOLVENTS):
        if not doubtful.any():
            break
        index = np.where(doubtful, distances, np.inf).argmin()
        apart = np.abs(points - points[index])
        if (nearness := min(closeness(points[index]), closeness(edges[index]))) >= 1:
            doubtful &= apart > distances[index] / 2
            continue
        # That far from the pseudospectrum, the answer holds for the neighbours too.
        near = doubtful & (apart <= distances)
        margins[near], doubtful[near] = nearness * distances[near], False
    return values, margins
