"""Power iteration: the size of the largest eigenvalue, roughly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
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


def fastest_rate(field: Flow, states: PyTree, rounds: int = 10) -> tuple[Array, PyTree]:
    """Estimate the largest Jacobian eigenvalue, in magnitude, over all trials, and its modes."""

    def iterate(direction: PyTree, _: None) -> tuple[PyTree, Array]:
        stretch, direction = power_step(field, states, direction)
        return direction, stretch

    direction, stretches = lax.scan(iterate, probe_like(states), length=rounds)
    # Under a complex pair the stretch swings about the eigenvalue's magnitude.
    return jnp.exp(jnp.log(stretches[-4:]).mean(axis=0)).max(), direction


def largest_growth(product: Callable[[np.ndarray], np.ndarray], vector: np.ndarray) -> float:
    """Like `fastest_rate`, for one matrix on the host."""
    stretches = [np.hypot.reduce(vector)]  # unlike `norm`, it squares nothing that could overflow
    for _ in range(8):
        vector = product(vector / (stretches[-1] or 1))
        stretches.append(np.hypot.reduce(vector))
    return float(np.prod(np.power(stretches[-4:], 1 / 4)))
