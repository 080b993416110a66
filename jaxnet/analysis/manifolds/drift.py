"""First-order theory on a slow manifold: what a small change, or noise, does to the memory."""

import functools
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from jaxnet.analysis.field import FlatField
from jaxnet.analysis.manifolds.charts import AbstractChart, Points
from jaxnet.analysis.manifolds.manifold import Manifold, evaluate, per_axis, resting_coordinates
from jaxnet.core.checks import as_floats, check_per_neuron, fail_if
from jaxnet.core.errors import InputError
from jaxnet.core.results import Result
from jaxnet.core.tracing import is_transformed
from jaxnet.networks.base import Network, as_network, weights_of
from jaxnet.networks.driven import as_constant, driven, undriven
from jaxnet.networks.probing import declared
from jaxnet.numerics.deflation import bordered
from jaxnet.numerics.gmres import solve
from jaxnet.numerics.rows import combine, dot
from jaxnet.simulation.noise import AbstractNoise, as_noise
from jaxnet.weights.base import AbstractWeights, Scaled, as_weights, is_weights


class Change(eqx.Module):
    """How a network differs from a manifold's own: replaced by `net`, then added to."""

    weights: AbstractWeights | None
    bias: Array | None
    net: Any
    input: PyTree | None

    def applied(self, own: Network, amount: Array | None = None) -> tuple[Any, Any]:
        """The changed network, and its input. An `amount` scales what is added."""
        net, extra = own if self.net is None else self.net, self.weights
        if extra is not None:
            weights = weights_of(net)
            if amount is not None:
                # Scaling each product spares scaling a matrix that will stay a term of its own.
                joins = not is_weights(weights) or weights.merged(extra)
                extra = extra * amount if joins else Scaled(extra, amount)
            extra = extra if is_weights(weights) else extra.as_matrix()
            net = eqx.tree_at(weights_of, net, weights + extra)
        share = 1 if amount is None else amount
        input = jax.tree.map(lambda part: share * part, 0.0 if self.input is None else self.input)
        if self.bias is None:
            return net, input
        if declared(net, "input_weights") is None:
            return net, input + share * self.bias
        bias = functools.partial(declared, name="bias")
        return eqx.tree_at(bias, net, bias(net) + share * self.bias), input

    def source(self, field: FlatField, rows: Array) -> Array:
        """What the change adds to the velocity, to first order in `weights` and `bias`."""

        def changed(amount: Array) -> Array:
            net, input = self.applied(field.net, amount)
            return field.of(net)(rows, input)

        velocity, added = jax.jvp(changed, (jnp.zeros(()),), (jnp.ones(()),))
        return added if self.net is None else added + (velocity - field(rows))


def as_change(manifold: Manifold, weights: Any, bias: Any, net: Any, input: Any) -> Change:
    check_manifold(manifold)
    target = as_network(manifold.net if net is None else net)
    own = weights_of(target)
    if weights is not None:
        if own is None:
            raise InputError("This network has no field `weights`. Pass a changed copy as `net`.")
        if (weights := as_weights(weights)).shape != own.shape:
            raise InputError(
                f"`weights` must have the network's shape, {own.shape}, not {weights.shape}."
            )
    if bias is not None and (bias := as_floats("bias", bias)).ndim and target.is_vectorised:
        check_per_neuron("bias", bias, own.shape[0])
    if net is not None:  # it gets the manifold's own constant input
        net = driven(undriven(net)[0], undriven(manifold.net)[1])
    return Change(weights, bias, net, None if input is None else as_constant(input))


def check_manifold(manifold: Any) -> None:
    if not isinstance(manifold, Manifold):
        raise InputError(
            f"`manifold` must come from `slow_manifold(net)`; this is a {type(manifold).__name__}."
        )


def drift(
    manifold: Manifold,
    coordinates: ArrayLike,
    weights: Any = None,
    bias: ArrayLike | None = None,
    *,
    net: Any = None,
    input: Any = None,
) -> Array:
    """The predicted `d coordinate / dt`: the manifold's own flow, plus the effect of a change.

        drift = flow + v . S

    S is what the change adds to the vector field, and v the left null vector, scaled so that
    `v . d state / d coordinate = 1`. The error is of second order in the change, and the motion
    must be slow against `manifold.gap`; it warns where `manifold.theory_holds` is false. It works
    under `jit`, `vmap` and `grad`.

    Args:
        manifold: From `slow_manifold`.
        coordinates: (...), or (..., 2) on a torus. The result has the same shape.
        weights: An increment to the weights, in any structure.
        bias: An increment to the neurons' input, scalar or (N,).
        input: An increment to the network's input, through its `input_weights` if it has any.
        net: A network to put in place of the manifold's own, to change any other parameter.

    >>> net = jn.ring(128)
    >>> speed = jn.drift(jn.slow_manifold(net), jnp.pi / 2, bias=0.1 * jnp.cos(net.positions))
    >>> round(float(speed), 5)  # towards the cue, at 0
    -0.0087
    """
    change = as_change(manifold, weights, bias, net, input)
    if jax.tree.leaves(change):
        _require_slow(manifold, coordinates)
    return evaluate(manifold, coordinates, _drift, change)


def drift_offset(
    manifold: Manifold,
    coordinates: ArrayLike,
    weights: Any = None,
    bias: ArrayLike | None = None,
    *,
    net: Any = None,
    input: Any = None,
) -> PyTree:
    """How far a change holds the state off the manifold, to first order, (..., N).

    The changed network passes through `manifold.at(c) + offset`, which still decodes to `c`.
    The arguments are those of `drift`.

    >>> manifold = jn.slow_manifold(jn.ring(128))
    >>> bool(jn.drift_offset(manifold, 0.0, bias=0.1).mean() > 0)
    True
    """
    change = as_change(manifold, weights, bias, net, input)
    _require_slow(manifold, coordinates)
    offset, failed = evaluate(manifold, coordinates, _offset, change)
    return fail_if(offset, failed, "The offset did not converge: the manifold barely attracts.")


class RestingPoints(Result):
    """The coordinates at which the drift is zero, in increasing order."""

    stable: Array
    unstable: Array


def resting_points(
    manifold: Manifold,
    weights: Any = None,
    bias: ArrayLike | None = None,
    *,
    net: Any = None,
    input: Any = None,
) -> RestingPoints:
    """The points that a ring or line collapses onto under a change, and those between them.

    They are the zeros of `drift`, and the arguments are the same.

    >>> net = jn.ring(128)
    >>> points = jn.resting_points(jn.slow_manifold(net), bias=jnp.cos(net.positions - 1))
    >>> points.stable.round(3)
    Array([1.], dtype=float32)
    """
    change = as_change(manifold, weights, bias, net, input)
    if manifold.stable is None or manifold.unstable is None or is_transformed():
        raise InputError("`resting_points` needs a curve, outside `jit`. Try `fixed_points`.")
    if not jax.tree.leaves(change):
        return RestingPoints(manifold.stable, manifold.unstable)
    coordinates = np.asarray(manifold.coordinates, float)
    flow = np.asarray(drift(manifold, coordinates, weights, bias, net=net, input=input))
    zeros = resting_coordinates(coordinates, flow, manifold.closed, float(manifold.floor))
    return RestingPoints(*(as_floats("zeros", points) for points in zeros))


def diffusion(manifold: Manifold, coordinates: ArrayLike, noise: Any) -> Array:
    """The diffusion constant D of the memory under weak noise: `<change^2> = 2 D t`.

    With v the left null vector and f the rates, in rate form,

        noise=s:            D = s^2 |v|^2 / (2 tau^2)
        noise=Poisson(nu):  D = sum(v^2 f) / (2 nu tau^2)

    `noise` is as in `simulate`. The result has the shape of `coordinates`: on a torus, one constant
    for each axis.

    >>> f"{jn.diffusion(jn.slow_manifold(jn.ring(128)), 0.0, noise=0.02):.2e}"
    '5.80e-06'
    """
    check_manifold(manifold)
    _require_slow(manifold, coordinates)
    constants = evaluate(manifold, coordinates, _diffusion, as_noise(noise))
    return fail_if(constants, constants != constants, "Poisson noise needs rates of zero or more.")


def _require_slow(manifold: Manifold, coordinates: Any) -> None:
    if not manifold._is_slow:
        raise InputError(
            "The state runs round this manifold too fast for first-order theory. "
            "Take `slow_manifold` of the changed network, or `simulate` it."
        )
    if manifold.slowness is None or is_transformed():
        return
    if (fails := ~np.asarray(manifold.theory_holds(coordinates))).any():
        first = np.round(np.asarray(coordinates, float)[fails][0], 3)
        warnings.warn(
            f"First-order theory doesn't hold at {fails.sum()} of these {fails.size} coordinates, "
            f"first at {first}: the manifold has no clear gap there. See `manifold.theory_holds`.",
            stacklevel=3,
        )


def _drift(chart: AbstractChart, points: Points, change: Change) -> Array:
    source = change.source(chart.field, chart.sloped(points))
    return per_axis(points.flow + dot(points.left, source)[..., 0].T)


def _offset(chart: AbstractChart, points: Points, change: Change) -> tuple[PyTree, Array]:
    states, tangents, left, _ = points
    source = change.source(chart.field, chart.sloped(points))
    operator = bordered(chart.jacobian(points), tangents, left, chart.field.rate(states))
    offset = solve(operator, combine(dot(left, source), tangents) - source)
    # A share along the manifold is a change of coordinate, not an offset.
    shifts = jax.jvp(chart.decode, (states,), (offset,))[1]
    offset -= combine(shifts.T[..., None], tangents)
    return chart.field.unpack(offset), ~jnp.isfinite(offset).all(axis=1)


def _diffusion(chart: AbstractChart, points: Points, noise: AbstractNoise) -> Array:
    field = chart.field

    def constant(row: Array, left: Array) -> Array:
        # The coordinate feels white noise w as left . spread(w).
        felt = jax.vjp(*noise.spread(as_network(field.net), field.unpack(row)))[1]
        return jnp.sum(ravel_pytree(felt(field.unpack(left)))[0] ** 2) / 2

    return per_axis(jax.vmap(jax.vmap(constant), (None, 0))(points.states, points.left).T)
