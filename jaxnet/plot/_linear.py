"""Figures of linear analysis."""

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogFormatterSciNotation, MaxNLocator

from jaxnet.networks.base import matrix_in
from jaxnet.plot._style import THEORY, colour, labelled_axes

if TYPE_CHECKING:
    import xarray as xr

    from jaxnet.analysis.linear.gain import TransientGain
    from jaxnet.analysis.linear.modes import Modes, SchurForm
    from jaxnet.analysis.linear.pseudospectra import Pseudospectrum


def weights(weights: Any, ax: Axes | None = None) -> Axes:
    """A weight matrix, or a network's: excitation in red and inhibition in blue."""
    matrix = np.asarray(matrix_in(weights).as_matrix())
    return _draw_matrix(matrix, matrix.shape, "neuron", "weight", ax)


def schur_form(form: "SchurForm", ax: Axes | None = None) -> Axes:
    """The sizes of the hidden feedforward weights."""
    sizes = np.abs(form.feedforward)
    return _draw_matrix(sizes, sizes.shape, "pattern", "|feedforward weight| (1 / time)", ax)


def spectrum(eigenvalues: Any, ax: Axes | None = None) -> Axes:
    """Eigenvalues in the complex plane. Those to the right of the dashed line grow."""
    values = np.ravel(eigenvalues)
    ax = labelled_axes(ax, "growth rate (1 / time)", "frequency (rad / time)")
    size = np.clip(50 / np.sqrt(len(values) or 1), 2, 6)
    ax.plot(np.real(values), np.imag(values), "o", color=colour(1), ms=size, mew=0)
    ax.axvline(0, color=THEORY, linestyle="--", linewidth=1)
    return ax


def modes(modes: "Modes", ax: Axes | None = None) -> Axes:
    """Eigenvalues in the complex plane. Modes to the right of the dashed line grow."""
    return spectrum(modes.eigenvalues, ax)


def pseudospectrum(grid: "Pseudospectrum", ax: Axes | None = None) -> Axes:
    """Eigenvalues over the regions that they could reach if the matrix changed by epsilon."""
    ax = spectrum(grid.eigenvalues, ax)
    return _draw_distances(grid.real, grid.imag, grid.distance, ax)


def transient_gain(gain: "TransientGain", ax: Axes | None = None) -> Axes:
    """The gain over time, with its peak."""
    return _draw_gain(gain.times, gain.gains, ax)


def analysis(data: "xr.Dataset", axes: Any = None) -> Any:
    """The result of `jn.analyze` on three axes: the matrix, the spectrum and the gain."""
    if axes is None:
        axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")[1]
    if "weights" in data:
        shape = 2 * (data.sizes["neuron"],)
        label = "weight" if data["weights"].shape == shape else "mean weight"
        _draw_matrix(data["weights"].values, shape, "neuron", label, axes[0])
    else:
        _draw_note("The matrix is not drawn.", axes[0])
    spectrum(data["growth_rate"].values + 1j * data["frequency"].values, axes[1])
    if "distance" in data:
        _draw_distances(data["x"].values, data["y"].values, data["distance"].values, axes[1])
    if "gain" in data:
        _draw_gain(data["time"].values, data["gain"].values, axes[2])
    else:
        _draw_note(f"The network is {data.attrs['stability']},\nso its gain has no peak.", axes[2])
    return axes


def _draw_matrix(
    matrix: np.ndarray, shape: tuple[int, ...], unit: str, label: str, ax: Axes | None
) -> Axes:
    ax = labelled_axes(ax, f"sending {unit}", f"receiving {unit}")
    # A few very strong weights would leave all the others invisible.
    sizes = np.abs(matrix[matrix != 0])
    limit = np.quantile(sizes, 0.98, method="higher") if sizes.size else 1
    extent = -0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5
    image = ax.imshow(matrix, "RdBu_r", vmin=-limit, vmax=limit, extent=extent)
    ax.locator_params(integer=True, nbins=5)
    ax.figure.colorbar(image, ax=ax, label=label, extend="both" if np.any(sizes > limit) else None)
    return ax


def _draw_distances(real: np.ndarray, imag: np.ndarray, distance: np.ndarray, ax: Axes) -> Axes:
    highest = np.log10(distance.max())
    exponents = np.log10(np.maximum(distance, 10 ** (highest - 12)))
    lowest = min(np.quantile(exponents, 0.05), highest - 1.5)
    levels = 10 ** np.asarray(MaxNLocator(8, steps=[1, 2, 5]).tick_values(lowest, highest))
    filled = ax.contourf(
        real, imag, 10**exponents, levels, norm=LogNorm(), cmap="Blues_r", extend="min"
    )
    labels = LogFormatterSciNotation(labelOnlyBase=False, minor_thresholds=(np.inf, np.inf))
    decades = [level for level in levels if np.isclose(np.log10(level), round(np.log10(level)))]
    ax.figure.colorbar(
        filled, ax=ax, label="perturbation ε (1 / time)", ticks=decades, format=labels
    )
    return ax


def _draw_gain(times: np.ndarray, gains: np.ndarray, ax: Axes | None) -> Axes:
    ax = labelled_axes(ax, "time", "largest gain of any state")
    peak = gains.argmax()
    ax.axhline(1, color=THEORY, linestyle="--", linewidth=1)
    ax.plot(times, gains, color=colour(0))
    ax.plot(times[peak], gains[peak], "o", color=colour(1))
    label = f"peak {gains[peak]:.4g} at time {times[peak]:.3g}"
    ax.text(1, 1, label, color=colour(1), ha="right", va="top", transform=ax.transAxes)
    ax.set_ylim(0, 1.15 * gains[peak])
    return ax


def _draw_note(text: str, ax: Axes) -> None:
    ax.set_axis_off()
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)
