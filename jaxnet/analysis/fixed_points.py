"""Fixed points, stable or not, by Newton's method without a matrix."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxnet.analysis.field import flat_field
from jaxnet.analysis.growth import UnstableModes
from jaxnet.analysis.root_search import RootSearch
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon, in_float64
from jaxnet.core.results import Result
from jaxnet.core.tracing import is_transformed
from jaxnet.networks.base import Network
from jaxnet.networks.driven import driven
from jaxnet.numerics.stability import NAMES, UNSTABLE


class FixedPoints(Result):
    """The M distinct fixed points that were found, in the order of the guesses.

    Attributes:
        states: (M, N), or a pytree of such arrays.
        residual: (M,), the largest magnitude in each point's vector field.
        stability: (M,), `"stable"`, `"marginal"` or `"unstable"`.
        growth_rate: (M,), the largest real part of each point's Jacobian eigenvalues. For a map,
            it is the logarithm of the largest multiplier's magnitude.
        reached: (...), the index of the point that each guess led to, or -1 for none. A guess
            can lead to several, by different methods, and then this is the nearest.
    """

    states: PyTree
    residual: np.ndarray
    stability: np.ndarray
    growth_rate: np.ndarray
    reached: np.ndarray
    _unstable: UnstableModes = eqx.field(static=True)

    @property
    def unstable_modes(self) -> np.ndarray:
        """(M,), how many modes grow at each point."""
        return self._unstable.counts


def fixed_points(
    net: Network, guesses: PyTree, input: Any = None, *, throw: bool = True
) -> FixedPoints:
    """Solve `net.vector_field(state) = 0` to rounding from each guess, and merge duplicates.

    A guess near a saddle finds the saddle, and one near a continuum finds a point on it. Where
    Newton's method gets stuck, the network's own dynamics carry the guess on.

    The search runs in float64. A point is marginal if rounding the network's numbers, in the
    working precision, could change the sign of its growth rate.

    Args:
        net: Any module with `vector_field(state, input)`.
        guesses: (..., N), or a pytree of such arrays.
        input: A constant input.
        throw: If False, guesses that lead nowhere are marked in `reached`, and raise no error.

    >>> net = jn.RateNetwork([[2.0]], gain=jnp.tanh)
    >>> jn.fixed_points(net, [[-1.0], [0.1], [1.0], [2.0]]).stability.tolist()
    ['stable', 'unstable', 'stable']
    """
    if is_transformed():
        raise InputError("`fixed_points` finds a varying number of points: call it outside `jit`.")
    field, guesses = flat_field("guesses", driven(net, input), guesses)
    batch, starts, precision = field.batch(guesses), np.asarray(field.pack(guesses)), epsilon()
    with jax.enable_x64(True):
        search = RootSearch(in_float64(field), starts.astype(float), precision)
        reached = search.run()
    if throw and (lost := np.all(reached < 0, axis=1)).any():
        raise SolveError(
            f"{lost.sum()} of {lost.size} guesses led to no fixed point. "
            "The network may oscillate, drift or blow up from there. Try other guesses, or pass "
            "`throw=False` to keep the points that were found."
        )
    nearest = _nearest(search.states, reached, starts)
    # In the order of the guesses that they are nearest for, and then the rest.
    kept = np.array([*dict.fromkeys(np.r_[nearest[nearest >= 0], reached[reached >= 0]])], int)
    place = np.full(len(search.states) + 1, -1)
    place[kept] = np.arange(len(kept))
    return FixedPoints(
        jax.device_put(field.unpack(search.states[kept].astype(starts.dtype))),
        search.residual[kept],
        NAMES[search.verdict[kept]],
        search.growth[kept],
        place[nearest].reshape(batch),
        UnstableModes(field, search.states[kept], search.verdict[kept] == UNSTABLE, precision),
    )


def _nearest(states: np.ndarray, reached: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """The nearest of the points that each guess reached, or -1."""
    guess, method = np.nonzero(reached >= 0)
    distances = np.full(reached.shape, np.inf)
    distances[guess, method] = np.linalg.norm(
        states[reached[guess, method]] - guesses[guess], axis=1
    )
    return reached[np.arange(len(reached)), distances.argmin(axis=1)]
