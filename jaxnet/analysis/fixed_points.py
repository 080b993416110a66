"""Fixed points, stable or not, by Newton's method without a matrix."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.batches import in_chunks
from jaxnet.analysis.krylov import epsilon
from jaxnet.analysis.linearisation import FlatField, flat_field, in_float64
from jaxnet.analysis.newton import CAREFUL, DAMPED, PLAIN, Found, newton
from jaxnet.analysis.pinning import relax
from jaxnet.dynamics.tracing import is_transformed
from jaxnet.errors import InputError, SolveError
from jaxnet.results import Result

_CAREFUL_ITERATIONS, _BOLD_ITERATIONS = 250, 50


class FixedPoints(Result):
    """The M distinct fixed points that were found, in the order of the guesses.

    Attributes:
        states: (M, N), or a pytree of such arrays.
        residual: (M,), the largest magnitude in each point's vector field.
        stability: (M,), `"stable"`, `"marginal"` or `"unstable"`.
        growth_rate: (M,), the largest real part of each point's Jacobian eigenvalues.
        reached: (...), the index of the point that each guess led to, or -1 for none. A guess
            can lead to several, by different methods, and then this is the nearest.
    """

    states: PyTree
    residual: np.ndarray
    stability: np.ndarray
    growth_rate: np.ndarray
    reached: np.ndarray


def fixed_points(net: Any, guesses: PyTree, *, throw: bool = True) -> FixedPoints:
    """Solve `net.vector_field(state) = 0` to rounding from each guess, and merge duplicates.

    A guess near a saddle finds the saddle, and one near a continuum finds a point on it. Where
    Newton's method gets stuck, the network's own dynamics carry the guess on.

    The search runs in float64. A point is marginal if rounding the network's numbers, in the
    working precision, could change the sign of its growth rate.

    Args:
        net: Any module with `vector_field(state, input)`.
        guesses: (..., N), or a pytree of such arrays.
        throw: If False, guesses that lead nowhere are marked in `reached`, and raise no error.

    >>> net = jn.RateNetwork([[2.0]], gain=jnp.tanh)
    >>> jn.fixed_points(net, [[-1.0], [0.1], [1.0], [2.0]]).stability.tolist()
    ['stable', 'unstable', 'stable']
    """
    # These need SciPy, which is slow to import.
    from jaxnet.analysis.growth import growth_at
    from jaxnet.analysis.stability import MARGINAL, NAMES, rounding_of

    if is_transformed():
        raise InputError("`fixed_points` finds a varying number of points: call it outside `jit`.")
    field, guesses = flat_field("guesses", net, guesses)
    batch, starts, precision = field.batch(guesses), np.asarray(field.pack(guesses)), epsilon()
    rounding, closeness = rounding_of(net, field.size, precision), max(precision**0.5, 1e-6)
    with jax.enable_x64(True):
        search = _Search(in_float64(field), starts.astype(float), rounding.leak, precision)

        def judge(states: np.ndarray) -> Any:
            return growth_at(search.field, states, rounding, 0.1 * precision**0.5)

        found = search.run()
        leader = _leaders(found.states, closeness * found.scale, found.converged)
        search.polish(found, _kept(leader), lambda states: judge(states).verdict == MARGINAL)
        merged = _leaders(found.states, closeness * found.scale, leader == np.arange(len(leader)))
        leader = np.where(leader >= 0, merged[leader], -1)
        growth, verdict = np.zeros(len(leader)), np.zeros(len(leader), int)
        if (kept := _kept(leader)).size:
            growth[kept], verdict[kept], _ = judge(found.states[kept])

    leader = leader.reshape(len(starts), -1)
    # On a continuum each method stops somewhere else, and one point for a guess is enough.
    is_marginal = (leader >= 0) & (verdict[leader] == MARGINAL)
    leader[is_marginal & (is_marginal.cumsum(axis=1) > 1)] = -1
    if throw and (lost := np.all(leader < 0, axis=1)).any():
        raise SolveError(
            f"{lost.sum()} of {lost.size} guesses led to no fixed point. "
            "The network may oscillate, drift or blow up from there. Try other guesses, or pass "
            "`throw=False` to keep the points that were found."
        )
    distances = np.linalg.norm(found.states[leader] - starts[:, None], axis=-1)
    nearest = leader[np.arange(len(starts)), np.where(leader < 0, np.inf, distances).argmin(axis=1)]
    # In the order of the guesses that they are nearest for, and then the rest.
    kept = np.array([*dict.fromkeys(np.r_[nearest[nearest >= 0], _kept(leader)])], int)
    place = np.full(leader.size + 1, -1)
    place[kept] = np.arange(len(kept))
    return FixedPoints(
        jax.device_put(field.unpack(found.states[kept].astype(starts.dtype))),
        found.residual[kept],
        NAMES[verdict[kept]],
        growth[kept],
        place[nearest].reshape(batch),
    )


class _Search:
    """Newton's method from each guess, for a network whose numbers are known to `precision`."""

    def __init__(
        self, field: FlatField, guesses: np.ndarray, leak: np.ndarray, precision: float
    ) -> None:
        self.field, self._guesses, self._leak, self._precision = field, guesses, leak, precision
        # Without a share of the guess's size, a search would chase the origin down to underflow.
        self._least = 0.01 * np.sqrt(np.mean(guesses**2, axis=1, keepdims=True))

    def run(self) -> Found:
        """A result for each guess and, in turn, each method: they reach different saddles."""
        careful = self._newton(self._guesses, self._least, CAREFUL, self._precision)
        results = [careful]
        for method in PLAIN, DAMPED:
            results.append(self._newton(self._guesses, self._least, method, self._precision))
            # Far enough out, rounding swallows any velocity, and a runaway looks like rest.
            results[-1].converged[results[-1].scale > careful.horizon] = False
        wandering, horizon = self._guesses.copy(), careful.horizon.copy()
        for steps in (30, 300, 3000):
            if not (stuck := np.flatnonzero(~careful.converged)).size:
                break
            wandering[stuck] = in_chunks(
                run_on, self.field, wandering[stuck], like=self._guesses, steps=np.array(steps)
            )
            # A trial that has run far away would set its own, looser standard of rest.
            is_near = np.linalg.norm(wandering[stuck], axis=1) < horizon[stuck] * epsilon() * 1e5
            precision = self._precision * is_near[:, None]
            again = self._newton(wandering[stuck], self._least[stuck], CAREFUL, precision)
            for whole, part in zip(careful, again, strict=True):
                whole[stuck] = part
            careful.converged[stuck] &= careful.scale[stuck] < horizon[stuck]
        return jax.tree.map(
            lambda *parts: np.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:]), *results
        )

    def polish(
        self, found: Found, chosen: np.ndarray, is_marginal: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Take the `chosen` points on to float64's rounding, where copies of one point meet."""
        if not chosen.size:
            return
        least = self._least[chosen // (len(found.states) // len(self._guesses))]
        exact = self._newton(found.states[chosen], least, CAREFUL, 0.0, _BOLD_ITERATIONS)
        moves = np.linalg.norm(exact.states - found.states[chosen], axis=1)
        extents = np.maximum(exact.scale, 100 * self.field.size**0.5 * least[:, 0])
        # Rounding its weights breaks a continuum into a few points, which mean nothing.
        if (far := np.flatnonzero(exact.converged & (moves > 0.003 * extents))).size:
            exact.converged[far] = ~is_marginal(found.states[chosen[far]])
        for whole, part in zip(found, exact, strict=True):
            whole[chosen[exact.converged]] = part[exact.converged]

    def _newton(
        self, starts: np.ndarray, least: np.ndarray, method: int, precision: Any, most: int = 0
    ) -> Found:
        most = most or (_CAREFUL_ITERATIONS if method == CAREFUL else _BOLD_ITERATIONS)
        options = {"leak": self._leak, "method": np.array(method), "iterations": np.array(most)}
        rows = starts, least, np.broadcast_to(precision, least.shape)
        return in_chunks(newton, self.field, *rows, like=self._guesses, **options)


@eqx.filter_jit
def run_on(field: FlatField, rows: Array, steps: Array) -> Array:
    """Follow the dynamics for some steps, each about as long as the fastest time constant."""
    field = field.ready(len(rows))
    return relax(field, rows, field.rate(rows), 8 * epsilon(), steps)


def _kept(leader: np.ndarray) -> np.ndarray:
    return np.unique(leader[leader >= 0])


def _leaders(states: np.ndarray, radii: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """For each usable state, the index of the first that lies within that one's radius of it."""
    leader = np.full(len(states), -1)
    # Shadows on one line rule out most pairs cheaply.
    line = np.random.default_rng(0).normal(size=states.shape[1])
    shadows = np.where(usable[:, None], states, 0) @ (line / np.linalg.norm(line))
    for index in np.flatnonzero(usable):
        if leader[index] < 0:
            is_near = np.abs(shadows - shadows[index]) <= radii[index]
            near = np.flatnonzero(usable & (leader < 0) & is_near)
            distances = np.linalg.norm(states[near] - states[index], axis=1)
            leader[near[distances <= radii[index]]] = index
    return leader
