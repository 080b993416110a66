"""Memories of sparse 0/1 patterns, stored by the covariance rule."""

from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int32, PRNGKeyArray

from jaxnet.core.checks import as_count, as_floats, as_key, is_concrete, readable, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.memories.base import Memory, as_stored_count, check_pattern_shape
from jaxnet.memories.patterns import as_spins
from jaxnet.memories.random_table import seed_of


class SparseMemory(Memory):
    """A memory of 0/1 patterns in which a fraction f of the neurons fire.

        J_ij = sum_mu (eta_i^mu - f)(eta_j^mu - f) / (N f (1 - f)),   J_ii = 0
        s_i <- 1 if sum_j J_ij s_j > threshold, else 0
        m_mu = sum_i (eta_i^mu - f) s_i / (N f (1 - f))

    `patterns` is a (P, N) array or SciPy sparse matrix. Only its ones are kept, so time and memory
    follow their number. `coding_level` is f, by default the patterns' mean. A neuron below
    threshold fires all the same with probability `background`. `count` stores only the first
    patterns.

    >>> patterns = jn.sparse_patterns(jax.random.key(0), 50, 1000, coding_level=0.1, exact=1)
    >>> memory = jn.SparseMemory(patterns, threshold=0.5, coding_level=0.1)
    >>> round(float(jn.recall(memory, patterns[:1]).overlaps[0, 0]), 3)
    1.0
    """

    members: Int32[Array, "N width"]  # the patterns in which each neuron fires, padded with P
    threshold: Float[Array, ""]
    coding_level: Float[Array, ""]
    background: Float[Array, ""] | None
    silent: ClassVar[int] = 0

    def __init__(
        self,
        patterns: Any,
        *,
        threshold: ArrayLike,
        coding_level: ArrayLike | None = None,
        background: ArrayLike | None = None,
        count: Any = None,
    ) -> None:
        ones = _ones_by_neuron(patterns)
        self.shape = total, size = np.shape(ones)
        self.count = as_stored_count(count, total)
        self.members = jax.device_put(_member_lists(ones))
        self.threshold = as_floats("threshold", threshold)
        if self.threshold.ndim:
            raise InputError(f"`threshold` must be one number, not of shape {np.shape(threshold)}.")
        mean = ones.nnz / (total * size)
        self.coding_level = _as_probability(
            "coding_level", mean if coding_level is None else coding_level
        )
        self.background = (
            None if background is None else _as_probability("background", background, or_zero=True)
        )


def sparse_patterns(
    key: PRNGKeyArray, count: int, size: int, *, coding_level: float, exact: int = 0
) -> Any:
    """Random 0/1 patterns as a (count, size) SciPy array, each entry 1 with probability f.

    The first `exact` patterns have exactly round(f N) ones, as the theory assumes of a cued one.

    >>> patterns = jn.sparse_patterns(jax.random.key(0), 5, 200, coding_level=0.1, exact=2)
    >>> patterns[:2].sum(axis=1).tolist()
    [20, 20]
    """
    import scipy.sparse  # slow to import, and most programs never need it

    count, size = as_count("count", count), as_count("size", size)
    _as_probability("coding_level", coding_level)
    require_memory(
        24 * count * size * coding_level,
        f"A set of {count:,} patterns of {size:,} neurons",
        "Lower the count, the size or the coding level.",
        host=True,
    )
    seed = np.asarray(seed_of(as_key(key, "Drawing patterns")))
    # Separate streams let a larger set extend a smaller one.
    numbers, choices = np.random.default_rng(seed).spawn(2)
    ones = numbers.binomial(size, coding_level, count)
    ones[: as_count("exact", exact, minimum=0)] = round(coding_level * size)
    neurons = np.concatenate([choices.choice(size, n, replace=False, shuffle=False) for n in ones])
    starts = np.concatenate([[0], np.cumsum(ones)])
    return scipy.sparse.csr_array((np.ones(len(neurons), np.int32), neurons, starts), (count, size))


def _ones_by_neuron(patterns: Any) -> Any:
    import scipy.sparse

    if not is_concrete(patterns):
        raise InputError(
            "Build a `SparseMemory` outside `jit` and `vmap`, since its shape depends on the "
            "patterns' values, and pass it in."
        )
    if not scipy.sparse.issparse(patterns):
        patterns = np.asarray(as_spins("patterns", patterns, silent=0))
    check_pattern_shape(patterns.shape)
    ones = scipy.sparse.csc_array(patterns, copy=True)
    ones.sum_duplicates()
    ones.eliminate_zeros()
    if np.any(ones.data != 1):
        wrong = ones.data[ones.data != 1][0]
        raise InputError(f"`patterns` must hold only 0 and 1, but holds {wrong}.")
    return ones


def _member_lists(ones: Any) -> np.ndarray:
    total, size = np.shape(ones)
    lengths = np.diff(ones.indptr)
    # Few distinct widths mean few compilations over many pattern sets.
    step = max(8, 2 ** int(lengths.max()).bit_length() // 8)
    width = (int(lengths.max()) // step + 1) * step
    require_memory(
        5 * size * width, f"A list of {width:,} patterns a neuron", "Store fewer.", host=True
    )
    members = np.full((size, width), total, np.int32)
    members[np.arange(width) < lengths[:, None]] = ones.indices
    return members


def _as_probability(name: str, value: Any, *, or_zero: bool = False) -> Array:
    array = as_floats(name, value)
    given = readable(array)
    invalid = bool(array.ndim) or (given >= 1) | (given < 0 if or_zero else given <= 0)
    message = f"`{name}` must be one number between 0 and 1"
    return refuse_if(array, invalid, message, lambda: f", not {value}")
