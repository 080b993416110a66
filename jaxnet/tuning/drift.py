"""`tune_drift`: make an imperfect network hold its memory, and check that it does."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxnet.analysis.manifolds import Manifold
from jaxnet.analysis.slow_manifold import slow_manifold
from jaxnet.checks import as_count, check_choice, is_concrete
from jaxnet.errors import InputError, SolveError
from jaxnet.networks.rate import RateNetwork
from jaxnet.progress import progress_bar
from jaxnet.results import Result
from jaxnet.tuning import regression
from jaxnet.tuning.cells import Cells
from jaxnet.tuning.constraints import Constraint, as_constraints, is_symmetric
from jaxnet.tuning.fitting import fit
from jaxnet.tuning.holding import Holding, in_float64, judge
from jaxnet.tuning.losses import ManifoldLoss
from jaxnet.tuning.parameters import annealed_adam
from jaxnet.tuning.targets import as_manifolds, settling_time, spread, time_constant
from jaxnet.weights.matrices import Dense
from jaxnet.weights.sparse import Sparse

# Candidates are compared at one set of positions, and the winner is reported at another.
_CHOOSING, _HELD_OUT = 0.3183, 0.7071
_ENOUGH = 100  # a reduction by regression that gradient descent is unlikely to better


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
    net: Any,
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
        net: A `RateNetwork`; or your own module, if `train` is a function.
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
    if (
        isinstance(net, RateNetwork)
        and (size := getattr(manifolds[0].net, "size", net.size)) != net.size
    ):
        raise InputError(f"`target` has {size} neurons, but `net` has {net.size}.")
    job = _Job(net, manifolds, constraints, steps, key, progress)

    before = judge(net, manifolds, _HELD_OUT)
    if not constraints and _is_still(before):
        method, after, fault = "none", before, ""
    else:
        method, model = job.best(train, before.drift)
        after = judge(model, manifolds, _HELD_OUT)
        fault = after.fault() or _no_gain(before, after)
    message = fault and f"Tuning failed: {fault}. {_remedy(train, constraints)}"
    if message and throw:
        raise SolveError(f"{message} `throw=False` returns the network all the same.")

    shape = before.coordinates.shape[0 if isinstance(target, list | tuple) else 1 :]
    drift = np.nan if fault else after.drift
    return Tuning(
        model=after.net,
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


class _Job(NamedTuple):
    net: Any
    manifolds: list[Manifold]
    constraints: tuple[Constraint, ...]
    steps: int
    key: PRNGKeyArray | None
    progress: bool

    def best(self, train: Any, drift: float) -> tuple[str, Any]:
        """The method that worked best, and its network. `drift` is that before tuning."""
        if callable(train):
            return "simulation", self.fitted(self.net, self.stillness_loss(), train, None)
        if train == "cells":
            return "simulation", self.trained_cells()
        # Symmetry ties the neurons' regressions together.
        solved = None if is_symmetric(self.constraints) else self.regressed()
        if solved is None:
            return "simulation", self.trained_weights()
        if solved.drift > drift / _ENOUGH and isinstance(solved.net.weights, Dense | Sparse):
            trained = judge(self.trained_weights(), self.manifolds, _CHOOSING)
            if trained.drift < solved.drift and not trained.fault():
                return "simulation", trained.net
        return "regression", solved.net

    def regressed(self) -> Holding | None:
        """The stillest of the ridge solutions that hold the target, if any does."""
        trials, count = [], len(regression.RIDGES)
        with progress_bar("Solving", count, show=self.progress) as advance:
            for weights in regression.solutions(self.net.weights, self.posed(), self.constraints):
                net = eqx.tree_at(lambda net: net.weights, self.net, weights)
                trial = judge(net, self.manifolds, _CHOOSING)
                if trials and trial.lost.sum() > trials[-1].lost.sum():
                    advance(count - len(trials))
                    break  # smaller ridges would only overfit further
                trials.append(trial)
                advance(1)
        trials.sort(key=lambda trial: np.inf if trial.lost.any() else trial.drift)
        return next((trial for trial in trials if not trial.fault()), None)

    def posed(self) -> regression.Regression:
        parts = []
        with jax.enable_x64(True):
            net = in_float64(self.net)
            for manifold in in_float64(self.manifolds):
                states = manifold.at(spread(manifold, 64 if manifold.axes == 1 else 377))
                alike = isinstance(manifold.net, RateNetwork) and manifold.net.form == net.form
                parts.append(regression.pose(net, manifold.net if alike else net, states))
        return regression.Regression(*map(np.concatenate, zip(*parts, strict=True)))

    def trained_weights(self) -> RateNetwork:
        weights, (drive, rates) = self.net.weights, self.scales()
        if not isinstance(weights, Sparse):
            weights = Dense(weights.as_matrix())
        synapses = jax.tree.leaves(weights)[0].size / self.net.size
        net = eqx.tree_at(lambda net: net.weights, self.net, weights)
        loss = ManifoldLoss(self.manifolds, trials=max(16, 32 // len(self.manifolds)))
        # A step of every synapse together moves a neuron's drive by this share of its range.
        rate = 0.1 * drive / (synapses * rates)
        return self.fitted(net, loss, lambda net: net.weights, rate)

    def trained_cells(self) -> RateNetwork:
        intact = getattr(self.manifolds[0].net, "weights", self.net.weights)
        slopes = self.net.weights.slopes() or (len(self.manifolds) == 1 and intact.slopes()) or ()
        holding = self.stillness_loss()

        def loss(numbers: tuple[Array, ...], key: PRNGKeyArray) -> Array:
            return holding(eqx.tree_at(Cells.trained, cells, numbers).network(), key)

        cells, rates = Cells(self.net, slopes), (0.004, 0.005 * self.scales()[0], 2e-4)
        numbers = self.fitted(cells.trained(), loss, None, rates)
        return eqx.tree_at(Cells.trained, cells, numbers).network()

    def fitted(self, model: Any, loss: Any, trainable: Any, rates: Any) -> Any:
        optimizer = None if rates is None else annealed_adam(rates, self.steps)
        settings = self.steps, optimizer, self.constraints, self.key
        with warnings.catch_warnings():
            # A run that stops early is judged like any other.
            warnings.filterwarnings("ignore", "`fit` stopped")
            return fit(model, loss, trainable, *settings, progress=self.progress).model

    def scales(self) -> tuple[float, float]:
        """How much a neuron's drive varies over the target, and the mean size of a rate."""
        states, net = self.manifolds[0].states, self.net
        rates = states if net.form == "rate" else net.firing_rates(states)
        drive = np.asarray(net.weights.apply(rates))
        return float(np.sqrt(drive.var(axis=0).mean())), float(np.abs(rates).mean())

    def stillness_loss(self) -> ManifoldLoss:
        """For parameters too few to restore the target's shape."""
        duration = 2 * settling_time(self.manifolds)
        return ManifoldLoss(self.manifolds, duration=duration, stillness=100)


def _check_request(net: Any, train: Any, constraints: tuple[Constraint, ...]) -> None:
    if not is_concrete(net):
        raise InputError("`tune_drift` makes choices as it goes: call it outside `jit` and `vmap`.")
    if callable(train):
        return
    check_choice("train", train, ("weights", "cells"))
    if not isinstance(net, RateNetwork):
        raise InputError(
            f"`train={train!r}` needs a `RateNetwork`, not {type(net).__name__}. For your own "
            "module, pick the parameters, as in `train=lambda model: model.weights`."
        )
    if constraints and train == "cells":
        raise InputError('`constraints` are for the weights, which `train="cells"` does not train.')
    for constraint in constraints:
        if not constraint.fits(net.weights.shape):
            raise InputError(f"{constraint} does not fit a network of {net.size} neurons.")


def _is_still(trial: Holding) -> bool:
    """Whether the drift is no more than the rounding of the weights would cause."""
    rounding = max(float(jnp.finfo(jnp.result_type(float)).eps), 1e-10)
    return trial.drift * time_constant(trial.net) < rounding * trial.chance and not trial.fault()


def _no_gain(before: Holding, after: Holding) -> str:
    if after.drift < before.drift or before.fault() or _is_still(after):
        return ""
    return f"the drift went from {before.drift:.2g} to {after.drift:.2g}"


def _remedy(train: Any, constraints: tuple[Constraint, ...]) -> str:
    options = ["more `steps`", "a smaller target"]
    options += ["fewer `constraints`"] * bool(constraints)
    options += ["training all the weights"] * (train != "weights")
    return f"Try {', '.join(options[:-1])} or {options[-1]}."
