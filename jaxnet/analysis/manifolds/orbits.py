"""Closed curves that the state runs round, however fast: a travelling bump, or any oscillation."""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq

from jaxnet.analysis.field import FlatField, velocities
from jaxnet.core.precision import epsilon
from jaxnet.simulation.simulate import simulate

_SAMPLES = 1025


class Orbit(NamedTuple):
    states: np.ndarray  # (M, n), one lap
    gap: float  # the rate at which nearby states join it


def closed_orbit(field: FlatField, state: np.ndarray, extent: float) -> Orbit | None:
    """The attracting orbit that `state`, (n,), falls onto, if it does."""
    speed = np.linalg.norm(velocities(field, state[None]))
    window, wait, misses = 8 * extent / speed, 0.0, 0
    for _ in range(10):
        times = wait + np.linspace(0, window, _SAMPLES)
        path = _run(field, state, times)
        if path is None or np.ptp(path, axis=0).max() < 1e-4 * extent:
            return None
        state, curve = path[-1], CubicSpline(times, path)
        left = _last_return(curve, times)
        if left is None:
            window, misses = 3 * window, misses + 1
            if misses == 3:
                return None
            continue
        period, width = times[-1] - left, float(np.linalg.norm(np.ptp(path, axis=0)))
        is_closed = np.linalg.norm(curve(left) - state) < max(1e-7, 200 * epsilon()) * width
        if is_closed and period > window / 4:
            gap = _attraction(field, curve, left, period, width)
            lap = curve(np.linspace(left, times[-1], _SAMPLES // 2, endpoint=False))
            return Orbit(lap.astype(state.dtype), gap) if gap * period > 1e-2 else None
        window, wait = 2 * period, 2 * wait + period
    return None


def _run(field: FlatField, state: np.ndarray, times: np.ndarray) -> np.ndarray | None:
    run = simulate(field.net, field.unpack(state), times[-1], times=times, throw=False)
    return np.asarray(field.pack(run.states)) if run.ok else None


def _last_return(curve: CubicSpline, times: np.ndarray) -> float | None:
    """When the path last passed its end, heading the same way."""
    path, heading = curve(times), curve(times[-1], 1)
    heights = (path - path[-1]) @ heading
    distances = np.linalg.norm(path - path[-1], axis=1)
    passes = (heights[:-2] < 0) & (heights[1:-1] >= 0) & (distances[:-2] < 0.2 * distances.max())
    if not passes.any():
        return None
    before = np.flatnonzero(passes)[-1]
    root = brentq(lambda t: (curve(t) - path[-1]) @ heading, times[before], times[before + 1])
    return float(np.asarray(root))


def _attraction(
    field: FlatField, curve: CubicSpline, start: float, period: float, width: float
) -> float:
    """The slowest rate at which a kick across the orbit fades, by power iteration."""
    size, times = width * epsilon() ** (1 / 3), np.linspace(0, 2 * period, _SAMPLES)
    kick, phase, fades = np.random.default_rng(0).normal(size=curve(start).shape), 0.0, []
    for _ in range(20):
        phases = start + (phase + times) % period
        home, heading = curve(phases), curve(phases, 1)
        path = _run(field, home[0] + size * kick / np.linalg.norm(kick), times)
        if path is None:
            return 0.0
        shares = np.sum((path - home) * heading, axis=1) / np.sum(heading**2, axis=1)
        across = path - home - shares[:, None] * heading
        remaining = np.linalg.norm(across, axis=1) / size
        # Stopping at a tenth keeps the kick well above rounding.
        end = 1 + np.argmax(np.r_[remaining[1:-1] < 0.1, True])
        kick, phase = across[end], phase + times[end]
        fades.append((-np.log(remaining[end]), times[end]))
    logarithm, duration = map(sum, zip(*fades[-6:], strict=True))
    return float(logarithm / duration)
