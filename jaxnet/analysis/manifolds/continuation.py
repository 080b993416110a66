"""Tracing a slow curve: step along the slowest mode, then correct until only that one moves."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.analysis.field import FlatField, marginal_rate
from jaxnet.core.precision import epsilon
from jaxnet.numerics.arnoldi import Mode, rightmost
from jaxnet.numerics.deflation import bordered, dual, pinned
from jaxnet.numerics.gmres import gmres
from jaxnet.numerics.rows import dot, linearised, norm, unit

_MOST_PASSES = 12
_MOST_POINTS = 2000
_LONGEST_STEP = 0.06  # of the states' extent
_USUAL_TURN, _SHARPEST_TURN = 0.25, 0.8  # radians in one step


class Corrected(NamedTuple):
    states: Any
    right: Any  # the slowest mode, of unit length
    left: Any
    growth: Any  # its eigenvalue
    moved: Any  # the length of the last correction


@eqx.filter_jit
def correct(
    field: FlatField, states: Any, right: Any, gauges: Any, anchors: Any, rate: Any, tolerance: Any
) -> Corrected:
    """Move `states`, with `gauges . (states - anchors) = 0`, to where only the slow mode moves.

    Newton's method improves the state and both of the mode's eigenvectors in one solve.
    """
    field = field.ready(3 * len(states))

    def improve(carry: tuple[Corrected, Array, Array]) -> tuple[Corrected, Array, Array]:
        (states, right, left, *_), _, passes = carry
        velocity, jacobian, transpose = linearised(field, states)
        image = jacobian(right)
        growth = dot(right, image)
        along = jnp.stack([right, right, left])[None]
        across = dual(jnp.stack([gauges, right, right])[None], along)
        shifts = jnp.stack([0 * growth, growth, growth])

        def operator(changes: Array) -> Array:
            images = jnp.concatenate([jax.vmap(jacobian)(changes[:2]), transpose(changes[2])[None]])
            return pinned(images - shifts * changes, changes, along, across, rate)

        offsets = jnp.zeros_like(along[0]).at[0].set(states - anchors)
        errors = pinned(jnp.stack([velocity, image, transpose(left)]), offsets, along, across, rate)
        changes = gmres(operator, -errors, 3e-3)[0]
        sizes = norm(changes) / jnp.stack([norm(states) + epsilon(), norm(right), norm(left)])
        new = states + changes[0], unit(right + changes[1]), left + changes[2]
        return Corrected(*new, growth[:, 0], norm(changes[0])[:, 0]), sizes, passes + 1

    unknown = jnp.full((3, len(states), 1), jnp.inf, states.dtype)
    start = Corrected(states, unit(right), unit(right), unknown[0, :, 0], unknown[0, :, 0])
    return lax.while_loop(
        lambda carry: jnp.any(carry[1] > tolerance) & (carry[2] < _MOST_PASSES),
        improve,
        (start, unknown, jnp.array(0)),
    )[0]


@eqx.filter_jit
def next_mode(field: FlatField, states: Any, right: Any, rate: Any) -> Mode:
    """The slowest mode apart from `right`, or the slowest of all if that is zero."""
    jacobian = linearised(field.ready(len(states)), states)[1]
    operator = bordered(jacobian, right[None], right[None], 2 * rate)
    return rightmost(operator, states, 0.01, seed=jnp.any(right != 0).astype(int))


class Trace(NamedTuple):
    states: np.ndarray  # (M, n), in order along the curve
    closed: bool

    @property
    def length(self) -> float:
        return float(np.linalg.norm(np.diff(self.states, axis=0), axis=1).sum())


@dataclasses.dataclass(frozen=True)
class Tracer:
    """Follows curves of about the size `extent`, within `reach` of `centre`. A state is (1, n)."""

    field: FlatField
    rate: np.ndarray
    centre: np.ndarray
    extent: float
    reach: float
    max_slowness: float

    @property
    def longest_step(self) -> float:
        return _LONGEST_STEP * self.extent

    def trace(self, state: np.ndarray) -> Trace | None:
        """The slow curve that passes near `state`, if there is one."""
        slowest = jax.device_get(next_mode(self.field, state, 0 * state, self.rate))
        if not slowest.converged or slowest.value.imag != 0:
            return None
        is_slow = self._is_slow(state, slowest.vector, slowest.value.real)
        seed = self._settled(state, slowest.vector, self.longest_step) if is_slow else None
        if seed is None:
            return None
        ahead, closed = self._march(seed.states, seed.right)
        behind = [] if closed else self._march(seed.states, -seed.right)[0]
        return Trace(np.concatenate([*behind[::-1], seed.states, *ahead]), closed)

    def _march(self, seed: np.ndarray, heading: np.ndarray) -> tuple[list[np.ndarray], bool]:
        """The points that follow `seed`, and whether they lead back to it."""
        states, state, step = [], seed, self.longest_step / 2
        while step > self.longest_step / 32 and len(states) < _MOST_POINTS:
            home = seed - state
            if len(states) > 4 and np.linalg.norm(home) < 1.5 * step and np.vdot(home, heading) > 0:
                return states, True
            if np.linalg.norm(state - self.centre) > self.reach:
                break  # a line may have no end of its own
            point = self._settled(state + step * heading, heading, step)
            turn = np.arccos(np.clip(np.vdot(point.right, heading), -1, 1)) if point else np.pi
            # Where a neuron crosses its threshold the curve has a corner, which no step resolves.
            if point is None or turn > _SHARPEST_TURN * (1 + (step < self.longest_step / 8) / 2):
                step /= 2
                continue
            state, heading = point.states, point.right
            states.append(state)
            change = float(np.clip(_USUAL_TURN / max(turn, 1e-6), 0.5, 1.5))
            step = min(max(step * change, min(step, self.longest_step / 4)), self.longest_step)
        return states, False

    def _settled(self, guess: np.ndarray, heading: np.ndarray, step: float) -> Corrected | None:
        tolerance = np.asarray(3e-3, guess.dtype)
        point = correct(self.field, guess, heading, heading, guess, self.rate, tolerance)
        point = jax.device_get(point)
        is_near = point.moved < 0.3 * step and np.linalg.norm(point.states - guess) < 2 * step
        return point if is_near and self._is_slow(point.states, point.right, point.growth) else None

    def _is_slow(self, state: np.ndarray, right: np.ndarray, growth: np.ndarray) -> bool:
        gap = -next_mode(self.field, state, right, self.rate).value.item().real
        return bool((abs(growth) < self.max_slowness * gap) & (gap > marginal_rate(self.rate)))
