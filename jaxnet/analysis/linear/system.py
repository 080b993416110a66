"""The matrix `A` of a linear or linearised network, and the decompositions that analyses share.

All of it is computed on the host in float64, because JAX has no Schur form on a GPU and
non-normal problems lose digits. What counts as zero still follows the working precision.
"""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from jaxnet.analysis.krylov import epsilon
from jaxnet.analysis.linear.operators import largest_eigenvalue, random_start, slowest_by_decay
from jaxnet.analysis.linearisation import flat_field, host_jacobian, in_float64
from jaxnet.analysis.spectra import leading_modes
from jaxnet.checks import is_concrete
from jaxnet.errors import InputError, SolveError, TooLargeError
from jaxnet.limits import require_memory
from jaxnet.networks.linear import is_linear
from jaxnet.weights.base import AbstractWeights
from jaxnet.weights.matrices import Dense, Diagonal
from jaxnet.weights.sparse import Sparse

Complexes = NDArray[np.complex128]

# Above this size, whatever can be found from products with A is found that way.
DENSE_SIZE = 2000
_LARGEST_DECOMPOSED = 8000


class LinearSystem:
    """`d(state)/dt = A state`. Each decomposition is computed once, when first needed."""

    def __init__(self, net: Any, state: Any) -> None:
        linear = is_linear(net)
        self.net, self.state = (
            net,
            np.zeros(net.size) if linear else flat_field("state", net, state)[1],
        )
        self.epsilon = max(epsilon(), 1e-14)  # a decomposition's own rounding is the least
        # The zero mode of a bump is only as exact as the bump.
        self._margin = 16 * self.epsilon if linear else max(1e-6, 200 * self.epsilon)
        self._leak = float(1 / np.min(net.tau)) if linear else 0.0
        self._slowest = np.zeros(0, complex), np.zeros((0, 0))

        weights = entries_of(net.weights) if linear else None
        if weights is None:
            self._source: Any = _jacobian(net, self.state)
        else:
            rates = scipy.sparse.diags_array(np.ones(net.size) / np.asarray(net.tau, float))
            self._source = rates @ (weights - scipy.sparse.eye_array(net.size))
        self.size: int = self._source.shape[0]
        self.large = self.size > DENSE_SIZE

    @cached_property
    def matrix(self) -> np.ndarray:
        remedy = "`modes(k=)`, `transient_gain` and `numerical_abscissa` need no dense matrix."
        require_memory(100 * self.size**2, f"Decomposing {self.size:,} neurons", remedy)
        if self.size > _LARGEST_DECOMPOSED:
            raise TooLargeError(f"The limit for this is {_LARGEST_DECOMPOSED:,} neurons. {remedy}")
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
        diagonal = self.schur[0].diagonal()
        return np.lexsort((-diagonal.imag, -diagonal.real))

    @property
    def eigenvalues(self) -> Complexes:
        return self.schur[0].diagonal()[self.order]

    def is_iterative(self, count: int) -> bool:
        """Whether so few modes are best found without the Schur form."""
        return self.large and 20 * count < self.size and "schur" not in vars(self)

    def slowest(self, count: int) -> Complexes:
        """The `count` eigenvalues with the largest real parts."""
        if not self.is_iterative(count):
            return self.eigenvalues[:count]
        if len(self._slowest[0]) < count:
            self._slowest = self._search(self._loops, count)
        return self._slowest[0][:count]

    def slowest_vectors(self, count: int, *, left: bool = False) -> np.ndarray | None:
        """Unit eigenvectors (N, K) by iteration, or None if the modes coincide."""
        values = self.slowest(count)
        if self._loops is self._source and not left:
            vectors = self._slowest[1][:, :count]
        elif self._loops is not self._source and np.any(np.abs(np.diff(values)) <= self.tolerance):
            return None  # equal modes that drive one another, as in a chain
        else:
            vectors = self._search(self._source.T if left else self._source, count)[1]
        return vectors if np.linalg.svdvals(vectors)[-1] > 1e-3 else None

    @cached_property
    def _loops(self) -> Any:
        """`A` without the connections that are on no loop, which has the same eigenvalues."""
        return loops_of(self._source) if scipy.sparse.issparse(self._source) else self._source

    def _search(self, operator: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        return leading_modes(
            operator.__matmul__, self.size, count, max(self.epsilon / 8, 1e-11), slowest_by_decay
        )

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
        if not self.large:
            return self._margin * max(self._leak, np.abs(self.eigenvalues).max())
        probe = random_start(self.size)
        for _ in range(8):
            probe = self._source @ (probe / (np.linalg.norm(probe) or 1))
        return max(self._margin, 1e-9) * max(self._leak, float(np.linalg.norm(probe)))

    @cached_property
    def stability(self) -> str:
        rate = self.slowest(1)[0].real
        return "marginal" if abs(rate) <= self.tolerance else "stable" if rate < 0 else "unstable"

    def time_constants(self, eigenvalues: Complexes) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return 1 / np.where(np.abs(eigenvalues.real) > self.tolerance, -eigenvalues.real, 0)

    def require_stable(self, what: str, remedy: str = "") -> None:
        if self.stability != "stable":
            cause = f"is unstable (a mode grows at rate {self.slowest(1)[0].real:.4g})"
            cause = cause if self.stability == "unstable" else "is marginal (a mode never decays)"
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


def loops_of(matrix: Any) -> Any:
    """A sparse matrix without its feedforward part, which moves no eigenvalue but can hide them."""
    count, component = connected_components(matrix != 0, connection="strong")
    entries = matrix.tocoo(copy=True)
    between = component[entries.row] != component[entries.col]
    if count == 1 or not entries.data[between].any():
        return matrix
    entries.data[between] = 0
    entries.eliminate_zeros()
    return entries.tocsr()


def _jacobian(net: Any, state: Any) -> LinearOperator:
    with jax.enable_x64(True):
        field, state = flat_field("state", in_float64(net), state)
        if field.batch(state):
            raise InputError(f"`state` must be one state, not a batch of {field.batch(state)}.")
        product = host_jacobian(field, field.pack(state)[0])
    transposed = partial(product, transpose=True)
    operator: Any = LinearOperator
    return operator(2 * (field.size,), product, transposed, product, float, transposed)
