"""Commands that move an integrator's eye."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnet.core.checks import as_floats, as_number
from jaxnet.core.errors import InputError
from jaxnet.networks.integrator import Integrator
from jaxnet.simulation.inputs import Sampled


def saccades(net: Integrator, times: Any, sizes: Any, duration: float = 0.05) -> Sampled:
    """The input that moves the eye by each of `sizes`, (..., S), starting at `times`, (S,).

    Each is a pulse of `size * tau / duration` along `net.encoder`. Logistic neurons saturate, and
    the eye falls short, if that pulse plus the eye's position passes +-1.2: lengthen `duration`.

    >>> net = jn.integrator(linear=True)
    >>> run = jn.simulate(net, jnp.zeros(40), 3.0, jn.saccades(net, [1.0, 2.0], [0.5, -0.2]))
    >>> round(float(net.eye_position(run.final)), 3)
    0.3
    """
    if not isinstance(net, Integrator):
        raise InputError(f"`net` must come from `integrator`; this is a {type(net).__name__}.")
    starts, sizes = (
        np.atleast_1d(as_floats("times", times)),
        jnp.atleast_1d(as_floats("sizes", sizes)),
    )
    if starts.ndim != 1 or sizes.shape[-1:] != starts.shape:
        raise InputError(
            f"`times` must be (S,) and `sizes` (..., S), not {starts.shape} and {sizes.shape}."
        )
    starts = starts.astype(float)  # so that a late saccade keeps its width
    edges = np.column_stack([starts, starts + as_number("duration", duration)]).ravel()
    if np.any(np.diff(edges) <= 0):
        raise InputError(f"`times` must increase by more than a saccade's duration, {duration:g}.")
    commands = jnp.stack([sizes, jnp.zeros_like(sizes)], axis=-1).reshape(*sizes.shape[:-1], -1, 1)
    return Sampled(edges, commands * (net.encoder * net.tau / duration))
