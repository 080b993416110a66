"""The search behind `tune_drift`: make candidate networks, and keep the stillest that holds."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.core.errors import InputError
from jaxnet.core.precision import in_float64
from jaxnet.core.progress import progress_bar
from jaxnet.networks.base import as_network, matrix_in, weights_of
from jaxnet.networks.driven import undriven
from jaxnet.tuning import regression
from jaxnet.tuning.cell_gains import Cells
from jaxnet.tuning.constraints import Constraint, is_symmetric
from jaxnet.tuning.fitting import Loss, fit
from jaxnet.tuning.losses import ManifoldLoss
from jaxnet.tuning.parameters import annealed_adam, default_rates
from jaxnet.tuning.retention import Retention, judge
from jaxnet.tuning.targets import rows_at, settling_time, spread
from jaxnet.weights.base import AbstractWeights, Dense, Sparse, is_weights

_OFFSET = 0.3183  # of the positions at which candidates are compared
_ENOUGH = 100  # a reduction by regression that gradient descent is unlikely to better
_SLOWDOWNS = (1, 0.1, 0.01)  # of the learning rate, since too fast a descent collapses the ring


class Search(NamedTuple):
    net: Any
    manifolds: list[Manifold]
    constraints: tuple[Constraint, ...]
    steps: int
    key: PRNGKeyArray | None
    progress: bool
    drift: float  # before tuning

    def best(self, train: Any) -> tuple[str, Any]:
        """The method that worked best, and its network."""
        if callable(train):
            # The scale of a user's parameters is unknown, so every rate is tried.
            return "simulation", _stillest(map(self._judged, self._trained_choice(train))).net
        if train == "cells":
            return "simulation", self._first_to_hold(self._trained_cells()).net
        # Symmetry ties the neurons' regressions together.
        if is_symmetric(self.constraints) or (problem := self._posed()) is None:
            return "simulation", self._first_to_hold(self._trained_weights()).net
        solved = best = _stillest(self._regressed(problem))
        is_explicit = isinstance(matrix_in(solved.net), Dense | Sparse)
        if solved.fault() or (solved.drift > self.drift / _ENOUGH and is_explicit):
            best = _stillest([solved, self._first_to_hold(self._trained_weights())])
        return "regression" if best is solved else "simulation", best.net

    def _judged(self, net: Any) -> Retention:
        return judge(net, self.manifolds, _OFFSET)

    def _first_to_hold(self, nets: Iterable[Any]) -> Retention:
        trials = []
        for net in nets:
            trials.append(self._judged(net))
            if not (trials[-1].fault() or trials[-1].drift >= self.drift):
                break
        return _stillest(trials)

    def _regressed(self, problem: regression.Regression) -> list[Retention]:
        """The solutions for ever smaller ridges, until one is perfect or they start to overfit."""
        trials, count = [], len(regression.RIDGES)
        with progress_bar("Solving", count, show=self.progress) as advance:
            for weights in regression.solutions(matrix_in(self.net), problem, self.constraints):
                trials.append(self._judged(self._with_weights(weights)))
                advance(1)
                if trials[-1].lost.sum() > trials[0].lost.sum() or trials[-1].is_still():
                    break
            advance(count - len(trials))
        return trials

    def _posed(self) -> regression.Regression | None:
        parts = []
        with jax.enable_x64(True):
            net = in_float64(self.net)
            for manifold in in_float64(self.manifolds):
                # A trained ring has fine wells, and a sample to match.
                count = len(manifold.coordinates) // 2 if manifold.closed else 64
                rows = rows_at(manifold, spread(manifold, count if manifold.axes == 1 else 377))
                field = manifold._chart.field
                if (part := regression.pose(net, field.net, field, rows)) is None:
                    return None
                parts.append(part)
        return regression.Regression(*map(np.concatenate, zip(*parts, strict=True)))

    def _trained_weights(self) -> Iterator[Any]:
        weights, (drive, rate) = matrix_in(self.net), self._scales()
        if not isinstance(weights, Sparse):
            weights = Dense(weights.as_matrix())
        synapses = jax.tree.leaves(weights)[0].size / weights.shape[0]
        loss = ManifoldLoss(self.manifolds, trials=max(16, 32 // len(self.manifolds)))
        # A step of all its synapses together moves a neuron's drive by a tenth of its range.
        step = 0.1 * drive / (synapses * rate)
        return self._fitted(self._with_weights(weights), loss, weights_of, lambda _: [step])

    def _trained_cells(self) -> Iterator[Any]:
        weights, intact = weights_of(self.net), weights_of(self.manifolds[0].net)
        may_grow = len(self.manifolds) == 1 and not isinstance(weights, Sparse)
        slopes = weights.slopes() or (intact.slopes() if may_grow and is_weights(intact) else ())
        cells, holding = Cells(self.net, slopes), self._stillness_loss()

        def loss(cells: Cells, key: PRNGKeyArray) -> Array:
            return holding(cells.network(), key)

        rates = 0.004, 0.005 * self._scales()[0], 2e-4
        return map(Cells.network, self._fitted(cells, loss, Cells.trained, lambda _: rates))

    def _trained_choice(self, trainable: Callable[[Any], Any]) -> Iterator[Any]:
        def picked(net: Any) -> Any:
            return trainable(undriven(net)[0])

        return self._fitted(self.net, self._stillness_loss(), picked, default_rates)

    def _fitted(self, model: Any, loss: Loss, trainable: Any, rates: Any) -> Iterator[Any]:
        """The model trained at each of `_SLOWDOWNS` in turn, for as long as it is asked for."""
        for slowdown in _SLOWDOWNS:
            optimizer = annealed_adam(rates, self.steps, slowdown)
            settings = self.steps, optimizer, self.constraints, self.key
            with warnings.catch_warnings():
                # A run that stops early is judged like any other.
                warnings.filterwarnings("ignore", "`fit` stopped")
                fitted = fit(model, loss, trainable, *settings, progress=self.progress)
            yield fitted.model

    def _with_weights(self, weights: AbstractWeights) -> Any:
        new = weights if is_weights(weights_of(self.net)) else weights.as_matrix()
        return eqx.tree_at(weights_of, self.net, new)

    def _scales(self) -> tuple[float, float]:
        """How much a neuron's drive varies over the target, and the mean size of a rate."""
        net, states = as_network(self.net), self.manifolds[0].states
        try:
            rates = jax.vmap(net.firing_rates)(states)
        except InputError:  # it doesn't say what they are
            rates = jax.vmap(net.activity)(states)
        drive = np.asarray(matrix_in(self.net).apply(rates))
        return float(np.sqrt(drive.var(axis=0).mean())), float(np.abs(rates).mean())

    def _stillness_loss(self) -> ManifoldLoss:
        """For parameters too few to restore the target's shape."""
        duration = 2 * settling_time(self.manifolds)
        return ManifoldLoss(self.manifolds, duration=duration, stillness=100)


def _stillest(trials: Iterable[Retention]) -> Retention:
    """The trial with the least drift among those that hold; if none does, the nearest to it."""
    ranked = sorted(trials, key=lambda trial: (trial.lost.sum(), trial.drift))
    return next((trial for trial in ranked if not trial.fault()), ranked[0])
