"""The curve that a batch of starts falls onto, by the string method.

A string of states is simulated for a moment, spaced evenly again, and so on. That needs no smooth
gain, and no gap between time scales at every point. Whether the curve is slow is judged afterwards.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxnet.analysis.field import FlatField
from jaxnet.analysis.lyapunov import lyapunov
from jaxnet.analysis.manifolds.charts import Axis, interpolated
from jaxnet.analysis.manifolds.readouts import Readout, periods_of, read_out
from jaxnet.analysis.manifolds.relaxing import Found, Relaxed, no_manifold, relax_starts
from jaxnet.core.errors import InputError
from jaxnet.core.precision import epsilon
from jaxnet.numerics import polylines
from jaxnet.numerics.interpolation import interpolate
from jaxnet.numerics.polylines import arc_lengths, distances_to, points_at, radius_of, respaced

# Lengths are shares of the curve's radius.
_ON_CURVE = 0.05  # a state this near is on it
_TOUCHING = 0.02  # two parts of it that are this near are one, doubled
_GROWTH = 0.08  # how far an open end is moved on in one round
_LINKED = 0.4  # a new state belongs to the curve if steps this short lead to it
_TOURED = 128  # states that a closed string is first drawn through
# Trained rings have a `slowness` up to 0.04, and curves that join point attractors over 0.055.
_SHALLOW = 6
_SEEDS = 3  # starts from which an open one is grown, if that fails


class _String(NamedTuple):
    nodes: np.ndarray
    closed: bool
    is_cut_short: bool = False


def find_curve(
    field: FlatField, starts: np.ndarray, readout: Readout | None, max_slowness: float
) -> Found:
    """The slow curve or closed orbit that holds at least half of the starts."""
    for relaxed in relax_starts(field, starts, 1):
        search = _Search(relaxed, readout, max_slowness)
        if found := search.run():
            return found
    raise no_manifold(len(starts), relaxed, search.finding)  # pyright: ignore[reportPossiblyUnboundVariable]


class _Search:
    def __init__(self, relaxed: Relaxed, readout: Readout | None, max_slowness: float) -> None:
        self.relaxer, self.states, self.directions, _ = relaxed
        self.readout, self.max_slowness = readout, max_slowness
        self.finding = "They lie on no one curve."
        # Kinks need many nodes, and small networks, which have the sharpest, can afford them.
        size = self.states.shape[1]
        self.count = 512 if size <= 128 else 256 if size <= 1024 else 128

    def run(self) -> Found | None:
        for string in self._strings():
            if found := string and self._judged(string):
                return found
        return None

    def _strings(self) -> Iterator[_String | None]:
        """First a loop through all the states, and then strings that grow from single ones."""
        loop = self._loop(self._cloud())
        yield self._grown(loop.nodes) if loop and not loop.closed else loop
        untried = np.ones(len(self.states), bool)
        for _ in range(_SEEDS):
            if untried.any():
                seed = np.flatnonzero(untried)[untried.sum() // 2]
                step = _GROWTH * self.relaxer.extent * self.directions[seed]
                yield (string := self._grown(self.states[seed] + np.stack([-step, step]) / 2))
                nodes = string.nodes if string else self.states[[seed, seed]]
                untried &= distances_to(nodes, False, self.states) > _GROWTH * self.relaxer.extent

    def _cloud(self) -> np.ndarray:
        """The states, and many more on the same curve: a few dozen are too few to put in order."""
        relaxer, random, cloud = self.relaxer, np.random.default_rng(0), self.states
        for _ in range(3):
            known = polylines.farthest_points(cloud, _TOURED, 1e-3 * relaxer.extent)
            # Mixtures of two states fall between them or, with a share above one, beyond them.
            first, second = known[random.integers(len(known), size=(2, _TOURED))]
            shares = random.uniform(0, 2, (_TOURED, 1)).astype(known.dtype)
            mixtures = np.concatenate([first + shares * (second - first), known])
            new = relaxer.advance(mixtures, relaxer.steps(8))
            new = new[np.linalg.norm(new - known.mean(axis=0), axis=1) < 2 * relaxer.extent]
            if len(new):
                speeds = np.linalg.norm(relaxer.velocities(new), axis=1)
                new = new[speeds <= 3 * np.quantile(speeds, 0.75) + self._fast(relaxer.extent) / 30]
                cloud = polylines.joined_to(cloud, new, _LINKED * radius_of(cloud))
        return cloud

    def _loop(self, cloud: np.ndarray) -> _String | None:
        """A closed string through `cloud`, relaxed. If that folds flat, a rough open one."""
        states, loops = cloud, []
        # A tour can pass a stretch three times. One that has the string's own nodes seldom does.
        for _ in range(2):
            chosen = polylines.farthest_points(states, _TOURED, 1e-3 * self.relaxer.extent)
            if len(chosen) < 2 or not self._is_sizeable(chosen):
                break
            nodes = respaced(polylines.short_tour(chosen, closed=True), True, self.count)
            nodes = self._settled(nodes, True, lambda x: respaced(x, True, self.count), 1e-4)
            if not self._is_sizeable(nodes):
                break
            radius = radius_of(nodes)
            doubled = polylines.doubled_points(nodes, True, _TOUCHING * radius).mean()
            missed = np.mean(distances_to(nodes, True, chosen) > 2 * _ON_CURVE * radius)
            loops.append((doubled + 5 * missed, doubled, nodes))
            if loops[-1][0] < 0.03:
                break
            speeds = np.linalg.norm(self.relaxer.velocities(nodes), axis=1)
            states = np.concatenate([cloud, nodes[speeds <= np.quantile(speeds, 0.8)]])
        if not loops:
            return None
        _, doubled, nodes = min(loops, key=lambda loop: loop[0])
        if doubled < 0.85:
            return _String(nodes, True)
        chosen = polylines.farthest_points(cloud, _TOURED, 1e-3 * self.relaxer.extent)
        return _String(polylines.short_tour(chosen, closed=False), False)

    def _grown(self, nodes: np.ndarray) -> _String | None:
        """An open string, lengthened until its ends meet, or the flow at each is fast."""
        relaxer, centre = self.relaxer, self.states.mean(axis=0)
        step, fast = _GROWTH * relaxer.extent / 2, self._fast(relaxer.extent / 2)
        nodes, is_growing = respaced(nodes, False, self.count), np.ones(2, bool)
        is_cut, history = np.zeros(2, bool), []
        while is_growing.any():
            targets = nodes[[0, -1]] + step * is_growing[:, None] * _outwards(nodes)
            nodes = self._advanced(_reaching(nodes, targets), 3)
            if not np.abs(nodes).max() < 1e15:
                return None
            nodes = _reaching(nodes, targets)
            history.append(ends := nodes[[0, -1]])
            if np.linalg.norm(ends[0] - ends[1]) < 3 * step < arc_lengths(nodes, False)[-1] / 4:
                if (loop := self._loop(nodes)) and loop.closed:
                    return loop
                break
            # An end may go on for ever, or stick at a corner that is too sharp to pass.
            is_stuck = (len(history) > 6) & (np.linalg.norm(ends - history[-6:][0], axis=1) < step)
            is_far = np.linalg.norm(ends - centre, axis=1) > 2.5 * relaxer.extent
            is_cut |= is_growing & (is_stuck | is_far | (len(history) > 150))
            # Or it may be bent round, and start to grow back along the curve.
            is_growing &= ~polylines.doubled_points(nodes, False, step / 4)[[0, -1]]
            is_growing &= ~is_cut & (np.linalg.norm(relaxer.velocities(ends), axis=1) < fast)
        nodes = self._held(nodes)
        slowness = self.relaxer.points(nodes, np.gradient(nodes, axis=0)[None])[2]
        is_still = np.linalg.norm(relaxer.velocities(nodes), axis=1) < fast / (2 * _SHALLOW)
        if len(slow := np.flatnonzero((slowness < self.max_slowness) | is_still)) < 8:
            return None
        is_cut_short = np.any(is_cut & (np.abs(slow[[0, -1]] - [0, self.count - 1]) < 4))
        nodes = respaced(nodes[slow[0] : slow[-1] + 1], False, self.count)
        return _String(self._held(nodes), False, bool(is_cut_short))

    def _held(self, nodes: np.ndarray) -> np.ndarray:
        ends = nodes[[0, -1]]
        return self._settled(nodes, False, lambda nodes: _reaching(nodes, ends), 1e-4)

    def _settled(
        self, nodes: np.ndarray, closed: bool, space: Callable[..., np.ndarray], tolerance: float
    ) -> np.ndarray:
        """Rounds of simulating and spacing, until the flow across the string stops falling."""
        self.relaxer, before = self.relaxer.rated_at(nodes), np.inf
        for _ in range(15):
            for _ in range(3):
                nodes = self._advanced(nodes, 1)
                if not self._is_sizeable(nodes):
                    return nodes
                nodes = space(nodes)
            chords = np.roll(nodes, -1, axis=0) - np.roll(nodes, 1, axis=0)
            chords /= np.linalg.norm(chords, axis=1, keepdims=True) + 1e-30
            velocities = self.relaxer.velocities(nodes)
            across = velocities - chords * np.sum(chords * velocities, axis=1, keepdims=True)
            error = np.quantile(np.linalg.norm(across, axis=1), 0.98) / self._fast(radius_of(nodes))
            if error < tolerance or 0.01 > error > 0.6 * before:
                break
            before = error
        return nodes

    def _advanced(self, nodes: np.ndarray, relaxations: float) -> np.ndarray:
        return self.relaxer.advance(nodes, self.relaxer.steps(relaxations))

    def _is_sizeable(self, nodes: np.ndarray) -> bool:
        return bool(np.abs(nodes).max() < 1e15) and radius_of(nodes) > 0.01 * self.relaxer.extent

    def _fast(self, radius: float) -> float:
        """The speed at which a state crosses the curve nearly as soon as it falls onto it."""
        return self.max_slowness * self.relaxer.gap * radius

    def _judged(self, string: _String) -> Found | None:
        """The string at even coordinates, if it is invariant, holds the starts, and is slow."""
        nodes, closed, radius = string.nodes, string.closed, radius_of(string.nodes)
        later = self._advanced(self.states, 3)
        if not (held := np.mean(distances_to(nodes, closed, later) < _ON_CURVE * radius)) >= 0.5:
            self.finding = f"Only {held:.0%} of them lie on one curve."
            return None
        speeds = np.linalg.norm(self.relaxer.velocities(nodes), axis=1)
        slowness = float(np.median(speeds) / (self.relaxer.gap * radius))
        coarse = self.relaxer
        # A step's error grows with the speed, and a slow curve hardly feels it.
        self.relaxer = coarse._replace(rate=max(coarse.rate, 30 * np.median(speeds) / radius))
        axis, readout, space = self._spacing(string)
        nodes = space(space(self._settled(space(nodes), closed, space, 10 * epsilon())))
        later, self.relaxer = self._advanced(nodes, 10), coarse
        strays = distances_to(nodes, closed, later) / radius
        if not closed:  # those that have passed an end have left for good reason
            strays *= np.all(
                np.einsum("ken,en->ke", later[:, None] - nodes[[0, -1]], _outwards(nodes)) < 0,
                axis=1,
            )
        if not np.quantile(strays, 0.9) < _TOUCHING:
            self.finding = "The curve through them does not stay in place."
            return None

        axis = axis or _by_length(nodes, closed)
        places = np.arange(self.count, dtype=float)
        tangents = (
            interpolate(nodes.astype(float), places, closed, slope=True, xp=np) / axis.spacing
        )
        points, gaps, local = coarse.points(nodes, tangents[None].astype(nodes.dtype))
        doubled = polylines.doubled_points(nodes, closed, _TOUCHING * radius)
        holds = (local < self.max_slowness) & ~doubled
        # A ring of many shallow wells has steep slopes in its flow, but never gathers speed.
        is_shallow = _SHALLOW * slowness < self.max_slowness
        is_slow = holds.mean() > (0.1 if is_shallow else 0.98)
        is_orbit = closed and abs(np.sign(points.flow).sum()) == self.count
        if is_slow := bool(is_slow and not (is_orbit and holds.mean() <= 0.5)):
            gap = float(gaps[holds].min())
        elif is_orbit:
            state, period = coarse.field.unpack(nodes[0]), np.sum(axis.spacing / abs(points.flow))
            gap = -float(lyapunov(coarse.field.net, state, 4 * period + 40 / coarse.gap, 2)[1])
            if not gap * period > 0.01:
                self.finding = "They circle, but on no orbit that attracts."
                return None
        else:
            self.finding = "The flow between them is nearly as fast as that onto their curve."
            return None
        chart = interpolated(coarse.field, points, holds, [axis], readout)
        # Slow states off an open curve may be on the rest of it, past a stretch that is fast.
        is_cut_short = string.is_cut_short or bool(not closed and held < 0.9)
        measures = gap, coarse.rate, slowness, float(strays.max())
        return Found(chart, *measures, doubled, is_cut_short, is_slow)

    def _spacing(
        self, string: _String
    ) -> tuple[Axis | None, Readout | None, Callable[..., np.ndarray]]:
        """The readout's axis, if it can serve, and a function that spaces nodes evenly along it."""
        (nodes, closed, _), readout, field = string, self.readout, self.relaxer.field
        ends = nodes[[0, -1]]

        def by_length(nodes: np.ndarray) -> np.ndarray:
            return respaced(nodes, True, self.count) if closed else _reaching(nodes, ends)

        if readout is None:
            return None, None, by_length
        (period,), (low,) = periods_of(readout, field, nodes)

        def read(nodes: np.ndarray) -> np.ndarray:
            values = read_out(readout, field, nodes)[:, 0]
            values = np.append(values, values[: int(closed)])
            return np.unwrap(values, period=period) if period else values

        values = read(nodes)
        rise, path = values[-1] - values[0], np.abs(np.diff(values)).sum()
        if abs(rise) < 0.6 * path or (closed and round(abs(rise) / (period or np.inf)) != 1):
            if readout.function is None:
                return None, None, by_length
            wanted = "be an angle that goes once round it" if closed else "rise or fall along it"
            raise InputError(f"The manifold is a curve, and its one coordinate must {wanted}.")
        if closed:
            axis = Axis(
                low + period / (2 * self.count), period / self.count, self.count, True, period
            )
        else:
            first = values.min() - period * np.floor((values.mean() - low) / (period or np.inf))
            axis = Axis(first, np.ptp(values) / (self.count - 1), self.count, False, period)

        def by_readout(nodes: np.ndarray) -> np.ndarray:
            if (values := read(nodes))[-1] < values[0]:
                nodes, values = nodes[::-1], read(nodes[::-1])
            # Where the curve doubles back, the coordinate leaps the fold.
            values, along = np.maximum.accumulate(values), arc_lengths(nodes, closed)
            wanted = axis.coordinates
            if closed:
                return points_at(
                    nodes, True, np.interp((wanted - values[0]) % period + values[0], values, along)
                )
            wanted = wanted + period * np.round(
                (values.mean() - wanted.mean()) / (period or np.inf)
            )
            slopes = np.diff(along)[[0, -1]] / np.maximum(
                np.diff(values)[[0, -1]], axis.spacing / 10
            )
            beyond = wanted - np.clip(wanted, values[0], values[-1])
            return points_at(
                nodes, False, np.interp(wanted, values, along) + beyond * slopes[1 * (beyond > 0)]
            )

        return axis, readout, by_readout


def _by_length(nodes: np.ndarray, closed: bool) -> Axis:
    count = len(nodes)
    if closed:
        return Axis(np.pi / count - np.pi, 2 * np.pi / count, count, True, 2 * np.pi)
    return Axis(0.0, arc_lengths(nodes, False)[-1] / (count - 1), count, False, 0.0)


def _outwards(nodes: np.ndarray) -> np.ndarray:
    """Unit vectors, (2, n), that lead on from the two ends."""
    chords = nodes[[0, -1]] - nodes[[1, -2]]
    return chords / (np.linalg.norm(chords, axis=1, keepdims=True) + 1e-30)


def _reaching(nodes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """An open string, spaced evenly, and cut or lengthened until its ends are beside `targets`."""
    first, last = np.sum((targets - nodes[[0, -1]]) * _outwards(nodes), axis=1)
    lengths = np.linspace(-first, arc_lengths(nodes, False)[-1] + last, len(nodes))
    return points_at(nodes, False, lengths)
