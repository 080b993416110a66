"""One step of any diffrax solver."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, get_origin

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.core.errors import InputError
from jaxnet.numerics.rows import lengths

Field = Callable[[Array, PyTree], PyTree]


def check_solver(solver: Any, *, adaptive: bool) -> None:
    if not isinstance(solver, diffrax.AbstractSolver):
        raise InputError(
            f"`solver` must be a diffrax solver, such as `diffrax.Heun()`, not {solver!r:.60}."
        )
    name = type(solver).__name__
    if isinstance(
        solver,
        diffrax.LeapfrogMidpoint | diffrax.SemiImplicitEuler | diffrax.AbstractFosterLangevinSRK,
    ):
        raise InputError(
            f"{name} is made for Hamiltonian systems, and can't follow a network's decay."
        )
    if adaptive and (
        _is_stochastic(solver) or not isinstance(solver, diffrax.AbstractAdaptiveSolver)
    ):
        raise InputError(f"{name} has no error estimate to adapt its steps by: give `dt`.")


def is_explicit(solver: diffrax.AbstractSolver) -> bool:
    return isinstance(solver, diffrax.Euler | diffrax.AbstractERK) or _is_stochastic(solver)


def terms_for(
    solver: diffrax.AbstractSolver, field: Callable[[Array, PyTree, Any], PyTree]
) -> diffrax.AbstractTerm:
    """`field(time, state, args)` as `solver` takes it."""
    term = diffrax.ODETerm(lambda time, state, args: field(jnp.asarray(time), state, args))
    if get_origin(solver.term_structure) is not diffrax.MultiTerm:
        return term
    # An implicit-explicit solver gets the whole field as its implicit part.
    return diffrax.MultiTerm(diffrax.ODETerm(lambda _, state, __: _scaled(state, 0)), term)


def take_step(
    solver: diffrax.AbstractSolver,
    field: Field,
    state: PyTree,
    dt: Array,
    force: Callable[[int], PyTree] | None = None,
) -> PyTree:
    """Advance `state` by `dt`. Time starts from zero, so that late steps lose no precision.

    `force(k)` is the k-th independent draw of the step's noise, as an addition to `field`.
    """

    def drift(time: Array, state: PyTree, _: None) -> PyTree:
        return field(time, state)

    zero, term = jnp.zeros_like(dt), terms_for(solver, drift)
    if _is_stochastic(solver):
        forces = [force(draw) if force else _scaled(state, 0) for draw in range(3)]
        identity = lineax.DiagonalLinearOperator(jax.tree.map(jnp.ones_like, state))
        noise = diffrax.ControlTerm(lambda *_: identity, _Increments(*forces))
        term = diffrax.MultiTerm(terms_for(diffrax.Euler(), drift), noise)
    elif force:
        # Held over the step, it makes Euler into Euler-Maruyama and Heun into its stochastic form.
        held = force(0)
        return take_step(solver, lambda *at: jax.tree.map(jnp.add, field(*at), held), state, dt)
    elif isinstance(solver, diffrax.AbstractERK) and type(solver).step is diffrax.AbstractERK.step:
        return _runge_kutta_step(solver.tableau, field, state, dt)
    solver = standalone(solver, "bounded", float(jnp.finfo(dt.dtype).eps) ** 0.6)
    memory = solver.init(term, zero, dt, state, None)
    state, _, _, _, result = solver.step(term, zero, dt, state, None, memory, False)
    if is_explicit(solver):
        return state
    solved = result == diffrax.RESULTS.successful
    return jax.tree.map(lambda part: jnp.where(solved, part, jnp.nan), state)


def max_norm(tree: PyTree) -> Array:
    return jnp.stack([jnp.abs(part).max() for part in jax.tree.leaves(tree)]).max()


class _Increments(diffrax.AbstractBrownianPath):
    """One step's noise as a stochastic solver asks for it: the increment and its Levy areas."""

    force: PyTree
    second_force: PyTree
    third_force: PyTree
    t0: ClassVar[Any] = 0
    t1: ClassVar[Any] = jnp.inf
    levy_area: ClassVar[Any] = diffrax.SpaceTimeTimeLevyArea

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        dt = jnp.asarray(t1 - t0)
        increment = _scaled(self.force, dt)
        areas = _scaled(self.second_force, dt / 12**0.5), _scaled(self.third_force, dt / 720**0.5)
        return self.levy_area(dt, increment, *areas) if use_levy else increment


def _is_stochastic(solver: diffrax.AbstractSolver) -> bool:
    """Whether the solver needs the noise as a term of its own."""
    has_two_terms = get_origin(solver.term_structure) is diffrax.MultiTerm
    return has_two_terms and not isinstance(solver, diffrax.AbstractRungeKutta)


def _scaled(tree: PyTree, factor: Array | float) -> PyTree:
    return jax.tree.map(lambda part: factor * part, tree)


def _runge_kutta_step(tableau: Any, field: Field, state: PyTree, dt: Array) -> PyTree:
    """diffrax's own step, with the stages written out for XLA to fuse and not in a loop."""
    slopes = [field(jnp.zeros_like(dt), state)]
    last_needed = np.flatnonzero(tableau.b_sol).max()
    for fraction, weights in zip(tableau.c[:last_needed], tableau.a_lower, strict=False):
        slopes.append(field(float(fraction) * dt, _advanced(state, dt, weights, slopes)))
    return _advanced(state, dt, tableau.b_sol, slopes)


def _advanced(state: PyTree, dt: Array, weights: Any, slopes: Sequence[PyTree]) -> PyTree:
    def advance(start: Array, *parts: Array) -> Array:
        terms = [
            float(weight) * part for weight, part in zip(weights, parts, strict=False) if weight
        ]
        return start + dt * sum(terms[1:], terms[0])

    return jax.tree.map(advance, state, *slopes)


def standalone(solver: Any, scan_kind: Any, tolerance: Array | float) -> Any:
    """Give `solver` the settings that it otherwise gets from `diffeqsolve`."""
    if isinstance(solver, diffrax.AbstractRungeKutta):
        solver = dataclasses.replace(solver, scan_kind=scan_kind)
    if isinstance(solver, diffrax.AbstractImplicitSolver) and not eqx.is_array_like(
        solver.root_finder.rtol
    ):
        solver = eqx.tree_at(
            lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm),
            solver,
            (tolerance, tolerance, max_norm),
        )
    return solver


def is_too_coarse(step: Callable[[PyTree, Array], PyTree], states: PyTree, dt: Array) -> Array:
    """Whether one more step is mostly error, as two half steps tell.

    Past its stability limit a solver can settle into a cycle or a false fixed point that looks
    plausible. There the unstable mode fills the step, and half steps go somewhere else.
    """

    def follow(previous: PyTree, turn: Array) -> tuple[PyTree, PyTree]:
        start = jax.tree.map(
            lambda first, later: jnp.where(turn < 2, first, later), states, previous
        )
        end = lax.stop_gradient(step(start, jnp.where(turn == 0, dt, dt / 2)))
        return end, jax.tree.map(jnp.subtract, end, states)

    moves = lax.scan(follow, states, jnp.arange(3))[1]
    whole, halves = (jax.tree.map(lambda part, turn=turn: part[turn], moves) for turn in (0, 2))
    error = lengths(jax.tree.map(jnp.subtract, whole, halves))
    return error > jnp.maximum(
        0.4 * jnp.maximum(lengths(whole), lengths(halves)), 1e-4 * lengths(states)
    )
