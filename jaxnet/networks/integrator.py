"""Seung's eye-position integrator: a line attractor."""

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_count, as_floats, as_real, check_neurons
from jaxnet.core.limits import require_memory
from jaxnet.core.precision import matmul
from jaxnet.networks.coordinates import Line
from jaxnet.networks.gains import Gain
from jaxnet.networks.rate import RateNetwork
from jaxnet.weights.matrices import LowRank

# The nonlinear network is fitted to hold eye positions, plus any command, up to this size.
FITTED_RANGE = 1.2


class Integrator(RateNetwork):
    """A `RateNetwork` with `W = (1 + mistuning) encoder decoder^T`, as `integrator` builds it.

    Attributes:
        encoder: (N,). A command b is the input `b * encoder`.
        decoder: (N,). The eye position is `decoder . rates`.
    """

    encoder: Array
    decoder: Array

    def __init__(
        self,
        encoder: ArrayLike,
        decoder: ArrayLike,
        gain: Gain,
        bias: ArrayLike,
        mistuning: ArrayLike,
        tau: ArrayLike,
    ) -> None:
        self.encoder, self.decoder = as_floats("encoder", encoder), as_floats("decoder", decoder)
        feedback = (1 + as_real("mistuning", mistuning)) * self.encoder
        super().__init__(LowRank(feedback[:, None], self.decoder[:, None]), gain, bias, tau)

    def eye_position(self, rates: ArrayLike) -> Array:
        """(..., N) -> (...)."""
        check_neurons("rates", rates, self.size)
        return matmul(rates, self.decoder)

    def tuning_curves(self, eye_position: ArrayLike) -> Array:
        """The rates at an eye position E, `gain(E encoder + bias)`: (...) -> (..., N)."""
        return self.gain(
            as_floats("eye_position", eye_position)[..., None] * self.encoder + self.bias
        )

    def coordinates(self) -> Line:
        return Line(self.decoder, self.tuning_curves(np.linspace(-1, 1, 16)))


def integrator(
    n: int = 40, mistuning: ArrayLike = 0.0, *, linear: bool = False, tau: ArrayLike = 0.1
) -> Integrator:
    """A network that holds the eye still between saccades. Time is in seconds.

    With a command b, the eye position E follows

        tau dE/dt = mistuning E + b

    so it leaks or runs away with a time constant of `tau / |mistuning|`. That is exact for
    `linear` neurons. Logistic ones, with thresholds spread over the range, are fitted to it by
    least squares, and obey it while `E + b` stays within +-1.2.

    >>> net = jn.integrator(mistuning=-0.01)
    >>> run = jn.simulate(net, net.tuning_curves(0.5), 10.0)
    >>> round(float(net.eye_position(run.final)), 2)
    0.18
    """
    require_memory(
        8000 * as_count("n", n, minimum=2), f"Fitting {n:,} neurons", "Use fewer.", host=True
    )
    index = np.arange(n)
    encoder = (-1.0) ** index * (2 + 2 * (7 * index % n) / (n - 1))
    if linear:
        return Integrator(
            encoder, encoder / (encoder @ encoder), jax.nn.identity, 0, mistuning, tau
        )
    bias = -encoder * np.linspace(-1.5, 1.5, n)
    positions = np.linspace(-FITTED_RANGE, FITTED_RANGE, 201)
    curves = 1 / (1 + np.exp(-(np.outer(positions, encoder) + bias)))
    # Ridge regression in its dual form, whose cost grows only in proportion to n.
    kernel = curves @ curves.T + 1e-6 * len(positions) * np.eye(len(positions))
    decoder = curves.T @ np.linalg.solve(kernel, positions)
    return Integrator(encoder, decoder, jax.nn.sigmoid, bias, mistuning, tau)
