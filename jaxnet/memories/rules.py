"""Storage rules beyond Hebb's: each turns (P, N) patterns into weights with no self-connections.

A pattern of zeros stores nothing, which lets one compiled rule serve every load.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet.core.checks import as_count, as_key, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import matmul
from jaxnet.memories.random_table import generator_for
from jaxnet.weights.base import Sparse

_STORKEY_GROUP = 32  # patterns learned for each pass over the matrix


@jax.jit
def storkey(patterns: Float[Array, "P N"]) -> Float[Array, "N N"]:
    """For each pattern in turn, with h = J xi:  J <- (1 + 2/N) J + (xi xi' - xi h' - h xi') / N."""
    count, size = patterns.shape
    groups = jnp.pad(patterns, ((0, -count % _STORKEY_GROUP), (0, 0)))

    def learn_group(matrix: Array, group: Array) -> tuple[Array, None]:
        # Until the group ends, J is growth * (matrix + group' @ terms + terms' @ group), less its
        # diagonal; a pattern adds one row to `terms`.
        def learn(state: tuple[Array, Array, Array], new: tuple[Array, ...]) -> tuple[tuple, None]:
            (growth, terms, diagonal), (index, pattern, old_field, overlaps) = state, new
            recent = matmul(matmul(terms, pattern), group) + matmul(overlaps, terms)
            field = growth * (old_field + recent - diagonal * pattern)
            growth *= 1 + 2 / size * abs(pattern[0])
            term = (pattern / 2 - field) / (size * growth)
            return (growth, terms.at[index].set(term), diagonal + 2 * pattern * term), None

        start = jnp.ones((), group.dtype), jnp.zeros_like(group), jnp.zeros_like(group[0])
        each = jnp.arange(len(group)), group, matmul(group, matrix), matmul(group, group.T)
        growth, terms, _ = lax.scan(learn, start, each)[0]
        change = matmul(jnp.concatenate([group, terms]).T, jnp.concatenate([terms, group]))
        return _without_diagonal(growth * (matrix + change)), None

    empty = jnp.zeros((size, size), patterns.dtype)
    return _symmetric(lax.scan(learn_group, empty, groups.reshape(-1, _STORKEY_GROUP, size))[0])


@jax.jit
def pseudoinverse(patterns: Float[Array, "P N"]) -> Float[Array, "N N"]:
    """The projector onto the patterns' span, X' (X X')^+ X, without its diagonal."""
    _, strengths, directions = jnp.linalg.svd(patterns, full_matrices=False)
    rounding = 100 * jnp.finfo(patterns.dtype).eps
    basis = jnp.where((strengths > rounding * strengths[0])[:, None], directions, 0)
    projector = matmul(basis.T, basis)
    # A neuron whose own axis lies in the span has no other weights: what is there is rounding.
    coupled = 1 - jnp.diagonal(projector) > rounding
    return _symmetric(_without_diagonal(projector * (coupled[:, None] & coupled)))


RULES = {"storkey": storkey, "pseudoinverse": pseudoinverse}


def diluted_rule(key: PRNGKeyArray, *, inputs: int) -> Callable[[Array], Sparse]:
    """A rule for `Hopfield` in which each neuron hears K = `inputs` others, chosen at random.

        J_ij = (1/K) sum_mu xi_i^mu xi_j^mu  on those connections,  and the load is P / K.

    The weights are sparse and asymmetric. Such a network never settles, so give `recall` a
    number of sweeps.

    >>> patterns = jn.random_patterns(jax.random.key(0), 2, 1000)
    >>> memory = jn.Hopfield(patterns, jn.diluted_rule(jax.random.key(1), inputs=50))
    >>> float(jn.recall(memory, patterns[0], "parallel", max_sweeps=5).overlaps[0])
    1.0
    """
    key, inputs = as_key(key, "Choosing connections"), as_count("inputs", inputs)

    def rule(patterns: Array) -> Sparse:
        import scipy.sparse  # slow to import, and most programs never need it

        size = patterns.shape[1]
        if not is_concrete(patterns, key):
            raise InputError("Build a diluted memory outside `jit` and `vmap`, and pass it in.")
        if inputs >= size:
            raise InputError(f"`inputs` must be below the {size} neurons, not {inputs}.")
        require_memory(
            64 * size * inputs, f"Wiring {size * inputs:,} synapses", "Lower `inputs`.", host=True
        )
        senders = _senders(generator_for(key), size, inputs)
        values = np.asarray(_hebb_at(patterns, senders)).ravel() / inputs
        starts = np.arange(size + 1) * inputs
        return Sparse(scipy.sparse.csr_array((values, senders.ravel(), starts), (size, size)))

    return rule


def _senders(random: np.random.Generator, size: int, inputs: int) -> np.ndarray:
    """For each neuron, a sorted uniform choice of `inputs` distinct others."""
    if 4 * inputs > size:
        others = np.sort(random.random((size, size - 1)).argsort()[:, :inputs]).astype(np.int32)
    else:
        others = np.sort(random.integers(size - 1, size=(size, inputs), dtype=np.int32))
        while (repeated := others[:, 1:] == others[:, :-1]).any():
            others[:, 1:][repeated] = random.integers(size - 1, size=repeated.sum())
            others.sort()
    return others + (others >= np.arange(size)[:, None])


@jax.jit
def _hebb_at(patterns: Array, senders: Array) -> Array:
    """sum_mu xi_i^mu xi_j^mu for each neuron i and each of its senders j."""
    by_neuron = patterns.T.astype(jnp.int8)

    def row(pair: tuple[Array, Array]) -> Array:
        return (by_neuron[pair[1]] * pair[0]).sum(-1, dtype=jnp.int32)

    batch = max(1, 2**20 // (senders.shape[1] * len(patterns)))
    return lax.map(row, (by_neuron, senders), batch_size=batch)


def _without_diagonal(matrix: Array) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix)


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2
