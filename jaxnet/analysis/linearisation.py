"""The matrix `A` of a linear or linearised network, and the decompositions that analyses share.

All of it is computed on the host in float64, because JAX has no Schur form on a GPU and
non-normal problems lose digits. What counts as zero still follows the working precision.
"""

import functools
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from scipy.spatial import KDTree

from jaxnet.analysis.field import (
    LATTICE_PINNING,
    FlatField,
    flat_field,
    jacobian_products,
    velocities,
)
from jaxnet.core.checks import is_concrete
from jaxnet.core.errors import InputError, SolveError, TooLargeError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon, in_float64
from jaxnet.networks.base import AbstractNetwork, as_network
from jaxnet.networks.driven import driven
from jaxnet.numerics.eigenvalues import eigenvalues, largest_block, loops_of, rightmost_first
from jaxnet.numerics.lanczos import largest_eigenvalue, random_start
from jaxnet.numerics.leading import (
    DENSE_SIZE,
    LARGEST_DECOMPOSED,
    SMALL_SIZE,
    Leading,
    checked_modes,
    leading_modes,
    require_decomposable,
    typical_rate,
)
from jaxnet.numerics.stability import MARGINAL, NAMES, Rounding, Spectrum, classify, whole_spectrum

Complexes = NDArray[np.complex128]


class Linearisation:
    """`d(state)/dt = A state`. Each decomposition is computed once, when first needed."""

    def __init__(self, jacobian: Any, rounding: Rounding) -> None:
        """`jacobian` is an array, a SciPy matrix or a `LinearOperator`."""
        self._source, self._rounding, self.size = jacobian, rounding, int(jacobian.shape[0])
        self.large = self.size > DENSE_SIZE
        self._found: Leading | None = None

    @cached_property
    def matrix(self) -> np.ndarray:
        remedy = "`modes(k=)`, `transient_gain` and `numerical_abscissa` need no dense matrix."
        require_memory(100 * self.size**2, f"Decomposing {self.size:,} neurons", remedy, host=True)
        if self.size > LARGEST_DECOMPOSED:
            raise TooLargeError(f"The limit for this is {LARGEST_DECOMPOSED:,} neurons. {remedy}")
        return self._dense()

    def _dense(self) -> np.ndarray:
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
        return self._searched(count) or self._spectrum

    def leading_values(self, count: int) -> Complexes:
        """The same eigenvalues, at half the cost where all must be found."""
        if found := self._searched(count):
            return found.values[:count]
        return eigenvalues(self._source if self._splits else self._dense())[:count]

    def _searched(self, count: int) -> Spectrum | None:
        """None where a search fails, or the whole spectrum costs less."""
        is_decomposed = (
            "schur" in vars(self) or "_spectrum" in vars(self) or self._rounding.is_discrete
        )
        if self.size <= max(SMALL_SIZE, 8 * count) or is_decomposed or self._splits:
            return None
        try:
            if self._found is None or len(self._found.spectrum.values) < count:
                self._found = checked_modes(self._loops, count, self._rounding)
            return self._found.spectrum
        except SolveError as error:
            self._found = None
            require_decomposable(self.size, error)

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
            found, vectors = leading_modes(source, len(values))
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
        most = DENSE_SIZE if self.large else SMALL_SIZE
        return scipy.sparse.issparse(self._source) and largest_block(self._source) <= most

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

    def unstable_modes(self) -> int:
        count = 4
        while (verdicts := self.leading(count).verdicts).min() > MARGINAL and count < self.size:
            count *= 2
        return int(np.sum(verdicts > MARGINAL))

    def resonates(self, shifts: Complexes) -> bool:
        """Whether any of these is an eigenvalue, to rounding."""
        values, margins, _ = _nearest(self._spectrum, shifts)
        return bool(np.any(np.abs(values - shifts) <= margins))

    def require_stable(self, what: str, remedy: str = "") -> None:
        if self.stability != "stable":
            cause = f"is unstable (a mode grows at rate {self.leading(1).values[0].real:.4g})"
            if self.stability == "marginal":
                cause = "is marginal (to within rounding, a mode never decays)"
            remedy = remedy or "`jn.rescale(weights, 0.9)` makes a linear network stable."
            raise SolveError(f"The network {cause}, so it has no {what}. {remedy}")


def linearize(net: Any, state: Any = None, input: Any = None) -> Linearisation:
    """The linearisation of `net` at `state`. A linear network needs no state."""
    if isinstance(net, Linearisation):
        return net
    net = net if as_network(net).is_linear else driven(net, input)
    network, precision = as_network(net), epsilon()
    if network.is_discrete:
        raise InputError(
            "This analysis is for continuous time. `spectrum` gives a map's multipliers."
        )
    if not is_concrete(net, state):
        raise InputError(
            "Linear analysis runs in SciPy, so call it outside `jit`, `vmap` and `grad`. "
            "For gradients, use `exact_solution` or `spectrum`."
        )
    if state is None and not network.is_linear:
        raise InputError("This network is not linear, so pass the `state` to linearise it at.")
    with jax.enable_x64(True):
        field, state = flat_field("state", net, network.initial_state() if state is None else state)
        if field.batch(state):
            raise InputError(f"`state` must be one state, not a batch of {field.batch(state)}.")
        row = np.concatenate([np.ravel(part) for part in jax.tree.leaves(state)])
        jacobian, rounding = host_jacobian(field, row), rounding_of(network, field.size, precision)
        if not network.is_linear:
            # The zero mode of a bump is only as exact as the bump.
            speed = np.linalg.norm(velocities(in_float64(field), row[None]))
            residual = speed / (typical_rate(jacobian) * np.linalg.norm(row) or 1)
            looseness = min(30 * residual, 200 * max(precision, 1e-14))
            rounding = rounding._replace(share=max(rounding.share, looseness))
    return Linearisation(jacobian, rounding)


def stored_jacobian(net: Any) -> Any:
    """`A`, in NumPy or SciPy, for a linear network whose weights store their entries; else None."""
    if not as_network(net).is_linear or (weights := net.weights.entries()) is None:
        return None
    rates = scipy.sparse.diags_array(np.ones(net.size) * net.leak)
    return rates @ (weights - scipy.sparse.eye_array(net.size))


def host_jacobian(field: FlatField, row: Any) -> Any:
    """The Jacobian at one state, in float64: its entries if they are stored, or its products."""
    if (stored := stored_jacobian(field.net)) is not None:
        return stored
    with jax.enable_x64(True):
        field, row = in_float64((field, row))

    def product(columns: np.ndarray, transpose: bool = False) -> np.ndarray:
        with jax.enable_x64(True):
            vectors = jnp.asarray(columns.reshape(field.size, -1).T, float)
            images = np.array(jacobian_products(field, row, vectors, transpose))
        if not np.isfinite(images).all() and np.abs(columns).max() < 1e100:
            raise SolveError("The Jacobian is not finite at this state.")
        return images.T.reshape(columns.shape)

    operator: Any = LinearOperator
    transposed = functools.partial(product, transpose=True)
    return operator(2 * (field.size,), product, transposed, product, float, transposed)


def _nearest(spectrum: Spectrum, points: Complexes) -> Spectrum:
    """The eigenvalue that is nearest each of `points`."""
    known, asked = (np.column_stack([z.real, z.imag]) for z in (spectrum.values, points))
    index = KDTree(known).query(asked)[1]
    return Spectrum(spectrum.values[index], spectrum.margins[index])


def rounding_of(net: AbstractNetwork, size: int, epsilon: float) -> Rounding:
    """How well the Jacobian is known, if the network's numbers are right to `epsilon`."""
    share = max(16 * epsilon, 2e-13 if net.is_linear else LATTICE_PINNING)
    return Rounding(share, np.broadcast_to(net.leak, size), net.is_discrete)
