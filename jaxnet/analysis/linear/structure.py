"""What the weights themselves show: their class, their spectral radius, and Dale's law."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
import scipy.sparse
from scipy.sparse import linalg

from jaxnet.core.checks import as_number
from jaxnet.core.devices import few_threads
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.precision import epsilon
from jaxnet.core.results import Result
from jaxnet.networks.base import matrix_in
from jaxnet.numerics.eigenvalues import components, eigenvalues, largest_block, loops_of
from jaxnet.numerics.lanczos import largest_singular, random_start
from jaxnet.numerics.leading import DENSE_SIZE, require_decomposable
from jaxnet.weights.base import AbstractWeights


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
    matrix, noise = weights.entries(), 0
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
    matrix = weights.entries()
    return _class_of(_operator_of(weights) if matrix is None else matrix)


def _class_of(matrix: Any) -> str:
    forward, backward = matrix.__matmul__, matrix.T.__matmul__

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        return bool(np.linalg.norm(a - b) <= 32 * epsilon() * np.linalg.norm(a))

    # Two matrices that act alike on random vectors are equal.
    probes = random_start(matrix.shape[0], 4)
    image, mirrored = forward(probes), backward(probes)
    if agree(image, probes * forward(np.ones_like(probes))):
        return "diagonal"
    if agree(image, mirrored) or agree(image, -mirrored):
        return "symmetric" if agree(image, mirrored) else "antisymmetric"
    if agree(backward(image), forward(mirrored)):
        return "normal"
    loops = isinstance(matrix, linalg.LinearOperator) or largest_block(matrix) > 1
    return "non-normal" if loops else "feedforward"


@few_threads
def spectral_radius(weights: Any) -> float:
    """The largest magnitude among `W`'s eigenvalues. Takes weights or a network.

    >>> round(jn.spectral_radius([[0, 4], [-1, 0]]), 6)
    2.0
    """
    weights = _square_weights(weights)
    matrix, size = weights.entries(), weights.shape[0]
    if size <= DENSE_SIZE:
        return _dense_radius(weights, matrix)
    operator: Any = _operator_of(weights) if matrix is None else matrix
    if scipy.sparse.issparse(matrix):
        operator = loops_of(matrix)
        if (operator != 0).sum(axis=1).max() <= 1:
            return _radius_of_cycles(operator)
        if largest_block(operator) <= DENSE_SIZE:
            return _dense_radius(weights, matrix)
    if _class_of(operator) not in ("non-normal", "feedforward"):
        # The radius is then the norm, which is easy to find however crowded the rim is.
        products = operator.__matmul__, operator.T.__matmul__
        return largest_singular(*products, random_start(size), 1e-6)[0]
    try:
        return _searched_radius(operator)
    except SolveError as error:
        require_decomposable(size, error)
    return _dense_radius(weights, matrix)


def _dense_radius(weights: AbstractWeights, entries: Any) -> float:
    matrix = np.asarray(weights.as_matrix(), float) if entries is None else entries
    return float(np.abs(eigenvalues(matrix)).max())


def _radius_of_cycles(cycles: Any) -> float:
    """The eigenvalues of a cycle are the roots of the product of its weights."""
    label = components(cycles)
    with np.errstate(divide="ignore"):
        logarithms = np.log(np.abs(cycles.sum(axis=1)))
    return float(np.exp(np.bincount(label, logarithms) / np.bincount(label)).max())


def _searched_radius(operator: Any) -> float:
    # Asking for several keeps the search from settling on one just inside a crowded rim.
    options: dict[str, Any] = {"ncv": 40, "tol": 1e-6, "v0": random_start(operator.shape[0])[:, 0]}
    try:
        values, vectors = linalg.eigs(operator, 4, maxiter=300, **options)
        # An ill-conditioned eigenvalue comes out differently from the transpose.
        options["v0"] = (vectors.real + vectors.imag).sum(axis=1)
        again = linalg.eigs(operator.T, 4, maxiter=300, **options)[0]
    except linalg.ArpackError as error:
        raise SolveError(f"The spectral radius did not converge ({error}).") from None
    radii = np.abs(values).max(), np.abs(again).max()
    if np.ptp(radii) > 1e-3 * max(radii):
        raise SolveError("The spectral radius is too sensitive to rounding for a search to find.")
    return float(max(radii))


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


def _operator_of(weights: AbstractWeights) -> Any:
    forward, backward = (
        lambda x, w=w: np.array(w.apply(x.T), float).T for w in (weights, weights.T)
    )
    operator: Any = linalg.LinearOperator
    return operator(weights.shape, forward, backward, forward, float, backward)


def _square_weights(weights: Any) -> AbstractWeights:
    weights = matrix_in(weights)
    if weights.shape[0] != weights.shape[1]:
        raise InputError(f"`weights` must be square, not {weights.shape}.")
    return weights
