"""From many guesses to the distinct fixed points that they lead to. Call it with float64 on."""

from typing import Any

import equinox as eqx
import numpy as np

from jaxnet.analysis.field import FlatField, run_on
from jaxnet.analysis.growth import Growth, growth_at
from jaxnet.analysis.linearisation import rounding_of
from jaxnet.core.chunks import in_chunks
from jaxnet.core.hardware import on_cpu
from jaxnet.core.precision import epsilon
from jaxnet.networks.base import as_network
from jaxnet.numerics.newton import DAMPED, DOGLEG, EXACT_SIZE, PLAIN, SHIFTED, Roots, newton
from jaxnet.numerics.stability import MARGINAL

# Shifted steps may have to creep all the way along a slow manifold.
_SHIFTED_ITERATIONS, _EXACT_ITERATIONS = 250, 50
# Far enough out, rounding swallows any velocity, and a runaway looks like rest.
_HORIZON = 1e-3  # over the precision, in units of a guess's extent


class RootSearch:
    """The points found so far, in a network whose numbers are known to `precision`."""

    def __init__(self, field: FlatField, guesses: np.ndarray, precision: float) -> None:
        self._field, self._guesses, self._precision = field, guesses, precision
        self._rounding = rounding_of(as_network(field.net), field.size, precision)
        # Without a share of the guess's size, a search would chase the origin down to underflow.
        self._least = 0.01 * np.sqrt(np.mean(guesses**2, axis=1, keepdims=True))
        # Later stages have few rows, and a CPU would pay for padding them to the whole batch.
        self._like = guesses[:16] if on_cpu() and field.size > EXACT_SIZE else guesses
        self.states, self._radii = np.zeros((2, 0, field.size))
        self.residual, self.growth, self.verdict = np.zeros(0), np.zeros(0), np.zeros(0, int)

    def run(self) -> np.ndarray:
        """(guesses, methods): the point that each method reached, or -1. Their saddles differ."""
        reached, is_small = np.full((len(self._guesses), 4), -1), self._field.size <= EXACT_SIZE
        shifted = self._shifted()
        reached[:, SHIFTED] = self._add(shifted, self._least)
        is_open = is_small | ~self._is_marginal(reached[:, SHIFTED])
        for method in PLAIN, DAMPED, DOGLEG:
            if not is_open.any():
                break
            least = self._least[is_open]
            found = self._newton(self._guesses[is_open], least, method, self._precision)
            found.converged[found.scale * epsilon() > _HORIZON * found.extent] = False
            reached[is_open, method] = self._add(found, least)
            is_open &= (
                is_small | (reached[:, PLAIN] != reached[:, SHIFTED]) | (reached[:, PLAIN] < 0)
            )
        # On a continuum each method stops somewhere else, and one point for a guess is enough.
        is_marginal = self._is_marginal(reached)
        return np.where(is_marginal & (is_marginal.cumsum(axis=1) > 1), -1, reached)

    def _is_marginal(self, points: np.ndarray) -> np.ndarray:
        return np.isin(points, np.flatnonzero(self.verdict == MARGINAL))

    def _shifted(self) -> Roots:
        """Where Newton's method gets stuck, the network's own dynamics carry the guess on."""
        found = self._newton(self._guesses, self._least, SHIFTED, self._precision)
        wandering, horizon = self._guesses.copy(), _HORIZON * found.extent
        for steps in (30, 300, 3000):
            if not (stuck := np.flatnonzero(~found.converged)).size:
                break
            wandering[stuck] = in_chunks(
                run_on, self._field, wandering[stuck], like=self._like, steps=np.array(steps)
            )
            lengths = np.linalg.norm(wandering[stuck], axis=1)
            is_near = lengths * self._precision < horizon[stuck]
            precision = self._precision * is_near[:, None]
            again = self._newton(wandering[stuck], self._least[stuck], SHIFTED, precision)
            for whole, part in zip(found, again, strict=True):
                whole[stuck] = part
            found.converged[stuck] &= found.scale[stuck] * epsilon() < horizon[stuck]
        return found

    def _add(self, found: Roots, least: np.ndarray) -> np.ndarray:
        """Keep the points that are new, and return the index of each result's point, or -1."""
        known = len(self.states)
        rough = self._leaders(found, found.converged)
        is_leader = rough == known + np.arange(len(rough))
        self._polish(found, np.flatnonzero(is_leader), least)
        exact = self._leaders(found, is_leader)
        new = np.flatnonzero(exact == known + np.arange(len(exact)))
        if new.size:
            growth = self._judge(found.states[new])
            self.states = np.concatenate([self.states, found.states[new]])
            self._radii = np.concatenate([self._radii, self._closeness(found)[new]])
            self.residual = np.r_[self.residual, found.residual[new]]
            self.growth, self.verdict = (
                np.r_[self.growth, growth.rate],
                np.r_[self.verdict, growth.verdict],
            )
        leader = np.where(rough < known, rough, exact[np.maximum(rough - known, 0)])
        return np.where(leader < known, leader, known + np.searchsorted(new, leader - known))

    def _leaders(self, found: Roots, usable: np.ndarray) -> np.ndarray:
        """The first copy of each result, among the known points and then the results."""
        known = len(self.states)
        states = np.concatenate([self.states, found.states])
        radii = np.concatenate([self._radii, self._closeness(found)])
        return first_copies(states, radii, np.r_[np.ones(known, bool), usable])[known:]

    def _closeness(self, found: Roots) -> np.ndarray:
        """How far each variable may differ in a copy: on its own scale, since units can differ."""
        # Even float64 leaves the copies of a multiple root 1e-5 apart.
        typical = np.sqrt(np.mean(self._guesses**2, axis=0))
        typical = np.where(typical > 0, typical, typical.max())
        least = 1e-5 * typical + 1e-10 * found.scale[:, None]
        return self._precision**0.5 * np.abs(found.states) + least

    def _polish(self, found: Roots, chosen: np.ndarray, least: np.ndarray) -> None:
        """Take the `chosen` points on to float64's rounding, where copies of one point meet."""
        if not chosen.size or self._precision == epsilon():
            return
        exact = self._newton(found.states[chosen], least[chosen], SHIFTED, 0.0, _EXACT_ITERATIONS)
        moves = np.linalg.norm(exact.states - found.states[chosen], axis=1)
        extents = np.maximum(exact.scale, 100 * self._field.size**0.5 * least[chosen, 0])
        # Rounding its weights breaks a continuum into a few points, which mean nothing.
        if (far := np.flatnonzero(exact.converged & (moves > 0.003 * extents))).size:
            exact.converged[far] = self._judge(found.states[chosen[far]]).verdict != MARGINAL
        for whole, part in zip(found, exact, strict=True):
            whole[chosen[exact.converged]] = part[exact.converged]

    def _judge(self, states: np.ndarray) -> Growth:
        nudge = 0.1 * self._precision**0.5
        return growth_at(self._field, states, self._rounding, nudge, like=self._like)

    def _newton(
        self, starts: np.ndarray, least: np.ndarray, method: int, precision: Any, most: int = 0
    ) -> Roots:
        most = most or (_SHIFTED_ITERATIONS if method == SHIFTED else _EXACT_ITERATIONS)
        options = {"method": np.array(method), "iterations": np.array(most)}
        rows = starts, least, np.broadcast_to(precision, least.shape)
        return in_chunks(
            _newton, self._field, *rows, like=self._like, leak=self._rounding.leak, **options
        )


@eqx.filter_jit
def _newton(field: FlatField, guesses: Any, *rows: Any, **options: Any) -> Roots:
    return newton(field.ready(len(guesses)), guesses, *rows, **options)


def first_copies(states: np.ndarray, radii: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """For each usable state, the index of the first that lies within that one's radii of it."""
    leader = np.full(len(states), -1)
    # A random projection rules out most pairs cheaply.
    line = np.random.default_rng(0).normal(size=states.shape[1])
    projections = np.where(usable[:, None], states, 0) @ line
    for index in np.flatnonzero(usable):
        if leader[index] < 0:
            is_near = np.abs(projections - projections[index]) <= radii[index] @ np.abs(line)
            near = np.flatnonzero(usable & (leader < 0) & is_near)
            is_copy = np.all(np.abs(states[near] - states[index]) <= radii[index], axis=1)
            leader[near[is_copy]] = index
    return leader
