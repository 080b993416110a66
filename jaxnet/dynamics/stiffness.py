"""How fast a network's fastest mode is, which bounds the steps that can follow it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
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
