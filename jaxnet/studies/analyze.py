"""The whole linear analysis of one network, from one Schur form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from jaxnet.analysis.linear.gain import transient_gain
from jaxnet.analysis.linear.pseudospectra import (
    departure_from_normality,
    kreiss_constant,
    pseudospectrum,
)
from jaxnet.analysis.linear.structure import check_dale, matrix_class
from jaxnet.analysis.linearisation import Linearisation, linearize
from jaxnet.core.devices import few_threads
from jaxnet.core.progress import progress_bar
from jaxnet.networks.base import weights_of
from jaxnet.numerics.leading import DENSE_SIZE
from jaxnet.sweeps.datasets import with_provenance
from jaxnet.weights.base import AbstractWeights, is_weights

_LEADING_MODES = 6
_IMAGE_SIZE = 500


@few_threads
def analyze(
    net: Any,
    state: Any = None,
    *,
    input: Any = None,
    labels: Sequence[str] | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Dale's law, modes, transient gain and pseudospectra of a network, linearised at `state`.

    Above 2,000 neurons it finds only the six slowest modes and the gain, with no dense matrix.
    What a network doesn't have, such as a peak gain if it is unstable, is left out.

    Returns:
        A dataset with `growth_rate`, `frequency` and `time_constant` by mode; `gain` by time;
        `peak_gain`, `peak_time` and, by neuron, `amplified_state` and `dale_sign`; `distance` by
        `y` and `x`, for the point x + iy; `numerical_abscissa`, `departure` and `kreiss`;
        a picture of the `weights`; and the attributes `stability` and `matrix_class`.

    >>> data = jn.analyze(jn.balanced_pair())
    >>> data.stability, round(float(data["peak_gain"]), 3)
    ('stable', 2.643)
    """
    system = linearize(net, state, input)
    parts = [_modes, _gain] if system.large else [_modes, _gain, _pseudospectra]
    data = xr.Dataset(coords={"neuron": np.arange(system.size)})
    if is_weights(weights := weights_of(net)):
        data = _structure(weights, labels) if weights.shape == 2 * (system.size,) else data
    with progress_bar("Analysing", len(parts), show=progress) as advance:
        for part in parts:
            data.update(part(system))
            advance(1)
    return with_provenance(data, stability=system.stability)


def _structure(weights: AbstractWeights, labels: Sequence[str] | None) -> xr.Dataset:
    size, matrix = weights.shape[0], weights.entries()
    data = xr.Dataset(coords={"neuron": np.arange(size) if labels is None else list(labels)})
    data.attrs["matrix_class"] = matrix_class(weights)
    if matrix is None and size > DENSE_SIZE:
        return data
    matrix = np.asarray(weights.as_matrix()) if matrix is None else matrix
    dale = check_dale(weights)
    data["dale_sign"] = "neuron", dale.signs
    data["breaks_dale"] = "neuron", np.isin(np.arange(size), dale.offenders)
    data["connections"] = int((matrix != 0).sum())

    # A large matrix is shown as the mean weights between groups of neighbouring neurons.
    groups = np.arange(size) * min(size, _IMAGE_SIZE) // size
    mean = scipy.sparse.csr_array((1 / np.bincount(groups)[groups], (groups, np.arange(size))))
    image = mean @ matrix @ mean.T
    data["weights"] = ("post", "pre"), image.toarray() if scipy.sparse.issparse(image) else image
    return data


def _modes(system: Linearisation) -> dict[str, Any]:
    eigenvalues = system.slowest(_LEADING_MODES if system.large else system.size)
    return {
        "growth_rate": ("mode", eigenvalues.real),
        "frequency": ("mode", eigenvalues.imag),
        "time_constant": ("mode", system.time_constants(eigenvalues)),
        "numerical_abscissa": system.steepest_growth[0],
    }


def _gain(system: Linearisation) -> dict[str, Any]:
    if system.stability != "stable" and system.amplifies:
        return {}
    gain = transient_gain(system)
    return {
        "gain": xr.DataArray(gain.gains, {"time": gain.times}),
        "peak_gain": gain.peak,
        "peak_time": gain.time,
        "amplified_state": ("neuron", gain.initial_state),
    }


def _pseudospectra(system: Linearisation) -> dict[str, Any]:
    grid = pseudospectrum(system)
    return {
        "distance": xr.DataArray(grid.distance, {"y": grid.imag, "x": grid.real}),
        "departure": departure_from_normality(system),
        **({"kreiss": kreiss_constant(system)} if system.stability == "stable" else {}),
    }
