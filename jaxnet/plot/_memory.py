"""Figures of the studies of binary memories."""

from fractions import Fraction
from typing import Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from jaxnet import theory
from jaxnet.plot._style import THEORY, colour, labelled_axes, measured_points
from jaxnet.theory._numerics import tail

_DASHES = ("-", "--", ":")
_PHASE_LABELS = {
    "retrieval": (0.03, 0.2),
    "spin glass": (0.12, 1.15),
    "paramagnet": (0.01, 1.4),
    "$T_M$": (0.055, 0.6),
    "$T_g$": (0.15, 1.47),
}


def capacity(data: xr.Dataset, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """The fraction retrieved against the load, from `jn.capacity`, with each size's fit.

    To compare studies on one `ax`, give each a `label`. Theories are then left out.
    """
    criterion = data.attrs["criterion"]
    test = "exactly" if criterion == 1 else f"to an overlap above {criterion:g}"
    ax, unit = _load_axes(data, ax, f"fraction retrieved {test}")
    for cells, style in _series(data, ax, label):
        _sample_means(ax, cells["retrieved"], "load", unit, **style)
        middle, width = cells["half_load"].item(), cells["width"].item()
        loads = np.linspace(cells["load"].min().item(), cells["load"].max().item(), 300)
        fitted = tail((loads - middle) / width)
        if np.isnan(width) or "given_patterns" in data.attrs:  # no fit, or none for the tails
            loads, fitted = cells["load"].values, cells["retrieved"].mean("sample").values
        ax.plot(unit * loads, fitted, color=style["color"], lw=1, alpha=0.5)
    if label is None and np.isfinite(closest := _closest_theory(data)[-1]):
        ax.axvline(closest, color=THEORY, lw=1.2, label=_theory_label(data))
    ax.set_ylim(-0.03, 1.03)
    _legend(ax)
    return ax


def overlap(data: xr.Dataset, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """The mean final overlap against the load, from `jn.capacity`, beside any theory of it.

    `label` is as in `capacity`.
    """
    ax, unit = _load_axes(data, ax, "mean final overlap")
    for cells, style in _series(data, ax, label):
        _sample_means(ax, cells["overlap"], "load", unit, **style)
        means = cells["overlap"].mean("sample")
        ax.plot(unit * cells["load"], means, color=style["color"], lw=1, alpha=0.25)
    shown = [*data["load"].values, _closest_theory(data)[-1]]
    loads = np.linspace(0.9 * np.nanmin(shown), 1.03 * np.nanmax(shown), 600)
    theories = _overlap_theories(data, loads) if label is None else {}
    for dashes, (name, curve) in zip(_DASHES, theories.items(), strict=False):
        ax.plot(loads, curve, dashes, color=THEORY, lw=1.2, label=name)
    _legend(ax, "lower left" if theories else "best")
    return ax


def half_load(data: xr.Dataset, ax: Axes | None = None) -> Axes:
    """The half load against 1/sqrt(N), from `jn.capacity`, with its extrapolations."""
    ax = labelled_axes(ax, r"$1/\sqrt{N}$", f"half load {data.attrs['load_definition']}")
    x = data["size"].values ** -0.5
    for index, (_, cells) in enumerate(_by_size(data)):
        value, error = cells["half_load"], cells["half_load_error"]
        measured_points(ax, x[index], value, error, color=colour(index), zorder=3)
    ax.locator_params("x", nbins=5)
    reach = np.linspace(0, 1.05 * x.max(), 100)
    if np.isfinite(predicted := _closest_theory(data)).all():
        curve = (reach[[0, -1]], predicted[[0, 0]]) if np.ptp(predicted) == 0 else (x, predicted)
        ax.plot(*curve, color=THEORY, lw=1.2, label=_theory_label(data, at_size=False))
    if "exponent" in data.dims and data["extrapolated_load"].notnull().all():
        for index, exponent in enumerate(data["exponent"].values):
            fit, power = data.isel(exponent=index), Fraction(exponent).limit_denominator(9)
            limit, error = fit["extrapolated_load"].item(), fit["extrapolated_load_error"].item()
            line = limit + fit["slope"].item() * reach ** (2 * exponent)
            label = f"fit in $N^{{-{power}}}$: {limit:.4f} ± {error:.4f}"
            ax.plot(reach, line, _DASHES[index + 1], color="0.4", lw=1.2, label=label)
            measured_points(ax, 0, limit, error, color="0.4", markerfacecolor="white", zorder=3)
    if "crossing_load" in data and data["crossing_load"].notnull():
        limit, error = data["crossing_load"].item(), data["crossing_load_error"].item()
        label = f"curves cross: {limit:.4f} ± {error:.4f}"
        measured_points(ax, 0, limit, error, fmt="s", color=THEORY, zorder=4, label=label)
    ax.legend(frameon=False, fontsize="small")
    return ax


def basins(data: xr.Dataset, ax: Axes | None = None) -> Axes:
    """The least overlap of a cue that retrieves, against the load, from `jn.basins`."""
    ax = labelled_axes(ax, "load P/N", "least overlap of a cue that retrieves")
    loads, critical = data["load"].values, data["critical_overlap"].values
    label = f"half retrieved, N = {data.attrs['size']:,}"
    measured_points(
        ax, loads, critical, data["critical_overlap_error"], color=colour(0), label=label
    )
    if "amari_maginu_overlap" in data:
        loads = np.linspace(0.002, theory.amari_maginu_capacity() - 1e-4, 100)
        basin = theory.amari_maginu_basin(loads)
        ax.plot(loads, basin, color=THEORY, lw=1.2, label="Amari-Maginu approximation")
    ax.set(xlim=(0, None), ylim=(0, None))
    ax.legend(frameon=False, fontsize="small")
    return ax


def sparse_capacity(data: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Capacity against the coding level, from `jn.sparse_capacity`, for each background."""
    ax = labelled_axes(ax, "coding level f", "capacity P/N")
    for index, background in enumerate(data["background"].values):
        measured, label = data["capacity"].isel(background=index), f"background {background:g}"
        _sample_means(ax, measured, "coding_level", color=colour(index), label=label)
    given = data["coding_level"].values
    levels = np.geomspace(0.8 * given.min(), min(1.2 * given.max(), max(given.max(), 0.9)), 12)
    ax.loglog(levels, theory.sparse_capacity(levels), color=THEORY, lw=1.2, label="replica theory")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    ax.legend(frameon=False, fontsize="small")
    return ax


def phase_diagram(ax: Axes | None = None) -> Axes:
    """The Hopfield network's phases over load and temperature, in replica-symmetric theory."""
    ax = labelled_axes(ax, "load P/N", "temperature T")
    temperatures, loads = np.linspace(0, 1, 200), np.linspace(0, np.sqrt(0.2), 100) ** 2
    boundary, freezing = (
        theory.hopfield_capacity(temperatures),
        theory.spin_glass_temperature(loads),
    )
    ax.fill_betweenx(temperatures, 0, boundary, color=colour(0), alpha=0.12, lw=0)
    ax.plot(boundary, temperatures, color=THEORY, lw=1.2)
    ax.plot(loads, freezing, "--", color=THEORY, lw=1.2)
    for name, place in _PHASE_LABELS.items():
        ax.annotate(name, place, va="center")
    ax.set(xlim=(0, 0.2), ylim=(0, 1.55))
    ax.locator_params("x", nbins=4)
    return ax


def _by_size(data: xr.Dataset) -> list[tuple[int, xr.Dataset]]:
    """Each size, with the loads that it was tested at."""
    return [
        (size, data.sel(size=size).dropna("load", how="all", subset=["retrieved"]))
        for size in data["size"].values.tolist()
    ]


def _load_axes(data: xr.Dataset, ax: Axes | None, ylabel: str) -> tuple[Axes, int]:
    """Axes of the load, and 1; or for a user's patterns, axes of their number, and N."""
    if "given_patterns" not in data.attrs:
        return labelled_axes(ax, f"load {data.attrs['load_definition']}", ylabel), 1
    ax = labelled_axes(ax, "patterns stored", ylabel)
    ax.set_xscale("log")  # rules differ a hundredfold on correlated patterns
    ax.xaxis.set_major_formatter("{x:g}")
    return ax, data["size"].item()


def _series(data: xr.Dataset, ax: Axes, label: str | None) -> list[tuple[xr.Dataset, dict]]:
    """Each size's cells, with a label and a colour that the axes don't have yet."""
    series = []
    for index, (size, cells) in enumerate(_by_size(data), len(ax.containers)):
        names = [label] * bool(label) + [f"N = {size:,}"] * (not label or data.sizes["size"] > 1)
        series.append((cells, {"color": colour(index), "label": ", ".join(map(str, names))}))
    return series


def _legend(ax: Axes, place: Literal["best", "lower left"] = "best") -> None:
    for text in ax.legend(frameon=False, fontsize="small", loc=place).get_texts():
        text.set_parse_math(False)  # a user's label stays text


def _closest_theory(data: xr.Dataset) -> np.ndarray:
    """Its load at each size, or NaN."""
    if "theory" not in data.dims:
        return np.full(data.sizes["size"], np.nan)
    return data["theory_load"].values[:, 0]


def _sample_means(ax: Axes, values: xr.DataArray, along: str, unit: int = 1, **style: str) -> None:
    count = values.count("sample")
    error = values.std("sample") / np.sqrt((count - 1).where(count > 1))
    measured_points(ax, unit * values[along], values.mean("sample"), error, **style)


def _theory_label(data: xr.Dataset, *, at_size: bool = True) -> str:
    loads = _closest_theory(data)
    name = data["theory"].values[0].replace("_", " ")
    if np.ptp(loads) == 0:
        return f"{name}: {loads[-1]:.4g}"
    return f"{name} at N = {data['size'].values[-1]:,}" if at_size else name


def _overlap_theories(data: xr.Dataset, loads: np.ndarray) -> dict[str, np.ndarray]:
    if "coding_level" in data.attrs:
        level, threshold = data.attrs["coding_level"], data.attrs["threshold"]
        return {"replica": theory.sparse_overlap(loads, level, threshold)}
    if "rule" in data.attrs:
        return {}
    if "degree" in data.attrs:
        size, degree = data["size"].values[-1], data.attrs["degree"]
        counts = np.maximum(1, loads * float(size) ** (degree - 1))
        return {"signal to noise": 1 - 2 * theory.dense_bit_error(size, counts, degree)}
    simple = {"signal to noise": theory.signal_to_noise_overlap(loads)}
    return (
        simple if "inputs" in data.attrs else {"replica": theory.hopfield_overlap(loads), **simple}
    )
