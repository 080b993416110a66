"""Arithmetic on batches of vectors. Each row, or each trial of a pytree, is one vector."""

import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

Operator = Callable[[Array], Array]
Flow = Callable[[PyTree], PyTree]  # from states to their velocities


def dot(a: Array, b: Array) -> Array:
    """Row by row, keeping the last axis."""
    return jnp.sum(a * b, axis=-1, keepdims=True)


def norm(rows: Array) -> Array:
    return jnp.sqrt(dot(rows, rows))


def divide(a: Array | float, b: Array) -> Array:
    """`a / b`, or zero where `b` is."""
    return a * jnp.where(b == 0, 0, 1 / jnp.where(b == 0, 1, b))


def unit(rows: Array) -> Array:
    return divide(rows, norm(rows))


def combine(amounts: Array, vectors: Array) -> Array:
    """The sum over a short first axis. Written out, it fuses into one pass over memory."""
    products = amounts * vectors
    return sum((products[index] for index in range(1, len(products))), products[0])


def total(arrays: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, arrays)


def probe_like(states: PyTree) -> PyTree:
    """A fixed direction with a share in every mode, the uniform one included."""

    def probe(part: Array) -> Array:
        # A chirp has a flat spectrum, and compiles far faster than random numbers do.
        index = jnp.arange(part[0].size, dtype=jnp.uint32).reshape(part.shape[1:])
        chirp = (index * index + index) * jnp.uint32(2654435761) / 2.0**31 - 0.75
        return jnp.broadcast_to(chirp, part.shape).astype(part.dtype)

    return jax.tree.map(probe, states)


def peaks(variable: Array) -> Array:
    """Each trial's largest magnitude, or infinity if it holds a NaN."""
    magnitudes = jnp.where(jnp.isnan(variable), jnp.inf, jnp.abs(variable))
    return magnitudes.reshape(len(variable), -1).max(axis=1)


def lengths(states: PyTree) -> Array:
    """Each trial's Euclidean norm."""
    parts = [part.reshape(len(part), -1) for part in jax.tree.leaves(states)]
    return jnp.sqrt(sum(jnp.square(part).sum(axis=1) for part in parts))


def per_trial(values: Array, like: Array) -> Array:
    """`values`, one for each trial, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def linearised(flow: Flow, rows: Array) -> tuple[Array, Operator, Operator]:
    """The velocity at each row, and products with the Jacobian there and with its transpose."""
    velocity, jacobian = jax.linearize(flow, rows)
    transpose = jax.linear_transpose(jacobian, rows)
    return velocity, jacobian, lambda vectors: transpose(vectors)[0]
