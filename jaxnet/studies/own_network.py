"""The studies behind `jaxnet drift FILE` and `jaxnet tune FILE`, on a user's own network."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxnet.analysis.manifolds.drift import drift
from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.analysis.manifolds.measured import measure_drift
from jaxnet.analysis.manifolds.slow_manifold import slow_manifold
from jaxnet.core.errors import InputError
from jaxnet.networks.base import Network, as_network
from jaxnet.tuning.targets import spread
from jaxnet.tuning.tune_drift import Tuning, tune_drift


def manifold_of(net: Network, starts: Any = None) -> Manifold:
    """Its curve or torus. A ring that two outputs read is measured by their angle."""
    manifold = slow_manifold(net, starts)
    network = as_network(net)
    if network.coordinates() is not None:
        return manifold
    outputs = jax.vmap(network.output)(manifold.states)
    if not isinstance(outputs, jax.Array) or outputs.shape[1] != 1 + manifold.closed:
        return manifold

    def read(state: Any) -> Any:
        output = network.output(state)
        return jnp.arctan2(output[1], output[0]) if manifold.closed else output

    with contextlib.suppress(InputError):  # they may not follow the manifold
        return slow_manifold(net, jax.tree.map(lambda part: part[::8], manifold.states), read)
    return manifold


def drift_of(manifold: Manifold) -> xr.Dataset:
    """The manifold, the flow along it, and the drift that simulated trials show."""
    along = ("node", "axis")[: manifold.axes]
    rows = np.asarray(manifold._chart.field.pack(manifold.states))
    coordinates = np.asarray(manifold.coordinates)
    settle = 5 / float(manifold.gap)
    # Clear of any ends, and briefly, so that no trial reaches one.
    inner = spread(manifold, 48, 0.5)[slice(None) if manifold.closed else slice(8, -8)]
    duration = min(settle, 0.05 * np.ptp(coordinates) / max(float(manifold.speed), 1e-30))
    timed = measure_drift(manifold, inner, settle=0, duration=duration)
    trials = ("trial", "axis")[: manifold.axes]
    data = {
        "curve_coordinate": (along, coordinates),
        "flow": (along, np.asarray(manifold.flow)),
        "states": (("node", "variable"), rows),
        "theory_holds": ("node", np.asarray(manifold.theory_holds(coordinates))),
        "coordinate": (trials, timed.coordinates),
        "measured": (trials, timed.measured),
        "predicted": (trials, timed.predicted),
    }
    for name, points in ("stable", manifold.stable), ("unstable", manifold.unstable):
        data |= {} if points is None else {name: (f"{name}_point", np.asarray(points))}
    measures = {
        "gap": manifold.gap,
        "slowness": manifold.slowness,
        "invariance": manifold.invariance,
    }
    numbers = {name: float(value) for name, value in measures.items() if value is not None}
    return xr.Dataset(data, attrs={"shape": shape_of(manifold), **numbers})


def shape_of(manifold: Manifold) -> str:
    shape = [["line", "ring"], ["surface", "torus"]][manifold.axes - 1][manifold.closed]
    return f"part of a {shape}" if manifold.is_cut_short else shape


def tune_own_network(
    net: Network, starts: Any, *, train: str, steps: int, seed: int
) -> tuple[Tuning, xr.Dataset]:
    """Make `net` hold its own manifold still."""
    manifold = manifold_of(net, starts)
    tuned = tune_drift(net, manifold, train, steps=steps, key=jax.random.key(seed))
    dims, predicted = ("trial", "axis")[: manifold.axes], drift(manifold, tuned.coordinates)
    arrays = tuned.coordinates, tuned.velocity_before, tuned.velocity_after
    names = "coordinate", "velocity_before", "velocity_after"
    theory = {"theory_drift": float(np.linalg.norm(predicted)) / len(predicted) ** 0.5}
    variables = {name: (dims, array) for name, array in zip(names, arrays, strict=True)}
    return tuned, xr.Dataset(variables, attrs=tuning_summary(tuned) | theory)


def tuning_summary(tuned: Tuning) -> dict[str, Any]:
    names = ("before", "after", "reduction", "position_error", "amplitude", "eigenvalue", "method")
    return {name: getattr(tuned, name) for name in names}
