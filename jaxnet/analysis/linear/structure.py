"""What the weights themselves show: their class, their spectral radius, and Dale's law."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
import scipy.sparse
from scipy.sparse import linalg
from scipy.sparse.csgraph import connected_components

from jaxnet.analysis.krylov import epsilon
from jaxnet.analysis.linear.operators import few_threads, random_start
from jaxnet.analysis.linear.system import DENSE_SIZE, entries_of, loops_of
from jaxnet.checks import as_number
from jaxnet.errors import InputError, SolveError
from jaxnet.results import Result
from jaxnet.weights.base import AbstractWeights
from jaxnet.weights.matrices import as_weights


class DaleCheck(Result):
    """Whether each neuron's outgoing weights have one sign.

    Attributes:
        obeyed: Whether they all do.
        offenders: The labels, or else the positions, of the neurons that send both signs.
        signs: (N,): +1 for excitatory neurons, -1 for inhibitory, and 0 for those that send
            nothing or both.
    """

    obeyed: bool = eqx.field(static=True)
    offenders: tuple[Any, ...] = eqx.field(static=True)
    signs: np.ndarray


def check_dale(weights: Any, labels: Sequence[str] | None = None) -> DaleCheck:
    """Check that each column of `W` has one sign. Takes weights or a network.

    >>> jn.check_dale([[1, 1], [2, -1]], labels=["AVAL", "RIS"]).offenders
    ('RIS',)
    """
    weights = _square_weights(weights)
    size = weights.shape[0]
    if labels is not None and len(labels) != size:
        raise InputError(f"`labels` must name all {size} neurons, not {len(labels)}.")
    matrix, noise = entries_of(weights), 0
    if matrix is None:  # entries that are computed are zero only to rounding
        matrix = np.asarray(weights.as_matrix())
        noise = 8 * epsilon() * np.abs(matrix).max()
    excites, inhibits = (matrix > noise).sum(axis=0) > 0, (matrix < -noise).sum(axis=0) > 0
    mixed = np.flatnonzero(excites & inhibits).tolist()
    offenders = tuple(mixed if labels is None else (labels[index] for index in mixed))
    return DaleCheck(not offenders, offenders, excites.astype(int) - inhibits)


def matrix_class(weights: Any) -> str:
    """The first of these that describes `W`, to rounding. Takes weights or a network.

    | Class | Modes |
    |---|---|
    | `"diagonal"` | The neurons themselves |
    | `"symmetric"` | Orthogonal, and none oscillates |
    | `"antisymmetric"` | Orthogonal rotations |
    | `"normal"` | Orthogonal |
    | `"feedforward"` | Set by self-connections alone: no loop joins two neurons |
    | `"non-normal"` | Not orthogonal, so activity can grow before it decays |

    >>> jn.matrix_class(jn.feedforward_chain(3))
    'feedforward'
    """
    weights = _square_weights(weights)
    if (matrix := entries_of(weights)) is None:
        forward, backward = (
            lambda x, w=w: np.asarray(w.apply(x.T)).T for w in (weights, weights.T)
        )
    else:
        forward, backward = matrix.__matmul__, matrix.T.__matmul__

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        return bool(np.linalg.norm(a - b) <= 32 * epsilon() * np.linalg.norm(a))

    # Two matrices that act alike on random vectors are equal.
    probes = random_start(weights.shape[0], 4)
    image, mirrored = forward(probes), backward(probes)
    if agree(image, probes * forward(np.ones_like(probes))):
        return "diagonal"
    if agree(image, mirrored) or agree(image, -mirrored):
        return "symmetric" if agree(image, mirrored) else "antisymmetric"
    if agree(backward(image), forward(mirrored)):
        return "normal"
    loops = matrix is None or _has_loops(matrix)
    return "non-normal" if loops else "feedforward"


@few_threads
def spectral_radius(weights: Any) -> float:
    """The largest magnitude among `W`'s eigenvalues. Takes weights or a network.

    >>> round(jn.spectral_radius([[0, 4], [-1, 0]]), 6)
    2.0
    """
    weights = _square_weights(weights)
    matrix, size = entries_of(weights), weights.shape[0]
    if scipy.sparse.issparse(matrix) and not (matrix := loops_of(matrix)).count_nonzero():
        return 0.0
    if size <= DENSE_SIZE:
        return float(np.abs(np.linalg.eigvals(np.asarray(weights.as_matrix(), float))).max())
    if matrix is None:
        operator: Any = linalg.LinearOperator
        matrix = operator(weights.shape, lambda x: np.array(weights.apply(x.ravel())), dtype=float)
    # Asking for several keeps the search from settling on one just inside a crowded rim.
    options: dict[str, Any] = {"ncv": 40, "tol": 1e-6, "v0": random_start(size)[:, 0]}
    try:
        return float(np.abs(linalg.eigs(matrix, 4, maxiter=1000, **options)[0]).max())
    except linalg.ArpackError as error:
        raise SolveError(f"The spectral radius did not converge ({error}).") from None


def rescale(weights: Any, radius: float) -> AbstractWeights:
    """The weights, scaled to that spectral radius. Below 1, their linear network is stable.

    >>> jn.rescale([[0, 4], [-1, 0]], 0.5).as_matrix().tolist()
    [[0.0, 1.0], [-0.25, 0.0]]
    """
    weights, radius = _square_weights(weights), as_number("radius", radius)
    probe = random_start(weights.shape[0])[:, 0]
    typical = np.linalg.norm(weights.apply(probe)) / np.linalg.norm(probe)
    # Rounding moves a defective zero eigenvalue by the square root of its own size.
    if (present := spectral_radius(weights)) <= 1e-7 * typical:
        raise InputError(
            "All the eigenvalues are zero, as in a feedforward network, so no scaling gives that "
            "`radius`. The network is stable as it is."
        )
    return weights * (radius / present)


def _has_loops(matrix: Any) -> bool:
    links = scipy.sparse.csr_array(matrix != 0)
    return connected_components(links, connection="strong")[0] < matrix.shape[0]


def _square_weights(weights: Any) -> AbstractWeights:
    weights = as_weights(getattr(weights, "weights", weights))
    if weights.shape[0] != weights.shape[1]:
        raise InputError(f"`weights` must be square, not {weights.shape}.")
    return weights
