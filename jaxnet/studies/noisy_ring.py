"""The study behind `jaxnet tune`: a ring with frozen weight noise, before and after tuning."""

import jax
import numpy as np
import xarray as xr

from jaxnet.analysis.manifolds.drift import drift
from jaxnet.analysis.manifolds.slow_manifold import slow_manifold
from jaxnet.core.checks import as_number
from jaxnet.core.limits import require_memory
from jaxnet.networks.ring_variants import multi_ring, single_map
from jaxnet.networks.rings import ring
from jaxnet.studies.own_network import tuning_summary
from jaxnet.sweeps.datasets import with_provenance
from jaxnet.tuning.tune_drift import Tuning, tune_drift


def tune_noisy_ring(
    *, size: int, noise: float, maps: int, train: str, steps: int, seed: int
) -> tuple[Tuning, xr.Dataset]:
    """Tune `maps` rings whose weights are off by `noise / size`, with the clean ones as target."""
    require_memory(
        64 * size**2, f"Noise in {size:,} x {size:,} weights", "Use fewer neurons.", host=True
    )
    key, scale = jax.random.key(seed), as_number("noise", noise, or_zero=True) / size
    frozen = scale * np.random.default_rng(seed).normal(size=(size, size))
    intact = ring(size) if maps == 1 else multi_ring(key, size, maps)
    rings = [intact] if maps == 1 else [single_map(intact, index) for index in range(maps)]
    targets = [slow_manifold(each) for each in rings]
    tuned = tune_drift(intact.perturbed(weights=frozen), targets, train, steps=steps, key=key)

    # First-order theory holds for the noise, but not for the cross-talk between maps.
    angles = np.asarray(targets[0].coordinates)
    predicted = drift(targets[0], angles, weights=frozen) if maps == 1 else np.nan * angles
    units = {"units": "rad / tau"}
    velocities = {
        "velocity_before": (("map", "angle"), tuned.velocity_before, units),
        "velocity_after": (("map", "angle"), tuned.velocity_after, units),
        "theory_velocity": ("theory_angle", np.asarray(predicted), units),
    }
    data = xr.Dataset(
        velocities,
        {"angle": tuned.coordinates[0], "theory_angle": angles},
        tuning_summary(tuned) | {"target_gap": float(targets[0].gap)},
    )
    settings = {"size": size, "noise": noise, "maps": maps, "train": train, "steps": steps}
    return tuned, with_provenance(data, seed=seed, **settings)
