"""Figures of training and tuning."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from jaxnet.plot._style import colour, labelled_axes

if TYPE_CHECKING:
    from jaxnet.tuning.fitting import Fit
    from jaxnet.tuning.tune_drift import Tuning


def losses(fitted: "Fit", ax: Axes | None = None) -> Axes:
    """The loss at each step of `jn.fit`, on a log scale if it is always positive."""
    ax, values = labelled_axes(ax, "step", "loss"), np.asarray(fitted.losses)
    ax.plot(values, color=colour(0), lw=1.2)
    ax.set_yscale("log" if (values > 0).all() else "linear")
    return ax


def tuning(tuned: "Tuning", ax: Axes | None = None, *, log: bool = False) -> Axes:
    """The simulated drift from each held-out position, before and after `jn.tune_drift`.

    With `log` it is the speed on a log scale, which shows what is left. On a torus, it is the
    drift along the first axis.
    """
    quantity = "speed" if log else "velocity"
    ax = labelled_axes(ax, "starting coordinate", f"drift {quantity} (per unit time)")
    first_axis = np.s_[..., 0] if tuned.coordinates.shape[-1] == 2 else np.s_[...]
    after = f"after: {tuned.after:.2g} rms" if tuned.ok else "after: failed"
    stages = [
        (f"before: {tuned.before:.2g} rms", tuned.velocity_before, colour(1), "o"),
        (after, tuned.velocity_after, colour(0), "s"),
    ]
    for label, velocity, tint, marker in stages:
        x, y = tuned.coordinates[first_axis].ravel(), velocity[first_axis].ravel()
        ax.plot(x, np.abs(y) if log else y, marker, color=tint, markersize=4, label=label)
    ax.set_yscale("log" if log else "linear")
    ax.legend(
        frameon=False,
        fontsize="small",
        ncols=3,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        columnspacing=1,
        handletextpad=0.3,
    )
    return ax
