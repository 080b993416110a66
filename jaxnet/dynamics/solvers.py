"""One step of any diffrax solver."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.errors import InputError

# d(state)/dt, given the time since the step began.
LocalField = Callable[[Array, PyTree], PyTree]


def check_solver(solver: Any, *, adaptive: bool) -> None:
    if not isinstance(solver, diffrax.AbstractSolver):
        raise InputError(
            f"`solver` must be a diffrax solver, such as `diffrax.Heun()`, not {solver!r:.60}."
        )
    name = type(solver).__name__
    if solver.term_structure is not diffrax.AbstractTerm or isinstance(
        solver, diffrax.LeapfrogMidpoint
    ):
        raise InputError(
            f"{name} can't be used: `solver` must be a one-step solver of a single ODE, such as "
            "Euler, Heun, Tsit5 or Kvaerno5. All of those take noise too."
        )
    if adaptive and not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise InputError(f"{name} has no error estimate to adapt its steps by: give `dt`.")


def is_explicit(solver: diffrax.AbstractSolver) -> bool:
    return isinstance(solver, diffrax.Euler | diffrax.AbstractERK)


def take_step(
    solver: diffrax.AbstractSolver, field: LocalField, state: PyTree, dt: Array
) -> PyTree:
    """Advance `state` by `dt`. Time starts from zero, so that late steps lose no precision."""
    zero = jnp.zeros_like(dt)
    if isinstance(solver, diffrax.AbstractERK):
        return _runge_kutta_step(solver.tableau, field, state, dt)
    solver, term = (
        _standalone(solver),
        diffrax.ODETerm(lambda time, y, _: field(jnp.asarray(time), y)),
    )
    memory = solver.init(term, zero, dt, state, None)
    state, _, _, _, result = solver.step(term, zero, dt, state, None, memory, False)
    if is_explicit(solver):
        return state
    solved = result == diffrax.RESULTS.successful
    return jax.tree.map(lambda part: jnp.where(solved, part, jnp.nan), state)


def max_norm(tree: PyTree) -> Array:
    return jnp.stack([jnp.abs(part).max() for part in jax.tree.leaves(tree)]).max()


def _runge_kutta_step(tableau: Any, field: LocalField, state: PyTree, dt: Array) -> PyTree:
    """The solver's stages written out, which XLA fuses; diffrax loops over them with a buffer."""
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


def _standalone(solver: Any) -> Any:
    """Give `solver` the settings that it otherwise gets from `diffeqsolve`."""
    if isinstance(solver, diffrax.AbstractRungeKutta):
        solver = dataclasses.replace(solver, scan_kind="bounded")
    if isinstance(solver, diffrax.AbstractImplicitSolver) and not eqx.is_array_like(
        solver.root_finder.rtol
    ):
        tolerance = float(jnp.finfo(jnp.result_type(float)).eps) ** 0.6
        solver = eqx.tree_at(
            lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm),
            solver,
            (tolerance, tolerance, max_norm),
        )
    return solver
