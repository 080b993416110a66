"""How the other maps in a network disturb the one that is active."""

import jax.numpy as jnp
import numpy as np

from jaxnet.analysis.manifolds.bumps import bump
from jaxnet.core.errors import InputError
from jaxnet.networks.rate import RateNetwork
from jaxnet.networks.ring_variants import kernel_series, single_map, superimposed
from jaxnet.networks.rings import ring
from jaxnet.weights.base import AbstractWeights


def crosstalk(net: RateNetwork, map: int = 0) -> AbstractWeights:
    """The weights that the other maps of a `multi_ring` add to one, as `drift` should see them.

    They are not weak: each of their modes feeds back on itself through the neurons' mean slope
    g. So an eigenvalue k acts as `k / (1 - g k)`, and without this the drift comes out halved.

    >>> net = jn.multi_ring(jax.random.key(0), 256, maps=2)
    >>> clean = jn.slow_manifold(jn.single_map(net, 0))
    >>> jn.drift(clean, jnp.zeros(3), weights=jn.crosstalk(net, 0)).shape
    (3,)
    """
    single_map(net, map)  # checks that there is such a map
    if net.positions is None or len(net.positions) < 2:
        raise InputError("Cross-talk needs a network that stores at least two maps.")
    rates = np.asarray(bump(ring(128), 0.0))
    series, slope = kernel_series(), np.mean(rates * (1 - rates))
    amplified = np.r_[0, series[1:] / (1 - slope * series[1:] / 2)]
    return superimposed(jnp.delete(net.positions, map, axis=0), amplified)
