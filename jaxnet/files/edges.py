"""Edge lists: one row for each connection."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxnet.core.errors import InputError
from jaxnet.files.labels import identify
from jaxnet.files.reading import listed
from jaxnet.files.tables import Body, Table, is_number, is_value, tidy

_CELL = "(neuron|cell|node|body|root|ptroot|skeleton)?(id|name|label|index|idx)?"
_PRE = "(pre|presyn|presynaptic|source|src|from|sender|sending|origin|upstream)"
_POST = "(post|postsyn|postsynaptic|target|tgt|dst|destination|to|receiver|receiving|downstream)"
_DIRECTED = [re.compile(f"{_CELL}{side}{_CELL}") for side in (_PRE, _POST)]
_UNDIRECTED = [re.compile(f"(neuron|cell|node|id)[{n}]|{other}") for n, other in
               (("1a", "i|row"), ("2b", "j|col|column"))]  # fmt: skip
_WEIGHT = re.compile(
    "(syn|synapse|synaptic|edge|connection|total|n|num|numberof)?"
    "(weights?|synapses|syns?|counts?|strength|connections)|nbr|w|value"
)
_TYPE = re.compile("(syn|synapse|edge|connection)?(type|kind)")
_ELECTRICAL = re.compile(r"electric.*|gap[ _-]?(junctions?)?|ej|gj")
_WORMATLAS = ["neuron1", "neuron2", "type", "nbr"]

_NAME_THEM = (
    "Name the presynaptic, postsynaptic and weight columns with `columns=(pre, post, weight)`, "
    "or leave out the weight to count rows."
)


class Layout(NamedTuple):
    """Where an edge list's rows start, and what its columns are."""

    start: int
    header: list[str]
    ends: tuple[int, int]
    weight: int | None
    directed: bool  # whether the first of `ends` is known to be presynaptic


def find_layout(table: Table, columns: Sequence[str | int] | None) -> Layout | None:
    """The layout of an edge list, or None if the table has no such header."""
    if columns is not None:
        return _given_layout(table, columns)
    for index, header in enumerate(_possible_headers(table)):
        for patterns in (_DIRECTED, _UNDIRECTED):
            first, second = (_matching(header, pattern) for pattern in patterns)
            if not (first and second) or not _has_edges(table, index, header):
                continue
            if len(first + second) > 2:
                raise InputError(f"Its columns are {listed(header)}. {_NAME_THEM}")
            ends = first[0], second[0]
            weight = _weight_column(header, ends, table.head[index + 1 :])
            return Layout(index + 1, header, ends, weight, patterns is _DIRECTED)
    return None


def read_edges(
    table: Table,
    layout: Layout,
    rows: str | None,
    where: Mapping[str, Any] | None,
    match_case: bool | None,
) -> tuple[scipy.sparse.coo_array, list[str]]:
    """W[post, pre], with an entry for each chosen row, and the sorted names of the cells."""
    body = Body(table, layout.start)
    if layout.header:
        body.require_empty(besides=range(len(layout.header)))
    _choose_rows(body, layout, where or {})
    ends = layout.ends if _first_end(body, layout, rows) == "pre" else layout.ends[::-1]

    codes, names = body.names(*ends)
    if (unnamed := (codes == names.index("")).any(axis=0)).any():
        raise InputError(
            f"Line {body.line(unnamed.argmax())} doesn't name two cells. Complete or remove it."
        )
    cells, labels = identify(names[:-1], match_case)
    numbered = all(label.isdecimal() for label in labels)
    order = sorted(range(len(labels)), key=lambda i: int(labels[i]) if numbered else labels[i])
    pre, post = np.argsort(order).astype(np.int32)[cells][codes]
    values = np.ones(len(body)) if layout.weight is None else body.numbers([layout.weight])[:, 0]
    matrix = scipy.sparse.coo_array((values, (post, pre)), shape=(len(labels),) * 2)
    return matrix, [labels[i] for i in order]


def _key(name: object) -> str:
    """A column's name without its case, punctuation and unit."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", str(name).casefold())


def _value(cell: object) -> str:
    """A keyword or a whole number, however it was typed."""
    return re.sub(r"\.0*$", "", tidy(cell).casefold())


def _matching(header: list[str], pattern: re.Pattern[str]) -> list[int]:
    return [index for index, name in enumerate(header) if pattern.fullmatch(_key(name))]


def _column(header: list[str], name: object) -> int | None:
    """The column of that name, spelled exactly or else loosely."""
    keys = list(map(_key, header))
    if name in header:
        return header.index(str(name))
    return keys.index(_key(name)) if keys.count(_key(name)) == 1 else None


def _possible_headers(table: Table) -> list[list[str]]:
    # NumPy writes a header as "# pre post weight".
    rows = [r[1:] if table.separator == " " and r[:1] == ["#"] else r for r in table.head]
    return [row if len(row) < 200 else [] for row in rows]


def _has_edges(table: Table, index: int, header: list[str]) -> bool:
    """False for a matrix whose cells happen to be called "neuron 1", "neuron 2", or "i", "j"."""
    below = {_key(cell) for row in table.head[index + 1 :] for cell in row if cell}
    repeated = [name for name in header if name and _key(name) in below]
    series = any(re.fullmatch("(neuron|cell|node|id)[03c]|[hk]", _key(name)) for name in header)
    return not series and (len(repeated) < 2 or any(_matching(header, p) for p in _DIRECTED))


def _weight_column(header: list[str], ends: tuple[int, int], rows: list[list[str]]) -> int | None:
    named = _matching(header, _WEIGHT)
    numeric = [
        index
        for index, name in enumerate(header)
        if name and index not in ends and any(map(is_number, _cells(rows, index)))
    ]
    if len(named) > 1 or (numeric and not named):
        raise InputError(
            f"It isn't clear which of {listed(header[i] for i in named or numeric)} holds the "
            f"weights. {_NAME_THEM}"
        )
    return named[0] if named else None


def _cells(rows: list[list[str]], column: int) -> list[str]:
    return [row[column] for row in rows if column < len(row) and row[column]]


def _given_layout(table: Table, columns: Sequence[str | int]) -> Layout:
    if isinstance(columns, str) or len(columns) not in (2, 3):
        raise InputError(f"`columns` is {columns!r:.60}. {_NAME_THEM}")
    start, header = table.first_row(), []
    found: list[Any] = list(columns)
    if any(isinstance(column, str) for column in columns):
        for index, header in enumerate(_possible_headers(table)):
            if None not in (found := [_column(header, column) for column in columns]):
                start = index + 1
                break
        else:
            raise InputError(f"`columns` names {listed(columns)}, not {listed(table.head[start])}.")
    elif not all(column in range(len(table.head[start])) for column in found):
        raise InputError(f"`columns` must be positions from 0 to {len(table.head[start]) - 1}.")
    elif _is_header(table.head[start:]):
        start, header = start + 1, table.head[start]
    if len(set(found)) < len(found):
        raise InputError(f"`columns` has a column twice. {_NAME_THEM}")
    return Layout(start, header, (found[0], found[1]), (*found, None)[2], True)


def _is_header(rows: list[list[str]]) -> bool:
    """Whether the first row names the columns: it has a word above numbers, or a known name."""
    above_numbers = (
        not is_value(name) and any(map(is_number, _cells(rows[1:], index)[:1]))
        for index, name in enumerate(rows[0])
    )
    return any(above_numbers) or all(_matching(rows[0], pattern) for pattern in _DIRECTED)


def _choose_rows(body: Body, layout: Layout, where: Mapping[str, Any]) -> None:
    """Keep the rows that `where` picks, which must settle the type of synapse."""
    if not isinstance(where, Mapping):
        raise InputError(f'`where` must be like {{"type": "chemical"}}, not {where!r:.60}.')
    header, chosen, settled = layout.header, np.ones(len(body), bool), {*layout.ends, layout.weight}
    for name, values in where.items():
        column = _column(header, name) if header else name
        if not isinstance(column, int) or column not in range(body.width):
            raise InputError(f"`where` names {name!r}, but the header has {listed(header)}.")
        chosen &= _rows_with(body, column, name, values)
        settled.add(column)
    if not chosen.any():
        raise InputError(f"No row meets all of `where={where!r}`.")
    body.keep(chosen)

    for column in sorted(set(range(body.width)) - settled):
        name = header[column] if column < len(header) else column
        is_type = _TYPE.fullmatch(_key(name))
        if is_type or body.is_text(column):
            kinds = {_value(kind): kind for kind in body.names(column)[1] if kind}
            if len(kinds) > 1 and (is_type or any(map(_ELECTRICAL.fullmatch, kinds))):
                raise InputError(
                    f"It mixes the synapse types {listed(sorted(kinds.values()))}. Pick one, as in "
                    f"`where={ {name: min(kinds.values())}!r}`, or give a list of those to add up."
                )


def _rows_with(body: Body, column: int, name: object, values: Any) -> np.ndarray:
    (codes,), texts = body.names(column)
    folded = list(map(_value, texts))
    values = [values] if isinstance(values, str) or not np.iterable(values) else values
    wanted = list(map(_value, values))
    if absent := sorted(set(wanted) - set(folded)):
        raise InputError(
            f"`where` asks for {listed(absent)}, but {name!r} has {listed(sorted(texts[:-1]))}."
        )
    blank = codes == len(texts) - 1
    if _TYPE.fullmatch(_key(name)) and blank.any() and "" not in wanted:
        raise InputError(
            f"Line {body.line(blank.argmax())} has no {name!r}. Complete or remove it, or add '' "
            "to the values in `where` to take such lines in."
        )
    return np.isin(folded, wanted)[codes]


def _first_end(body: Body, layout: Layout, rows: str | None) -> str:
    """Whether the first of the two cells in a row is "pre" or "post"."""
    if layout.directed or rows:
        return "pre" if layout.directed else str(rows)
    keys = list(map(_key, layout.header))
    if set(_WORMATLAS) <= set(keys):
        # In WormAtlas's tables the type says whether Neuron 1 sends or receives.
        types = {_value(kind).upper() for kind in body.names(keys.index("type"))[1] if kind}
        if types <= {"S", "SP", "EJ", "NMJ"}:
            return "pre"
        if types <= {"R", "RP", "EJ"}:
            return "post"
        if types <= {"S", "SP", "R", "RP", "EJ", "NMJ"}:
            raise InputError(
                "Rows of type R and Rp repeat those of type S and Sp the other way round. "
                'Pick one direction, as in `where={"Type": ["S", "Sp"]}`.'
            )
    raise InputError(
        f'The header doesn\'t say which cell sends. Pass `rows="pre"` if '
        f'{layout.header[layout.ends[0]]!r} is presynaptic, or `rows="post"` if it is not.'
    )
