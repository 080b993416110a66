"""How fast memories drift in an imperfect ring, line or set of maps, beside theory."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import PRNGKeyArray

from jaxnet.analysis.manifolds.crosstalk import crosstalk
from jaxnet.analysis.manifolds.drift import drift, resting_points
from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.analysis.manifolds.measured import measure_drift
from jaxnet.analysis.manifolds.slow_manifold import slow_manifold
from jaxnet.core.checks import as_count, as_floats, as_number, check_choice
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.networks.coordinates import order_parameter
from jaxnet.networks.integrator import integrator
from jaxnet.networks.rate import RateNetwork
from jaxnet.networks.ring_variants import multi_ring, single_map
from jaxnet.networks.rings import ring
from jaxnet.numerics.rotation import even_angles
from jaxnet.simulation.simulate import simulate
from jaxnet.sweeps.sweep import Location, Sweep
from jaxnet.theory._drift import crosstalk_drift, frozen_noise_drift, frozen_noise_wells
from jaxnet.weights.matrices import LowRank

# Each network's sizes, samples and perturbation, unless they are given.
DEFAULTS = {"ring": ((64, 128, 256), 20, 2.0), "line": ((40,), 1, -0.01), "maps": ((1024,), 8, 2)}

_TRIALS, _SHOWN_NEURONS = 32, 64
_DIMS = {
    **dict.fromkeys(("coordinate", "measured", "predicted", "error"), ("trial",)),
    **dict.fromkeys(("curve_coordinate", "curve"), ("node",)),
    "time": ("step",),
    "path": ("trial", "step"),
    "activity": ("step", "neuron"),
    "preferred": ("neuron",),
    "stable": ("point",),
}


def drift_study(
    network: Literal["ring", "line", "maps"] = "ring",
    sizes: Sequence[int] | None = None,
    perturbation: float | None = None,
    samples: int | None = None,
    *,
    seed: int = 0,
    out: Location | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Perturb a continuous attractor, predict its drift, and simulate 32 trials to check.

    Args:
        network: `"ring"`, `"line"` for the eye-position integrator, or `"maps"`.
        sizes: Numbers of neurons.
        perturbation: For a ring, sigma, where each weight is off by `sigma / N` times a normal
            number; 2 by default. For a line, the mistuning, -0.01. For maps, their number, 2.
        samples: Networks drawn at each size.
        seed: The source of those draws.
        out: A folder that keeps the results, and from which a later call resumes, as in `sweep`.
        progress: Whether to draw a bar on stderr.

    Returns:
        By size and sample: each trial's `measured` and `predicted` speed at `coordinate`, the
        predicted `curve` of speed, and its `stable` points. By size: the rms speeds `theory_speed`,
        `predicted_speed` and `measured_speed`, with `speed_error`, and the mean numbers of stable
        points, `theory_points` and `predicted_points`. The first sample is followed to its end:
        `path` over `time`, and the share of trials that `ended_as_predicted`, to within 0.1.

    >>> data = jn.drift_study(sizes=[64], samples=1, progress=False)
    >>> round(float(data["measured_speed"][0] / data["predicted_speed"][0]), 1)
    1.0
    """
    check_choice("network", network, DEFAULTS)
    usual_sizes, usual_samples, usual_perturbation = DEFAULTS[network]
    given = np.atleast_1d(usual_sizes if sizes is None else sizes).tolist()
    sizes = [as_count("sizes", size, minimum=32) for size in given]
    samples = usual_samples if samples is None else samples
    perturbation = usual_perturbation if perturbation is None else perturbation
    perturbation = _checked_perturbation(network, perturbation, max(sizes, default=0))
    settings = {"network": network, "perturbation": perturbation}
    study = Sweep(_one_network, out=out, seed=seed, settings=settings, progress=progress)
    grid = {"size": sizes, "sample": range(as_count("samples", samples))}
    data = _summarised(study.run(grid, dims=_DIMS, label="Networks"), network, perturbation)
    study.save("drift", data)
    return data


def _checked_perturbation(network: str, value: Any, size: int) -> float:
    if network == "maps":
        return as_count("maps", value, minimum=2)
    if network == "ring":
        remedy = "Frozen noise is a dense matrix, so use fewer neurons."
        require_memory(24 * size**2, f"Perturbing a ring of {size:,} neurons", remedy)
        return as_number("sigma", value)
    if not 0 < abs(as_floats("mistuning", value)) <= 0.05:
        raise InputError(f"`mistuning` must be within +-0.05 and not zero, but is {value:g}.")
    return float(value)


class _Case(NamedTuple):
    manifold: Manifold  # of the intact network
    net: RateNetwork
    change: Any  # the increment to the weights, as first-order theory takes it
    starts: np.ndarray
    preferred: np.ndarray


def _case(key: PRNGKeyArray, size: int, network: str, perturbation: Any) -> _Case:
    if network == "line":
        intact = integrator(size)
        change = LowRank(perturbation * intact.encoder[:, None], intact.decoder[:, None])
        # Only the neurons that rise with eye position are drawn.
        encoder = np.asarray(intact.encoder)
        thresholds = np.where(encoder > 0, -np.asarray(intact.bias) / encoder, np.nan)
        starts = np.linspace(-1, 1, _TRIALS)
        return _Case(
            slow_manifold(intact), integrator(size, perturbation), change, starts, thresholds
        )
    if network == "ring":
        intact = ring(size)
        # NumPy draws a new shape without compiling anything.
        random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        change = perturbation / size * random.standard_normal((size, size))
        net = intact.perturbed(weights=change)
    else:
        net = multi_ring(key, size, perturbation)
        intact, change = single_map(net, 0), crosstalk(net, 0)
    preferred = np.angle(np.exp(1j * np.asarray(intact.positions)))
    return _Case(slow_manifold(intact), net, change, even_angles(_TRIALS), preferred)


def _one_network(
    key: PRNGKeyArray, size: int, sample: int, network: str, perturbation: Any
) -> dict[str, Any]:
    case = _case(key, size, network, perturbation)
    manifold, net, change, starts, _ = case
    timed = measure_drift(manifold, starts, net=net)
    results = {
        "coordinate": timed.coordinates,
        "measured": timed.measured,
        "predicted": np.asarray(drift(manifold, timed.coordinates, change)),
        "error": timed.error,
        "floor": timed.floor,
        "curve_coordinate": manifold.coordinates,
        "curve": drift(manifold, manifold.coordinates, change),
        "stable": np.asarray(resting_points(manifold, change).stable),
    }
    if network == "maps":
        final = simulate(net, manifold.at(starts), 100).final
        order = np.asarray(order_parameter(final, net.positions))
        results["retrieved"] = np.mean((order[:, 0] > 0.7) & (order[:, 1:].max(axis=1) < 0.4))
    # Waiting for trials to end takes a hundred times as long as timing them, so one network does.
    if sample == 0:
        results |= _followed(case, np.abs(results["predicted"]).mean(), results["stable"])
    return results


def _followed(case: _Case, speed: float, stable: np.ndarray) -> dict[str, Any]:
    manifold, net, _, starts, preferred = case
    relaxation = 1 / float(manifold.gap)
    duration = np.clip(5 / speed, 100 * relaxation, 5000 * relaxation)
    times = np.r_[0, np.geomspace(relaxation, duration, 100)]
    states = simulate(net, manifold.at(starts), duration, times=times).states
    path = np.asarray(manifold.decode(states))
    misses = np.abs(manifold.separation(path[:, -1:], stable)).min(axis=1, initial=np.inf)
    had_time = duration * speed > 2
    places = np.linspace(0, net.size - 1, min(net.size, _SHOWN_NEURONS)).astype(int)
    shown = np.argsort(preferred)[places]
    farthest = np.abs(manifold.separation(path[:, -1], path[:, 0])).argmax()
    return {
        "time": times,
        "path": path,
        "ended_as_predicted": np.mean(misses < 0.1) if had_time else np.nan,
        "activity": np.asarray(states)[farthest][:, shown],
        "preferred": preferred[shown],
    }


def _summarised(data: xr.Dataset, network: str, perturbation: float) -> xr.Dataset:
    sizes, points = data["size"].values, np.nan
    if network == "ring":
        theory, points = frozen_noise_drift(sizes, perturbation), frozen_noise_wells()
    elif network == "maps":
        theory = crosstalk_drift(sizes, perturbation)
    else:
        positions = np.sqrt((data["coordinate"] ** 2).mean(["sample", "trial"]).values)
        theory = abs(perturbation) / float(integrator().tau) * positions
    squares = (data["measured"] ** 2).mean("trial")
    measured, count = squares.mean("sample") ** 0.5, squares.count("sample")
    scatter = ((squares - measured**2) ** 2).sum("sample") / (count * (count - 1)).where(count > 1)
    counted = data["stable"].count("point").where(data["failure"] == "")
    return data.assign(
        theory_speed=("size", theory),
        predicted_speed=(data["predicted"] ** 2).mean(["sample", "trial"]) ** 0.5,
        measured_speed=measured,
        speed_error=scatter**0.5 / (2 * measured),
        theory_points=("size", np.full(len(sizes), points)),
        predicted_points=counted.mean("sample"),
        ended_as_predicted=data["ended_as_predicted"].isel(sample=0, drop=True),
    )
