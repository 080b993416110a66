"""Bumps, and the flow along slow manifolds."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes

from jaxnet.core.errors import InputError
from jaxnet.plot._style import MARKS, THEORY, colour, labelled_axes, measured_points

if TYPE_CHECKING:
    from jaxnet.analysis.manifolds.manifold import Manifold
    from jaxnet.analysis.manifolds.measured import Comparison
    from jaxnet.simulation.simulate import Run

_MOST_SHOWN = 512  # neurons; a screen can't show more


def bump(run: "Run", positions: Any = None, ax: Axes | None = None, *, trial: int = 0) -> Axes:
    """One trial's activity over time, with the neurons in the order of their `positions`, (N,)."""
    angles, states = _in_order(run, positions, trial)
    ax = labelled_axes(ax, "time", "preferred angle (rad)")
    return activity_map(ax, np.asarray(run.times), angles, states)


def animate_bump(
    run: "Run", positions: Any = None, ax: Axes | None = None, *, trial: int = 0
) -> FuncAnimation:
    """One trial's activity round the ring, a frame for each saved time.

    Keep it with `.save("bump.gif")`, or show it in a notebook with `.to_jshtml()`.
    """
    angles, states = _in_order(run, positions, trial)
    axes, times = labelled_axes(ax, "preferred angle (rad)", "activity"), np.asarray(run.times)
    (line,) = axes.plot(angles, states[0], color=colour(0))
    axes.update_datalim([(0, states.min()), (0, states.max())])
    axes.autoscale_view()

    def draw(frame: int) -> list:
        line.set_ydata(states[frame])
        return [line, axes.set_title(f"time {times[frame]:.3g}")]

    figure = axes.get_figure(root=True)
    assert figure is not None
    return FuncAnimation(figure, draw, len(times), interval=50)


def flow(manifold: "Manifold", ax: Axes | None = None) -> Axes:
    """The flow along a ring or line with its stable and unstable points, or arrows on a torus."""
    coordinates, speeds = np.asarray(manifold.coordinates), np.asarray(manifold.flow)
    is_angle = set(manifold.periods) == {2 * np.pi}
    if manifold.axes == 2:
        name = "angle (rad)" if is_angle else "coordinate"
        ax = labelled_axes(ax, f"first {name}", f"second {name}")
        if np.abs(speeds).max() > manifold.floor:
            ax.quiver(*coordinates.T, *speeds.T, color=THEORY, angles="xy")
        ax.update_datalim(coordinates)
        ax.autoscale_view()
        return ax
    unit = " (rad)" if is_angle else ""
    ax = labelled_axes(ax, f"coordinate{unit}", "flow (per unit time)")
    ax.axhspan(-float(manifold.floor), float(manifold.floor), color="0.85", label="rounding")
    ax.plot(coordinates, speeds, color=THEORY)
    for name, points in (("stable", manifold.stable), ("unstable", manifold.unstable)):
        if points is not None and len(points):
            ax.plot(points, np.zeros(len(points)), linestyle="", label=name, **MARKS[name])
    ax.legend(frameon=False)
    return ax


def comparison(both: "Comparison", ax: Axes | None = None) -> Axes:
    """What a `measure_` function returns. Offsets and tori are drawn against their prediction."""
    measured, predicted, error = map(np.ravel, (both.measured, both.predicted, both.error))
    if both.axes == 1 and np.shape(both.coordinates) == np.shape(both.measured):
        across, ax = np.ravel(both.coordinates), labelled_axes(ax, "coordinate", both.quantity)
    else:
        across = predicted
        ax = labelled_axes(ax, f"predicted {both.quantity}", f"measured {both.quantity}")
    if across is predicted:
        ends = np.nanmin(predicted), np.nanmax(predicted)
        ax.plot(ends, ends, "-" if np.ptp(ends) else "_", color=THEORY, label="equality")
    else:
        # The prediction is known only where it was measured, and a line would invent the rest.
        ax.plot(across, predicted, "_", markersize=12, color=THEORY, label="predicted")
    measured_points(ax, across, measured, error, color=colour(0), label="simulation")
    ax.legend(frameon=False)
    return ax


def activity_map(ax: Axes, times: np.ndarray, places: np.ndarray, states: np.ndarray) -> Axes:
    image = ax.pcolormesh(
        times, places, states.T, cmap="viridis", shading="nearest", rasterized=True
    )
    ax.figure.colorbar(image, ax=ax, label="activity")
    return ax


def _in_order(run: "Run", positions: Any, trial: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted angles, and the (T, N) states of one trial."""
    shape, trials = getattr(run.states, "shape", ()), run.status.size
    if len(shape) != run.status.ndim + 2:
        raise InputError(
            "`run.states` must be one array of shape (..., T, N). For a state with several "
            "variables, pick one with `observe`."
        )
    if not 0 <= trial < trials:
        raise InputError(f"`trial` must be from 0 to {trials - 1}, not {trial}.")
    size = run.states.shape[-1]
    angles = np.arange(size) * (2 * np.pi / size) if positions is None else np.asarray(positions)
    if angles.shape != (size,):
        raise InputError(f"`positions` must be ({size},), for one map, not {angles.shape}.")
    angles = np.angle(np.exp(1j * angles.astype(float)))
    # Where populations share their angles, the first is drawn.
    shown = np.unique(angles, return_index=True)[1]
    shown = shown[:: -(-len(shown) // _MOST_SHOWN)]
    states = run.states[np.unravel_index(trial, run.status.shape)]
    return angles[shown], np.asarray(states[:, shown])
