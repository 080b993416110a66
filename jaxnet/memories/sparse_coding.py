"""Memories of sparse 0/1 patterns, stored by the covariance rule."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32, PRNGKeyArray

from jaxnet.core.checks import (
    as_count,
    as_floats,
    as_key,
    as_real,
    is_concrete,
    readable,
    refuse_if,
)
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.memories.base import CountedMemory, as_stored_count
from jaxnet.memories.digits import contract
from jaxnet.memories.fields import Fields, Noise, sum_listed
from jaxnet.memories.patterns import as_spins, check_pattern_shape
from jaxnet.memories.plan import Costs, Plan
from jaxnet.memories.random_table import seed_of


class SparseMemory(CountedMemory):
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
        self.threshold = as_real("threshold", threshold)
        mean = ones.nnz / (total * size)
        self.coding_level = _as_probability(
            "coding_level", mean if coding_level is None else coding_level
        )
        self.background = (
            None if background is None else _as_probability("background", background, or_zero=True)
        )

    @property
    def patterns(self) -> Array:
        """The (P, N) array of 0 and 1."""
        empty = jnp.zeros(self.shape, jnp.int8)
        return empty.at[self.members, jnp.arange(self.size)[:, None]].set(1, mode="drop")

    @property
    def is_noisy(self) -> bool:
        return self.background is not None

    def fields(self, plan: Plan) -> Fields:
        return _CovarianceFields(self, plan)

    def costs(self, ordered: bool, split: bool) -> Costs:
        row_bytes = 8 * self.members.shape[-1] + ordered * self.shape[0]
        return Costs(self.shape, row_bytes, self.shape[0], is_symmetric=True)


class _CovarianceFields(Fields):
    """The summary counts firing neurons: in each pattern, in all, and summed over the patterns.

    The sums are three such counts, all integers, so no result depends on the block size.
    """

    trial_axis = -1

    def __init__(self, memory: SparseMemory, plan: Plan) -> None:
        self.memory, self.plan = memory, plan

    def rows(self, neurons: Array) -> tuple[Int32[Array, "K width"], Int32[Array, " K"]]:
        members = self.memory.members.at[neurons].get(mode="clip")
        stored = members < self.memory.count
        return jnp.where(stored, members, self.memory.shape[0]), stored.sum(1, dtype=jnp.int32)

    def empty(self, trials: int) -> tuple[Array, Array, Array]:
        # The row past the last pattern stands for padding, and stays zero.
        each = jnp.zeros((self.memory.shape[0] + 1, trials), jnp.int32)
        return each, jnp.zeros(trials, jnp.int32), jnp.zeros(trials, jnp.int32)

    def add(self, summary: Any, rows: Any, change: Array) -> tuple[Array, Array, Array]:
        (each, firing, summed), (members, length) = summary, rows
        change = change.astype(jnp.int32)
        by_neuron = change.T

        def add_to(each: Array, patterns: Array) -> tuple[Array, None]:
            return each.at[patterns].add(by_neuron, mode="promise_in_bounds"), None

        # As in `sum_listed`, a CPU is faster taking the lists one entry at a time.
        each = (add_to if self.plan.on_gpu else partial(lax.scan, add_to))(each, members.T)[0]
        return (
            each.at[-1].set(0),
            firing + change.sum(1, dtype=jnp.int32),
            summed + change @ length,
        )

    def sums(self, summary: Any, rows: Any, spins: Array) -> Int32[Array, "B 3 K"]:
        (each, firing, summed), (members, length) = summary, rows
        shared = sum_listed(each, members, None, self.plan)
        own = spins * length  # left out, as J_ii = 0
        return jnp.stack([shared - own, firing[:, None] - spins, summed[:, None] - own], 1)

    def coupling(self, rows: Any) -> Array:
        members, length = rows
        neurons, total = jnp.arange(len(members))[:, None], self.memory.shape[0]
        dense = jnp.zeros((len(members), total), jnp.int8).at[neurons, members].set(1, mode="drop")
        terms = jnp.broadcast_arrays(contract(dense, dense), jnp.int32(1), length)
        exact_as_floats = members.size <= 2**24
        return jnp.tril(jnp.stack(terms), -1).astype(jnp.float32 if exact_as_floats else jnp.int32)

    def apply_coupling(self, coupling: Array, change: Array) -> Array:
        return super().apply_coupling(coupling, change).astype(jnp.int32)

    def barrier(self, noise: Noise) -> Array:
        background = self.memory.background
        if background is None:
            return noise.logistic()
        return jnp.where(noise.uniform(1) < background, -jnp.inf, noise.logistic())

    def decide(self, sums: Array, rows: Any, spins: Array, barrier: Any) -> Array:
        shared, firing, summed = sums.astype(float).swapaxes(0, 1)
        level, length = self.memory.coding_level, rows[1]
        field = shared - level * summed - level * firing * (length - level * self.memory.count)
        excess = field / self._norm() - self.memory.threshold
        return (excess > (0 if barrier is None else barrier)).astype(jnp.int8)

    def overlaps(self, summary: Any) -> Array:
        each, firing, _ = summary
        stored = jnp.arange(len(each) - 1) < self.memory.count
        centred = each[:-1].T - self.memory.coding_level * firing[:, None]
        return jnp.where(stored, centred, 0) / self._norm()

    def energy(self, summary: Any) -> Array:
        _, firing, summed = summary
        level, norm = self.memory.coding_level, self._norm()
        own = (1 - 2 * level) * summed + level**2 * self.memory.count * firing
        pairs = norm * (self.overlaps(summary) ** 2).sum(-1) - own / norm
        return self.memory.threshold * firing - pairs / 2

    def _norm(self) -> Array:
        return self.plan.size * self.memory.coding_level * (1 - self.memory.coding_level)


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
