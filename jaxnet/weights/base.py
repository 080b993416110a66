"""What every weight structure can do, and the structures that its arithmetic makes."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_entries, as_floats, check_neurons
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import accurate_products
from jaxnet.numerics.rotation import Lattice
from jaxnet.numerics.rows import total
from jaxnet.weights.products import ONCE, Product, dense_product
from jaxnet.weights.sparse import sparse_product


class AbstractWeights(eqx.Module):
    """A matrix `W`, with `W[i, j]` the weight from neuron j to neuron i.

    Weights add, subtract and scale (`a + b`, `0.5 * a`) without losing their structure. A subclass
    defines `shape` and `multiply`; the rest has defaults, which it may better.

    >>> class Mean(jn.AbstractWeights):
    ...     shape = (2, 2)
    ...
    ...     def multiply(self, rates):
    ...         return jnp.full(2, rates.mean())
    >>> (4 * Mean()).T.as_matrix().tolist()
    [[2.0, 2.0], [2.0, 2.0]]
    """

    __array_ufunc__ = None  # makes `numpy_array + weights` come here

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """(receiving neurons, sending neurons)."""

    def multiply(self, rates: Array) -> Array:
        """`W r` for one vector."""
        raise InputError(f"{type(self).__name__} must define `multiply(self, rates)`.")

    def product(self, trials: int) -> Product:
        """The function `r -> W r` on (..., N), with all that doesn't depend on `r` done beforehand.

        `trials` is the number of vectors that it will be given at a time, through `vmap` too,
        or zero if it will be called too few times to repay any set-up.
        """

        def multiply(rates: Array) -> Array:
            with accurate_products():
                received = self.multiply(rates)
            check_neurons("multiply(rates)", received, self.shape[0])
            return received

        return jnp.vectorize(multiply, signature="(n)->(m)")

    @property
    def T(self) -> "AbstractWeights":
        """The transpose."""
        return Scaled(self, jnp.ones(()), transposed=True)

    def scaled(self, factor: Array) -> "AbstractWeights":
        """`factor * W`."""
        return Scaled(self, factor)

    def merged(self, other: Any) -> "AbstractWeights | None":
        """`W + other` as a single structure, if there is one."""
        return None

    def slopes(self) -> tuple["AbstractWeights", ...]:
        """The derivative of the rotation-symmetric part's kernel along each axis of its ring."""
        return ()

    def lattices(self) -> list[Lattice]:
        """The ring or torus on which each of its parts is circulant, or () for one that isn't."""
        return [()]

    def places(self) -> tuple[Any, Any] | None:
        """If its one array holds entries of the matrix, the row and the column of each."""
        return None

    def entries(self) -> Any:
        """If it stores every entry that isn't zero, the matrix in float64: NumPy's or SciPy's."""
        return None

    def apply(self, rates: ArrayLike) -> Array:
        """`W r` for each `r` in `rates`, of shape (..., N)."""
        rates = jnp.asarray(rates)
        check_neurons("rates", rates, self.shape[1])
        if jnp.iscomplexobj(rates):
            return self.apply(rates.real) + 1j * self.apply(rates.imag)
        return self.product(ONCE)(rates.astype(float))

    def as_matrix(self) -> Array:
        """The dense matrix."""
        rows, columns = self.shape
        require_memory(
            2 * rows * columns * jnp.result_type(float).itemsize,
            f"A dense {rows:,} x {columns:,} matrix",
            "`apply` multiplies by the weights without building it.",
        )
        return self._matrix()

    def _matrix(self) -> Array:
        return self.apply(jnp.eye(self.shape[1])).T

    def __add__(self, other: Any) -> "AbstractWeights":
        if isinstance(other, int) and other == 0:  # where the built-in `sum` starts
            return self
        other = as_weights(other)
        if other.shape != self.shape:
            raise InputError(f"Can't add weights of shapes {self.shape} and {other.shape}.")
        terms = list(terms_of(self))
        for new in terms_of(other):
            for index, term in enumerate(terms):
                if (both := term.merged(new) or new.merged(term)) is not None:
                    terms[index] = both
                    break
            else:
                terms.append(new)
        return terms[0] if len(terms) == 1 else Sum(tuple(terms))

    def __mul__(self, factor: ArrayLike) -> "AbstractWeights":
        if np.ndim(factor):
            raise InputError(
                f"Weights scale by one number, not by an array of shape {np.shape(factor)}."
            )
        return self.scaled(as_floats("factor", factor))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "AbstractWeights":
        return self * (1 / as_floats("divisor", divisor))

    def __neg__(self) -> "AbstractWeights":
        return self * -1

    def __sub__(self, other: Any) -> "AbstractWeights":
        return -(-self + other)

    def __rsub__(self, other: Any) -> "AbstractWeights":
        return -self + other


class Sum(AbstractWeights):
    """What `a + b` gives for structures that don't merge: each term acts in its own way."""

    terms: tuple[AbstractWeights, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.terms[0].shape

    @property
    def T(self) -> "Sum":
        return Sum(tuple(term.T for term in self.terms))

    def product(self, trials: int) -> Product:
        products = [term.product(trials) for term in self.terms]
        return lambda rates: total(product(rates) for product in products)

    def scaled(self, factor: Array) -> "Sum":
        return Sum(tuple(term.scaled(factor) for term in self.terms))

    def slopes(self) -> tuple[AbstractWeights, ...]:
        per_term = filter(None, (term.slopes() for term in self.terms))
        return tuple(Sum(along_axis) for along_axis in zip(*per_term, strict=True))

    def lattices(self) -> list[Lattice]:
        return [lattice for term in self.terms for lattice in term.lattices()]

    def _matrix(self) -> Array:
        return total(term._matrix() for term in self.terms)


class Scaled(AbstractWeights):
    """`factor * weights`, or its transpose, worked out at each product."""

    weights: AbstractWeights
    factor: Array
    transposed: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.weights.shape
        return (columns, rows) if self.transposed else (rows, columns)

    def product(self, trials: int) -> Product:
        product = self.weights.product(trials)

        def transpose(rates: Array) -> Array:
            return jax.vjp(product, jnp.zeros((*rates.shape[:-1], self.shape[0])))[1](rates)[0]

        return lambda rates: self.factor * (transpose if self.transposed else product)(rates)

    def lattices(self) -> list[Lattice]:
        return self.weights.lattices()


class Dense(AbstractWeights):
    """Any matrix, with `matrix[i, j]` the weight from neuron j to neuron i.

    >>> jn.Dense([[0, 2], [0, 0]]).apply(jnp.array([0, 1])).tolist()
    [2.0, 0.0]
    """

    matrix: Array

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_entries("weights", matrix, 2)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def T(self) -> "Dense":
        return Dense(self.matrix.T)

    def product(self, trials: int) -> Product:
        return dense_product(self.matrix, trials)

    def scaled(self, factor: Array) -> "Dense":
        return Dense(factor * self.matrix)

    def merged(self, other: Any) -> "Dense | None":
        return Dense(self.matrix + other.matrix) if isinstance(other, Dense) else None

    def places(self) -> tuple[Any, Any]:
        return np.arange(self.shape[0])[:, None], np.arange(self.shape[1])

    def entries(self) -> Any:
        return np.asarray(self.matrix, float)

    def _matrix(self) -> Array:
        return self.matrix


class Sparse(AbstractWeights):
    """A matrix kept as its synapses: `W[rows[k], columns[k]] = values[k]`, in order of rows.

    Takes a SciPy sparse matrix or a concrete array. Only `values` has a gradient, so training
    keeps the wiring.
    """

    values: Array
    rows: Array
    columns: Array
    dimensions: tuple[int, int] = eqx.field(static=True)

    def __init__(self, matrix: Any) -> None:
        import scipy.sparse  # slow to import, and most programs never need it

        if not hasattr(matrix, "tocoo"):
            matrix = np.asarray(as_entries("weights", matrix, 2))
        if matrix.ndim != 2 or 0 in matrix.shape:
            raise InputError(f"`weights` must be a non-empty matrix, not of shape {matrix.shape}.")
        # Widening first keeps repeated entries of a narrow integer type from overflowing.
        compressed = scipy.sparse.csr_array(matrix.astype(np.result_type(matrix.dtype, float)))
        compressed.sum_duplicates()
        entries = compressed.tocoo()
        self.values = as_floats("weights", entries.data)
        self.rows, self.columns = (jnp.asarray(np.int32(index)) for index in entries.coords)
        self.dimensions = int(matrix.shape[0]), int(matrix.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimensions

    @property
    def T(self) -> "Sparse":
        order = jnp.argsort(self.columns, stable=True)
        transposed = object.__new__(Sparse)  # __init__ needs concrete values
        vars(transposed).update(
            values=self.values[order],
            rows=self.columns[order],
            columns=self.rows[order],
            dimensions=self.dimensions[::-1],
        )
        return transposed

    def product(self, trials: int) -> Product:
        if trials != ONCE and math.prod(self.shape) <= 10 * self.values.size:
            return dense_product(self._matrix(), trials)  # barely larger, and much faster
        return sparse_product(self.values, self.rows, self.columns, self.shape, trials)

    def places(self) -> tuple[Any, Any]:
        return np.asarray(self.rows), np.asarray(self.columns)

    def entries(self) -> Any:
        import scipy.sparse

        return scipy.sparse.csr_array((np.asarray(self.values, float), self.places()), self.shape)

    def scaled(self, factor: Array) -> "Sparse":
        return eqx.tree_at(lambda weights: weights.values, self, factor * self.values)

    def _matrix(self) -> Array:
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)


def as_weights(weights: Any) -> AbstractWeights:
    """Wrap a plain array or a SciPy sparse matrix; leave a weight structure as it is."""
    if isinstance(weights, AbstractWeights):
        return weights
    return Sparse(weights) if hasattr(weights, "tocoo") else Dense(weights)


def terms_of(weights: AbstractWeights) -> tuple[AbstractWeights, ...]:
    return weights.terms if isinstance(weights, Sum) else (weights,)


def is_weights(value: Any) -> bool:
    return isinstance(value, AbstractWeights)
