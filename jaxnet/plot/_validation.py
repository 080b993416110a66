"""The figure of one case of `validate`."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxnet.errors import InputError
from jaxnet.plot._style import THEORY, colour, labelled_axes, measured_points


def validation(data: xr.Dataset, case: str, ax: Axes | None = None) -> Axes:
    """One case from `jn.validate`: the prediction with its tolerance, and the measurement."""
    if case not in data["case"].values:
        raise InputError(f"`case` must be one of {', '.join(data['case'].values)}, not {case!r}.")
    row = data.sel(case=case).dropna("point", subset=["x"]).sortby("x")
    x, predicted, tolerance = (row[name].values for name in ("x", "predicted", "tolerance"))
    ax = labelled_axes(ax, row["against"].item(), "")
    if len(x) == 1:
        ax.set_xticks(x)
    # A lone prediction is drawn as a level, so that its band has a width.
    span = x * np.array([0.9, 1.1]) if len(x) == 1 else x
    predicted, tolerance = (np.broadcast_to(part, span.shape) for part in (predicted, tolerance))
    ax.plot(span, predicted, color=THEORY, lw=1.2, label="theory")
    band = predicted - tolerance, predicted + tolerance
    ax.fill_between(span, *band, color=THEORY, alpha=0.12, lw=0, label="tolerance")
    style = {"color": colour(0 if row["passed"] else 1), "label": "measured", "zorder": 3}
    measured_points(ax, x, row["measured"].values, row["error"].values, **style)
    ax.legend(frameon=False, fontsize="small")
    return ax
