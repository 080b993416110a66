"""Figures of the excitatory-inhibitory memory's mean field."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxnet.core.errors import InputError
from jaxnet.plot._style import THEORY, colour, labelled_axes
from jaxnet.theory._ei_memory import EIFixedPoints, EIMeanField


def mean_field_plane(
    field: EIMeanField,
    rates: ArrayLike | None = None,
    overlaps: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The flow, nullclines and fixed points of `field`, and any simulated paths, (..., T) each."""
    paths = [np.empty((0, 1)) if part is None else np.asarray(part) for part in (rates, overlaps)]
    if paths[0].shape != paths[1].shape or not paths[0].ndim:
        raise InputError(
            "`rates` and `overlaps` must both have shape (..., T), "
            f"not {paths[0].shape} and {paths[1].shape}."
        )
    ax = labelled_axes(ax, "mean excitatory rate $v_E$", "overlap m")
    points = field.fixed_points()
    heights = _span(np.r_[-0.05, 1, points.overlap, paths[1].ravel()], margin=0.04)
    nullcline, loop = field.rate_nullcline(heights), field.overlap_nullcline()
    widths = _span(np.r_[nullcline, nullcline.max() + 0.02, paths[0].ravel()], margin=0.25)
    flow = field.flow(*np.meshgrid(widths, heights))
    ax.streamplot(widths, heights, *flow, color="0.85", linewidth=0.6, density=0.8, zorder=1)
    ax.plot(nullcline, heights, color=colour(0), label="$dv_E/dt = 0$")
    ax.plot(*loop, color=colour(2), label="dm/dt = 0")
    ax.axhline(0, color=colour(2))
    if paths[0].size:
        columns = (path.reshape(-1, path.shape[-1]).T for path in paths)
        ax.plot(*columns, color=colour(1), lw=1.2)[0].set_label("simulation")
    for stable, name, fill in ((True, "stable", THEORY), (False, "unstable", "white")):
        if (chosen := points.stable == stable).any():
            style: Any = {"color": THEORY, "markerfacecolor": fill, "label": name}
            ax.plot(points.rate[chosen], points.overlap[chosen], "o", **style)
    ax.set(xlim=widths[[0, -1]], ylim=heights[[0, -1]])
    ax.legend(fontsize="small", edgecolor="none", loc="center right")
    return ax


def mean_field_diagram(field: EIMeanField, strongest: float = 15.0, ax: Axes | None = None) -> Axes:
    """The overlap of every fixed point of `field`, as the memory's strength rises from zero."""
    ax = labelled_axes(ax, r"memory strength $\beta$", "overlap m")
    background, memory = field.branches(strongest)
    _branch(ax, background, labelled=True)
    _branch(ax, memory, labelled=False)
    start, stop = np.minimum(field.bistable_range(), strongest)
    if stop > start:
        ax.axvspan(start, stop, color=colour(0), alpha=0.12, lw=0, label="bistable")
    ax.set_xlim(0, strongest)
    ax.legend(frameon=False, fontsize="small", loc="upper left")
    return ax


def _branch(ax: Axes, points: EIFixedPoints, *, labelled: bool) -> None:
    # The unstable stretches reach one point further, so that the curve has no gaps.
    unstable = ~points.stable
    unstable[1:] |= ~points.stable[:-1]
    unstable[:-1] |= ~points.stable[1:]
    for shown, dashes, name in ((points.stable, "-", "stable"), (unstable, "--", "unstable")):
        overlaps = np.where(shown, points.overlap, np.nan)
        ax.plot(points.strength, overlaps, dashes, color=THEORY, label=name if labelled else None)


def _span(values: np.ndarray, margin: float) -> np.ndarray:
    low, high = np.nanmin(values), np.nanmax(values)
    return np.linspace(low - margin * (high - low), high + margin * (high - low), 100)
