"""Fixed points, stable or not, by Newton's method without a matrix."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.analysis.arnoldi import Mode, rightmost
from jaxnet.analysis.batches import in_chunks
from jaxnet.analysis.krylov import divide, dot, epsilon, gmres, norm
from jaxnet.analysis.linearisation import FlatField, flat_field, marginal_rate
from jaxnet.analysis.pinning import relax
from jaxnet.analysis.spectra import spectrum
from jaxnet.dynamics.stiffness import probe_like
from jaxnet.dynamics.tracing import is_transformed
from jaxnet.errors import InputError, SolveError
from jaxnet.results import Result

_FREE_ITERATIONS, _MOST_ITERATIONS = 40, 250


class FixedPoints(Result):
    """The M distinct fixed points that were found, in the order of the guesses.

    Attributes:
        states: (M, N), or a pytree of such arrays.
        residual: (M,), the largest magnitude in each point's vector field.
        stability: (M,), `"stable"`, `"marginal"` or `"unstable"`.
        growth_rate: (M,), the largest real part of each point's Jacobian eigenvalues.
        reached: (...), the index of the point that each guess led to, or -1 for none.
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

    A point is marginal if its growth rate is within 1e-6 of the network's fastest rate, or 2e-5
    in float32.

    Args:
        net: Any module with `vector_field(state, input)`.
        guesses: (..., N), or a pytree of such arrays.
        throw: If False, guesses that lead nowhere are marked in `reached`, and raise no error.

    >>> net = jn.RateNetwork([[2.0]], gain=jnp.tanh)
    >>> jn.fixed_points(net, [[-1.0], [0.1], [1.0], [2.0]]).stability.tolist()
    ['stable', 'unstable', 'stable']
    """
    if is_transformed():
        raise InputError("`fixed_points` finds a varying number of points: call it outside `jit`.")
    field, guesses = flat_field("guesses", net, guesses)
    found = _search(field, np.asarray(field.pack(guesses)))
    if throw and not found.converged.all():
        raise SolveError(
            f"{np.sum(~found.converged)} of {found.converged.size} guesses led to no fixed point. "
            "The network may oscillate, drift or blow up from there. Try other guesses, or pass "
            "`throw=False` to keep the points that were found."
        )
    closeness = epsilon() ** 0.5 * found.scale
    leader = _leaders(found.states, closeness, found.converged)
    kept = np.unique(leader[leader >= 0])
    growth, marginal = np.zeros(len(leader)), np.zeros(len(leader), bool)
    if kept.size:
        growth[kept], marginal[kept] = _growth_rates(field, found.states[kept])
        # Along a slow mode, rounding leaves copies of one point further apart.
        blur = 10 * found.floor / np.where(marginal | (growth == 0), np.inf, np.abs(growth))
        is_kept = leader == np.arange(len(leader))
        merged = _leaders(found.states, np.minimum(blur, 0.01 * found.scale), is_kept)
        leader = np.where(leader >= 0, merged[leader], -1)
        kept = np.unique(leader[leader >= 0])
    stability = np.where(marginal, "marginal", np.where(growth < 0, "stable", "unstable"))
    reached = np.where(leader >= 0, np.searchsorted(kept, leader), -1)
    return FixedPoints(
        jax.device_put(field.unpack(found.states[kept])),
        found.residual[kept],
        stability[kept],
        growth[kept],
        reached.reshape(field.batch(guesses)),
    )


class _Found(NamedTuple):
    states: Any
    residual: Any
    floor: Any  # the length of velocity that rounding alone gives
    scale: Any  # a length for the state, even at the origin
    converged: Any
    horizon: Any  # a length far beyond anything that the guess suggests


def _search(field: FlatField, guesses: np.ndarray) -> _Found:
    # Without a share of the guess's size, a search would chase the origin down to underflow.
    least = 0.01 * np.sqrt(np.mean(guesses**2, axis=1, keepdims=True))
    found = in_chunks(_newton, field, guesses, least)
    wandering, horizon = guesses.copy(), found.horizon.copy()
    for steps in (30, 300, 3000):
        if not (stuck := np.flatnonzero(~found.converged)).size:
            break
        wandering[stuck] = in_chunks(
            run_on, field, wandering[stuck], like=guesses, steps=np.array(steps)
        )
        again = in_chunks(_newton, field, wandering[stuck], least[stuck], like=guesses)
        for whole, part in zip(found, again, strict=True):
            whole[stuck] = part
        # Far enough out, rounding swallows any velocity, and a runaway looks like rest.
        found.converged[stuck] &= found.scale[stuck] < horizon[stuck]
    return found


@eqx.filter_jit
def run_on(field: FlatField, rows: Array, steps: Array) -> Array:
    """Follow the dynamics for some steps, each about as long as the fastest time constant."""
    field = field.ready(len(rows))
    return relax(field, rows, field.rate(rows), 8 * epsilon(), steps)


class _Iterate(NamedTuple):
    states: Array
    speed: Array  # before the last step
    is_bold: Array  # the kind of that step
    best: Array
    excess: Array  # the best state's speed, in units of its rounding floor
    floor: Array
    patience: Array  # bold steps left, once rounding is near
    iterations: Array


@eqx.filter_jit
def _newton(field: FlatField, guesses: Array, least: Array) -> _Found:
    """Newton's method, with two kinds of step.

    Off a slow manifold the slow eigenvalue means nothing, and an exact step would leap along it.
    So cautious steps, loose and shifted, settle only the fast modes, and bold ones are exact.
    Each kind goes on for as long as it halves the speed.
    """
    field = field.ready(len(guesses))
    rate = field.rate(guesses)

    def finished(now: _Iterate) -> Array:
        return (now.excess < 1) | (now.patience <= 0)

    def iterate(now: _Iterate) -> _Iterate:
        velocity, jacobian, _ = field.linearised(now.states)
        speck = epsilon() * (jnp.abs(now.states) + least) * probe_like(guesses)
        response = jacobian(speck)
        noise = field(now.states + 16 * speck) - velocity - 16 * response
        floor = jnp.minimum(norm(noise) + norm(response), 100 * rate * norm(speck))
        speed = norm(velocity)
        excess = jnp.where(speed == 0, 0, speed / floor)
        better, is_bold = (
            (excess < now.excess) & ~finished(now),
            now.is_bold ^ (2 * speed > now.speed),
        )
        now = _Iterate(
            now.states,
            speed,
            is_bold,
            jnp.where(better, now.states, now.best),
            jnp.where(better, excess, now.excess),
            jnp.where(better, floor, now.floor),
            jnp.where(jnp.isfinite(speed), now.patience - (is_bold & (excess < 8)), 0),
            now.iterations + 1,
        )
        shift = rate * jnp.where(is_bold, 100 * epsilon(), 0.05)
        tolerance = jnp.clip(0.5 / excess, jnp.where(is_bold, 1e-3, 0.03), 0.5)
        tolerance = jnp.where(finished(now), jnp.inf, tolerance)
        step = gmres(lambda change: jacobian(change) - shift * change, -velocity, tolerance)[0]
        # Newton's method can circle a dip in a slow flow for ever. Going downstream passes it.
        is_circling = (now.iterations > _FREE_ITERATIONS) & (speed < 0.01 * rate * norm(now.states))
        step *= jnp.where(is_circling & is_bold & (dot(step, velocity) < 0), -1, 1)
        states, moved = _damped(field, now.states, step, velocity, rate, is_bold)
        return now._replace(states=states, patience=jnp.where(is_bold & ~moved, 0, now.patience))

    unknown = jnp.full_like(least, jnp.inf)
    patience = jnp.full(least.shape, 3)
    start = _Iterate(
        guesses, unknown, unknown < 0, guesses, unknown, unknown, patience, jnp.array(0)
    )
    end = lax.while_loop(
        lambda now: ~finished(now).all() & (now.iterations < _MOST_ITERATIONS), iterate, start
    )
    scale = norm(jnp.abs(end.best) + least)[:, 0]
    residual = jnp.abs(field(end.best)).max(axis=1)
    horizon = (norm(guesses) + norm(field(guesses)) / rate)[:, 0] / (1000 * epsilon())
    return _Found(end.best, residual, end.floor[:, 0], scale, end.excess[:, 0] < 8, horizon)


def _damped(
    field: FlatField, states: Array, step: Array, velocity: Array, rate: Array, is_bold: Array
) -> tuple[Array, Array]:
    """Halve each step until it does no harm."""
    # A small rise is allowed: a bold step along a curved slow manifold leaves it for a moment.
    allowed = jnp.maximum(0.99 * norm(velocity), is_bold * 0.01 * rate * norm(states))
    reach = norm(states) + 1e3 * norm(velocity) / rate
    share = 2 * jnp.minimum(1, divide(reach, norm(step)))

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        share, accepted, count = carry
        share = jnp.where(accepted, share, share / 2)
        return share, norm(field(states + share * step)) <= allowed, count + 1

    share, accepted, _ = lax.while_loop(
        lambda carry: ~carry[1].all() & (carry[2] < 8), halve, (share, share < 0, jnp.array(0))
    )
    return jnp.where(accepted, states + share * step, states), accepted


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


def _growth_rates(field: FlatField, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's growth rate, and whether it can't be told from zero."""
    mode = in_chunks(_leading_mode, field, states)
    growth = mode.value.real
    # Among strong oscillations, a short search can settle on a mode that is not the first.
    is_sure = mode.converged & ((mode.frequency < 0.5 * mode.radius) | (growth > 0))
    for index in np.flatnonzero(~is_sure):
        growth[index] = spectrum(field.net, field.unpack(states[index]), k=1)[0].real
    margin = marginal_rate(mode.radius)
    marginal = np.abs(growth) <= margin
    # For a neuron exactly at threshold, rounding picks the slope. A nudge along the mode decides.
    doubtful = np.flatnonzero(~marginal & is_sure & (np.abs(growth) < 0.3 * mode.radius))
    nudge = 0.1 * epsilon() ** 0.5 * np.linalg.norm(states, axis=1, keepdims=True) * mode.vector
    for sign in (1, -1) if doubtful.size else ():
        nearby = in_chunks(_leading_mode, field, (states + sign * nudge)[doubtful], like=states)
        marginal[doubtful] |= np.abs(nearby.value.real) <= margin[doubtful]
    return growth, marginal


@eqx.filter_jit
def _leading_mode(field: FlatField, rows: Array) -> Mode:
    return rightmost(field.ready(len(rows)).linearised(rows)[1], rows, 1e-7)
