"""The states that a network is tuned to hold: one manifold, or one for each map."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.core.errors import InputError
from jaxnet.networks.base import as_network


def as_manifolds(target: Any) -> list[Manifold]:
    manifolds = list(target) if isinstance(target, list | tuple) else [target]
    if not manifolds or not all(isinstance(manifold, Manifold) for manifold in manifolds):
        raise InputError(
            "`target` must be what `jn.slow_manifold` returns, or a list of those with one for "
            f"each map, not {type(target).__name__}."
        )
    kinds = {(manifold.axes, manifold._chart.field.size) for manifold in manifolds}
    if len(kinds) > 1:
        raise InputError(f"The targets must agree in (axes, neurons), not {sorted(kinds)}.")
    return manifolds


def spread(manifold: Manifold, count: int, offset: float | None = None) -> np.ndarray:
    """`count` evenly spaced coordinates, or a lattice of them on a torus.

    With an `offset`, a fraction of the spacing, they fall between those of any other call.
    """
    fractions = (np.arange(count) + (offset or 0)) / count
    first, last = np.asarray(manifold.coordinates, float)[[0, -1]]
    span = np.where(np.squeeze(manifold.periods), np.squeeze(manifold.periods), last - first)
    if manifold.axes == 2:
        golden = np.arange(count) * (np.sqrt(5) - 1) / 2 + (offset or 0)
        return first + span * np.stack([fractions, golden % 1], axis=-1)
    if offset is None and not manifold.closed:
        return np.linspace(first, last, count)
    return first + span * fractions


def states_at(manifolds: list[Manifold], coordinates: Sequence[np.ndarray] | np.ndarray) -> PyTree:
    """Each manifold's states at its own K coordinates, on the host: (manifolds, K, N)."""
    return jax.tree.map(lambda *parts: np.stack(parts), *map(Manifold.at, manifolds, coordinates))


def rows_at(manifold: Manifold, coordinates: np.ndarray) -> Array:
    """Packed states. Those of an open curve are relaxed, or a regression fits their rounding."""
    field = manifold._chart.field
    rows = field.pack(manifold.at(coordinates))
    if manifold.closed or manifold.axes > 1:
        return rows
    from jaxnet.analysis.manifolds.relaxing import Relaxer  # SciPy is slow to import

    relaxer = Relaxer(field, float(field.rate(rows).max()), float(manifold.gap), 1)
    # For much longer, the ends would slide inwards.
    return jnp.asarray(relaxer.advance(np.asarray(rows), relaxer.steps(1.5)))


def joined(states: PyTree) -> Array:
    """All the variables of each state, along one last axis."""
    return jnp.concatenate(jax.tree.leaves(states), axis=-1)


def time_constant(net: Any) -> float:
    """The network's longest time constant, or 1 if it doesn't say."""
    taus = jax.tree.leaves(as_network(net).time_constants())
    return max((float(np.max(tau)) for tau in taus), default=1)


def settling_time(manifolds: list[Manifold]) -> float:
    """How long states take to fall onto the manifolds: from 10 to 50 time constants."""
    tau, gap = time_constant(manifolds[0].net), min(float(manifold.gap) for manifold in manifolds)
    time = float(np.clip(7 / gap, 10 * tau, 50 * tau))
    return 2 * math.ceil(time / 2) if as_network(manifolds[0].net).is_discrete else time
