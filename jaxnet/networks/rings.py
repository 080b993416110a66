"""The three classic rings. Each picks the cheapest form of its weights that is exact."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.checks import as_count, as_floats, as_positive, is_concrete
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.networks.base import Network, angles_of
from jaxnet.networks.gains import DivisiveNormalisation
from jaxnet.networks.rate import RateNetwork
from jaxnet.weights.circulant import Harmonics, cheapest_circulant


def ring_positions(n: int) -> np.ndarray:
    """Preferred angles 2 pi i / n. A grid with both 0 and 2 pi would pull bumps to the twin."""
    n = as_count("n", n, minimum=3)
    require_memory(64 * n, f"A ring of {n:,} neurons", "Use fewer neurons.", host=True)
    return np.arange(n) * (2 * np.pi / n)


def ring(n: int, *, tau: ArrayLike = 1.0) -> RateNetwork:
    """A ring with a smooth gain, which holds a bump at any angle.

    In rate form with a logistic gain, a bias of 1, and, for neurons an angle d apart,

        W = (-20 + 15 (exp(3 cos d) / I0(3) - 1)) / n

    >>> jn.ring(1024).weights.shape
    (1024, 1024)
    """
    angles = ring_positions(n)
    kernel = (-20 + 15 * (np.exp(3 * np.cos(angles)) / np.i0(3) - 1)) / n
    return RateNetwork(cheapest_circulant(kernel), bias=1.0, tau=tau, positions=angles)


def cosine_ring(
    n: int,
    j0: ArrayLike = -2.0,
    j1: ArrayLike = 4.0,
    bias: ArrayLike = 1.0,
    *,
    tau: ArrayLike = 1.0,
) -> RateNetwork:
    """The threshold-linear ring in rate form, with `W = (j0 + j1 cos d) / n`.

    It holds a bump when `j1 > 2` and `j0` is negative enough to keep the rates finite.
    """
    angles = ring_positions(n)
    weights = Harmonics(n, [as_floats("j0", j0) / n, as_floats("j1", j1) / n])
    return RateNetwork(weights, jax.nn.relu, bias, tau, positions=angles)


def gaussian_ring(
    n: int,
    width: ArrayLike = 0.5,
    strength: ArrayLike = 4.0,
    inhibition: ArrayLike = 8.1,
    *,
    tau: ArrayLike = 1.0,
) -> RateNetwork:
    """The ring of Wu, Amari and Wong, in voltage form with divisive normalisation.

        W = strength exp(-d^2 / (2 width^2)) / (sqrt(2 pi) width)
        r = u^2 / (1 + inhibition sum(u^2))

    There is no factor 1/n. Silence is stable too, so a bump needs a cue.
    """
    angles = ring_positions(n)
    checked_width = as_positive("width", width)
    # NumPy's float64 tells the kernel's own modes from rounding.
    xp, spread = (np, np.asarray(width, float)) if is_concrete(width) else (jnp, checked_width)
    distance = np.minimum(angles, 2 * np.pi - angles)
    profile = xp.exp(-0.5 * (distance / spread) ** 2) / (np.sqrt(2 * np.pi) * spread)
    weights = cheapest_circulant(profile) * as_floats("strength", strength)
    gain = DivisiveNormalisation(inhibition)
    return RateNetwork(weights, gain, tau=tau, form="voltage", positions=angles)


def cue(net: Network, angle: ArrayLike, width: ArrayLike = 0.5) -> Array:
    """An input that peaks at 1 for the neurons that prefer `angle`: `exp(-d^2 / (2 width^2))`.

    `angle` is (...), or (..., 2) on a torus, and the result is (..., N).

    >>> jn.cue(jn.ring(4), jnp.pi, width=1.0).round(2).tolist()[2]
    1.0
    """
    angle, width = as_floats("angle", angle), as_positive("width", width)
    positions = angles_of(net).positions
    rows = positions.shape[:-1]
    if rows and angle.shape[-1:] != rows:
        raise InputError(
            f"`angle` must have shape (..., {rows[0]}), one for each row of `net.positions`, not "
            f"{angle.shape}. To cue one of several maps, pass `single_map(net, index)`."
        )
    offset = positions - angle[..., None]
    # Rounding wraps an angle several times faster than a remainder does.
    squared = jnp.square(offset - 2 * np.pi * jnp.round(offset * (0.5 / np.pi)))
    return jnp.exp((squared.sum(axis=-2) if rows else squared) * (-0.5 / width**2))
