"""A network with one free parameter, as equations for continuation. Use it with float64 enabled.

A point is a state over its scale, followed by the parameter as a share of its range.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import FlatField
from jaxnet.analysis.linearisation import Linearisation, host_jacobian
from jaxnet.core.errors import InputError
from jaxnet.core.tracing import Traced, trace
from jaxnet.numerics.eigenvalues import eigenvalues
from jaxnet.numerics.gmres import gmres
from jaxnet.numerics.rows import probe_like
from jaxnet.numerics.stability import Rounding

_DENSE_SIZE = 128  # up to here, a dense solve costs less than a call for a product does


class _Member(eqx.Module):
    """The network at one value of the parameter."""

    function: Traced
    parameter: Any

    def vector_field(self, state: PyTree, input: Any = 0.0) -> PyTree:
        return self.function(state, self.parameter)


class Family:
    def __init__(
        self,
        make_net: Callable[[Any], Any],
        field: FlatField,
        span: tuple[float, float],
        scale: np.ndarray,
        rounding: Rounding,
    ) -> None:
        def velocity(row: Array, parameter: Array) -> Array:
            return field.of(make_net(parameter))(row[None])[0]

        try:
            self._function = trace(velocity, jnp.zeros(field.size), jnp.zeros(()), reusable=True)
        except jax.errors.JAXTypeError as error:
            raise InputError(
                "`make_net` is differentiated, so it must treat its parameter with `jax.numpy`."
            ) from error
        self._function = jax.device_put(self._function)
        self.size, self.low, self.rounding = field.size, span[0], rounding
        self.scale = np.append(scale, span[1] - span[0])

    def parameter(self, point: np.ndarray) -> float:
        return float(self.low + point[-1] * self.scale[-1])

    def state(self, point: np.ndarray) -> np.ndarray:
        return (point * self.scale)[..., :-1]

    def solve(self, point: np.ndarray, row: np.ndarray, target: np.ndarray | None) -> np.ndarray:
        """The `x` with `[Jacobian; row] x = target`; by default, the Newton step across `row`."""
        inside = _inside(point)
        given = self._function, inside, point - inside, self.scale, self.low
        if self.size > _DENSE_SIZE:
            wanted = 0 * point if target is None else target
            return np.asarray(_solved(*given, row, wanted, target is None))
        matrix = np.asarray(_derivatives(*given))
        if not np.isfinite(matrix).all():
            return np.nan * point
        rate = np.abs(matrix[:, :-2]).max() or 1
        target = np.append(-matrix[:, -1] / rate, 0) if target is None else target
        # The least-squares step leaves a continuum's zero mode alone.
        return np.linalg.lstsq(np.vstack([matrix[:, :-1] / rate, row]), target, 1e-11)[0]

    def speed(self, point: np.ndarray) -> float:
        inside = _inside(point)
        return float(np.linalg.norm(_velocity(self._function, inside, self.scale, self.low)))

    def rate(self, point: np.ndarray) -> float:
        """A typical mode's."""
        inside = _inside(point)
        return float(_rate(self._function, inside, self.scale, self.low))

    def eigenvalues(self, point: np.ndarray, count: int) -> np.ndarray:
        """At least the `count` leading ones."""
        point = _inside(point)
        if self.size <= _DENSE_SIZE:
            matrix = np.asarray(
                _derivatives(self._function, point, 0 * point, self.scale, self.low)
            )
            # Balancing pays only for chains, and takes longer than all else for a few variables.
            return (eigenvalues if self.size > 8 else np.linalg.eigvals)(matrix[:, :-2]) + 0j
        member = _Member(self._function, np.asarray(self.parameter(point)))
        field = FlatField(jax.tree.structure(0), ((self.size,),), member)
        system = Linearisation(host_jacobian(field, self.state(point)), self.rounding)
        return system.leading_values(self.size if self.rounding.is_discrete else count)


def _inside(point: np.ndarray) -> np.ndarray:
    """Past its range the parameter may be refused, so the equations go straight on from there."""
    return np.append(point[:-1], min(max(point[-1], 0), 1))


def _scaled(function: Traced, point: Array, scale: Array, low: Any) -> Array:
    values = point * scale
    return function(values[:-1], low + values[-1]) / scale[:-1]


_velocity = jax.jit(_scaled)


@jax.jit
def _rate(function: Traced, point: Array, scale: Array, low: Any) -> Array:
    probe = probe_like(point[None])[0].at[-1].set(0)
    image = jax.jvp(lambda point: _scaled(function, point, scale, low), (point,), (probe,))[1]
    return jnp.linalg.norm(image) / jnp.linalg.norm(probe)


@jax.jit
def _derivatives(function: Traced, point: Array, beyond: Array, scale: Array, low: Any) -> Array:
    """The Jacobian, the derivative by the parameter, and the velocity, side by side."""
    velocity, jacobian = jax.linearize(lambda point: _scaled(function, point, scale, low), point)
    matrix = jax.vmap(jacobian, out_axes=1)(jnp.eye(len(point)))
    return jnp.column_stack([matrix, velocity + matrix[:, -1] * beyond[-1]])


@jax.jit
def _solved(
    function: Traced,
    point: Array,
    beyond: Array,
    scale: Array,
    low: Any,
    row: Array,
    target: Array,
    is_newton: Any,
) -> Array:
    velocity, jacobian = jax.linearize(lambda point: _scaled(function, point, scale, low), point)
    rate = _rate(function, point, scale, low)

    def bordered(rows: Array) -> Array:
        # The border's sign puts its eigenvalue among those of the decaying modes.
        # A slight shift keeps a continuum's zero mode from magnifying rounding.
        return jnp.append(jacobian(rows[0]) / rate - 1e-7 * rows[0, :-1], -jnp.vdot(row, rows[0]))[
            None
        ]

    newton = jnp.append(-(velocity + jacobian(beyond)) / rate, 0)
    target = jnp.where(is_newton, newton, target.at[-1].multiply(-1))
    return gmres(bordered, target[None], 1e-7)[0][0]
