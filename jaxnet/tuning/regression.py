"""Making given states fixed points of a network, by a regression for each neuron.

Neuron i needs its drive changed by `shortfall[k, i]` in state k. Its row of weights changes by the
d that minimises

    sum_k slope[k, i]^2 (d . rates[k] - shortfall[k, i])^2  +  ridge mean(|rates|^2) |d|^2

Weighting by the gain's slope spends nothing on a neuron that is silent or saturated anyway. That
leaves room for several times as many states as the plain ridge solve can keep stable.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField
from jaxnet.core.limits import require_memory
from jaxnet.networks.base import Network, matrix_in, weights_of
from jaxnet.numerics.rows import linearised
from jaxnet.tuning.constraints import Constraint, permitted_signs
from jaxnet.weights.base import AbstractWeights, Dense, Sparse, as_weights, terms_of
from jaxnet.weights.matrices import LowRank

RIDGES = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12)
_LEAST_SLOPE = 0.003  # relative to the largest, so that a silent neuron stays silent


class Regression(NamedTuple):
    """Arrays of shape (K, N), for K states."""

    rates: np.ndarray
    shortfall: np.ndarray
    slope: np.ndarray

    @property
    def penalties(self) -> np.ndarray:
        return np.array(RIDGES) * np.square(self.rates).sum(axis=1).mean()


def pose(net: Network, source: Network, field: FlatField, rows: Array) -> Regression | None:
    """The regression that makes `net` hold `rows`, which `source` nearly holds.

    There is none unless the network multiplies its weights by one vector, with `apply` or `@`.
    """
    weights, intact = matrix_in(net), weights_of(source)
    start = as_weights(intact) if intact is not None and intact.shape == weights.shape else weights
    try:
        posed = _pose(field.of(net), weights, start, rows)
    except (AttributeError, TypeError, ValueError):
        return None
    return Regression(*map(np.asarray, posed))


def solutions(
    weights: AbstractWeights, problem: Regression, constraints: Sequence[Constraint]
) -> Iterator[AbstractWeights]:
    """New weights for each of `RIDGES`. Sparse weights keep their wiring."""
    if isinstance(weights, Sparse):
        starts = np.searchsorted(weights.rows, np.arange(1, weights.shape[0]))
        senders, rows = (np.split(np.asarray(a), starts) for a in (weights.columns, weights.values))
        for values in _restricted_rows(problem, senders, rows, constraints):
            yield eqx.tree_at(lambda w: w.values, weights, jnp.asarray(values, float))
    elif constraints:
        size = weights.shape[0]
        require_memory(
            96 * size**2, "Tuning under constraints", "Give the network sparse weights.", host=True
        )
        matrix = np.asarray(weights.as_matrix())
        for values in _restricted_rows(problem, [np.arange(size)] * size, matrix, constraints):
            yield Dense(values.reshape(size, size))
    else:
        basis, changes = _free_rows(problem)
        yield from (compact(weights + LowRank(change, basis)) for change in changes)


def compact(weights: AbstractWeights) -> AbstractWeights:
    """One matrix in place of a sum of terms that is no smaller."""
    terms, (height, width) = terms_of(weights), weights.shape
    held = sum(array.size for array in jax.tree.leaves(terms))
    return Dense(weights.as_matrix()) if held >= height * width else weights


@eqx.filter_jit
def _pose(
    field: FlatField, weights: AbstractWeights, start: AbstractWeights, rows: Array
) -> tuple[Array, Array, Array]:
    @jax.vmap
    def driven(row: Array, drive: Array) -> tuple[Array, Array]:
        """The velocity if the weights deliver `drive`, and the rates that they were sent."""
        sent = []

        class Given:
            shape = weights.shape

            def apply(self, rates: Array) -> Array:
                sent.append(rates.reshape(self.shape[1]))
                return drive

            __matmul__ = apply

        velocity = eqx.tree_at(weights_of, field.net, Given()).vector_field(field.unpack(row), 0.0)
        (rates,) = sent
        return field.pack(velocity)[0], rates

    # Alternating signs give each neuron's own slope, even if the gain also pools over neurons.
    probe = jnp.tile((-1.0) ** np.arange(weights.shape[0]), (len(rows), 1))

    def improve(_: Array, drive: Array) -> Array:
        """A Newton step for each neuron, which leaves a flat gain alone."""
        velocity, forward, backward = linearised(lambda drive: driven(rows, drive)[0], drive)
        miss, steepness = backward(velocity), jnp.abs(backward(forward(probe)))
        tried = drive - miss / (steepness + 1e-8 * steepness.max())
        return jnp.where(jnp.abs(backward(driven(rows, tried)[0])) < jnp.abs(miss), tried, drive)

    rates = driven(rows, probe)[1]
    drive = lax.fori_loop(0, 8, improve, start.apply(rates))
    _, forward, backward = linearised(lambda drive: driven(rows, drive)[0], drive)
    # How a neuron's drive moves what it sends or, if that takes another step, its own variables.
    onward = jnp.abs(jax.jvp(lambda rows: driven(rows, drive)[1], (rows,), (forward(probe),))[1])
    slope = jnp.where(onward.any(), onward, jnp.sqrt(jnp.abs(backward(forward(probe)))))
    slope = jnp.maximum(jnp.nan_to_num(slope / slope.max()), _LEAST_SLOPE)
    return rates, drive - weights.apply(rates), slope


def _free_rows(problem: Regression) -> tuple[np.ndarray, np.ndarray]:
    """Every row's change lies in the span of the rates: a basis (N, R), and (ridges, N, R)."""
    left, strengths, right = np.linalg.svd(problem.rates, full_matrices=False)
    kept = strengths**2 > 0.1 * problem.penalties[-1]
    inputs, rank = (left * strengths)[:, kept], kept.sum()
    changes = np.empty((len(RIDGES), right.shape[1], rank))
    group = max(1, 2**22 // inputs.size)
    for first in range(0, right.shape[1], group):
        rows = slice(first, first + group)
        weighted = inputs.T * problem.slope.T[rows, None] ** 2
        normal, wanted = weighted @ inputs, weighted @ problem.shortfall.T[rows, :, None]
        for change, penalty in zip(changes, problem.penalties, strict=True):
            change[rows] = np.linalg.solve(normal + penalty * np.eye(rank), wanted)[..., 0]
    return right[kept].T, changes


def _restricted_rows(
    problem: Regression,
    senders: Sequence[np.ndarray],
    rows: Sequence[np.ndarray] | np.ndarray,
    constraints: Sequence[Constraint],
) -> np.ndarray:
    """The new weights from each neuron's senders, joined end to end: (ridges, synapses)."""
    penalties, solved = problem.penalties, []
    for neuron, (columns, row) in enumerate(zip(senders, rows, strict=True)):
        signs = permitted_signs(constraints, np.array(neuron), columns)
        positive, negative = (np.broadcast_to(sign, row.shape) for sign in signs)
        inputs = problem.slope[:, neuron, None] * problem.rates[:, columns]
        wanted = inputs @ row + problem.slope[:, neuron] * problem.shortfall[:, neuron]
        bounds = np.where(negative, -np.inf, 0), np.where(positive, np.inf, 0)
        solved.append(list(_bounded_path(inputs, wanted, row, bounds, penalties)))
    return np.concatenate(solved, axis=1)


def _bounded_path(
    inputs: np.ndarray,
    wanted: np.ndarray,
    start: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    penalties: np.ndarray,
) -> Iterator[np.ndarray]:
    """Minimise `|inputs x - wanted|^2 + penalty |x - start|^2` within bounds of 0 or infinity.

    The solution is `clip(start + dual @ inputs)`. Newton's method on the dual has as many unknowns
    as there are states, and has finished once a whole step leaves the same weights clipped.
    """

    def solution(dual: np.ndarray) -> np.ndarray:
        return np.clip(start + dual @ inputs, *bounds)

    def cost(dual: np.ndarray, penalty: float) -> float:
        return (np.square(solution(dual)).sum() + penalty * dual @ dual) / 2 - dual @ wanted

    dual = np.zeros(len(wanted))
    for penalty in penalties:
        for _ in range(50):
            weights = solution(dual)
            free = inputs[:, weights != 0]
            gradient = inputs @ weights + penalty * dual - wanted
            step = np.linalg.solve(free @ free.T + penalty * np.eye(len(dual)), gradient)
            if np.array_equal(solution(dual - step) != 0, weights != 0):
                dual = dual - step
                break
            current, length = cost(dual, penalty), 1.0
            while cost(dual - length * step, penalty) > current and length > 1e-12:
                length /= 4
            dual = dual - length * step
        yield solution(dual)
