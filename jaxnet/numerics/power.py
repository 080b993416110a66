"""How fast a network's fastest mode is, and whether a step can follow it."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxnet.numerics.rows import Flow, lengths, per_trial, probe_like


def power_step(field: Flow, states: PyTree, direction: PyTree) -> tuple[Array, PyTree]:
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


def fastest_rate(field: Flow, states: PyTree) -> tuple[Array, PyTree]:
    """Estimate the largest Jacobian eigenvalue, in magnitude, over all trials, and its modes."""

    def iterate(direction: PyTree, _: None) -> tuple[PyTree, Array]:
        stretch, direction = power_step(field, states, direction)
        return direction, stretch

    direction, stretches = lax.scan(iterate, probe_like(states), length=10)
    # Under a complex pair the stretch swings about the eigenvalue's magnitude.
    return jnp.exp(jnp.log(stretches[-4:]).mean(axis=0)).max(), direction


def ritz_values(field: Flow, states: PyTree, count: int) -> Array:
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
