"""`bifurcations`: every branch that the guesses lead to, and the points where something changes."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxnet.analysis.bifurcations.continuation import LONGEST_STEP, Continuation, Event, Point
from jaxnet.analysis.bifurcations.family import Family
from jaxnet.analysis.field import FlatField, flat_field
from jaxnet.analysis.linearisation import rounding_of
from jaxnet.analysis.manifolds.bumps import bumps_of
from jaxnet.analysis.root_search import RootSearch
from jaxnet.core.checks import checked_floats
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon, in_float64
from jaxnet.core.results import Result
from jaxnet.core.tracing import is_transformed
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.driven import driven
from jaxnet.numerics.polylines import distances_to
from jaxnet.numerics.rotation import Lattice

_SEEDS = 0.5, 0.0, 1.0, 0.23, 0.77  # shares of the range at which the guesses are tried


class Branch(Result):
    """K fixed points in order along one curve.

    Attributes:
        parameter: (K,).
        states: (K, N), or a pytree of such arrays.
        unstable_modes: (K,), how many modes grow. A continuum's zero modes don't count.
    """

    parameter: np.ndarray
    states: PyTree
    unstable_modes: np.ndarray


class Bifurcation(Result):
    """A point at which the stability of a branch changes.

    Attributes:
        kind: `"fold"` where two fixed points meet and vanish; `"hopf"` where an oscillation starts
            to grow; `"branch"` where a real eigenvalue passes zero and the branch goes on, as at a
            pitchfork; `"flip"` where a map's multiplier passes -1.
        parameter: Its value there.
        state: (N,), or a pytree of such arrays.
        frequency: Of the oscillation at a Hopf point, in radians per unit time; else zero.
    """

    kind: str = eqx.field(static=True)
    parameter: float
    state: PyTree
    frequency: float


class Bifurcations(Result):
    """The `branches`, and their `points` in the order of the parameter."""

    branches: list[Branch]
    points: list[Bifurcation]


def bifurcations(
    make_net: Callable[[Any], Network],
    span: tuple[float, float],
    guesses: PyTree,
    *,
    input: Any = None,
) -> Bifurcations:
    """Follow fixed points through a parameter, round folds too, and locate their bifurcations.

    The guesses are tried at five values of the parameter. Each new fixed point is followed both
    ways by pseudo-arclength continuation, in float64, and so is each branch that splits off. Above
    128 variables no matrix is built. Two changes that undo each other within 3% of the span may be
    missed.

    Args:
        make_net: Builds the network for a value of the parameter, which it must treat with
            `jax.numpy`, and not `numpy` or `if`.
        span: The lowest and the highest value.
        guesses: (..., N), or a pytree of such arrays.
        input: A constant input, or a function of the parameter that gives one.

    >>> found = jn.bifurcations(lambda b: jn.RateNetwork([[2.0]], jnp.tanh, b), (-1, 1), [1.0])
    >>> [(point.kind, round(point.parameter, 4)) for point in found.points]
    [('fold', -0.5328), ('fold', 0.5328)]
    """
    ends = np.asarray(checked_floats("span", span))
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise InputError(f"`span` must be (low, high), with low below high, not {span}.")
    if not callable(make_net) or is_transformed():
        raise InputError("`bifurcations` takes a function `make_net(parameter)`, outside `jit`.")
    (low, high), precision = map(float, span), epsilon()

    def member(parameter: Any) -> Network:
        return driven(make_net(parameter), input(parameter) if callable(input) else input)

    nets = [member(low + share * (high - low)) for share in _SEEDS]
    field, guesses = flat_field("guesses", nets[0], guesses)
    rows, seeds = np.asarray(field.pack(guesses), float), []
    grid = _symmetric_grid(field)
    with jax.enable_x64(True):
        for share, net in zip(_SEEDS, nets, strict=True):
            search = RootSearch(field.of(in_float64(net)), rows, precision)
            reached = search.run()
            seeds += [(search.states[index], share) for index in np.unique(reached[reached >= 0])]
        if not seeds:
            raise SolveError("No guess led to a fixed point, anywhere in the span. Try others.")
        scale = _scale(field, np.array([*rows, *(state for state, _ in seeds)]))
        rounding = rounding_of(as_network(nets[0]), field.size, precision)
        family = Family(member, field, (low, high), scale, rounding)
        places = [np.append(state / scale, share) for state, share in seeds]
        diagram = _Diagram(Continuation(family, grid, max(map(family.rate, places)) or 1))
        for place in places:
            diagram.add_seed(place)
    return diagram.result(field)


def _scale(field: FlatField, states: np.ndarray) -> np.ndarray:
    """A size for each variable, such that a typical state has a length of about one."""
    sizes = field.unpack(np.abs(states).max(axis=0))
    sizes = jax.tree.map(lambda part: np.maximum(part, 0.1 * part.max()), sizes)
    sizes = np.concatenate([np.ravel(part) for part in jax.tree.leaves(sizes)])
    return np.where(sizes > 1e-8 * sizes.max(), sizes, sizes.max() or 1) * field.size**0.5


def _symmetric_grid(field: FlatField) -> Lattice:
    coordinates = field.coordinates()
    return bumps_of(field.net, 0).grid if coordinates and coordinates.closed else ()


class _Diagram:
    def __init__(self, continuation: Continuation) -> None:
        self._continuation, self._family = continuation, continuation.family
        # On a ring, a new bump starts centred on a neuron, where no kink can move it.
        size = self._family.size
        self._kick = np.random.default_rng(0).normal(size=size) * (
            np.arange(size) % math.prod(continuation.grid) == 0
        )
        self._branches: list[list[Point]] = []
        self._events: list[Event] = []

    def add_seed(self, place: np.ndarray) -> None:
        rising = np.append(0 * place[1:], 1)
        if (point := self._continuation.start(place, rising)) and not self._is_known(point):
            self._add(point)

    def _add(self, first: Point, origin: Point | None = None) -> None:
        """Follow a branch away from the branch point at its `origin`, or else both ways."""
        points, ended = self._continuation.follow(first)
        if origin is None and (len(points) == 1 or points[-1] is not first):
            earlier, began = self._continuation.follow(first._replace(tangent=-first.tangent))
            points = [p._replace(tangent=-p.tangent) for p in earlier[:0:-1]] + points
            ended &= began
        if not ended:
            stops = ", ".join(f"{self._family.parameter(points[k].place):.6g}" for k in (0, -1))
            warnings.warn(f"A branch could be followed only between {stops}.", stacklevel=5)
        self._branches.append(points if origin is None else [origin, *points])
        known = len(self._events)
        for event in self._continuation.events(points):
            if not any(self._is_same(event, other) for other in self._events):
                self._events.append(event)
        for event in self._events[known:]:
            if event.kind == "branch" and not event.on_continuum:
                for point in self._continuation.side_branches(event, self._kick):
                    if 0 <= point.place[-1] <= 1 and not self._is_known(point):
                        self._add(point, event.point)

    def _is_known(self, point: Point) -> bool:
        """Whether a branch that has been followed passes through `point`."""
        on_continuum = bool(point.zero_modes)
        place = self._signature(point.place, on_continuum)
        # A chord strays from its arc by a few hundredths of its length.
        slack = (0.04 + 0.1 * on_continuum) * LONGEST_STEP * max(1, np.linalg.norm(place[:-1]))
        for branch in self._branches:
            places = np.array(
                [self._signature(each.place, on_continuum) for each in branch + branch[-1:]]
            )
            if distances_to(places, False, place[None])[0] < slack:
                return True
        return False

    def _is_same(self, event: Event, other: Event) -> bool:
        on_continuum = event.on_continuum or other.on_continuum
        first, second = (self._signature(each.point.place, on_continuum) for each in (event, other))
        is_near = abs(first[-1] - second[-1]) < 1e-4 and np.linalg.norm(first - second) < 3e-3
        return bool(is_near and (event.kind == "hopf") == (other.kind == "hopf"))

    def _signature(self, place: np.ndarray, on_continuum: bool) -> np.ndarray:
        """What tells points apart. Those of one continuum, such as a ring's bumps, count as one."""
        if not on_continuum:
            return place
        # One scale for all variables, so that it doesn't matter where a bump is.
        state = self._family.state(place) / self._family.state(np.ones_like(place)).max()
        return np.array([state.sum() / len(state) ** 0.5, np.linalg.norm(state), place[-1]])

    def result(self, field: FlatField) -> Bifurcations:
        family = self._family

        def states(places: np.ndarray) -> PyTree:
            return field.unpack(family.state(places))

        def branch(points: list[Point]) -> Branch:
            counts = [self._continuation.unstable_modes(p, p.zero_modes) for p in points]
            parameters = np.array([family.parameter(point.place) for point in points])
            return Branch(parameters, states(np.array([p.place for p in points])), np.array(counts))

        def bifurcation(event: Event) -> Bifurcation:
            place, is_discrete = event.point.place, family.rounding.is_discrete
            turning = np.angle(1 + event.value) if is_discrete else event.value.imag
            frequency = abs(float(turning)) * (event.kind == "hopf")
            return Bifurcation(event.kind, family.parameter(place), states(place), frequency)

        points = sorted(map(bifurcation, self._events), key=lambda point: point.parameter)
        return Bifurcations(list(map(branch, self._branches)), points)
