"""Linear networks: feedforward cascades, and the classic recurrent matrices."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxnet.core.checks import (
    as_count,
    as_entries,
    as_floats,
    as_key,
    as_number,
    as_positive,
    as_real,
    as_scalar,
)
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import matmul
from jaxnet.networks.rate import RateNetwork
from jaxnet.weights.base import AbstractWeights, Dense, Sparse, as_weights


def linear_network(weights: Any, tau: ArrayLike = 1.0) -> RateNetwork:
    """The network `tau dr/dt = -r + W r + input`.

    For independent neurons, pass `jn.Diagonal(values)`.

    >>> jn.linear_network([[0, 2], [0, 0]]).vector_field(jnp.array([0, 1])).tolist()
    [2.0, -1.0]
    """
    return RateNetwork(weights, gain=jax.nn.identity, tau=tau)


class Cascade(eqx.Module):
    """Feedforward linear layers, first to last: `r[k + 1] = layers[k] r[k]`.

    >>> cascade = jn.Cascade([[[1, 1]], [[2], [3]]])  # two neurons, then one, then two
    >>> cascade(jnp.array([1, 2])).tolist()
    [6.0, 9.0]
    >>> cascade.collapse().as_matrix().tolist()
    [[2.0, 2.0], [3.0, 3.0]]
    """

    layers: tuple[AbstractWeights, ...]

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = tuple(map(as_weights, layers))
        shapes = [layer.shape for layer in self.layers]
        if not shapes or [shape[0] for shape in shapes[:-1]] != [shape[1] for shape in shapes[1:]]:
            raise InputError(
                "Each layer must have shape (outputs, inputs), and as many inputs as the one "
                f"before has outputs; the shapes are {shapes}."
            )

    def __call__(self, rates: ArrayLike) -> Array:
        """The rates of the last layer, (..., outputs), from the inputs, (..., inputs)."""
        return self.activities(rates)[-1]

    def activities(self, rates: ArrayLike) -> list[Array]:
        """The rates of every layer, starting with the inputs."""
        activities = [as_floats("rates", rates)]
        for layer in self.layers:
            activities.append(layer.apply(activities[-1]))
        return activities

    def collapse(self) -> Dense:
        """The one layer that does the same. Its rank is at most the narrowest width."""
        columns = self.layers[0].as_matrix().T
        for layer in self.layers[1:]:
            columns = layer.apply(columns)
        return Dense(columns.T)


def feedforward_chain(n: int, weight: ArrayLike = 1.0, *, tau: ArrayLike = 1.0) -> RateNetwork:
    """A delay line, in which neuron k drives neuron k + 1: `W[k + 1, k] = weight`.

    >>> jn.feedforward_chain(2, 8).weights.as_matrix().tolist()
    [[0.0, 0.0], [8.0, 0.0]]
    """
    import scipy.sparse  # slow to import

    links = Sparse(scipy.sparse.eye_array(as_count("n", n, minimum=2), k=-1))
    return linear_network(links * as_real("weight", weight), tau)


def balanced_pair(
    weight: ArrayLike = 4.0, inhibition: ArrayLike = 1.1, *, tau: ArrayLike = 1.0
) -> RateNetwork:
    """Murphy and Miller's excitatory and inhibitory populations, which amplify without slowing.

        W = [[w, -k w], [w, -k w]],   w = weight,   k = inhibition

    >>> jn.balanced_pair(2, 1.5).weights.as_matrix().tolist()
    [[2.0, -3.0], [2.0, -3.0]]
    """
    weight, inhibition = as_real("weight", weight), as_real("inhibition", inhibition)
    return linear_network(jnp.array(2 * [[weight, -inhibition * weight]]), tau)


def symmetric_network(
    key: PRNGKeyArray, eigenvalues: ArrayLike, *, tau: ArrayLike = 1.0
) -> RateNetwork:
    """A symmetric `W` with the given (N,) eigenvalues, and random orthogonal modes."""
    eigenvalues = as_entries("eigenvalues", eigenvalues, 1)
    return linear_network(_symmetric(_matrix_key(key, len(eigenvalues)), eigenvalues), tau)


def antisymmetric_network(
    key: PRNGKeyArray, frequencies: ArrayLike, *, tau: ArrayLike = 1.0
) -> RateNetwork:
    """An antisymmetric `W`, with eigenvalues `+-i frequencies` in random orthogonal planes.

    There are two neurons for each frequency. Activity rotates, and decays as `exp(-t / tau)`;
    add the identity to `W` to conserve its length.
    """
    frequencies = as_entries("frequencies", frequencies, 1)
    return linear_network(_antisymmetric(_matrix_key(key, 2 * len(frequencies)), frequencies), tau)


def random_network(
    key: PRNGKeyArray, n: int, radius: ArrayLike = 0.9, *, tau: ArrayLike = 1.0
) -> RateNetwork:
    """Independent Gaussian weights, whose eigenvalues fill a disc of about that radius."""
    n = as_count("n", n)
    deviation = as_real("radius", radius) / np.sqrt(n)
    return linear_network(deviation * jax.random.normal(_matrix_key(key, n), (n, n)), tau)


def dale_network(
    key: PRNGKeyArray,
    n: int,
    *,
    excitatory: float = 0.8,
    mean: ArrayLike = 1.0,
    deviations: Any = (0.5, 1.0),
    inhibition: ArrayLike = 1.0,
    tau: ArrayLike = 1.0,
) -> RateNetwork:
    """A random network that obeys Dale's law exactly, with the excitatory neurons first.

    Strengths are log-normal, and each neuron's total excitation and inhibition are fixed. When
    they balance, no eigenvalue strays from the disc of radius `jn.theory.dale_radius`.

    Args:
        key: A random key.
        n: The number of neurons.
        excitatory: The fraction of neurons that excite.
        mean: The mean excitatory weight, times sqrt(n).
        deviations: The standard deviations of excitatory and inhibitory weights, times sqrt(n).
        inhibition: Each neuron's total inhibition over its total excitation.
        tau: The time constant.

    >>> weights = jn.dale_network(jax.random.key(0), 5).weights.as_matrix()
    >>> np.sign(weights[0]).tolist(), bool(abs(weights.sum(axis=1)).max() < 1e-5)
    ([1.0, 1.0, 1.0, 1.0, -1.0], True)
    """
    n = as_count("n", n, minimum=2)
    count = round(n * as_number("excitatory", excitatory))
    if not 0 < count < n:
        raise InputError(f"`excitatory={excitatory}` must leave some of {n} neurons of each kind.")
    deviations = as_positive("deviations", deviations, or_zero=True)
    if deviations.shape != (2,):
        raise InputError("`deviations` must be two numbers: (excitatory, inhibitory).")
    mean = as_scalar("mean", mean)
    inhibition = as_scalar("inhibition", inhibition)
    return linear_network(_dale(_matrix_key(key, n), n, count, mean, deviations, inhibition), tau)


def _matrix_key(key: PRNGKeyArray, n: int) -> PRNGKeyArray:
    """The key for a random n x n matrix, which must fit in memory."""
    needed = 4 * n * n * jnp.result_type(float).itemsize
    require_memory(needed, f"A dense network of {n:,} neurons", "Use `jn.Sparse` weights.")
    return as_key(key, "A random network")


@jax.jit
def _symmetric(key: PRNGKeyArray, eigenvalues: Array) -> Array:
    modes = jax.random.orthogonal(key, len(eigenvalues))
    half = matmul(modes * eigenvalues / 2, modes.T)
    return half + half.T


@jax.jit
def _antisymmetric(key: PRNGKeyArray, frequencies: Array) -> Array:
    first, second = jnp.split(jax.random.orthogonal(key, 2 * len(frequencies)), 2, axis=1)
    half = matmul(first * frequencies, second.T)
    return half - half.T


@eqx.filter_jit
def _dale(
    key: PRNGKeyArray, n: int, count: int, mean: Array, deviations: Array, inhibition: Array
) -> Array:
    def population(normal: Array, total: Array, deviation: Array) -> Array:
        spread = jnp.sqrt(jnp.log1p((deviation * normal.shape[1] / total) ** 2))
        return total / np.sqrt(n) * jax.nn.softmax(spread * normal, axis=1)

    from_excitatory, from_inhibitory = jnp.split(jax.random.normal(key, (n, n)), [count], axis=1)
    excitation = population(from_excitatory, mean * count, deviations[0])
    opposition = population(from_inhibitory, inhibition * mean * count, deviations[1])
    return jnp.hstack([excitation, -opposition])
