"""The directions along which a state can slide, and the readouts of how far a push slides it."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import FlatField, flat_field, marginal_rate
from jaxnet.core.checks import as_count, fail_if
from jaxnet.core.errors import InputError
from jaxnet.core.hardware import launch
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import without_gradient
from jaxnet.networks.base import Network
from jaxnet.networks.driven import driven
from jaxnet.numerics.arnoldi import rightmost
from jaxnet.numerics.deflation import bordered, dual, pinned
from jaxnet.numerics.gmres import gmres, solve
from jaxnet.numerics.rows import Operator, combine, dot, linearised, norm, unit

# A mode counts as slow if its rate is below this share of the next one's.
SLOWNESS = 0.3


def null_vectors(
    net: Network, state: PyTree, k: int = 1, *, input: Any = None
) -> tuple[PyTree, PyTree]:
    """The right and left null vectors of the Jacobian J at a state on a continuous attractor.

        J right = 0,    left J = 0,    |right| = 1,    left . right = 1

    `right` points along the attractor, on a ring towards larger angles. A small kick `d` leaves
    the state displaced by `(left . d) right`. On a slow manifold that is not an exact continuum
    they are the eigenvectors of the slow mode. No matrix is built, and they work under `jit`,
    `vmap` and `grad`.

    Args:
        net: Any module with `vector_field(state, input)`.
        state: (..., N), or a pytree of such arrays.
        k: The attractor's dimension: 2 on a torus.
        input: A constant input.

    Returns:
        `right` and `left`, shaped like `state`. If `k` is above 1 they are (..., k, N), and
        `left[i] . right[j]` is 1 if `i == j` and 0 otherwise.

    Raises:
        SolveError: If the state is not at rest, or has not exactly `k` slow modes.

    >>> net = jn.ring(128)
    >>> right, left = jn.null_vectors(net, jn.bump(net, 0.0))
    >>> round(float(left @ right), 4)
    1.0
    """
    field, state = flat_field("state", driven(net, input), state)
    if as_count("k", k) >= field.size:
        raise InputError(f"`k` must be below the number of variables, {field.size}, not {k}.")
    count = math.prod(field.batch(state))
    require_memory(
        70 * k * count * field.size * jnp.result_type(float).itemsize,
        f"Finding the null vectors of {count:,} states of {field.size:,} variables",
        "Pass fewer states at a time.",
    )
    vectors, rates, (moving, crowded, unsolved) = launch(_null_vectors, field, state, k)

    def leading_rates() -> str:
        worst = jnp.argmax(crowded)
        listed = ", ".join(f"{rate:.3g}" for rate in rates[:, worst].tolist())
        return f"Its leading eigenvalues have real parts {listed}."

    vectors = fail_if(
        vectors,
        moving,
        "The state is not a fixed point, nor on a slow manifold. Settle it first, with "
        "`simulate`, `fixed_points` or `bump`.",
    )
    vectors = fail_if(
        vectors,
        crowded,
        f"The state has no isolated slow mode: k = {k} needs exactly that many eigenvalues near "
        "zero, with all others well to their left. A torus needs `k=2`; see also `spectrum`.",
        leading_rates,
    )
    return fail_if(vectors, unsolved, "The null vectors did not converge. Try float64.")


def slow_modes(
    jacobian: Operator, guesses: Array, gauges: Array, rate: Array
) -> tuple[Array, Array]:
    """Refine `guesses`, (k, B, n), into the slow eigenspace's basis that is dual to `gauges`.

    Also returns where that failed, (B,). Derivatives come from the eigenvector equation.
    """

    def residual(vectors: Array) -> Array:
        images = jax.vmap(jacobian)(vectors)
        drawn = jax.vmap(lambda image, vector: pinned(image, vector, vectors, gauges, rate))
        return drawn(images, vectors) + rate * vectors

    def error(vectors: Array, remainder: Array) -> Array:
        return norm(remainder) / (rate * norm(vectors))

    def iterate(_: Any, vectors: Array) -> Array:
        def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            vectors, remainder, _, count = carry
            before = error(vectors, remainder)
            operator = jax.vmap(bordered(jacobian, vectors, gauges, rate))
            vectors -= gmres(
                operator, remainder, jnp.maximum(4 * epsilon() / before, 16 * epsilon())
            )[0]
            return vectors, residual(vectors), before, count + 1

        def unfinished(carry: tuple[Array, ...]) -> Array:
            now = error(*carry[:2])
            return jnp.any((now > 16 * epsilon()) & (now < 0.9 * carry[2])) & (carry[3] < 60)

        start = vectors, residual(vectors), jnp.full_like(norm(vectors), jnp.inf), jnp.array(0)
        return lax.while_loop(unfinished, improve, start)[0]

    def solve_together(linear: Operator, target: Array) -> Array:
        # The k vectors of a state are coupled, so they share a row.
        def joined(vectors: Array) -> Array:
            return jnp.concatenate(list(vectors), axis=-1)

        def split(rows: Array) -> Array:
            return jnp.stack(jnp.split(rows, len(target), axis=-1))

        return split(solve(lambda rows: joined(linear(split(rows))), joined(target)))

    start = lax.stop_gradient(dual(guesses, gauges))
    vectors = lax.custom_root(residual, start, iterate, solve_together)
    return vectors, ~(error(vectors, residual(vectors)) < epsilon() ** 0.5).all(axis=(0, 2))


@eqx.filter_jit
def _null_vectors(field: FlatField, states: PyTree, k: int) -> tuple[Any, Array, tuple[Array, ...]]:
    rows = field.pack(states)
    velocity, jacobian, transpose = linearised(field.ready(k * len(rows)), rows)
    rough, values, rate = leading_modes_at(without_gradient(field), lax.stop_gradient(rows), k)
    gap = -values[k].real

    right, right_failed = slow_modes(jacobian, rough, rough, rate)
    right = _oriented(field, rows, right)
    left, left_failed = slow_modes(transpose, lax.stop_gradient(right), right, rate)

    crowded = ~(jnp.abs(values[:k]).max(axis=0) < SLOWNESS * gap) | (
        gap <= marginal_rate(rate[:, 0])
    )
    # Velocity along the manifold is drift. Any other means that the state has not settled.
    across = velocity - jnp.where(crowded[:, None], 0, combine(dot(left, velocity), right))
    allowed = 0.01 * jnp.where(crowded, rate[:, 0], gap) * norm(rows)[:, 0]
    shape = (*field.batch(states), *(k,) * (k > 1), field.size)
    vectors = tuple(field.unpack(jnp.swapaxes(v, 0, 1).reshape(shape)) for v in (right, left))
    return vectors, values.real, (norm(across)[:, 0] > allowed, crowded, right_failed | left_failed)


def leading_modes_at(
    field: FlatField, rows: Array, k: int, **options: int
) -> tuple[Array, Array, Array]:
    """A rough basis of the k leading modes, k + 1 eigenvalues, and the fastest rate, (B, 1).

    The bordered solve needs this start: with a random border, GMRES fails for large networks.
    """
    jacobian = linearised(field.ready(len(rows)), rows)[1]

    def find_next(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        found, rate = carry
        mode = rightmost(bordered(jacobian, found, found, rate), rows, 0.01, index, **options)
        vector = unit(mode.vector - combine(dot(found, mode.vector), found))
        rate = jnp.where(index == 0, mode.radius[:, None], rate)
        return (found.at[index].set(vector, mode="drop"), rate), mode.value

    start = jnp.zeros((k, *rows.shape), rows.dtype), jnp.zeros_like(rows[:, :1])
    (found, rate), values = lax.scan(find_next, start, jnp.arange(k + 1))
    return found, values, rate


def _oriented(field: FlatField, rows: Array, vectors: Array) -> Array:
    """Unit vectors that each raise one of the network's own coordinates, if it has any."""
    if (coordinates := field.coordinates()) is None:
        rise = jnp.take_along_axis(vectors, jnp.abs(vectors).argmax(axis=-1, keepdims=True), -1)
    else:
        gauges = field.lift(coordinates.gauges(field.activity(rows)))
        if len(vectors) == len(gauges) > 1:
            return unit(dual(vectors, gauges))
        rise = dot(gauges.sum(axis=0), vectors)
    return unit(vectors) * jnp.where(rise < 0, -1, 1)
