"""The growth rate and stability of many fixed points at a time. Call it with float64 enabled."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.analysis.field import FlatField, dense_jacobian
from jaxnet.analysis.linearisation import Linearisation, host_jacobian, rounding_of
from jaxnet.core.chunks import in_chunks
from jaxnet.networks.base import as_network
from jaxnet.numerics.arnoldi import Mode, rightmost
from jaxnet.numerics.rows import linearised
from jaxnet.numerics.stability import (
    MARGINAL,
    Rounding,
    classify,
    mode_margins,
    row_rates,
    whole_spectrum,
)

# Up to this size, all the eigenvalues of a point cost less than compiling a search does.
_DENSE_SIZE = 64


class Growth(NamedTuple):
    rate: np.ndarray
    verdict: np.ndarray
    direction: np.ndarray  # of the leading mode, where that is slow enough to be a continuum's


class UnstableModes:
    """How many modes grow at each of some states, found when first asked for."""

    def __init__(
        self, field: FlatField, states: np.ndarray, may_grow: np.ndarray, precision: float
    ) -> None:
        self._field, self._states, self._may_grow = field, states, may_grow
        self._rounding = rounding_of(as_network(field.net), field.size, precision)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        counts = np.zeros(len(self._states), int)
        for index in np.flatnonzero(self._may_grow):
            jacobian = host_jacobian(self._field, self._states[index])
            counts[index] = Linearisation(jacobian, self._rounding).unstable_modes()
        return counts


def growth_at(
    field: FlatField, states: np.ndarray, rounding: Rounding, nudge: float, like: np.ndarray
) -> Growth:
    """For states (B, n). `nudge` is a share of a state's length that is well above rounding.

    `like` is the longest batch that will be judged, so that one compiled search serves them all.
    """
    growth = _growth(field, states, like, rounding)
    # For a neuron exactly at threshold, rounding picks the slope. A nudge along the mode decides.
    nudges = nudge * np.linalg.norm(states, axis=1, keepdims=True) * growth.direction
    doubtful = np.flatnonzero((growth.verdict != MARGINAL) & nudges.any(axis=1))
    for sign in (1, -1) if doubtful.size else ():
        nearby = _growth(field, (states + sign * nudges)[doubtful], like, rounding)
        growth.verdict[doubtful[nearby.verdict == MARGINAL]] = MARGINAL
    return growth


def _growth(field: FlatField, states: np.ndarray, like: np.ndarray, rounding: Rounding) -> Growth:
    if field.size <= _DENSE_SIZE or rounding.is_discrete:
        each = (_from_matrix(np.asarray(dense_jacobian(field, row)), rounding) for row in states)
        return Growth(*map(np.array, zip(*each, strict=True)))
    right, left = in_chunks(_leading_mode, field, states, like=like)
    rate = right.value.real
    rates = row_rates(
        lambda probes: in_chunks(_products, field, states, probes, like=like), states.shape
    )
    margin = mode_margins(right.vector, left.vector, rates, rounding)
    verdict = classify(rate, margin)
    # An ill-conditioned eigenvalue comes out differently from the transpose.
    is_sure = np.abs(rate - left.value.real) <= 1e-3 * np.abs(rate) + 0.1 * margin
    overlap = np.abs(np.sum(right.vector * left.vector, axis=1))
    is_sure &= right.converged & left.converged & ((overlap > 1e-3) | (right.value.imag != 0))
    is_sure &= (verdict == MARGINAL) | (overlap * np.abs(rate) > margin)
    # Among strong oscillations, a short search can settle on a mode that is not the first.
    is_sure &= (right.frequency < 0.5 * right.radius) | (verdict > MARGINAL)
    for index in np.flatnonzero(~is_sure):
        spectrum = Linearisation(host_jacobian(field, states[index]), rounding).leading(1)
        rate[index], verdict[index] = spectrum.values[0].real, spectrum.verdict
    is_slow = is_sure & (np.abs(rate) < 0.3 * right.radius)
    return Growth(rate, verdict, is_slow[:, None] * right.vector)


def _from_matrix(jacobian: np.ndarray, rounding: Rounding) -> tuple[float, int, np.ndarray]:
    spectrum = whole_spectrum(jacobian, rounding)
    first, direction = spectrum.values[0], np.zeros(len(jacobian))
    if first.imag == 0 and abs(first) < 0.3 * np.abs(spectrum.values).max():
        direction = np.linalg.svd(jacobian - first.real * np.eye(len(jacobian)))[2][-1]
    return spectrum.growth_rate, spectrum.verdict, direction


@eqx.filter_jit
def _leading_mode(field: FlatField, rows: Array) -> tuple[Mode, Mode]:
    """Of the Jacobian and of its transpose, in one search."""
    _, jacobian, transpose = linearised(field.ready(len(rows)), rows)

    def both(vectors: Array) -> Array:
        return jnp.concatenate([jacobian(vectors[: len(rows)]), transpose(vectors[len(rows) :])])

    modes = rightmost(both, jnp.concatenate([rows, rows]), 1e-5)
    right, left = (jax.tree.map(lambda x, k=k: jnp.split(x, 2)[k], modes) for k in (0, 1))
    return right, left


@eqx.filter_jit
def _products(field: FlatField, rows: Array, vectors: Array) -> Array:
    return jax.jvp(field, (rows,), (vectors,))[1]
