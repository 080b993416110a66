"""All the eigenvalues of a matrix, on the host, with as little lost to its shape as possible.

Rounding scatters the eigenvalues of a long chain over a disc. Neither removing connections that
are on no loop nor rescaling variables moves any eigenvalue, and together they cure that.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from jaxnet.core.errors import SolveError


def components(matrix: Any) -> np.ndarray:
    """A label for each variable, shared by those that a loop joins."""
    return connected_components(scipy.sparse.csr_array(matrix != 0), connection="strong")[1]


def loops_of(matrix: Any) -> Any:
    """A sparse matrix without its feedforward part, which moves no eigenvalue but can hide them."""
    component, entries = components(matrix), matrix.tocoo(copy=True)
    between = component[entries.row] != component[entries.col]
    if not entries.data[between].any():
        return matrix
    entries.data[between] = 0
    entries.eliminate_zeros()
    return entries.tocsr()


def largest_block(matrix: Any) -> int:
    return int(np.bincount(components(matrix)).max())


def blocks(matrix: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each set of two or more variables that loops join, and its dense, balanced matrix."""
    is_sparse = scipy.sparse.issparse(matrix)
    if not np.isfinite(matrix.data if is_sparse else matrix).all():
        raise SolveError("The Jacobian is not finite at this state.")
    component = components(matrix)
    order, edges = np.argsort(component, kind="stable"), np.r_[0, np.bincount(component).cumsum()]
    matrix = matrix[order][:, order]
    for index in np.flatnonzero(np.diff(edges) > 1):
        inside = slice(edges[index], edges[index + 1])
        block = matrix[inside, inside]
        yield order[inside], _balanced(block.toarray() if is_sparse else block)


def eigenvalues(matrix: Any) -> np.ndarray:
    """Of an array or a SciPy matrix, largest real part first."""
    values = matrix.diagonal().astype(complex)
    for members, block in blocks(matrix):
        values[members] = np.linalg.eigvals(block)
    return values[rightmost_first(values)]


def rightmost_first(values: np.ndarray) -> np.ndarray:
    return np.lexsort((-np.imag(values), -np.real(values)))


def _balanced(block: np.ndarray) -> np.ndarray:
    """The `D^-1 block D` of least norm, for diagonal D, by Newton's method on `log D`.

    LAPACK balances one variable at a time, and so stops at once on a chain with weak feedback.
    """
    diagonal = np.diag(block.diagonal())
    links = block - diagonal
    for _ in range(50):
        squares = (links / np.abs(links).max()) ** 2
        incoming, outgoing = squares.sum(axis=1), squares.sum(axis=0)
        hessian = np.diag((1 + 1e-12) * (incoming + outgoing) + 1e-300) - squares - squares.T
        step = scipy.linalg.lu_solve(scipy.linalg.lu_factor(hessian), incoming - outgoing) / 2
        if np.ptp(step) < 0.4:
            break
        change = np.where(links != 0, step - step[:, None], 0)
        change *= min(1, 2 / np.abs(change).max())
        while np.sum(squares * np.exp(2 * change)) > (1 + 1e-12) * incoming.sum():
            change /= 2
        links = links * np.exp(change)
    return links + diagonal
