"""Matrices in tables, aligned by their labels where they have any."""

import re
from collections import Counter

import numpy as np

from jaxnet.core.errors import InputError
from jaxnet.files.labels import case_twins, identify
from jaxnet.files.reading import check_size, listed
from jaxnet.files.tables import Body, Table, are_names, is_counter, is_number

_EDGE_LIST_HINT = (
    "If it is an edge list, name or number its presynaptic, postsynaptic and weight columns, "
    "as in `columns=(0, 1, 2)`."
)


def read_matrix(table: Table, match_case: bool | None) -> tuple[np.ndarray, list[str] | None]:
    """The square matrix as the table lays it out, and the labels of its rows and columns."""
    start = table.first_row()
    columns = table.filled_columns(start)
    top = table.cells(start, columns)
    side = [row[columns[0]] for row in table.head[start + 1 :] if any(row[columns[0] :])]

    named_rows, named_columns = are_names(side), are_names(top[1:])
    if not (named_rows or named_columns):
        # Cells named by numbers show in the corner, which is empty or has a caption.
        named_rows = named_columns = not is_number(top[0]) and _are_identifiers(top[1:], side)
    elif named_columns and not named_rows:
        named_rows = not top[0] or (all(side) and _is_first_column_extra(table, start, columns))
    elif named_rows and not named_columns:
        named_columns = not top[0]

    body = Body(table, start + named_columns)
    body.require_empty(besides=columns)
    row_names = column_names = None
    if named_rows:
        (codes,), names = body.names(columns[0])
        row_names = [names[code] for code in codes]
    if named_columns:
        # R leaves the corner out altogether, which puts each name one column early.
        shifted = named_rows and not top[-1] and set(top[:-1]) == set(row_names or ())
        column_names = top[:-1] if shifted else top[named_rows:]
    try:
        values = body.numbers(columns[named_rows:])
    except InputError as error:
        raise InputError(f"{error} {_EDGE_LIST_HINT}") from None

    if not named_columns and len(body) == len(columns) - named_rows + 1:
        if is_counter(top[named_rows:]):  # a header that only numbers the columns
            values, row_names = values[1:], row_names and row_names[1:]
    elif not named_rows and len(top) > 3 and is_counter(top[1:]) and top[1:][:99] == side[:99]:
        raise InputError(
            "Its first row and column both count upwards, so they could be labels or weights. "
            "If they are labels, empty the corner cell; if not, save the matrix as .npy."
        )
    return _align(values, row_names, column_names, match_case)


def _are_identifiers(top: list[str], side: list[str]) -> bool:
    whole = all(re.fullmatch(r"\d+([.,]0+)?", cell) for cell in top + side)
    return whole and all(len(set(cells)) == len(cells) for cells in (top, side))


def _is_first_column_extra(table: Table, start: int, columns: list[int]) -> bool:
    """Whether a header of names stands over an index column and a square of weights."""
    return len(Body(table, start + 1)) == len(columns) - 1


def _align(
    values: np.ndarray, rows: list[str] | None, columns: list[str] | None, match_case: bool | None
) -> tuple[np.ndarray, list[str] | None]:
    for names, axis in ((rows, "Row"), (columns, "Column")):
        if names and "" in names:
            raise InputError(f"{axis} {names.index('') + 1} of the matrix has no label.")
        if names and names[-1].casefold() in ("total", "sum", "all", "grand total"):
            raise InputError(f"The last {axis.lower()}, {names[-1]!r}, is not a cell. Remove it.")
    if rows and columns and not set(rows) & set(columns):
        rows, columns = (None if is_counter(names) else names for names in (rows, columns))
    if not rows or not columns or rows == columns:
        if len(values) != values.shape[1]:
            raise InputError(
                f"It has {len(values):,} rows of {values.shape[1]:,} numbers, but a matrix must be "
                f"square or have labels on both rows and columns. {_EDGE_LIST_HINT}"
            )
        return values, rows or columns

    if match_case is None and not (case_twins(rows) or case_twins(columns)):
        match_case = False
    cells, labels = identify(rows + columns, match_case)
    row_cells, column_cells = np.split(cells, [len(rows)])
    for axis in (row_cells, column_cells):
        if repeated := [labels[cell] for cell, count in Counter(axis).items() if count > 1]:
            raise InputError(
                f"The labels {listed(repeated, 3)} are repeated, so rows can't be matched with "
                f"columns. Give each cell its own. {_EDGE_LIST_HINT}"
            )
    if len(labels) == len(cells):
        raise InputError(
            f"Its rows ({listed(rows, 3)}) and columns ({listed(columns, 3)}) share no label. "
            f"Give each cell the same label on both. {_EDGE_LIST_HINT}"
        )
    check_size(len(labels), len(labels))
    matrix = np.zeros((len(labels), len(labels)))
    matrix[np.ix_(row_cells, column_cells)] = values
    return matrix, labels
