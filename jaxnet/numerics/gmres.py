"""Linear solves that need only products with the matrix, for many systems at a time.

Each row of a (..., n) array is its own system. All rows share one loop, which is several times
faster than a `vmap` of loops, where every step copies the whole basis.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxnet.core.precision import epsilon
from jaxnet.numerics.rows import Operator, combine, divide, dot, norm

_BLOCK = 8  # directions projected out at a time
_MOST_RESTARTS = 40
_STAGNATION = 0.9  # a cycle that leaves more of the residual than this is the last
# The basis holds about this many numbers, to stay in a cache, within these depths.
_BASIS_SIZE, _SHALLOWEST, _DEEPEST = 2**19, 24, 256


def solve(operator: Operator, target: Array) -> Array:
    """The `x` with `operator(x) = target`, differentiable, and NaN in rows that have none."""

    def checked(operator: Operator, target: Array) -> Array:
        # Aim for rounding, and accept half the digits.
        solution, error = gmres(operator, target, 16 * epsilon())
        return jnp.where(error < 4 * epsilon() ** 0.5, solution, jnp.nan)

    return lax.custom_linear_solve(operator, target, checked, checked)


def gmres(operator: Operator, target: Array, tolerance: float | Array) -> tuple[Array, Array]:
    """The best solution that restarted GMRES finds, and its true relative residual, (..., 1)."""
    # Scaling keeps the squares of a tiny target from underflowing.
    scale = jnp.abs(target).max(axis=-1, keepdims=True)
    size = norm(divide(target, scale)) * scale
    target = divide(target, size)

    def unfinished(carry: tuple[Array, ...]) -> Array:
        _, residual, previous, restarts = carry
        error = norm(residual)
        improving = (error > tolerance) & (error < _STAGNATION * previous)
        return jnp.any(improving) & (restarts < _MOST_RESTARTS)

    def restart(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, _, restarts = carry
        solution += _cycle(operator, residual, tolerance / 2)
        return solution, target - operator(solution), norm(residual), restarts + 1

    start = jnp.zeros_like(target), target, jnp.full_like(size, jnp.inf), jnp.array(0)
    solution, residual, *_ = lax.while_loop(unfinished, restart, start)
    return solution * size, norm(residual)


class _Cycle(NamedTuple):
    used: Array
    directions: Array  # (depth, ..., n)
    images: Array  # the operator applied to each direction; orthonormal
    following: Array
    solution: Array
    residual: Array


def _cycle(operator: Operator, target: Array, tolerance: float | Array) -> Array:
    """One cycle, in the adaptive "simpler GMRES" form, which needs no small matrix."""
    # Small problems get a deep basis, which makes the method as sure as a direct one.
    depth = min(
        target.shape[-1], max(_SHALLOWEST, min(_DEEPEST, _BASIS_SIZE // (target.size or 1)))
    )
    empty = jnp.zeros((-(-depth // _BLOCK) * _BLOCK, *target.shape), target.dtype)

    def extend(cycle: _Cycle) -> _Cycle:
        def project_out(block: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            directions, images = (
                lax.dynamic_slice_in_dim(basis, block * _BLOCK, _BLOCK)
                for basis in (cycle.directions, cycle.images)
            )
            overlaps = dot(images, pair[1])
            return pair[0] - combine(overlaps, directions), pair[1] - combine(overlaps, images)

        pair = cycle.following, operator(cycle.following)
        direction, image = lax.fori_loop(0, -(-cycle.used // _BLOCK), project_out, pair)
        # Finished rows stand still, as do those whose new direction is only rounding.
        error, length = norm(cycle.residual), norm(image)
        useful = (error > tolerance) & (length > epsilon() * norm(pair[1]))
        factor = jnp.where(useful, 1 / length, 0)
        direction, image = factor * direction, factor * image
        step = dot(image, cycle.residual)
        residual = cycle.residual - step * image
        # While the residual falls it is the best next direction; when it stalls, Arnoldi's is.
        return _Cycle(
            cycle.used + 1,
            lax.dynamic_update_index_in_dim(cycle.directions, direction, cycle.used, 0),
            lax.dynamic_update_index_in_dim(cycle.images, image, cycle.used, 0),
            jnp.where(jnp.abs(step) > 0.3 * error, residual, image),
            cycle.solution + step * direction,
            residual,
        )

    def unfinished(cycle: _Cycle) -> Array:
        return (cycle.used < depth) & jnp.any(norm(cycle.residual) > tolerance)

    start = _Cycle(jnp.array(0), empty, empty, target, jnp.zeros_like(target), target)
    return lax.while_loop(unfinished, extend, start).solution
