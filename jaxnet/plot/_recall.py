"""Figures of single recalls: overlaps, energy, and states as images."""

import math

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxnet.core.errors import InputError
from jaxnet.memories.recall import Recall
from jaxnet.plot._style import colour, labelled_axes

_NAMED_PATTERNS = 3
_FAINT = "#BBBBBB"


def recall(out: Recall, ax: Axes | None = None, *, trial: int = 0) -> Axes:
    """One trial of `jn.recall`: its final overlaps, or the overlaps or energy that were recorded.

    `trial` counts through the batch axes in row-major order.
    """
    final = _one_trial(out, out.overlaps, trial)
    if out.recorded == "overlaps":
        ax, history = labelled_axes(ax, "sweep", "overlap m"), _one_trial(out, out.history, trial)
        ranked = np.argsort(-abs(history).max(0), kind="stable")
        for rank, pattern in enumerate(ranked[:_NAMED_PATTERNS]):
            ax.plot(history[:, pattern], "o-", ms=4, color=colour(rank), label=f"pattern {pattern}")
        if len(others := history[:, ranked[_NAMED_PATTERNS:]].T):
            span = np.arange(len(history)), others.min(0), others.max(0)
            ax.fill_between(*span, color=_FAINT, alpha=0.5, lw=0, label="the others")
        ax.legend(frameon=False, fontsize="small")
    elif out.recorded == "energy":
        ax = labelled_axes(ax, "sweep", "energy E")
        ax.plot(_one_trial(out, out.history, trial), "o-", ms=4, color=colour(0))
    else:
        ax = labelled_axes(ax, "pattern", "final overlap m")
        ax.axhline(0, color=_FAINT, lw=0.8)
        ax.vlines(np.arange(len(final)), 0, final, color=colour(0))
        ax.plot(final, "o", ms=3, color=colour(0))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def images(states: ArrayLike, shape: tuple[int, int], ax: Axes | None = None) -> Axes:
    """States as images of this (height, width), with firing neurons dark.

    (N,) is one image, (columns, N) a row of them, and (rows, columns, N) a grid.
    """
    tiled = _tiled(states, shape)
    ax = labelled_axes(ax, "", "")
    ax.imshow(tiled, cmap="Greys", vmin=-0.1, vmax=1.1)
    ax.set(xticks=[], yticks=[], frame_on=False)
    return ax


def animate_recall(out: Recall, shape: tuple[int, int], ax: Axes | None = None) -> FuncAnimation:
    """The images of `jn.recall(..., record="states")`, a frame a sweep.

    Keep it with `.save("recall.gif")`, or show it in a notebook with `.to_jshtml()`.
    """
    if out.recorded != "states":
        raise InputError('To animate a recall, run it with `record="states"`.')
    frames = np.moveaxis(np.asarray(out.history), -2, 0)
    axes = images(frames[0], shape, ax)

    def draw(sweep: int) -> list:
        axes.images[-1].set_data(_tiled(frames[sweep], shape))
        return [axes.images[-1], axes.set_title(f"sweep {sweep}" if sweep else "cue")]

    figure = axes.get_figure(root=True)
    assert figure is not None
    return FuncAnimation(figure, draw, len(frames), interval=400)


def _one_trial(out: Recall, values: ArrayLike | None, trial: int) -> np.ndarray:
    if not 0 <= trial < out.sweeps.size:
        raise InputError(f"`trial` must be from 0 to {out.sweeps.size - 1}, not {trial}.")
    return np.asarray(values)[np.unravel_index(trial, out.sweeps.shape)]


def _tiled(states: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    """One picture of all the states, with blank gaps between them."""
    firing = np.asarray(states) > 0
    if len(shape) != 2 or not 1 <= firing.ndim <= 3 or firing.shape[-1] != math.prod(shape):
        raise InputError(
            f"Images of shape {shape} need states of shape (..., {math.prod(shape)}) with at most "
            f"two batch axes, not {firing.shape}."
        )
    rows, columns = (1, 1, *firing.shape[:-1])[-2:]
    gap = 1 + shape[1] // 16
    tiles = firing.reshape(rows, columns, *shape).astype(float)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (0, gap), (0, gap)), constant_values=np.nan)
    return tiles.swapaxes(1, 2).reshape(rows * (shape[0] + gap), -1)[:-gap, :-gap]
