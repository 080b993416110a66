"""Rings beyond the classic three: small, two-population, two-dimensional and superimposed."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxnet.core.checks import as_count, as_floats, as_key
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.networks.rate import RateNetwork
from jaxnet.networks.rings import ring, ring_positions
from jaxnet.weights.base import Dense
from jaxnet.weights.blocks import Blocks
from jaxnet.weights.circulant import Circulant, Harmonics, cheapest_circulant
from jaxnet.weights.matrices import LowRank


def small_ring(
    n: int,
    excitation: ArrayLike | None = None,
    inhibition: ArrayLike = -30.0,
    *,
    tau: ArrayLike = 1.0,
) -> RateNetwork:
    """The ring of Noorman and others, which holds any angle with as few as four neurons.

    It is threshold-linear, in voltage form, with `W = (inhibition + excitation cos d) / n` and a
    bias of 1. Only the excitations in `jn.theory.optimal_excitations(n)` make a continuum. The
    default is the one that keeps half the neurons active.

    >>> round(float(6 * jn.small_ring(6).weights.cosines[1]), 4)
    4.0
    """
    angles = ring_positions(as_count("n", n, minimum=4))
    if excitation is None:
        # A shift of the active neurons then feeds back on itself with a gain of exactly one.
        active = angles[: n // 2]
        excitation = n / np.sum(np.sin(active - active.mean()) ** 2)
    series = [as_floats("inhibition", inhibition) / n, as_floats("excitation", excitation) / n]
    return RateNetwork(Harmonics(n, series), jax.nn.relu, 1.0, tau, "voltage", angles)


def ei_ring(n: int, *, tau: ArrayLike = 1.0) -> RateNetwork:
    """A ring of `n` excitatory neurons followed by one of `n` inhibitory neurons.

    The weights obey Dale's law, so they are not symmetric. In rate form with a logistic gain,

        n W_EE = 15 exp(3 cos d) / I0(3)     n W_EI = -20 - 4 cos d     bias_E = 2
        n W_IE = 8 + 4 cos d                 n W_II = -4                bias_I = -1

    >>> jn.ei_ring(128).size
    256
    """
    angles = ring_positions(n)
    excitation = cheapest_circulant(15 * np.exp(3 * np.cos(angles)) / (np.i0(3) * n))
    weights = Blocks(
        [
            [excitation, Harmonics(n, [-20 / n, -4 / n])],
            [Harmonics(n, [8 / n, 4 / n]), Harmonics(n, [-4 / n])],
        ]
    )
    return RateNetwork(weights, bias=np.repeat([2, -1], n), tau=tau, positions=np.tile(angles, 2))


def torus(rows: int, columns: int | None = None, *, tau: ArrayLike = 1.0) -> RateNetwork:
    """A sheet of neurons with wrapped edges, whose bump remembers two angles.

    It is square unless `columns` is given. In rate form with a logistic gain, a bias of 1, and,
    for neurons that are `a` and `b` apart along the two axes,

        W = (-30 + 18 (exp(1.5 (cos a + cos b)) / I0(1.5)^2 - 1)) / (rows columns)

    >>> jn.torus(32).positions.shape
    (2, 1024)
    """
    rows = as_count("rows", rows, minimum=3)
    columns = rows if columns is None else as_count("columns", columns, minimum=3)
    size = rows * columns
    require_memory(
        64 * size, f"A torus of {size:,} neurons", "Use fewer rows and columns.", host=True
    )
    angles = np.stack(np.meshgrid(ring_positions(rows), ring_positions(columns), indexing="ij"))
    kernel = -30 + 18 * (np.exp(1.5 * np.cos(angles).sum(axis=0)) / np.i0(1.5) ** 2 - 1)
    return RateNetwork(Circulant(kernel / size), bias=1.0, tau=tau, positions=angles.reshape(2, -1))


def multi_ring(key: PRNGKeyArray, n: int, maps: int, *, tau: ArrayLike = 1.0) -> RateNetwork:
    """Several copies of `ring(n)` stored in the same neurons, each in its own random order.

        W[i, j] = (-20 + sum over maps m of  k(positions[m, i] - positions[m, j])) / n

    `k` is the ring's kernel without its mean, so the inhibition is counted once. The first maps
    are the same however many follow. `order_parameter` tells which map is active.

    >>> jn.multi_ring(jax.random.key(0), 512, maps=3).positions.shape
    (3, 512)
    """
    key, angles = as_key(key, "`multi_ring`"), ring_positions(n)
    require_memory(
        1200 * n * as_count("maps", maps), f"Storing {maps:,} maps of {n:,} neurons", "Use fewer."
    )
    positions = jax.vmap(lambda m: jax.random.permutation(jax.random.fold_in(key, m), angles))
    return _stored(positions(jnp.arange(maps)), tau)


def single_map(net: RateNetwork, map: int) -> RateNetwork:
    """The ring that one map of a `multi_ring` would be without the cross-talk of the others.

    >>> net = jn.multi_ring(jax.random.key(0), 512, maps=3)
    >>> jn.single_map(net, 2).positions.shape
    (512,)
    """
    maps = len(net.positions) if net.positions is not None and net.positions.ndim == 2 else 0
    if net.positions is None or as_count("map", map, minimum=0) >= maps:
        raise InputError(f"`map` must be below the network's number of maps, {maps}, not {map}.")
    return _stored(net.positions[map], net.tau)


def kernel_series() -> np.ndarray:
    """The cosine series of the kernel of `ring`, times its number of neurons."""
    harmonics = ring(128).weights
    assert isinstance(harmonics, Harmonics)
    return 128 * np.asarray(harmonics.cosines)


def superimposed(positions: jax.Array, series: np.ndarray) -> LowRank | Dense:
    """One kernel in each map's order, summed, with its constant term counted once."""
    size = positions.shape[-1]
    weights = LowRank(*_factors(positions.reshape(-1, size), series / size))
    return Dense(weights.as_matrix()) if 2 * weights.left.shape[1] > size else weights


def _stored(positions: jax.Array, tau: ArrayLike) -> RateNetwork:
    weights = superimposed(positions, kernel_series())
    return RateNetwork(weights, bias=1.0, tau=tau, positions=positions)


@jax.jit
def _factors(positions: jax.Array, series: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each harmonic of each map is a sine and a cosine of the positions: two columns."""
    maps, size = positions.shape
    phases = (positions.T[..., None] * jnp.arange(1, len(series))).reshape(size, -1)
    right = jnp.hstack([jnp.ones((size, 1)), jnp.cos(phases), jnp.sin(phases)])
    return right * jnp.concatenate([series[:1], jnp.tile(series[1:], 2 * maps)]), right
