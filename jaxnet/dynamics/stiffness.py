"""How fast a network's fastest mode is, and whether a step can follow it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxnet.dynamics.system import lengths, per_trial

Field = Callable[[PyTree], PyTree]


def probe_like(states: PyTree) -> PyTree:
    """A fixed direction with a share in every mode, the uniform one included."""

    def probe(part: Array) -> Array:
        # A chirp has a flat spectrum, and compiles far faster than random numbers do.
        index = jnp.arange(part[0].size, dtype=jnp.uint32).reshape(part.shape[1:])
        chirp = (index * index + index) * jnp.uint32(2654435761) / 2.0**31 - 0.75
        return jnp.broadcast_to(chirp, part.shape).astype(part.dtype)

    return jax.tree.map(probe, states)


def power_step(field: Field, states: PyTree, direction: PyTree) -> tuple[Array, PyTree]:
    """One round of power iteration on each trial's Jacobian: the stretch, and the new direction."""
    image = jax.jvp(field, (states,), (direction,))[1]
    length = lengths(image)
    usable = jnp.isfinite(length) & (length > 0)
    stretch = jnp.where(usable, length / lengths(direction), 0)
    return stretch, jax.tree.map(
        lambda new, old: jnp.where(per_trial(usable, new), new / per_trial(length, new), old),
        image,
        direction,
    )


def fastest_rate(field: Field, states: PyTree) -> tuple[Array, PyTree]:
    """Estimate the largest Jacobian eigenvalue, in magnitude, over all trials, and its modes."""

    def iterate(direction: PyTree, _: None) -> tuple[PyTree, Array]:
        stretch, direction = power_step(field, states, direction)
        return direction, stretch

    direction, stretches = lax.scan(iterate, probe_like(states), length=10)
    # Under a complex pair the stretch swings about the eigenvalue's magnitude.
    return jnp.exp(jnp.log(stretches[-4:]).mean(axis=0)).max(), direction


def ritz_values(field: Field, states: PyTree, count: int) -> Array:
    """Arnoldi's estimates of each trial's outermost Jacobian eigenvalues: (trials, <= count)."""

    def flat(tree: PyTree) -> Array:
        return jnp.hstack([part.reshape(len(part), -1) for part in jax.tree.leaves(tree)])

    def unit(vectors: Array, least: Array | float) -> tuple[Array, Array]:
        length = jnp.linalg.norm(vectors, axis=-1)
        length = jnp.where(length > least, length, 0)
        return vectors / jnp.where(length > 0, length, jnp.inf)[:, None], length

    def extend(basis: Array, index: Array) -> tuple[Array, Array]:
        image = flat(jax.jvp(field, (states,), (jax.vmap(unflatten)(basis[index]),))[1])
        image = jnp.where(jnp.isfinite(image), image, 0)
        rest, column = image, jnp.zeros(basis.shape[:2], basis.dtype)
        for _ in range(2):  # Gram-Schmidt needs a second pass to stay orthogonal
            overlaps = (basis * rest).sum(axis=-1)
            rest, column = rest - (overlaps[..., None] * basis).sum(axis=0), column + overlaps
        rounding = 100 * jnp.finfo(image.dtype).eps * jnp.linalg.norm(image, axis=-1)
        rest, length = unit(rest, rounding)
        column = column.at[index + 1].set(length, mode="drop")
        return basis.at[index + 1].set(rest, mode="drop"), column

    unflatten = ravel_pytree(jax.tree.map(lambda part: part[0], states))[1]
    first = unit(flat(probe_like(states)), 0)[0]
    count = min(count, first.shape[-1])
    basis = jnp.zeros((count, *first.shape), first.dtype).at[0].set(first)
    return jnp.linalg.eigvals(lax.scan(extend, basis, jnp.arange(count))[1].T)


def is_too_coarse(step: Callable[[PyTree, Array], PyTree], states: PyTree, dt: Array) -> Array:
    """Whether one more step is mostly error, as two half steps tell.

    Past its stability limit a solver can settle into a cycle or a false fixed point that looks
    plausible. There the unstable mode fills the step, and half steps go somewhere else.
    """

    def follow(previous: PyTree, turn: Array) -> tuple[PyTree, PyTree]:
        start = jax.tree.map(
            lambda first, later: jnp.where(turn < 2, first, later), states, previous
        )
        end = lax.stop_gradient(step(start, jnp.where(turn == 0, dt, dt / 2)))
        return end, jax.tree.map(jnp.subtract, end, states)

    moves = lax.scan(follow, states, jnp.arange(3))[1]
    whole, halves = (jax.tree.map(lambda part, turn=turn: part[turn], moves) for turn in (0, 2))
    error = lengths(jax.tree.map(jnp.subtract, whole, halves))
    return error > jnp.maximum(
        0.4 * jnp.maximum(lengths(whole), lengths(halves)), 1e-4 * lengths(states)
    )
