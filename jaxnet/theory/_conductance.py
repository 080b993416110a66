"""Where a rate model comes from: the mean field of a random conductance-based network."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import solve_ivp
from scipy.special import expit

from jaxnet.core.errors import InputError, SolveError
from jaxnet.theory._ei_memory import normal_grid, one_number
from jaxnet.theory._numerics import Floats, together, within


class ConductanceMeanField(NamedTuple):
    """The population's rate, and the mean and variance across neurons of the summed conductance."""

    rate: float
    mean: float
    variance: float


def conductance_mean_field(
    reversal: ArrayLike,
    mean: ArrayLike,
    deviation: ArrayLike,
    *,
    rest: float = -65.0,
    threshold: float = -50.0,
    width: float = 5.0,
) -> ConductanceMeanField:
    """The steady state that leaky neurons with independent random conductances reach from silence.

    The sums `G = sum_j A_ij g_j` and `H = sum_j A_ij g_j E_j` are jointly Gaussian across neurons:

        <G> = <g> sum_j mean_j,   var G = <g^2> sum_j deviation_j^2,   and likewise with E_j
        g = sigmoid((V - threshold) / width),   V = (rest + H) / (1 + G)

    so the rate `<g>` is the gain smoothed by that Gaussian, and is solved for along with `<g^2>`.

    Args:
        reversal: (N,), each presynaptic neuron's reversal potential.
        mean: The mean of each column of A, a scalar or (N,).
        deviation: Its standard deviation.
        rest: The resting potential plus any constant current.
        threshold: As in `jn.ConductanceNetwork`.
        width: Likewise.

    >>> reversal = np.repeat([0, -80], 500)
    >>> round(jn.theory.conductance_mean_field(reversal, 0.004, 0.004, rest=-45.0).rate, 3)
    0.853
    """
    reversal, mean, deviation = together(
        reversal=within("reversal", reversal, -np.inf),
        mean=within("mean", mean, 0),
        deviation=within("deviation", deviation, 0),
    )
    if reversal.ndim != 1 or not reversal.size:
        raise InputError(f"`reversal` must have shape (N,), not {reversal.shape}.")
    rest, threshold = one_number("rest", rest, -np.inf), one_number("threshold", threshold, -np.inf)
    width = one_number("width", width, 0, strict=True)

    # Per unit of <g> and of <g^2>: the mean of (G, H), and its scatter at each point of a grid.
    factors = np.stack([np.ones_like(reversal), reversal])
    variances, axes = np.linalg.eigh((factors * deviation**2) @ factors.T)
    z, weights = normal_grid(4)
    points, weights = np.reshape(np.meshgrid(z, z), (2, -1)), np.outer(weights, weights).ravel()
    centre, scatter = factors @ mean, axes * np.sqrt(np.abs(variances)) @ points

    def relaxation(_: float, moments: Floats) -> Floats:
        total, pull = moments[0] * centre[:, None] + np.sqrt(abs(moments[1])) * scatter
        rates = expit(((rest + pull) / (1 + np.maximum(total, 0)) - threshold) / width)
        return np.array([rates @ weights, rates**2 @ weights]) - moments

    moments = solve_ivp(relaxation, (0, 1e4), [0, 0], "LSODA", rtol=1e-9, atol=1e-13).y[:, -1]
    if np.abs(relaxation(0, moments)).max() > 1e-7:
        raise SolveError("The mean field does not settle: it is at or past a bifurcation.")
    rate, squared = moments
    return ConductanceMeanField(
        float(rate), float(rate * centre[0]), float(squared * np.sum(deviation**2))
    )
