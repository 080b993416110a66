"""Any simulation over time."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from jaxnet.core.errors import InputError
from jaxnet.plot._style import colour, labelled_axes

if TYPE_CHECKING:
    from jaxnet.simulation.simulate import Run


def traces(run: "Run", ax: Axes | None = None, *, most: int = 24, ylabel: str = "activity") -> Axes:
    """What a run recorded against time: a line for each neuron of each trial, up to `most`.

    Where there are more, the lines are an even sample of them.
    """
    if not hasattr(run.states, "shape"):
        raise InputError("This run recorded a pytree. Pick one array with `observe=`.")
    lines = np.moveaxis(np.asarray(run.states), run.status.ndim, -1).reshape(-1, len(run.times))
    shown = np.linspace(0, len(lines) - 1, min(most, len(lines))).round().astype(int)
    ax = labelled_axes(ax, "time", ylabel)
    for index, line in enumerate(lines[shown]):
        ax.plot(run.times, line, color=colour(index), linewidth=1)
    return ax
