"""What every weight structure can do, and sums of structures."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_floats, check_neurons
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.numerics.rows import total

Product = Callable[[Array], Array]
ONCE = 0


class AbstractWeights(eqx.Module):
    """A matrix `W`, with `W[i, j]` the weight from neuron j to neuron i.

    Weights add, subtract and scale (`a + b`, `0.5 * a`) without losing their structure.
    """

    __array_ufunc__ = None  # makes `numpy_array + weights` come here

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """(receiving neurons, sending neurons)."""

    @property
    @abc.abstractmethod
    def T(self) -> "AbstractWeights":
        """The transpose, in the same structure."""

    @abc.abstractmethod
    def product(self, trials: int) -> Product:
        """The function `r -> W r`, with all that doesn't depend on `r` done beforehand.

        `trials` is the number of vectors that it will be given at a time, through `vmap` too,
        or `ONCE` if it will be called too few times to repay any set-up.
        """

    @abc.abstractmethod
    def scaled(self, factor: Array) -> "AbstractWeights":
        """`factor * W`."""

    @abc.abstractmethod
    def _matrix(self) -> Array: ...

    def merged(self, other: Any) -> "AbstractWeights | None":
        """`W + other` as a single structure, if there is one."""
        return None

    def slopes(self) -> tuple["AbstractWeights", ...]:
        """The derivative of the rotation-symmetric part's kernel along each axis of its ring."""
        return ()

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

    def __add__(self, other: Any) -> "AbstractWeights":
        from jaxnet.weights.matrices import as_weights  # its classes derive from this one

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

    def _matrix(self) -> Array:
        return total(term._matrix() for term in self.terms)


def terms_of(weights: AbstractWeights) -> tuple[AbstractWeights, ...]:
    return weights.terms if isinstance(weights, Sum) else (weights,)


def is_weights(value: Any) -> bool:
    return isinstance(value, AbstractWeights)
