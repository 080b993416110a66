"""Pseudo-arclength continuation of one branch, and the places where its stability changes."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from jaxnet.analysis.bifurcations.family import Family
from jaxnet.numerics.rotation import Lattice
from jaxnet.numerics.stability import growth_of

# Steps are lengths in a space where the states and the parameter's range are each about one.
LONGEST_STEP, _SHORTEST_STEP = 0.03, 1e-6
_USUAL_TURN = 0.15  # radians in one step
_KINK = 1e-3  # a turn that a step this short doesn't soften is a corner, and is taken as it is
_MOST_POINTS, _FURTHEST = 3000, 100


class Point(NamedTuple):
    place: np.ndarray
    tangent: np.ndarray
    values: np.ndarray  # the leading eigenvalues
    zero_modes: int  # how many of them come from a continuum


class Event(NamedTuple):
    kind: str
    point: Point
    value: complex  # the eigenvalue that crosses
    on_continuum: bool


class Continuation(NamedTuple):
    family: Family
    grid: Lattice  # if the network is an even ring or torus
    rate: float  # of a typical mode

    @property
    def margin(self) -> float:
        return self.family.rounding.share * self.rate

    def start(self, guess: np.ndarray, heading: np.ndarray) -> Point | None:
        """The point on a branch near `guess`, reached by a move across `heading`."""
        place = self._corrected(guess, heading)
        return None if place is None else self._point(place, heading, 4)

    def follow(self, first: Point) -> tuple[list[Point], bool]:
        """The points from `first` on, and whether they came to an end of the range or closed."""
        points, step = [first], LONGEST_STEP / 4
        while len(points) < _MOST_POINTS and step > _SHORTEST_STEP:
            place, tangent, values, *_ = points[-1]
            size = max(1, float(np.linalg.norm(place[:-1])))
            guess, normal = place + step * size * tangent, tangent
            if is_last := not 0 <= guess[-1] <= 1:
                if np.isclose(place[-1], edge := np.clip(guess[-1], 0, 1), 0, 1e-9):
                    return points, True
                guess = place + tangent * (edge - place[-1]) / tangent[-1]
                normal = np.sign(tangent[-1]) * (np.arange(len(place)) == len(place) - 1)
            found = self._corrected(guess, normal)
            if found is not None and -1e-9 <= found[-1] <= 1 + 1e-9:
                point = self._point(found, normal, len(values))
                miss = np.linalg.norm(found - guess) / (step * size)
                turn = max(np.arccos(np.clip(point.tangent @ tangent, -1, 1)), 2 * miss)
                if turn < 2 * _USUAL_TURN or (step < _KINK and miss < 30):
                    points.append(point)
                    step = min(step * np.clip(_USUAL_TURN / (turn + 1e-9), 0.7, 2), LONGEST_STEP)
                    home = first.place - found
                    is_home = np.linalg.norm(home) < step * size and home @ point.tangent > 0
                    if is_home and len(points) > 5 and first.tangent @ point.tangent > 0.5:
                        return [*points, first], True
                    if is_last or size > _FURTHEST:
                        return points, True
                    continue
            step /= 2
        return points, False

    def events(self, points: list[Point]) -> Iterator[Event]:
        for before, after in itertools.pairwise(points):
            zeros = min(before.zero_modes, after.zero_modes)
            low, high = sorted(self.unstable_modes(point, zeros) for point in (before, after))
            turns = before.tangent[-1] * after.tangent[-1] < -1e-14
            for index in range(low, high):
                point = self._root(
                    before, after, lambda p, k=index, z=zeros: self._growth(p, z)[k][0]
                )
                value = self._growth(point, zeros)[index][1]
                kind = "fold" if turns and high == low + 1 else "branch"
                if self.family.rounding.is_discrete and value.real < -1:
                    kind = "flip"
                is_complex = abs(value.imag) > 1e-3 * self.rate
                # Where two branches cross, the point's own tangent is any mixture of theirs.
                chord = after.place - before.place
                point = point._replace(tangent=chord / np.linalg.norm(chord))
                yield Event("hopf" if is_complex else kind, point, value, zeros > 0)
            if turns and low == high and not zeros:
                # The tip of a pitchfork, from its side: an eigenvalue only touches zero.
                point = self._root(before, after, lambda point: point.tangent[-1])
                if np.abs(point.values).min() < 1e-3 * self.rate:
                    yield Event("branch", point, 0j, False)

    def unstable_modes(self, point: Point, zeros: int) -> int:
        return sum(growth > self.margin for growth, _ in self._growth(point, zeros))

    def side_branches(self, event: Event, kick: np.ndarray) -> Iterator[Point]:
        """The first points of the other branch through a branch point."""
        place, tangent = event.point[:2]
        # Just beside the singular point, a solve magnifies the direction in which it is singular.
        near = self._corrected(place + 1e-5 * tangent, tangent)
        heading = self.family.solve(place if near is None else near, tangent, np.append(kick, 0))
        for sign in np.array([1, -1]) / np.linalg.norm(heading):
            point = self.start(place + LONGEST_STEP / 4 * sign * heading, sign * heading)
            if point is not None and np.linalg.norm(point.place - place) < 3 * LONGEST_STEP:
                yield point

    def _corrected(self, guess: np.ndarray, normal: np.ndarray) -> np.ndarray | None:
        before = np.inf
        for _ in range(12):
            step = self.family.solve(guess, normal, None)
            if (length := np.linalg.norm(step)) < 1e-9:
                return guess + step
            if not length < 2 * before:
                break
            guess, before = guess + step, length
        # Rounded weights leave a continuum a trace of drift, which no step removes.
        return guess if self.family.speed(guess) < 1e-6 * self.rate else None

    def _point(self, place: np.ndarray, heading: np.ndarray, count: int) -> Point:
        tangent = self.family.solve(place, heading, np.append(0 * place[1:], 1))
        tangent = tangent / np.linalg.norm(tangent) if tangent @ heading > 0.5 else heading
        values = self.family.eigenvalues(place, count)
        while len(values) < self.family.size and values.real.min() > -0.01 * self.rate:
            values = self.family.eigenvalues(place, min(2 * len(values), self.family.size))
        zeros = int(np.sum(np.abs(values) <= self.margin))
        return Point(place, tangent, values, max(zeros, self._sliding_modes(place)))

    def _sliding_modes(self, place: np.ndarray) -> int:
        """A bump can slide round an even ring, even where a kink pins it a little."""
        values = self.family.state(place).reshape(-1, *self.grid)
        spreads = (np.ptp(values, axis + 1).max() for axis in range(len(self.grid)))
        return sum(spread > 1e-6 * np.abs(values).max() for spread in spreads)

    def _growth(self, point: Point, zeros: int) -> list[tuple[float, complex]]:
        """Each mode's growth and its eigenvalue, fastest first, without the zero modes."""
        values = point.values[np.argsort(np.abs(point.values))[zeros:]]
        growth = growth_of(values, self.family.rounding.is_discrete)
        return [(float(growth[index]), complex(values[index])) for index in np.argsort(-growth)]

    def _root(self, before: Point, after: Point, test: Callable[[Point], float]) -> Point:
        """Where `test` changes sign between two points."""
        chord, found = after.place - before.place, {0.0: before, 1.0: after}
        count = max(len(before.values), len(after.values))

        def tested(share: float) -> float:
            if share not in found:
                # A cubic guess keeps to this branch, even where another crosses it.
                leaving, arriving = (
                    end.tangent * np.linalg.norm(chord) - chord for end in (before, after)
                )
                bend = share * (1 - share) * ((1 - share) * leaving - share * arriving)
                guess = before.place + share * chord + bend
                normal = chord / np.linalg.norm(chord)
                place = self._corrected(guess, normal)
                found[share] = self._point(guess if place is None else place, normal, count)
            return test(found[share])

        if tested(0.0) * tested(1.0) >= 0:  # it is within rounding of one of them
            return min(before, after, key=lambda point: abs(test(point)))
        tested(share := float(np.asarray(brentq(tested, 0.0, 1.0, xtol=1e-7))))
        return found[share]
