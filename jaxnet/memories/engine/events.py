"""Event-driven sweeps: keep every field, and add one column of the weights for each flip.

Near capacity a trial takes dozens of sweeps, in which few spins flip. This pays for the flips.
"""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int8, Int16, Int32, PRNGKeyArray

from jaxnet.memories.engine.bits import pack, sign_products
from jaxnet.memories.engine.event_plan import INT16_MOST
from jaxnet.memories.engine.sweep import AbstractSweep
from jaxnet.memories.fields import is_tie
from jaxnet.memories.plan import Plan

# Indexing with brackets would check for negative indices in the innermost loop.
_get = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_set = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class IntegerWeights(eqx.Module):
    """Weights in 16 bits, so that fields can be kept up to date with no rounding to pile up.

    A spin whose field, times the spin, is at least its `margin` stays. Below the margin it flips,
    unless the weights were rounded from a `matrix`: that decides where rounding leaves a doubt.
    """

    columns: Int16[Array, "N N"]  # at [j, i], the weight from j to i
    margin: Int32[Array, " N"]
    matrix: Float[Array, "N N"] | None = None

    def flips(self, neuron: Array, fields: Array, spins: Array) -> Array | bool:
        """Whether a spin that is below its margin flips."""
        if (matrix := self.matrix) is None:
            return True

        def from_matrix() -> Array:
            row = _get(matrix, neuron)
            field = (row * spins).sum()
            return (field * _get(spins, neuron) < 0) & ~is_tie(field, abs(row).sum())

        certain = _get(fields, neuron) * _get(spins, neuron) < -_get(self.margin, neuron)
        return lax.cond(certain, lambda: certain, from_matrix)


def hebb_weights(patterns: Int8[Array, "P N"], count: Array) -> IntegerWeights:
    """N J, exactly. Its diagonal of P is left in, and the margin takes it out of the fields."""
    bits = pack(jnp.where(jnp.arange(len(patterns))[:, None] < count, patterns, 0), 0)
    columns = sign_products(bits, bits, count, jnp.int16)
    return IntegerWeights(columns, jnp.full(len(columns), count, jnp.int32))


def rounded_weights(matrix: Array, fields: Array) -> tuple[IntegerWeights, Int32[Array, "B N"]]:
    """The matrix and some fields of it, with each neuron's inputs scaled to fill 16 bits."""
    # A power of two, so that weights which are whole numbers lose nothing.
    exponent = jnp.frexp(abs(matrix).max(1))[1]
    scale = jnp.ldexp(jnp.ones((), matrix.dtype), 15 - jnp.maximum(exponent, -100))
    scaled = scale[:, None] * matrix
    whole = jnp.clip(jnp.round(scaled), -INT16_MOST, INT16_MOST)
    # A flip adds twice a weight's error. The first fields were summed in floats, and rounded.
    summing = (1 + len(matrix) ** 0.5) * jnp.finfo(matrix.dtype).eps
    error = (2 * abs(scaled - whole) + summing * abs(scaled)).sum(1)
    margin = (jnp.ceil(error) + (error > 0)).astype(jnp.int32)
    columns = lax.optimization_barrier(whole.astype(jnp.int16)).T
    return IntegerWeights(columns, margin, matrix), jnp.round(scale * fields).astype(jnp.int32)


class EventSweep(AbstractSweep):
    """Takes one trial at a time from flip to flip. The summary is the fields, (B, N)."""

    def __init__(self, weights: IntegerWeights, plan: Plan, key: PRNGKeyArray | None) -> None:
        self.weights, self.plan, self.key = weights, plan, key

    def __call__(
        self, number: Array, spins: Array, summary: Array, trials: Array, moving: Bool[Array, " B"]
    ) -> tuple[Int8[Array, "B N"], Array]:
        order = self.random_order(number) if self.plan.update == "random" else None
        next_trial = partial(_first, partial(_get, moving), len(moving))

        def sweep_trial(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            trial, spins, fields = state
            new_spins, new_fields = self._sweep(order, _get(spins, trial), _get(fields, trial))
            spins, fields = _set(spins, new_spins, trial), _set(fields, new_fields, trial)
            return next_trial(trial + 1), spins, fields

        start = next_trial(jnp.int32(0)), spins, summary
        return lax.while_loop(lambda state: state[0] < len(moving), sweep_trial, start)[1:]

    def _sweep(self, order: Array | None, spins: Array, fields: Array) -> tuple[Array, Array]:
        weights, size = self.weights, self.plan.size

        def neuron_at(place: Array) -> Array:
            return place if order is None else _get(order, place)

        def next_place(spins: Array, fields: Array, start: Array) -> Array:
            def below_margin(place: Array) -> Array:
                neuron = neuron_at(place)
                return _get(fields, neuron) * _get(spins, neuron) < _get(weights.margin, neuron)

            return _first(below_margin, size, start)

        def visit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            place, spins, fields = state
            neuron = neuron_at(place)
            old = _get(spins, neuron)
            new = jnp.where(weights.flips(neuron, fields, spins), -old, old)
            fields += (new - old).astype(jnp.int32) * _get(weights.columns, neuron)
            spins = _set(spins, new, neuron)
            return next_place(spins, fields, place + 1), spins, fields

        start = next_place(spins, fields, jnp.int32(0)), spins, fields
        return lax.while_loop(lambda state: state[0] < size, visit, start)[1:]


def _first(holds: Callable[[Array], Array], stop: int, start: Array) -> Array:
    """The first index from `start` on at which `holds`, or else `stop`.

    XLA compiles so small a loop to one native function, which makes it as fast as C.
    """
    return lax.while_loop(lambda index: (index < stop) & ~holds(index), lambda i: i + 1, start)
