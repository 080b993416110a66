"""Weight matrices from files, as they are published."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal

import equinox as eqx
import numpy as np
import scipy.sparse

from jaxnet.core.checks import as_floats, check_choice
from jaxnet.core.errors import InputError
from jaxnet.core.results import Result
from jaxnet.files.arrays import holds_arrays, read_array
from jaxnet.files.labels import select
from jaxnet.files.reading import reading, refuse_unused
from jaxnet.weights.base import AbstractWeights, as_weights


class LoadedWeights(Result):
    """What `load_weights` found.

    Attributes:
        weights: `W[i, j]` from cell j to cell i: `Sparse` for an edge list or a sparse file,
            otherwise `Dense`.
        labels: The name of each cell, or None if the file has none.
    """

    weights: AbstractWeights
    labels: tuple[str, ...] | None = eqx.field(static=True)


def load_weights(
    path: str | PathLike[str],
    rows: Literal["pre", "post"] | None = None,
    name: str | None = None,
    where: Mapping[str, Any] | None = None,
    *,
    inhibitory: Any = None,
    columns: Sequence[str | int] | None = None,
    missing: float | None = None,
    match_case: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8-sig",
) -> LoadedWeights:
    """Read a matrix or an edge list from .npy, .npz, .mat, .mtx, CSV, TSV or Excel.

    Where a file could mean two things, the error names the argument that settles it. The limits
    are 2 GiB and 150 million values.

    Args:
        path: The file. Text may be compressed as .gz, .bz2 or .xz.
        rows: Whether a matrix's rows are the `"pre"` or `"post"` synaptic cells. For an edge list
            whose header doesn't say, whether its first cell is.
        name: The variable or sheet, if there are several.
        where: The rows of an edge list to take, such as `{"type": "chemical"}`; a list of values
            takes each of them. Repeated pairs are summed.
        inhibitory: The cells whose outgoing weights are made negative: names (`"DD*"` matches
            many), positions, slices or a mask.
        columns: An edge list's (pre, post, weight) columns by name or position, if its header
            doesn't show them. Without the third, rows are counted.
        missing: The weight for cells that are blank or NaN.
        match_case: Whether names that differ only in letter case are different cells.
        decimal: The decimal mark, if the numbers leave it in doubt.
        encoding: The encoding of a text file.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "edges.csv")
    >>> _ = path.write_text("pre,post,weight\\nE,I,2\\nI,E,3")
    >>> loaded = jn.load_weights(path, inhibitory="I")
    >>> loaded.labels, loaded.weights.as_matrix().tolist()
    (('E', 'I'), [[0.0, -3.0], [2.0, 0.0]])
    """
    if rows is not None:
        check_choice("rows", rows, ("pre", "post"))
    with reading(path) as path:
        if holds_arrays(path):
            refuse_unused("arrays", where=where or None, columns=columns)
            matrix, labels = read_array(path, name, _is_square, "square matrix"), None
            matrix = _oriented(matrix, rows)
        else:
            # These import pandas, which is slow to start.
            from jaxnet.files.edges import find_layout, read_edges
            from jaxnet.files.matrix_tables import read_matrix
            from jaxnet.files.tables import open_table

            table = open_table(path, name, decimal, encoding)
            if layout := find_layout(table, columns):
                matrix, labels = read_edges(table, layout, rows, where, match_case)
            else:
                matrix, labels = read_matrix(table, match_case)
                refuse_unused("a matrix", where=where or None)
                matrix = _oriented(matrix, rows)

        _fill_missing(matrix, labels, missing)
        if inhibitory is not None:
            matrix = _inhibiting(matrix, labels, inhibitory)
        return LoadedWeights(as_weights(matrix), None if labels is None else tuple(labels))


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] == shape[1] > 1


def _oriented(matrix: Any, rows: str | None) -> Any:
    """The matrix with postsynaptic rows, as a writable array or in coordinate form."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"The weights must be a square matrix, not of shape {matrix.shape}.")
    if rows is None:
        raise InputError(
            'Published matrices come both ways round. Pass `rows="pre"` if each row holds what '
            'one cell sends, or `rows="post"` if it holds what one cell receives.'
        )
    matrix = matrix.T if rows == "pre" else matrix
    return matrix.tocoo() if scipy.sparse.issparse(matrix) else np.array(matrix, order="C")


def _fill_missing(matrix: Any, labels: Sequence[str] | None, missing: float | None) -> None:
    dense = isinstance(matrix, np.ndarray)
    values = matrix if dense else matrix.data
    if missing is not None:
        values[np.isnan(values)] = as_floats("missing", missing)
    if (bad := ~np.isfinite(values)).any():
        first = int(bad.argmax())
        cells = divmod(first, len(matrix)) if dense else (matrix.row[first], matrix.col[first])
        post, pre = (repr(labels[cell]) if labels else f"cell {cell}" for cell in cells)
        if np.isinf(values.flat[first]):
            raise InputError(f"The weight from {pre} to {post} is infinite. Correct it.")
        raise InputError(
            f"The weight from {pre} to {post} is blank or NaN ({bad.sum():,} in all). "
            "If that means no connection, pass `missing=0`."
        )


def _inhibiting(matrix: Any, labels: Sequence[str] | None, inhibitory: Any) -> Any:
    cells = select(inhibitory, labels, matrix.shape[0])
    if isinstance(matrix, np.ndarray):
        return np.where(cells, 0 - np.abs(matrix), matrix)
    matrix.data = np.where(cells[matrix.col], 0 - np.abs(matrix.data), matrix.data)
    return matrix
