"""Slow points: where the speed has a local minimum, whether or not it is zero."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import FlatField, flat_field
from jaxnet.analysis.growth import UnstableModes
from jaxnet.analysis.root_search import first_copies
from jaxnet.core.chunks import in_chunks
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon, in_float64
from jaxnet.core.results import Result
from jaxnet.core.tracing import is_transformed
from jaxnet.networks.base import Network
from jaxnet.networks.driven import driven
from jaxnet.numerics.rows import Operator, divide, dot, linearised, norm

_MOST_STEPS = 300
_STILL = 1e-9  # a step this short, as a share of the guesses' size, ends the search


class SlowPoints(Result):
    """The M distinct local minima of the speed that were found, slowest first.

    Attributes:
        states: (M, N), or a pytree of such arrays.
        speed: (M,), the length of the vector field. It is only rounding at a fixed point.
        reached: (...), the index of the point that each guess led to, or -1 for none.
    """

    states: PyTree
    speed: np.ndarray
    reached: np.ndarray
    _unstable: UnstableModes = eqx.field(static=True)

    @property
    def unstable_modes(self) -> np.ndarray:
        """(M,), how many modes grow at each point."""
        return self._unstable.counts


def slow_points(net: Network, guesses: PyTree, input: Any = None) -> SlowPoints:
    """Minimise `|vector_field(state)|` from each guess, in float64, and merge duplicates.

    Besides fixed points, this finds the ghosts that two of them leave when they merge and vanish.
    Trajectories linger there. The arguments are those of `fixed_points`.

    >>> ghost = jn.slow_points(jn.RateNetwork([[2.0]], jnp.tanh, bias=0.6), [[-0.6], [0.9]])
    >>> [round(x, 2) for x in ghost.states[:, 0].tolist()], ghost.speed.round(3).tolist()
    ([0.99, -0.74], [0.0, 0.034])
    """
    if is_transformed():
        raise InputError("`slow_points` finds a varying number of points: call it outside `jit`.")
    field, guesses = flat_field("guesses", driven(net, input), guesses)
    batch, starts, precision = field.batch(guesses), np.asarray(field.pack(guesses)), epsilon()
    size = np.linalg.norm(starts.astype(float), axis=1).max() or np.float64(1)
    with jax.enable_x64(True):
        field = in_float64(field)
        states, speeds, done = in_chunks(_minimised, field, starts.astype(float), size=size)
    if not done.any():
        raise SolveError("From no guess did the speed reach a minimum. Try other guesses.")
    order = np.argsort(np.where(done, speeds, np.inf), kind="stable")
    radii = np.full_like(states, 1e-3 * size / field.size**0.5)
    leaders = first_copies(states[order], radii, done[order])
    kept, reached = np.unique(leaders[leaders >= 0]), np.full(len(order), -1)
    reached[order] = np.where(leaders >= 0, np.searchsorted(kept, leaders), -1)
    states = states[order[kept]]
    return SlowPoints(
        jax.device_put(field.unpack(states.astype(starts.dtype))),
        speeds[order[kept]],
        reached.reshape(batch),
        UnstableModes(field, states, np.ones(len(states), bool), precision),
    )


@eqx.filter_jit
def _minimised(field: FlatField, guesses: Any, size: Any) -> tuple[Array, Array, Array]:
    """Newton's method on half the squared speed, within a trust region."""
    field = field.ready(len(guesses))

    def energy(rows: Array) -> Array:
        return dot(velocity := field(rows), velocity) / 2

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        states, radius, done, count = carry
        # Gauss-Newton steps would crawl at a ghost, where the Jacobian is singular.
        gradient, hessian, _ = linearised(jax.grad(lambda rows: energy(rows).sum()), states)
        move = _steihaug(hessian, jnp.where(done, 0, gradient), radius)
        promised = -dot(move, gradient + hessian(move) / 2)
        ratio = divide(energy(states) - energy(states + move), promised)
        radius = jnp.where(ratio > 0.25, jnp.maximum(radius, 2 * norm(move)), norm(move) / 4)
        states = jnp.where(ratio > 0, states + move, states)
        return states, radius, done | ~(norm(move) > _STILL * size), count + 1

    radius = jnp.full((len(guesses), 1), 0.1 * size)
    states, _, done, _ = lax.while_loop(
        lambda carry: ~carry[2].all() & (carry[3] < _MOST_STEPS),
        step,
        (guesses, radius, radius < 0, jnp.array(0)),
    )
    speeds = norm(field(states))
    return states, speeds[:, 0], (done & jnp.isfinite(speeds) & (norm(states) < 1e6 * size))[:, 0]


def _steihaug(hessian: Operator, gradient: Array, radius: Array) -> Array:
    """Conjugate gradients for the Newton step, stopped at the edge of the trust region."""

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        move, residual, direction, is_open, count = carry
        image = hessian(direction)
        curvature, square, along = (
            dot(direction, image),
            dot(direction, direction),
            dot(move, direction),
        )
        room = jnp.maximum(radius**2 - dot(move, move), 0)
        to_edge = divide(jnp.sqrt(along**2 + square * room) - along, square)
        length = divide(dot(residual, residual), curvature)
        is_inside = (curvature > 0) & (length < to_edge)
        length = jnp.where(is_open, jnp.where(is_inside, length, to_edge), 0)
        new = residual - length * image
        direction = new + divide(dot(new, new), dot(residual, residual)) * direction
        is_open &= is_inside & (norm(new) > 1e-3 * norm(gradient))  # three digits serve
        return move + length * carry[2], new, jnp.where(is_open, direction, 0), is_open, count + 1

    start = 0 * gradient, -gradient, -gradient, norm(gradient) > 0, jnp.array(0)
    most = min(3 * gradient.shape[1], 200)
    return lax.while_loop(lambda carry: carry[3].any() & (carry[4] < most), iterate, start)[0]
