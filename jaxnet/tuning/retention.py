"""How well a network holds a target's states, judged by simulation.

It runs in float64 whatever the working precision: in float32 a slow drift rounds to none at all,
which would pass for success.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.analysis.spectra import spectrum
from jaxnet.core.precision import in_float64
from jaxnet.networks.base import as_network
from jaxnet.simulation.simulate import simulate
from jaxnet.tuning.targets import joined, settling_time, spread, states_at, time_constant

TRIALS = 31  # on each manifold; a prime, so that they fall at every phase of the training grid
HORIZON = 200  # in time constants
_TRIALS_PER_SPECTRUM = 8


@dataclasses.dataclass(frozen=True)
class Retention:
    """The outcome of `TRIALS` trials on each manifold. Arrays start with (manifolds, trials)."""

    net: Any
    coordinates: np.ndarray
    velocity: np.ndarray  # after the transient
    displacement: np.ndarray  # at the horizon, as are the next two
    amplitude: np.ndarray
    distance: np.ndarray  # from the manifold, in units of its radius
    settled: PyTree  # a few of the states after the transient
    distinct: int  # how many positions are left at the horizon, on the manifold with fewest
    chance: float  # the position error of a guess
    horizon: float

    @property
    def drift(self) -> float:
        return _rms(self.velocity)

    @property
    def position_error(self) -> float:
        return _rms(self.displacement)

    @property
    def lost(self) -> np.ndarray:
        return ~(self.distance < 0.5)

    @functools.cached_property
    def eigenvalue(self) -> float:
        """The largest real part among the modes that lead off the manifold."""
        if np.isnan(self.distance).any():
            return np.nan
        axes, variables = self.velocity.shape[-1], jax.tree.leaves(self.settled)
        count = min(axes + 1, sum(part.shape[-1] for part in variables))
        with jax.enable_x64(True):
            values = np.asarray(spectrum(in_float64(self.net), self.settled, k=count))
        if as_network(self.net).is_discrete:
            values = np.log(values + 1e-300)
        transverse = np.take_along_axis(values, np.abs(values).argsort()[..., axes:], axis=-1)
        return float(np.real(transverse).max(initial=-np.inf))

    def is_still(self) -> bool:
        """Whether it holds, with no more drift than the rounding of its weights would cause."""
        rounding = max(float(jnp.finfo(jnp.result_type(float)).eps), 1e-10)
        return self.drift * time_constant(self.net) < rounding * self.chance and not self.fault()

    def fault(self) -> str:
        """Why the network can't be said to hold the states, or an empty string."""
        if self.lost.any():
            return f"the activity left the target in {self.lost.sum()} of {self.lost.size} trials"
        if self.distinct <= TRIALS / 3:
            return f"it collapses, with {TRIALS} trials ending at {self.distinct} positions"
        # A network that falls quickly into many wells is still afterwards, and so has no drift.
        explained = max(3 * self.horizon * self.drift, 0.01 * self.chance)
        if self.position_error > min(explained, 0.25 * self.chance):
            return (
                f"it loses its position, with an error of {self.position_error:.2g} "
                f"where a guess has {self.chance:.2g}"
            )
        if not self.eigenvalue < 0:
            return f"it is unstable, with a transverse eigenvalue of {self.eigenvalue:+.2g}"
        return ""


def judge(net: Any, manifolds: list[Manifold], offset: float) -> Retention:
    """Start `net` on each manifold, `offset` of a spacing along from an even grid."""
    settle = settling_time(manifolds)
    times = np.array([settle, 2 * settle, max(HORIZON * time_constant(net), 4 * settle)])
    coordinates = np.stack([spread(manifold, TRIALS, offset) for manifold in manifolds])
    with jax.enable_x64(True):
        manifolds = in_float64(manifolds)
        starts = states_at(manifolds, coordinates)
        run = jax.device_get(simulate(in_float64(net), starts, times[-1], times=times, throw=False))
        decoded = [
            manifold.decode(jax.tree.map(lambda part, k=k: np.nan_to_num(part[k]), run.states))
            for k, manifold in enumerate(manifolds)
        ]
        early, late, last = np.moveaxis(np.stack(decoded), 2, 0)
        nearest = states_at(manifolds, list(map(_within_ends, manifolds, last)))
        targets, nearest, final = (np.asarray(joined(x)) for x in (starts, nearest, run.final))

    def apart(ends: np.ndarray, origins: np.ndarray) -> np.ndarray:
        separations = np.stack(list(map(Manifold.separation, manifolds, ends, origins)))
        return separations if manifolds[0].axes > 1 else separations[..., None]

    pairs, final_pairs = (apart(ends[:, None], ends[:, :, None]) for ends in (coordinates, last))
    spacing = np.sort(np.linalg.norm(pairs, axis=-1))[..., 1].min()
    merged = np.tril(np.linalg.norm(final_pairs, axis=-1) < 0.1 * spacing, -1).any(axis=-1)
    trusted = np.where(run.ok, 1, np.nan)[..., None]
    radius = np.sqrt(targets.var(axis=1, keepdims=True).sum(axis=-1, keepdims=True))
    off, outward = trusted * (final - nearest), nearest - targets.mean(axis=1, keepdims=True)
    return Retention(
        net=net,
        coordinates=coordinates,
        velocity=trusted * apart(late, early) / settle,
        displacement=trusted * apart(last, coordinates),
        amplitude=1 + (off * outward / radius**2).sum(axis=-1),
        distance=np.linalg.norm(off / radius, axis=-1),
        settled=jax.tree.map(lambda part: part[:, ::_TRIALS_PER_SPECTRUM, 1], run.states),
        distinct=int(TRIALS - merged.sum(axis=-1).max()),
        chance=_rms(pairs),
        horizon=times[-1],
    )


def _within_ends(manifold: Manifold, coordinates: np.ndarray) -> np.ndarray:
    ends = np.asarray(manifold.coordinates)[[0, -1]]
    return np.where(np.squeeze(manifold.periods), coordinates, np.clip(coordinates, *ends))


def _rms(vectors: np.ndarray) -> float:
    return float(np.sqrt(np.square(vectors).sum(axis=-1).mean()))
