"""Deflation: holding the slow coordinates still, so that everything else can settle.

States are (B, n). `tangents` and `gauges` are (k, B, n) for k slow coordinates: the directions
along which the state would drift, and the linear readouts of how far it has.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.core.precision import full_precision
from jaxnet.numerics.gmres import solve
from jaxnet.numerics.rows import Operator, combine, divide, dot


def dual(gauges: Array, tangents: Array) -> Array:
    """The combinations of `gauges` that read 1 on their own tangent and 0 on the others."""
    if len(gauges) == 1:
        return divide(gauges, dot(gauges, tangents))
    overlaps = jnp.einsum("ibn,jbn->bij", gauges, tangents, precision=full_precision())
    return jnp.einsum("bij,jbn->ibn", jnp.linalg.inv(overlaps), gauges, precision=full_precision())


def pinned(velocity: Array, offset: Array, tangents: Array, gauges: Array, rate: Array) -> Array:
    """`velocity`, with its drift replaced by a pull that brings the gauges of `offset` to zero."""
    return velocity - combine(dot(gauges, velocity + rate * offset), tangents)


def bordered(jacobian: Operator, tangents: Array, gauges: Array, rate: Array) -> Operator:
    """`[[J, -tangents], [gauges, 0]]` with its extra unknowns eliminated.

    The slow eigenvalues move to `-rate`, among the others, where GMRES wants them.
    """
    return lambda change: pinned(jacobian(change), change, tangents, gauges, rate)


def slow_directions(jacobian: Operator, tangents: Array, gauges: Array, rate: Array) -> Array:
    """One inverse iteration: the `e` with `J e` along `tangents`, and the same gauges as they."""
    return solve(jax.vmap(bordered(jacobian, tangents, gauges, rate)), -rate * tangents)
