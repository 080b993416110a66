"""Curves through points, (K, n), on the host. A closed one joins its last point to its first."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform


def radius_of(points: np.ndarray) -> float:
    """The rms distance from their mean."""
    return float(np.sqrt(points.var(axis=0, dtype=float).sum()))


def arc_lengths(points: np.ndarray, closed: bool) -> np.ndarray:
    """The length up to each point and, if `closed`, back to the first."""
    chords = np.diff(points, axis=0, append=points[: int(closed)])
    return np.r_[0, np.sqrt(np.einsum("kn,kn->k", chords, chords)).cumsum(dtype=float)]


def points_at(points: np.ndarray, closed: bool, lengths: np.ndarray) -> np.ndarray:
    """The curve at these arc lengths, by Catmull-Rom splines. Open ends go straight on."""
    along = arc_lengths(points, closed)
    if closed:
        points, lengths = points[np.r_[-1 : len(points), 0, 1]], lengths % (along[-1] or 1)
        along = np.r_[along[-2] - along[-1], along, along[-1] + along[1]]
    else:
        points, along = points[np.r_[0, : len(points), -1]], np.r_[0, along, along[-1]]
    first = np.clip(np.searchsorted(along, lengths, side="right") - 1, 1, len(along) - 3)
    a, b, c, d = (along[first + offset] for offset in range(-1, 3))
    tiny = 1e-12 * along[-1] + 1e-300
    share = (lengths - b) / (c - b + tiny)
    u = np.clip(share, 0, 1)
    # Hermite's cubic, with each end's slope taken from its two neighbours.
    leaving = u * (1 - u) ** 2 * (c - b) / (c - a + tiny)
    arriving = u * u * (u - 1) * (c - b) / (d - b + tiny)
    moved = u * u * (3 - 2 * u) + share - u
    weights = np.array([-leaving, leaving + moved, arriving], points.dtype)[..., None]
    # As offsets from one point, a point that hasn't moved keeps all its digits.
    origin = points[first]
    offsets = (points[first + offset] - origin for offset in (-1, 1, 2))
    return origin + sum(weight * offset for weight, offset in zip(weights, offsets, strict=True))


def respaced(points: np.ndarray, closed: bool, count: int) -> np.ndarray:
    length = arc_lengths(points, closed)[-1]
    return points_at(points, closed, np.linspace(0, length, count, endpoint=not closed))


def distances_to(points: np.ndarray, closed: bool, others: np.ndarray) -> np.ndarray:
    """From each of `others` to the nearest segment of the curve."""
    centre = points.mean(axis=0, dtype=float)
    points, others = points - centre, others - centre
    chords = np.diff(points, axis=0, append=points[: int(closed)])
    starts, squares = points[: len(chords)], np.sum(chords**2, axis=1)
    along = others @ chords.T - np.sum(starts * chords, axis=1)
    share = np.clip(along / (squares + 1e-300), 0, 1)
    gaps = _squared_distances(others, starts) - 2 * share * along + share**2 * squares
    return np.sqrt(np.maximum(gaps.min(axis=1), 0))


def doubled_points(points: np.ndarray, closed: bool, near: float) -> np.ndarray:
    """Which points lie `near` another part of the curve, that is much further off along it."""
    along, centred = arc_lengths(points, closed), points - points.mean(axis=0, dtype=float)
    apart = np.abs(along[: len(points), None] - along[: len(points)])
    apart = np.minimum(apart, along[-1] - apart) if closed else apart
    near = max(near, along[-1] / len(points))
    return np.any((_squared_distances(centred, centred) < near**2) & (apart > 4 * near), axis=1)


def farthest_points(points: np.ndarray, count: int, near: float) -> np.ndarray:
    """Up to `count` of them that cover the rest evenly, no two `near` each other."""
    chosen, gaps = [0], np.full(len(points), np.inf)
    while len(chosen) < count:
        gaps = np.minimum(gaps, np.linalg.norm(points - points[chosen[-1]], axis=1))
        if gaps.max() <= near:
            break
        chosen.append(int(gaps.argmax()))
    return points[chosen]


def joined_to(points: np.ndarray, others: np.ndarray, step: float) -> np.ndarray:
    """`points`, and those of `others` that they reach by steps no longer than `step`."""
    both = np.concatenate([points, others])
    centred = both - both.mean(axis=0, dtype=float)
    groups = connected_components(_squared_distances(centred, centred) <= step**2)[1]
    return both[np.isin(groups, groups[: len(points)])]


def short_tour(points: np.ndarray, *, closed: bool) -> np.ndarray:
    """The points in the order of a short tour: nearest neighbours, and then 2-opt."""
    # An open tour is a closed one through one more point, which is no way from any other.
    gaps = np.pad(squareform(pdist(points)), (0, int(not closed)))
    order = [len(gaps) - 1]
    left = gaps.copy()
    while len(order) < len(gaps):
        left[:, order[-1]] = np.inf
        order.append(int(left[order[-1]].argmin()))
    here = np.array(order)
    while True:
        after = np.roll(here, -1)
        edges = gaps[here, after]
        savings = edges[:, None] + edges - gaps[here][:, here] - gaps[after][:, after]
        first, last = np.unravel_index(np.triu(savings, 2).argmax(), savings.shape)
        if last < first + 2 or savings[first, last] <= 1e-9 * edges.sum():
            return points[here if closed else here[1:]]
        here[first + 1 : last + 1] = here[last:first:-1]


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sum(a**2, axis=1)[:, None] - 2 * a @ b.T + np.sum(b**2, axis=1)
