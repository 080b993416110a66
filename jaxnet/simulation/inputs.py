"""Inputs that vary in time, and know when they jump."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_floats, as_real, is_concrete, readable, refuse_if
from jaxnet.core.errors import InputError
from jaxnet.core.precision import epsilon
from jaxnet.core.tracing import Traced, trace
from jaxnet.networks.base import AbstractNetwork
from jaxnet.numerics.rows import total


class AbstractInput(eqx.Module):
    """An input that varies in time. Inputs add with `+`: to each other, arrays and functions.

    A subclass defines `at` and, if it jumps, `jumps`. Steps then land on each jump.

    >>> class Sawtooth(jn.AbstractInput):
    ...     def at(self, time):
    ...         return jnp.where(time < 1, time, time - 1)
    ...
    ...     def jumps(self):
    ...         return [1.0]
    >>> integrator = jn.linear_network([[1.0]])
    >>> round(float(jn.simulate(integrator, [0.0], 2.0, Sawtooth(), dt=0.7).final[0]), 5)
    1.0
    """

    __array_ufunc__ = None  # makes `numpy_array + input` come here

    def at(self, time: Array) -> Array:
        """The input, (..., N). At a jump it has the value that follows."""
        raise InputError(f"{type(self).__name__} must define `at(self, time)`.")

    def jumps(self) -> Any:
        """The times at which it jumps."""
        return ()

    def __add__(self, other: Any) -> "Superposition":
        return Superposition((*_terms(self), *_terms(_as_signal("inputs", other))))

    __radd__ = __add__


class Drive(NamedTuple):
    """All the inputs at one time."""

    current: Any  # what `vector_field` receives
    velocity: Any  # (..., axes) if a `Velocity` is among them, and else None


class _Piecewise(AbstractInput):
    """An input as the solvers read it, smooth between its edges."""

    remainders: Array  # what rounding took from the edges

    @property
    @abc.abstractmethod
    def edges(self) -> tuple[Array, ...]:
        """The fields that hold its jumps, in order."""

    @abc.abstractmethod
    def read(self, time: Array, held: Array, rank: int) -> Array:
        """Its value at `time`, on the piece that holds `held`, with `rank` axes for one trial."""

    def at(self, time: Array) -> Array:
        return self.read(time, time, 1)

    def jumps(self) -> Array:
        return jnp.hstack(self.edges)


class Superposition(AbstractInput):
    terms: tuple[Any, ...]


class Pulse(_Piecewise):
    """The input `pattern`, of shape (..., N), while `start <= t < stop`, and zero otherwise.

    >>> net = jn.RateNetwork([[1.0]], gain=lambda drive: drive)  # a perfect integrator
    >>> run = jn.simulate(net, jnp.zeros(1), 100, jn.Pulse([10.0], start=50, stop=50.1))
    >>> round(float(run.final[0]), 3)
    1.0
    """

    pattern: Array
    start: Array
    stop: Array

    def __init__(self, pattern: Any, start: ArrayLike = 0.0, stop: ArrayLike = math.inf) -> None:
        if isinstance(stop, float) and stop == math.inf:
            stop = float(np.finfo(np.float32).max)
        self.pattern = as_floats("pattern", pattern)
        self.start, self.stop = as_real("start", start), as_real("stop", stop)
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

    def read(self, time: Array, held: Array, rank: int) -> Array:
        return jnp.where((self.start <= held) & (held < self.stop), self.pattern, 0)


class Sampled(_Piecewise):
    """A recorded input, held from each sample to the next. It is zero before the first.

    Args:
        times: (T,), increasing.
        values: (..., T, N). For the speed of a `Velocity` on a ring, (..., T).
    """

    times: Array
    values: Array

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

    def read(self, time: Array, held: Array, rank: int) -> Array:
        # A bare (T,) is one value for all neurons.
        axis = -1 if self.values.ndim == 1 else -1 - rank
        if self.values.shape[axis] != len(self.times):
            raise self._wrong_shape(rank)
        latest = jnp.searchsorted(self.times, held, side="right", method="scan_unrolled") - 1
        return jnp.where(latest >= 0, jnp.take(self.values, latest, axis, mode="clip"), 0)

    def _wrong_shape(self, rank: int) -> InputError:
        wanted = f"(..., {len(self.times)}{', N' * rank})"
        return InputError(f"Sampled `values` must have shape {wanted}, not {self.values.shape}.")


class Velocity(AbstractInput):
    """Moves a ring's bump at the speed `signal`, in radians per unit time.

    `signal` is a number, an array (...), a `Pulse`, a `Sampled` or a function of time. On a torus
    it has a last axis of two. It adds the kernel `-tau * signal * dw/dx` to the ring's own, `w`; in
    rate form, through the gain's slope. In your own model it carries every variable round. The
    bump keeps its shape and follows any `signal` exactly.

    >>> net = jn.ring(128)
    >>> run = jn.simulate(net, jn.bump(net, 0.0), 10, jn.Velocity(jn.Pulse(0.5, stop=2)))
    >>> round(float(jn.decode_angle(run.final)), 2)
    1.0
    """

    signal: Any

    def __init__(self, signal: Any) -> None:
        self.signal = _as_signal("signal", signal)


class _TracedInput(_Piecewise):
    """A user's function or input, traced so that no global in it can go stale."""

    function: Traced
    times: Any
    marks: Any  # the same, until `by_stretch` replaces them

    def __init__(self, function: Callable[[Array], Any], jumps: Any) -> None:
        try:
            time = jax.ShapeDtypeStruct((), jnp.result_type(float))
            self.function = trace(function, time, reusable=True)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise InputError(
                "An input function must be written in `jax.numpy`, with `jnp.where` in place of "
                "`if`. For recorded values, use `Sampled`."
            ) from error
        times = readable(as_floats("jumps", jumps))
        self.times = (np if is_concrete(times) else jnp).sort(times, None)
        self.marks, self.remainders = self.times if times.size else None, _remainders(self.times)

    @property
    def edges(self) -> tuple[Array, ...]:
        return () if self.marks is None else (self.marks,)

    def read(self, time: Array, held: Array, rank: int) -> Array:
        if self.marks is not None:
            piece = jnp.searchsorted(self.marks, held, side="right", method="scan_unrolled")
            ends = jnp.hstack([-jnp.inf, jax.lax.stop_gradient(self.times), jnp.inf])
            # A few roundings clear of each jump, since the function finds it by its own arithmetic.
            margin = 4 * epsilon() * jnp.abs(time)
            inside = jnp.clip(time, ends[piece] + margin, ends[piece + 1] - margin)
            time += jax.lax.stop_gradient(inside - time)
        return self.function(time)


def as_inputs(inputs: Any) -> Any:
    """Check `inputs`, which may be a pytree of signals, and trace the user's code among them."""

    def is_users(node: Any) -> bool:
        own = isinstance(node, _Piecewise | Superposition | Velocity)
        return callable(node) or (isinstance(node, AbstractInput) and not own)

    def traced(term: Any) -> Any:
        if not is_users(term):
            return term
        is_input = isinstance(term, AbstractInput)
        return _TracedInput(term.at, term.jumps()) if is_input else _TracedInput(term, ())

    if inputs is None:
        return np.zeros((), jnp.result_type(float))
    signals = _each_signal(lambda node: _as_signal("inputs", node), inputs)
    return jax.tree.map(traced, signals, is_leaf=is_users)


def input_at(inputs: Any, time: Array, held: Array, net: AbstractNetwork) -> Drive:
    """The inputs at `time`. `held` keeps a step that ends on an edge to one side of it."""
    speeds = []

    def value(terms: list[Any], rank: int) -> Any:
        values = [term.read(time, held, rank) if _is_piecewise(term) else term for term in terms]
        try:
            return jax.tree.map(lambda *parts: jnp.asarray(total(parts), float), *values or [0.0])
        except (TypeError, ValueError):
            shapes = jax.tree.map(jnp.shape, values)
            raise InputError(f"Inputs of shapes {shapes} can't be added.") from None

    def received(signal: Any) -> Any:
        speeds.extend(term.signal for term in _terms(signal) if isinstance(term, Velocity))
        return value([term for term in _terms(signal) if not isinstance(term, Velocity)], 1)

    current = _each_signal(received, inputs)
    if not speeds:
        return Drive(current, None)
    if not (axes := len(net.lattice)):
        raise InputError(
            "`Velocity` needs a ring or torus: weights with a `Circulant` or `Harmonics` part."
        )
    velocity = value([term for speed in speeds for term in _terms(speed)], axes - 1)
    if axes == 2 and velocity.shape[-1:] != (2,):
        raise InputError(f"A velocity on a torus must be (..., 2), not {velocity.shape}.")
    return Drive(current, velocity[..., None] if axes == 1 else velocity)


def edges_of(inputs: Any) -> list[Array]:
    """The times at which any of `inputs` jumps."""
    return [edge for term in _pieces(inputs) for edge in term.edges]


def remainders_of(inputs: Any) -> list[Array]:
    """What rounding took from `edges_of(inputs)`, in the same order once flattened."""
    return [term.remainders for term in _pieces(inputs) if term.edges]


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
        if not (_is_piecewise(term) and term.edges):
            return term
        return eqx.tree_at(lambda term: term.edges, term, tuple(map(ranked, term.edges)))

    return jax.tree.map(replaced, inputs, is_leaf=_is_piecewise)


def functions_of(inputs: Any) -> list[Traced]:
    """The inputs that vary between their edges too."""
    return [term.function for term in _pieces(inputs) if isinstance(term, _TracedInput)]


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


def _is_piecewise(node: Any) -> bool:
    return isinstance(node, _Piecewise)


def _pieces(inputs: Any) -> list[_Piecewise]:
    return list(filter(_is_piecewise, jax.tree.leaves(inputs, is_leaf=_is_piecewise)))
