"""Inputs that vary in time, and know when they jump."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_floats, is_concrete, readable, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.core.tracing import trace
from jaxnet.networks.rate import Steered
from jaxnet.numerics.rows import total


class AbstractInput(eqx.Module):
    """Inputs add with `+`: to each other, to arrays and to functions of time."""

    __array_ufunc__ = None  # makes `numpy_array + input` come here

    def __add__(self, other: Any) -> "Superposition":
        return Superposition((*_terms(self), *_terms(_as_signal("inputs", other))))

    __radd__ = __add__


class Superposition(AbstractInput):
    terms: tuple[Any, ...]


class Pulse(AbstractInput):
    """The input `pattern`, of shape (..., N), while `start <= t < stop`, and zero otherwise.

    >>> net = jn.RateNetwork([[1.0]], gain=lambda drive: drive)  # a perfect integrator
    >>> run = jn.simulate(net, jnp.zeros(1), 100, jn.Pulse([10.0], start=50, stop=50.1))
    >>> round(float(run.final[0]), 3)
    1.0
    """

    pattern: Array
    start: Array
    stop: Array
    remainders: Array  # what rounding took from the edges

    def __init__(self, pattern: Any, start: ArrayLike = 0.0, stop: ArrayLike = math.inf) -> None:
        if isinstance(stop, float) and stop == math.inf:
            stop = float(np.finfo(np.float32).max)
        self.pattern = as_floats("pattern", pattern)
        self.start, self.stop = as_floats("start", start), as_floats("stop", stop)
        if self.start.ndim or self.stop.ndim:
            raise InputError(
                "A pulse's `start` and `stop` must each be one number. "
                "For a batch of timings, use `jax.vmap`; for several pulses, add them."
            )
        self.remainders = _remainders([start, stop])
        first, last = readable(self.start), readable(self.stop)
        self.start = refuse_if(
            self.start,
            last <= first,
            f"A pulse must stop after it starts, in {self.start.dtype}",
            lambda: f"; got start {first:g} and stop {last:g}",
        )

    @property
    def edges(self) -> tuple[Array, ...]:
        return self.start, self.stop

    def at(self, time: Array, rank: int) -> Array:
        return jnp.where((self.start <= time) & (time < self.stop), self.pattern, 0)


class Sampled(AbstractInput):
    """A recorded input, held from each sample to the next. It is zero before the first.

    Args:
        times: (T,), increasing.
        values: (..., T, N). For the speed of a `Velocity` on a ring, (..., T).
    """

    times: Array
    values: Array
    remainders: Array  # what rounding took from the times

    def __init__(self, times: Any, values: Any) -> None:
        self.times, self.values = as_floats("times", times), as_floats("values", values)
        if self.times.ndim != 1 or not self.times.size:
            raise InputError(f"A sampled input's `times` must be (T,), not {self.times.shape}.")
        given = readable(self.times)
        message = f"A sampled input's `times` must increase, in {self.times.dtype}"
        self.times = refuse_if(self.times, given[1:] <= given[:-1], message)
        if len(self.times) not in self.values.shape[-2:]:
            raise self._wrong_shape(rank=1)
        self.remainders = _remainders(times)

    @property
    def edges(self) -> tuple[Array, ...]:
        return (self.times,)

    def at(self, time: Array, rank: int) -> Array:
        # A bare (T,) is one value for all neurons.
        axis = -1 if self.values.ndim == 1 else -1 - rank
        if self.values.shape[axis] != len(self.times):
            raise self._wrong_shape(rank)
        latest = jnp.searchsorted(self.times, time, side="right", method="scan_unrolled") - 1
        return jnp.where(latest >= 0, jnp.take(self.values, latest, axis, mode="clip"), 0)

    def _wrong_shape(self, rank: int) -> InputError:
        wanted = f"(..., {len(self.times)}{', N' * rank})"
        return InputError(f"Sampled `values` must have shape {wanted}, not {self.values.shape}.")


class Velocity(AbstractInput):
    """Moves a ring's bump at the speed `signal`, in radians per unit time.

    `signal` is a number, an array (...), a `Pulse`, a `Sampled` or a function of time. On a torus
    it has a last axis of two. It adds the kernel `-tau * signal * dw/dx` to the ring's own, `w`; in
    rate form, through the gain's slope. The bump keeps its shape and follows any `signal` exactly.

    >>> net = jn.ring(128)
    >>> run = jn.simulate(net, jn.bump(net, 0.0), 10, jn.Velocity(jn.Pulse(0.5, stop=2)))
    >>> round(float(jn.decode_angle(run.final)), 2)
    1.0
    """

    signal: Any

    def __init__(self, signal: Any) -> None:
        self.signal = _as_signal("signal", signal)


def as_inputs(inputs: Any) -> Any:
    """Check `inputs`, which may be a pytree of signals, and trace the functions among them."""

    def traced(term: Any) -> Any:
        if not callable(term):
            return term
        try:
            return trace(term, jax.ShapeDtypeStruct((), jnp.result_type(float)), reusable=True)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise InputError(
                "An input function must be written in `jax.numpy`, with `jnp.where` in place of "
                "`if`. For recorded values, use `Sampled`."
            ) from error

    signals = _each_signal(
        lambda node: _as_signal("inputs", node), 0.0 if inputs is None else inputs
    )
    return jax.tree.map(traced, signals, is_leaf=callable)


def input_at(inputs: Any, time: Array, held: Array, ring_axes: int) -> Any:
    """What the vector field receives.

    Functions are read at `time`, and inputs that jump at `held`, so that a step that ends on an
    edge can keep to one side of it.
    """

    def value(terms: list[Any], rank: int) -> Any:
        values = [
            term.at(held, rank)
            if isinstance(term, Pulse | Sampled)
            else term(time)
            if callable(term)
            else term
            for term in terms
        ]
        try:
            return jax.tree.map(lambda *parts: jnp.asarray(total(parts), float), *values or [0.0])
        except (TypeError, ValueError):
            shapes = jax.tree.map(jnp.shape, values)
            raise InputError(f"Inputs of shapes {shapes} can't be added.") from None

    def received(signal: Any) -> Any:
        current = value([term for term in _terms(signal) if not isinstance(term, Velocity)], 1)
        speeds = [
            s for term in _terms(signal) if isinstance(term, Velocity) for s in _terms(term.signal)
        ]
        if not speeds:
            return current
        if not ring_axes:
            raise InputError(
                "`Velocity` needs a ring or torus: weights with a `Circulant` or `Harmonics` part."
            )
        velocity = value(speeds, ring_axes - 1)
        if ring_axes == 2 and velocity.shape[-1:] != (2,):
            raise InputError(f"A velocity on a torus must be (..., 2), not {velocity.shape}.")
        return Steered(current, velocity[..., None] if ring_axes == 1 else velocity)

    return _each_signal(received, inputs)


def edges_of(inputs: Any) -> list[Array]:
    """The times at which any of `inputs` jumps."""
    return [edge for term in _atoms(inputs) for edge in getattr(term, "edges", ())]


def remainders_of(inputs: Any) -> list[Array]:
    """What rounding took from `edges_of(inputs)`, in the same order once flattened."""
    return [term.remainders for term in _atoms(inputs) if isinstance(term, Pulse | Sampled)]


def by_stretch(inputs: Any, ranks: Array) -> Any:
    """`inputs` with `ranks` in place of their edges, to be held at a stretch's index.

    A time can't say which side of each edge it is on where two edges coincide; an index can.
    """
    used = 0

    def ranked(edge: Array) -> Array:
        nonlocal used
        used += edge.size
        return ranks[used - edge.size : used].reshape(edge.shape)

    def replaced(term: Any) -> Any:
        if not isinstance(term, Pulse | Sampled):
            return term
        return eqx.tree_at(lambda term: term.edges, term, tuple(map(ranked, term.edges)))

    return jax.tree.map(replaced, inputs, is_leaf=_is_atom)


def functions_of(inputs: Any) -> list[Any]:
    return list(filter(callable, _atoms(inputs)))


def _remainders(edges: Any) -> Any:
    """What rounding takes from `edges`, if that visibly changes a gap between them; else zeros."""
    dtype = jnp.result_type(float)
    if not is_concrete(edges):
        return np.zeros(len(edges), dtype)
    kept = np.asarray(edges, dtype).astype(float)
    lost = np.asarray(edges, float) - kept
    visible = np.any(np.abs(np.diff(lost)) > 1e-4 * np.diff(kept))
    return (lost * visible).astype(dtype)


def _as_signal(name: str, signal: Any) -> Any:
    known = isinstance(signal, AbstractInput) or callable(signal)
    return signal if known else as_floats(name, signal)


def _terms(signal: Any) -> tuple[Any, ...]:
    return signal.terms if isinstance(signal, Superposition) else (signal,)


def _each_signal(function: Callable[[Any], Any], inputs: Any) -> Any:
    def is_signal(node: Any) -> bool:
        return isinstance(node, AbstractInput | list) or callable(node)

    return jax.tree.map(function, inputs, is_leaf=is_signal)


def _is_atom(node: Any) -> bool:
    return isinstance(node, Pulse | Sampled) or callable(node)


def _atoms(inputs: Any) -> Iterator[Any]:
    yield from jax.tree.leaves(inputs, is_leaf=_is_atom)
