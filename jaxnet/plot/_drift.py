"""The figure of a drift study."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxnet.plot._attractors import activity_map
from jaxnet.plot._style import THEORY, colour, labelled_axes, measured_points

if TYPE_CHECKING:
    import xarray as xr


def drift_study(data: "xr.Dataset", axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """One network's activity, speeds and paths, then the scaling if there are several sizes."""
    panels = 3 + (data.sizes["size"] > 1)
    if axes is None:
        shape, size = ((2, 2), (10.5, 7.5)) if panels == 4 else ((1, 3), (14, 4))
        axes = list(plt.subplots(*shape, figsize=size, layout="constrained")[1].flat)
    one = data.isel(sample=0).dropna("size", subset=["time"]).isel(size=0)
    is_line = data.attrs["network"] == "line"
    place, time = ("eye position", "s") if is_line else ("angle (rad)", "τ")
    speed = "speed (1/s)" if is_line else "speed (rad/τ)"

    _activity(
        one,
        labelled_axes(axes[0], f"time ({time})", "threshold" if is_line else f"preferred {place}"),
    )
    _speeds(one, labelled_axes(axes[1], place, speed))
    _paths(one, labelled_axes(axes[2], f"time ({time})", place))
    if panels == 4:
        _scaling(data, labelled_axes(axes[3], "neurons", f"rms {speed}"))
    return axes


def _activity(one: "xr.Dataset", ax: Axes) -> None:
    shown = one.dropna("neuron", subset=["preferred"]).isel(step=slice(1, None))
    times = shown["time"].values
    activity_map(ax, times, shown["preferred"].values, shown["activity"].values)
    ax.set(xscale="log", xlim=times[[0, -1]], title=f"One trial, {one['size'].item():,} neurons")


def _speeds(one: "xr.Dataset", ax: Axes) -> None:
    starts = one["path"].values[:, 0]
    near = one.isel(node=abs(one["curve_coordinate"].values) < 1.1 * abs(starts).max())
    ax.axhline(0, color="0.8", linewidth=0.8)
    ax.plot(near["curve_coordinate"], near["curve"], color=THEORY, label="predicted")
    error = np.hypot(one["error"], one["floor"])
    measured_points(
        ax, one["coordinate"], one["measured"], error, color=colour(0), label="measured"
    )
    ax.set_title("Drift")
    ax.legend(frameon=False)


def _paths(one: "xr.Dataset", ax: Axes) -> None:
    times, paths = one["time"].values[1:], one["path"].values[:, 1:]
    # A path that wraps round is broken there, not drawn across the figure.
    jumps = np.abs(np.diff(paths, prepend=paths[:, :1])) > np.pi
    lines = ax.plot(times, np.where(jumps, np.nan, paths).T, color=colour(0), linewidth=0.8)
    lines[0].set_label("trials")
    stable = one["stable"].dropna("point")
    ax.plot(np.full(len(stable), times[-1]), stable, "<", color=colour(1), label="predicted ends")
    ax.set(xscale="log", title="Where trials end")
    ax.legend(loc="upper left", framealpha=0.9, edgecolor="none")


def _scaling(data: "xr.Dataset", ax: Axes) -> None:
    data = data.sortby("size")
    sizes = data["size"].values
    ax.plot(sizes, data["theory_speed"], color=THEORY, label="theory")
    measured = data["measured_speed"], data["speed_error"].fillna(0)
    measured_points(ax, sizes, *measured, color=colour(0), label="measured")
    ax.set(xscale="log", yscale="log", title="Drift against size")
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.set_xticks([], minor=True)
    ax.legend(frameon=False)
