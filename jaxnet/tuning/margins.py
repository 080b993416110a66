"""Storing patterns with the largest margins, up to Gardner's bound of two for each neuron."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxnet.core.checks import (
    as_floats,
    as_scalar,
    check_neurons,
    is_concrete,
    refuse_if,
)
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import matmul
from jaxnet.memories.patterns import as_spins, check_pattern_shape
from jaxnet.networks.base import matrix_in

_SOFTNESS = 0.002  # keeps the optimum finite where a neuron can't store every pattern
_GAP = 0.002  # how far below its best possible margin a neuron may be left
_STEPS_PER_CHECK = 25
_MOST_CHECKS = 200


def margin_rule(patterns: ArrayLike) -> Float[Array, "N N"]:
    """The storage rule that gives each neuron the largest possible smallest margin.

        kappa_i^mu = xi_i^mu sum_j J_ij xi_j^mu / |J_i|,    J_ii = 0

    It holds random patterns up to Gardner's load of 2, where Hebb's rule fails at 0.138. The
    weights are asymmetric, and each row has length 1. Row i is a weighted Hebb sum, whose weights
    are found by accelerated gradient ascent on the dual problem. A neuron that can't store every
    pattern misses them by as little as it can.

    >>> patterns = jn.random_patterns(jax.random.key(0), 50, 50)
    >>> bool(jn.margins(jn.Hopfield(patterns, rule=jn.margin_rule), patterns).min() > 0)
    True
    """
    patterns = as_floats("patterns", patterns)
    check_pattern_shape(patterns.shape)
    if is_concrete(patterns):
        as_spins("patterns", patterns)
    else:  # where a traced `count` leaves the patterns that are not stored as zeros
        graded = (patterns != 0) & (abs(patterns) != 1)
        patterns = refuse_if(patterns, graded, "`patterns` must hold only 1 and -1")
    count, size = patterns.shape
    require_memory(
        (4 * count**2 + 8 * count * size + 2 * size**2) * patterns.dtype.itemsize,
        f"Learning {count:,} patterns of {size:,} neurons",
        "The Hebb rule needs no matrix.",
    )
    return _widest_margins(patterns)


def margins(weights: Any, patterns: ArrayLike) -> Float[Array, "... N"]:
    """How firmly each neuron is held in each pattern: `xi_i (J xi)_i / |J_i|`.

    `weights` may be a memory or a network. A pattern with no negative margin is a fixed point.
    Gardner's curve predicts `margins(...).min(axis=0).mean()` for the best weights.

    >>> jn.margins([[0, 2], [-3, 0]], [1, 1]).tolist()
    [1.0, -1.0]
    """
    matrix = matrix_in(weights).as_matrix()
    spins = as_spins("patterns", patterns).astype(matrix.dtype)
    check_neurons("patterns", spins, matrix.shape[1])
    return matmul(spins, _unit_rows(matrix).T) * spins


class MarginLoss(eqx.Module):
    """A loss for `fit` that is zero once every margin reaches `margin`.

        loss = mean over neurons and patterns of  max(0, margin - kappa_i^mu)^2

    Unlike `margin_rule`, it can be combined with constraints. Pass `ZeroDiagonal()`, or the
    network will learn to hold every state through its self-connections.

    >>> float(jn.MarginLoss([[1, 1]], margin=1.0)(jn.Dense([[0, 2], [-3, 0]])))
    2.0
    """

    patterns: Array
    margin: Array

    def __init__(self, patterns: ArrayLike, margin: ArrayLike) -> None:
        self.patterns = jnp.asarray(as_spins("patterns", patterns))
        self.margin = as_scalar("margin", margin)

    def __call__(self, model: Any, key: PRNGKeyArray | None = None) -> Array:
        return jnp.square(jax.nn.relu(self.margin - margins(model, self.patterns))).mean()


class _Ascent(NamedTuple):
    strengths: Float[Array, "P N"]  # J_i = sum_mu strengths[mu, i] xi_i^mu xi^mu
    ahead: Float[Array, "P N"]
    age: Float[Array, " N"]  # steps since each neuron's momentum was reset


@jax.jit
def _widest_margins(patterns: Float[Array, "P N"]) -> Float[Array, "N N"]:
    """Maximise sum(a) - |J_i|^2 / 2 over strengths a >= 0, for every neuron i at once."""
    stored = jnp.abs(patterns)  # a pattern of zeros stores nothing
    overlaps = matmul(patterns, patterns.T)
    rate = 1 / (jnp.linalg.eigvalsh(overlaps)[-1] + _SOFTNESS)

    def support(strengths: Array) -> Array:
        """xi_i (J xi)_i, less the self-connection's part."""
        return patterns * matmul(overlaps, patterns * strengths) - stored * strengths.sum(0)

    def step(_: Array, state: _Ascent) -> _Ascent:
        gradient = stored - support(state.ahead) - _SOFTNESS * state.ahead
        strengths = jnp.maximum(state.ahead + rate * gradient, 0)
        change = strengths - state.strengths
        age = jnp.where((change * (strengths - state.ahead)).sum(0) < 0, 0, state.age + 1)
        return _Ascent(strengths, strengths + age / (age + 3) * change, age)

    def unfinished(carry: tuple[int, _Ascent]) -> Array:
        checks, strengths = carry[0], carry[1].strengths
        held = support(strengths) + _SOFTNESS * strengths
        # The smallest margin is at most its average weighted by the strengths, even at the optimum.
        mean = (strengths * held).sum(0) / strengths.sum(0)
        lowest = jnp.where(stored > 0, held, jnp.inf).min(0)
        close = mean - lowest <= _GAP * jnp.sqrt(mean * strengths.sum(0))
        return ~(close & (lowest > 0.9)).all() & (checks < _MOST_CHECKS)

    def advance(carry: tuple[int, _Ascent]) -> tuple[int, _Ascent]:
        return carry[0] + 1, lax.fori_loop(0, _STEPS_PER_CHECK, step, carry[1])

    zeros = jnp.zeros_like(patterns)
    strengths = lax.while_loop(unfinished, advance, (0, _Ascent(zeros, zeros, zeros[0])))[1][0]
    matrix = matmul((patterns * strengths).T, patterns)
    return _unit_rows(jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix))


def _unit_rows(matrix: Array) -> Array:
    squares = jnp.square(matrix).sum(-1, keepdims=True)
    return matrix * lax.rsqrt(jnp.where(squares > 0, squares, 1))
