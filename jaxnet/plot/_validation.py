"""The figure of one case of `validate`."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxnet.core.errors import InputError
from jaxnet.plot._style import THEORY, colour, labelled_axes, measured_points

_FEW_POINTS = 5
_BAND: Any = {"color": THEORY, "alpha": 0.12, "lw": 0, "label": "tolerance"}


def validation(data: xr.Dataset, case: str, ax: Axes | None = None) -> Axes:
    """One case from `jn.validate`: the prediction with its tolerance, and the measurement."""
    if case not in data["case"].values:
        raise InputError(f"`case` must be one of {', '.join(data['case'].values)}, not {case!r}.")
    row = data.sel(case=case).dropna("point", subset=["x"]).sortby("x")
    x, predicted, tolerance = (row[name].values for name in ("x", "predicted", "tolerance"))
    ax = labelled_axes(ax, row["against"].item(), "")
    if len(x) > _FEW_POINTS:
        ax.plot(x, predicted, color=THEORY, lw=1.2, label="theory")
        ax.fill_between(x, predicted - tolerance, predicted + tolerance, **_BAND)
    else:
        # A line through so few would suggest a curve that the theory doesn't have.
        labels, x = [f"{value:.4g}" for value in x], np.arange(len(x))
        ax.set_xticks(x, labels)
        ax.hlines(predicted, x - 0.3, x + 0.3, color=THEORY, lw=1.2, label="theory")
        ax.bar(x, 2 * tolerance, 0.6, predicted - tolerance, **_BAND)
        ax.use_sticky_edges = False
    style = {"color": colour(0 if row["passed"] else 1), "label": "measured", "zorder": 3}
    measured_points(ax, x, row["measured"].values, row["error"].values, **style)
    ax.ticklabel_format(axis="y", scilimits=(-2, 4), useOffset=False)
    ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower right", bbox_to_anchor=(1.03, 1))
    return ax
