"""The matrix `A` of a linear or linearised network, and the decompositions that analyses share.

All of it is computed on the host in float64, because JAX has no Schur form on a GPU and
non-normal problems lose digits. What counts as zero still follows the working precision.
"""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from scipy.spatial import KDTree

from jaxnet.analysis.field import flat_field, host_jacobian, velocities
from jaxnet.core.checks import is_concrete
from jaxnet.core.errors import InputError, SolveError, TooLargeError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon, in_float64
from jaxnet.networks.linear import is_linear
from jaxnet.networks.rate import RateNetwork
from jaxnet.numerics.eigenvalues import largest_block, loops_of, rightmost_first
from jaxnet.numerics.lanczos import largest_eigenvalue, random_start
from jaxnet.numerics.leading import (
    DENSE_SIZE,
    LARGEST_DECOMPOSED,
    Leading,
    checked_modes,
    leading_modes,
    require_decomposable,
    slowest_by_decay,
    typical_rate,
)
from jaxnet.numerics.stability import MARGINAL, NAMES, Rounding, Spectrum, classify, whole_spectrum
from jaxnet.weights.base import AbstractWeights
from jaxnet.weights.matrices import Dense, Diagonal
from jaxnet.weights.sparse import Sparse

Complexes = NDArray[np.complex128]


class LinearSystem:
    """`d(state)/dt = A state`. Each decomposition is computed once, when first needed."""

    def __init__(self, net: Any, state: Any) -> None:
        linear = is_linear(net)
        self.net, self.state = (
            net,
            np.zeros(net.size) if linear else flat_field("state", net, state)[1],
        )
        self.epsilon = max(epsilon(), 1e-14)  # a decomposition's own rounding is the least
        self._found: Leading | None = None

        weights = entries_of(net.weights) if linear else None
        if weights is None:
            jacobian, unrest = _jacobian(net, self.state)
            self._source: Any = jacobian
        else:
            rates = scipy.sparse.diags_array(np.ones(net.size) / np.asarray(net.tau, float))
            self._source = rates @ (weights - scipy.sparse.eye_array(net.size))
            unrest = 0.0
        self.size: int = self._source.shape[0]
        self.large = self.size > DENSE_SIZE
        rounding = rounding_of(net, self.size, epsilon())
        # The zero mode of a bump is only as exact as the bump.
        looseness = 0.0 if linear else min(30 * unrest, 200 * self.epsilon)
        self._rounding = rounding._replace(share=max(rounding.share, looseness))

    @cached_property
    def matrix(self) -> np.ndarray:
        remedy = "`modes(k=)`, `transient_gain` and `numerical_abscissa` need no dense matrix."
        require_memory(100 * self.size**2, f"Decomposing {self.size:,} neurons", remedy, host=True)
        if self.size > LARGEST_DECOMPOSED:
            raise TooLargeError(f"The limit for this is {LARGEST_DECOMPOSED:,} neurons. {remedy}")
        if isinstance(self._source, LinearOperator):
            return np.ascontiguousarray(self._source @ np.eye(self.size))
        return self._source.toarray() if scipy.sparse.issparse(self._source) else self._source

    @property
    def operator(self) -> Any:
        """`A` in the form that is cheapest to exponentiate: an array only if it is small."""
        if self.large and isinstance(self._source, np.ndarray):
            return aslinearoperator(self._source)
        return self._source if self.large else self.matrix

    @cached_property
    def real_schur(self) -> tuple[np.ndarray, np.ndarray]:
        """Real (T, U), with a 2 x 2 block on the diagonal of T for each complex pair."""
        return scipy.linalg.schur(self.matrix)[:2]

    @cached_property
    def schur(self) -> tuple[Complexes, Complexes]:
        """Complex (T, U), with `A = U T U*`."""
        real, basis = self.real_schur
        triangle, basis = scipy.linalg.rsf2csf(real, basis)
        # Keep the two eigenvalues of a pair exactly conjugate, so that they sort together.
        pairs = np.flatnonzero(triangle.diagonal().imag * np.append(real.diagonal(-1), 0))
        triangle[pairs + 1, pairs + 1] = triangle[pairs, pairs].conj()
        return np.ascontiguousarray(triangle), basis

    @cached_property
    def order(self) -> np.ndarray:
        """The places on the Schur diagonal, by falling real part."""
        return rightmost_first(self.schur[0].diagonal())

    @property
    def eigenvalues(self) -> Complexes:
        return self.slowest(self.size)

    def is_iterative(self, count: int) -> bool:
        """Whether so few modes are best found without the Schur form."""
        return self.large and 20 * count < self.size and "schur" not in vars(self)

    def leading(self, count: int) -> Spectrum:
        """At least the `count` rightmost eigenvalues, with their margins."""
        if self.is_iterative(count) and "_spectrum" not in vars(self) and not self._splits:
            try:
                if self._found is None or len(self._found.spectrum.values) < count:
                    self._found = checked_modes(
                        self._loops, count, self._rounding, slowest_by_decay
                    )
                return self._found.spectrum
            except SolveError as error:
                self._found = None
                require_decomposable(self.size, error)
        return self._spectrum

    def slowest(self, count: int) -> Complexes:
        """The `count` eigenvalues with the largest real parts, in the order of their vectors."""
        if not self.is_iterative(count) and self.schur_resolves(count):
            return self.schur[0].diagonal()[self.order[:count]]
        return self.leading(count).values[:count]

    def schur_resolves(self, count: int) -> bool:
        """Whether the Schur form, which can't be balanced, has the slowest eigenvalues right."""
        values = self.schur[0].diagonal()[self.order[:count]]
        errors = np.abs(values - _nearest(self._spectrum, values).values)
        return bool(errors.max() <= 1e-6 * np.abs(self._spectrum.values).max())

    def slowest_vectors(self, count: int, *, left: bool = False) -> np.ndarray | None:
        """Unit eigenvectors (N, K) by iteration, or None if the modes coincide."""
        values = self.slowest(count)
        if self._found is not None and self._loops is self._source and not left:
            vectors = self._found.vectors[:, :count]
        elif self._loops is not self._source and np.any(np.abs(np.diff(values)) <= self.tolerance):
            return None  # equal modes that drive one another, as in a chain
        elif (vectors := self._searched_vectors(values, left)) is None:
            return None
        return vectors if np.linalg.svdvals(vectors)[-1] > 1e-3 else None

    def _searched_vectors(self, values: Complexes, left: bool) -> np.ndarray | None:
        """For known eigenvalues. If a search misses them, the Schur form takes over."""
        source = self._source.T if left else self._source
        try:
            found, vectors = leading_modes(source, len(values), slowest_by_decay)
        except SolveError as error:
            require_decomposable(self.size, error)
        else:
            if np.abs(found - values).max() <= 1e-4 * typical_rate(source):
                return vectors
        if self.size <= LARGEST_DECOMPOSED:
            _ = self.schur
        return None

    @cached_property
    def _spectrum(self) -> Spectrum:
        return whole_spectrum(self._source if self._splits else self.matrix, self._rounding)

    @cached_property
    def _splits(self) -> bool:
        """Whether `A` is sparse, with loops that are each small enough to decompose."""
        return scipy.sparse.issparse(self._source) and largest_block(self._source) <= DENSE_SIZE

    @cached_property
    def _loops(self) -> Any:
        """`A` without the connections that are on no loop, which has the same eigenvalues."""
        return loops_of(self._source) if scipy.sparse.issparse(self._source) else self._source

    @cached_property
    def steepest_growth(self) -> tuple[float, np.ndarray]:
        """The numerical abscissa, and the state whose length grows at that rate."""
        if self.large:
            forward, backward = self._source, self._source.T
            start = random_start(self.size)
            (rate,), state = largest_eigenvalue(lambda x: forward @ x + backward @ x, start, 1e-4)
        else:
            symmetric, top = self.matrix + self.matrix.T, [self.size - 1] * 2
            (rate,), state = scipy.linalg.eigh(symmetric, subset_by_index=top)
        return float(rate) / 2, state.ravel()

    @property
    def amplifies(self) -> bool:
        """Whether the length of any state can grow."""
        return self.steepest_growth[0] > self.tolerance

    @cached_property
    def tolerance(self) -> float:
        """Rates that differ by less than this are equal to rounding."""
        rate = typical_rate(self._source) if self.large else np.abs(self._spectrum.values).max()
        share = max(self._rounding.share, 1e-9 * self.large)
        return share * max(self._rounding.leak.max(), rate)

    @cached_property
    def stability(self) -> str:
        return str(NAMES[self.leading(1).verdict])

    def time_constants(self, eigenvalues: Complexes) -> np.ndarray:
        margins = _nearest(self.leading(len(eigenvalues)), eigenvalues).margins
        persists = classify(eigenvalues.real, margins) == MARGINAL
        with np.errstate(divide="ignore"):
            return 1 / np.where(persists, 0, -eigenvalues.real)

    def resonates(self, shifts: Complexes) -> bool:
        """Whether any of these is an eigenvalue, to rounding."""
        values, margins = _nearest(self._spectrum, shifts)
        return bool(np.any(np.abs(values - shifts) <= margins))

    def require_stable(self, what: str, remedy: str = "") -> None:
        if self.stability != "stable":
            cause = f"is unstable (a mode grows at rate {self.leading(1).values[0].real:.4g})"
            if self.stability == "marginal":
                cause = "is marginal (to within rounding, a mode never decays)"
            remedy = remedy or "`jn.rescale(weights, 0.9)` makes a linear network stable."
            raise SolveError(f"The network {cause}, so it has no {what}. {remedy}")


def linearize(net: Any, state: Any = None) -> LinearSystem:
    """The linear system of `net` at `state`. A linear network needs no state."""
    if isinstance(net, LinearSystem):
        return net
    if not hasattr(net, "vector_field"):
        raise InputError("`net` must be a network. Wrap a matrix with `jn.linear_network(W)`.")
    if not is_concrete(net, state):
        raise InputError(
            "Linear analysis runs in SciPy, so call it outside `jit`, `vmap` and `grad`. "
            "For gradients, use `exact_solution` or `spectrum`."
        )
    if state is None and not is_linear(net):
        raise InputError("This network is not linear, so pass the `state` to linearise it at.")
    return LinearSystem(net, state)


def entries_of(weights: AbstractWeights) -> Any:
    """The float64 array or SciPy matrix, for weights that store their entries; otherwise None."""
    if isinstance(weights, Dense):
        return np.asarray(weights.matrix, float)
    if isinstance(weights, Diagonal):
        return scipy.sparse.diags_array(np.asarray(weights.values, float), format="csr")
    if isinstance(weights, Sparse):
        places = np.asarray(weights.rows), np.asarray(weights.columns)
        return scipy.sparse.csr_array((np.asarray(weights.values, float), places), weights.shape)
    return None


def _nearest(spectrum: Spectrum, points: Complexes) -> Spectrum:
    """The eigenvalue that is nearest each of `points`."""
    known, asked = (np.column_stack([z.real, z.imag]) for z in (spectrum.values, points))
    index = KDTree(known).query(asked)[1]
    return Spectrum(spectrum.values[index], spectrum.margins[index])


def _jacobian(net: Any, state: Any) -> tuple[LinearOperator, float]:
    """The Jacobian, and how far `state` is from rest, as a share of its length."""
    with jax.enable_x64(True):
        field, state = flat_field("state", in_float64(net), state)
        if field.batch(state):
            raise InputError(f"`state` must be one state, not a batch of {field.batch(state)}.")
        rows = np.asarray(field.pack(state))
        jacobian, speed = host_jacobian(field, rows[0]), np.linalg.norm(velocities(field, rows))
    return jacobian, float(speed / (typical_rate(jacobian) * np.linalg.norm(rows) or 1))


def share_of(net: Any, epsilon: float) -> float:
    """The relative error of a Jacobian's entries, if the network's numbers have `epsilon`."""
    # A lattice of smooth neurons pins a bump by up to 1e-6, and that still counts as a continuum.
    return max(16 * epsilon, 2e-13 if is_linear(net) else 1e-6)


def rounding_of(net: Any, size: int, epsilon: float) -> Rounding:
    leak = 1 / np.asarray(net.tau, float) if isinstance(net, RateNetwork) else np.zeros(1)
    return Rounding(share_of(net, epsilon), np.broadcast_to(leak, size))
