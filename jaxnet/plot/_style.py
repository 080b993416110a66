"""What all figures share: colours that colour-blind readers can tell apart, and their axes."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# The Okabe-Ito palette, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
THEORY = "#222222"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


MARKS: dict[str, dict[str, Any]] = {
    "stable": {"marker": "o", "color": colour(0)},
    "marginal": {"marker": "s", "color": colour(2)},
    "unstable": {"marker": "o", "color": colour(1), "markerfacecolor": "white"},
}


def labelled_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """The given axes, or those of a new figure, with their labels set."""
    if ax is None:
        ax = plt.subplots(figsize=(5.5, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def measured_points(ax: Axes, x: Any, y: Any, error: Any = None, **style: Any) -> None:
    """Simulation is drawn as points with error bars; theory as lines."""
    ax.errorbar(x, y, error, **{"fmt": "o", "markersize": 4, "capsize": 2, **style})
