"""A solver for networks whose stiffness lies in a few known modes, at a cost linear in N."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.networks.base import AbstractNetwork
from jaxnet.numerics.rows import total
from jaxnet.weights.products import project

# ROS34PW2 of Rang and Angermann: L-stable, and of third order with any matrix for the Jacobian.
_GAMMA = 0.435866521508459
_EXPLICIT = ((), (0.871733043016918,), (0.8445706001536942, -0.11299064236484185), (0, 0, 1))
_IMPLICIT = (
    (),
    (-0.871733043016918,),
    (-0.9033805701304408, 0.054180672388095326),
    (0.24212380706095346, -1.2232505839045147, 0.5452602553351021),
)
_SOLUTION = np.array([0.24212380706095346, -1.2232505839045147, 1.545260255335102, _GAMMA])
_EMBEDDED = np.array([0.3781090314536937, -0.09604229221242318, 0.5, _GAMMA / 2])
# The stages' combination that is h^2 y'' / 2, whatever the matrix: it bends the path between steps.
_BEND = np.linalg.lstsq(
    [[1] * 4, [sum(row) for row in _EXPLICIT], [_GAMMA + sum(row) for row in _IMPLICIT]],
    [0, 0.5, 0],
)[0]
# A sum over a population can be off by this many units in its last place.
_ROUNDINGS = 32


class _Parabola(diffrax.AbstractLocalInterpolation):
    t0: Any  # pyright: ignore[reportIncompatibleVariableOverride]
    t1: Any  # pyright: ignore[reportIncompatibleVariableOverride]
    start: Array
    move: Array
    bend: Array

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Array:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        span = self.t1 - self.t0
        fraction = (t0 - self.t0) / jnp.where(span == 0, 1, span)
        return self.start + fraction * (self.move + (fraction - 1) * self.bend)


class LowRankImplicit(diffrax.AbstractAdaptiveSolver):
    """A Rosenbrock-W method that is implicit in the leak and along a few directions.

    It approximates the Jacobian J by `-leak + (J + leak) modes^T modes`, and inverts that by the
    Woodbury identity. The modes affect only how long the steps can be, never the accuracy.

    Attributes:
        modes: (K, N), orthonormal.
        leak: `1 / tau`, a scalar or (N,).
    """

    modes: Array
    leak: Array

    term_structure: ClassVar[Any] = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = _Parabola

    def order(self, terms: Any) -> int:
        return 3

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, solver_state: None, made_jump: Any
    ) -> tuple[Any, Any, Any, None, Any]:
        dt = terms.contr(t0, t1)
        matrix = _ApproximateJacobian(self, lambda y: terms.vf(t0, y, args), y0, _GAMMA * dt)
        stages: list[Array] = []
        for explicit, implicit in zip(_EXPLICIT, _IMPLICIT, strict=True):
            time = t0 + sum(explicit) * dt
            slope = terms.vf(time, y0 + _combined(explicit, stages), args)
            carried = _combined(implicit, stages) / _GAMMA
            stages.append(matrix.solve(dt * slope + carried) - carried)
        move = _combined(_SOLUTION, stages)
        path = {"start": y0, "move": move, "bend": _combined(_BEND, stages)}
        error = matrix.beyond_rounding(_combined(_SOLUTION - _EMBEDDED, stages), y0)
        return y0 + move, error, path, None, diffrax.RESULTS.successful


class _ApproximateJacobian:
    """`1 - scale * approximate Jacobian` at each of the states (..., N), ready to invert."""

    def __init__(
        self, solver: LowRankImplicit, field: Callable[[Array], Array], states: Array, scale: Array
    ) -> None:
        # Any approximation gives the same solution, so it needs no derivative.
        self.modes, leak = lax.stop_gradient((solver.modes, solver.leak))

        def coupling(mode: Array) -> Array:
            tangent = jnp.broadcast_to(mode, states.shape)
            return jax.jvp(field, (states,), (tangent,))[1] + leak * mode

        self.damping = 1 / (1 + scale * leak)
        couplings = lax.stop_gradient(jax.vmap(coupling)(self.modes))
        self.columns = scale * self.damping * couplings
        loop = jnp.moveaxis(project(self.columns, self.modes), 0, -1)
        self.feedback = jnp.linalg.inv(jnp.eye(len(self.modes)) - loop)

    def solve(self, right: Array) -> Array:
        damped = self.damping * right
        amounts = (self.feedback * project(damped, self.modes)[..., None, :]).sum(axis=-1)
        return damped + _mixed(amounts, self.columns)

    def beyond_rounding(self, error: Array, states: Array) -> Array:
        """`error` without the part that shorter steps would not cure.

        Large inputs along the modes cancel in the field, and their rounding moves each population
        as one.
        """
        sizes = _mixed(jnp.abs(project(states, self.modes)), jnp.abs(self.columns))
        rounding = _ROUNDINGS * jnp.finfo(states.dtype).eps * sizes
        most = project(rounding, jnp.abs(self.modes)) + jnp.finfo(states.dtype).tiny
        shares = jnp.clip(project(error, self.modes) / most, -1, 1)
        return error - rounding * _mixed(shares, jnp.sign(self.modes))


def default_solver(net: AbstractNetwork) -> diffrax.AbstractSolver:
    """The solver for adaptive steps: explicit, unless the network names its `stiff_modes`."""
    return LowRankImplicit(*stiffness) if (stiffness := net.stiffness()) else diffrax.Tsit5()


def _mixed(amounts: Array, columns: Array) -> Array:
    return total(amounts[..., k, None] * column for k, column in enumerate(columns))


def _combined(weights: Any, stages: list[Array]) -> Any:
    return sum(
        float(weight) * stage for weight, stage in zip(weights, stages, strict=True) if weight
    )
