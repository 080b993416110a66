"""`tune_drift`: make an imperfect network hold its memory, and check that it does."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import PRNGKeyArray

from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.analysis.manifolds.slow_manifold import slow_manifold
from jaxnet.core.checks import as_count, check_choice, is_concrete
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.results import Result
from jaxnet.networks.base import Network, as_network, weights_of
from jaxnet.networks.driven import driven, undriven
from jaxnet.tuning.cell_gains import rate_network_in
from jaxnet.tuning.constraints import Constraint, as_constraints
from jaxnet.tuning.retention import Retention, judge
from jaxnet.tuning.search import Search
from jaxnet.tuning.targets import as_manifolds

_HELD_OUT = 0.7071  # an offset at which the search neither trains nor compares


class Tuning(Result):
    """What `tune_drift` returns. Everything is measured by simulation from held-out positions.

    Attributes:
        model: The tuned network.
        before: The rms drift of the given network, in coordinates per unit time.
        after: That of the tuned network; NaN if the tuning failed.
        reduction: `before / after`.
        position_error: The rms distance from the starting coordinate after 200 tau.
        amplitude: The mean size of the bump after 200 tau, relative to the target's.
        eigenvalue: The largest real part among the modes that lead off the manifold.
        method: `"regression"`, `"simulation"`, or `"none"` if there was no drift to remove.
        ok: Whether the tuned network holds every target, and drifts less than it did.
        message: Why not, or an empty string.
        coordinates: (K,), the held-out positions; (L, K) for a list of L targets.
        velocity_before: The drift at each of them, before tuning.
        velocity_after: And after.
    """

    model: Any
    before: float
    after: float
    reduction: float
    position_error: float
    amplitude: float
    eigenvalue: float
    method: str = eqx.field(static=True)
    ok: bool = eqx.field(static=True)
    message: str = eqx.field(static=True)
    coordinates: np.ndarray
    velocity_before: np.ndarray
    velocity_after: np.ndarray


def tune_drift(
    net: Network,
    target: Manifold | Sequence[Manifold] | None = None,
    train: str | Callable[[Any], Any] = "weights",
    *,
    constraints: Constraint | Sequence[Constraint] = (),
    steps: int = 600,
    key: PRNGKeyArray | None = None,
    throw: bool = True,
    progress: bool = True,
) -> Tuning:
    """Make `net` hold every state of `target` still, and measure how well it then does.

    Weights are found by ridge regression, with the ridge chosen by simulation. If that gains
    little, and for all other parameters, `fit` lowers `ManifoldLoss` through the simulation.
    A result that loses the bump, collapses onto a few positions or is unstable is a failure.

    Args:
        net: Any network. `"weights"` needs a field `weights`, and `"cells"` a `RateNetwork`, in
            it or in the network that it wraps.
        target: A manifold from `slow_manifold`, usually the intact network's, or a list with one
            for each map. By default, the network's own.
        train: `"weights"`; `"cells"`, for a gain and a bias for each neuron and one velocity along
            a ring; or a function that picks parameters, as `trainable` does for `fit`.
        constraints: For the weights, such as `Dale` and `Mask`. Sparse weights always keep their
            wiring; other weights may gain synapses and change sign unless constrained.
        steps: How many gradient steps to take through the simulation.
        key: For the positions that those steps start from.
        throw: If false, a failure is marked in `ok` and `message` instead of raising an error.
        progress: Whether to draw a bar on stderr.

    >>> ring = jn.ring(64)
    >>> noisy = ring.perturbed(weights=jax.random.normal(jax.random.key(0), (64, 64)) / 64)
    >>> jn.tune_drift(noisy, jn.slow_manifold(ring), progress=False).reduction > 1000
    True
    """
    constraints, steps = as_constraints(constraints), as_count("steps", steps)
    _check_request(net, train, constraints)
    manifolds = as_manifolds(slow_manifold(net) if target is None else target)
    own = as_network(net).initial_state()
    if own is not None and (size := manifolds[0]._chart.field.size) != ravel_pytree(own)[0].size:
        raise InputError(f"`target` has {size} neurons, but `net` has {ravel_pytree(own)[0].size}.")

    net = driven(net, undriven(manifolds[0].net)[1])  # as the target was

    before = judge(net, manifolds, _HELD_OUT)
    if not constraints and before.is_still():
        method, after, fault = "none", before, ""
    else:
        search = Search(net, manifolds, constraints, steps, key, progress, before.drift)
        method, model = search.best(train)
        after = judge(model, manifolds, _HELD_OUT)
        fault = after.fault() or _no_gain(before, after)
    message = fault and f"Tuning failed: {fault}. {_remedy(train, constraints)}"
    if message and throw:
        raise SolveError(f"{message} `throw=False` returns the network all the same.")

    shape = before.coordinates.shape[0 if isinstance(target, list | tuple) else 1 :]
    drift = np.nan if fault else after.drift
    return Tuning(
        model=undriven(after.net)[0],
        before=before.drift,
        after=drift,
        reduction=1.0 if after is before else float(np.divide(before.drift, drift)),
        position_error=after.position_error,
        amplitude=float(after.amplitude.mean()),
        eigenvalue=after.eigenvalue,
        method=method,
        ok=not fault,
        message=message,
        coordinates=before.coordinates.reshape(shape),
        velocity_before=before.velocity.reshape(shape),
        velocity_after=after.velocity.reshape(shape),
    )


def _check_request(net: Any, train: Any, constraints: tuple[Constraint, ...]) -> None:
    if not is_concrete(as_network(net)):
        raise InputError("`tune_drift` makes choices as it goes: call it outside `jit` and `vmap`.")
    if callable(train):
        return
    check_choice("train", train, ("weights", "cells"))
    weights, needed = weights_of(net), {"weights": "a field `weights`", "cells": "a `RateNetwork`"}
    if (weights if train == "weights" else rate_network_in(net)) is None:
        raise InputError(
            f"`train={train!r}` needs {needed[train]}, and {type(net).__name__} has none. "
            "Pick the parameters, as in `train=lambda model: model.coupling`."
        )
    if constraints and train == "cells":
        raise InputError('`constraints` are for the weights, which `train="cells"` does not train.')
    for constraint in constraints:
        if not constraint.fits(weights.shape):
            raise InputError(f"{constraint} does not fit a network of {weights.shape[0]} neurons.")


def _no_gain(before: Retention, after: Retention) -> str:
    if after.drift < before.drift or before.fault() or after.is_still():
        return ""
    return f"the drift went from {before.drift:.2g} to {after.drift:.2g}"


def _remedy(train: Any, constraints: tuple[Constraint, ...]) -> str:
    options = ["more `steps`", "a smaller target"]
    options += ["fewer `constraints`"] * bool(constraints)
    options += ["training all the weights"] * (train != "weights")
    return f"Try {', '.join(options[:-1])} or {options[-1]}."
