"""The Hopfield network: +-1 patterns stored in pairwise weights."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int8

from jaxnet.core.checks import as_floats, check_choice, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.memories.base import CountedMemory, as_stored_count
from jaxnet.memories.fields import Fields
from jaxnet.memories.matrix_fields import DenseFields, ProductFields, SparseFields
from jaxnet.memories.overlap_fields import HebbFields, RunningHebbFields, overlap_costs
from jaxnet.memories.patterns import RandomPatterns, as_patterns
from jaxnet.memories.plan import Costs, Plan
from jaxnet.memories.rules import RULES
from jaxnet.networks.gains import Gain
from jaxnet.networks.rate import RateNetwork
from jaxnet.weights.base import AbstractWeights, Dense, Sparse, as_weights
from jaxnet.weights.matrices import Diagonal, LowRank


class Hopfield(CountedMemory):
    """A network of N spins that stores P patterns. By the Hebb rule,

        J_ij = (1/N) sum_mu xi_i^mu xi_j^mu,   J_ii = 0,   E = -(1/2) sum_ij s_i J_ij s_j,

    and then the matrix is never built, and every field is exact.

    Args:
        patterns: A (P, N) array of +1 and -1, or `RandomPatterns`.
        rule: `"hebb"`, `"storkey"` or `"pseudoinverse"`; a function from the patterns to weights,
            such as `margin_rule` or `diluted_rule(...)`; or the weights themselves. Your own
            weights are used as they are, diagonal included.
        count: Store only this many of the patterns, the first ones. It may be traced, so that one
            compiled program serves every load; a rule then sees the others as zeros.

    >>> memory = jn.Hopfield([[1, 1, -1, -1]])
    >>> memory.weights.as_matrix()[0].tolist()
    [0.0, 0.25, -0.25, -0.25]
    """

    patterns: Int8[Array, "P N"] | RandomPatterns
    matrix: AbstractWeights | None  # None under the Hebb rule
    most_inputs: int | None = eqx.field(static=True)  # of any neuron, if the matrix is sparse

    def __init__(self, patterns: Any, rule: Any = "hebb", *, count: Any = None) -> None:
        patterns = as_patterns(patterns)
        self.shape = total, size = patterns.shape[0], patterns.shape[1]
        self.count = as_stored_count(count, total)
        matrix = most_inputs = None
        if isinstance(rule, str):
            check_choice("rule", rule, ("hebb", *RULES))
        if not (isinstance(rule, str) and rule == "hebb"):
            patterns = (
                as_patterns(patterns[:]) if isinstance(patterns, RandomPatterns) else patterns
            )
            matrix = as_weights(_learned(rule, patterns, total if count is None else count))
            if matrix.shape != (size, size):
                raise InputError(
                    f"Patterns of {size} neurons need weights of shape {(size, size)}, but `rule` "
                    f"gave {matrix.shape}."
                )
        if isinstance(matrix, Sparse) and is_concrete(matrix.rows) and matrix.rows.size:
            most_inputs = int(np.bincount(np.asarray(matrix.rows)).max())
        self.patterns, self.matrix, self.most_inputs = patterns, matrix, most_inputs

    @property
    def weights(self) -> AbstractWeights:
        """J. Under the Hebb rule it is `LowRank + Diagonal`, and so no N x N array."""
        if self.matrix is not None:
            return self.matrix
        stored = _stored(self.patterns[:], self.count).T
        return LowRank(stored / self.size, stored) + Diagonal(
            jnp.full(self.size, -self.count.astype(float) / self.size)
        )

    def graded(self, gain: Gain | ArrayLike) -> RateNetwork:
        """The same memory in continuous time, du/dt = -u + J gain(u), for `simulate`.

        A number g stands for the gain tanh(g u).

        >>> net = jn.Hopfield([[1, 1, -1, -1]]).graded(lambda u: jnp.tanh(2 * u))
        >>> net.form
        'voltage'
        """
        gain = gain if callable(gain) else Tanh(as_floats("gain", gain))
        return RateNetwork(self.weights, gain=gain, form="voltage")

    def fields(self, plan: Plan) -> Fields:
        stored = self.patterns, self.count, plan
        if self.matrix is None:
            whole = plan.update == "parallel" and plan.keep_blocks and plan.block == plan.size
            return (RunningHebbFields if whole and math.prod(self.shape) < 2**31 else HebbFields)(
                *stored
            )
        if not self._reads_rows(plan.update != "parallel", plan.split):
            return ProductFields(self.matrix, *stored)
        if self.most_inputs:
            return SparseFields(self.most_inputs, self.matrix, *stored)
        return DenseFields(self.matrix, *stored)

    def costs(self, ordered: bool, split: bool) -> Costs:
        if self.matrix is None:
            return overlap_costs(self.patterns, 1)._replace(keeps_sums=True, matrix="integer")
        by_rows, is_dense = self._reads_rows(ordered, split), isinstance(self.matrix, Dense)
        return Costs(
            self.shape,
            8 * self.most_inputs if self.most_inputs else 4 * self.size,
            self.size,
            block=None if by_rows else 512 if ordered else self.size,
            keeps_blocks=not (by_rows and is_dense),
            matrix="real" if is_dense else None,
        )

    def neuron_table(self) -> tuple[Any, int]:
        if self.matrix is None:
            return self.patterns, 1
        return self.matrix.matrix if isinstance(self.matrix, Dense) else None, 0

    def _reads_rows(self, ordered: bool, split: bool) -> bool:
        """Whether the matrix is best read row by row, and not through its own product."""
        if isinstance(self.matrix, Sparse) and self.most_inputs:
            return ordered or self.size * self.most_inputs <= 4 * self.matrix.values.size
        return isinstance(self.matrix, Dense) and (ordered or split)


class Tanh(eqx.Module):
    """The gain tanh(slope u)."""

    slope: Float[Array, "..."]

    def __call__(self, voltage: Array) -> Array:
        return jnp.tanh(self.slope * voltage)


def _learned(rule: Any, patterns: Any, count: Any) -> Any:
    """The weights that `rule` gives for the first `count` patterns."""
    if isinstance(rule, str):
        size = patterns.shape[1]
        require_memory(
            3 * size**2 * jnp.result_type(float).itemsize,
            f"The {rule} rule's {size:,} x {size:,} matrix",
            "The Hebb rule needs none.",
        )
        return RULES[rule](_stored(patterns, count))
    if not callable(rule):
        return rule
    return rule(_stored(patterns[: int(count)] if is_concrete(count) else patterns, count))


@jax.jit
def _stored(patterns: Array, count: Array) -> Float[Array, "P N"]:
    return jnp.where(jnp.arange(len(patterns))[:, None] < count, patterns, 0).astype(float)
