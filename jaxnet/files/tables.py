"""Text and Excel tables: where the table starts, and its cells as names or as numbers."""

import bz2
import csv
import dataclasses
import gzip
import io
import itertools
import lzma
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxnet.core.checks import check_choice
from jaxnet.core.errors import InputError
from jaxnet.files import reading

_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*([eE][-+\u2212]?\d+)?")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")


@dataclasses.dataclass(frozen=True)
class Table:
    """The first rows of a table as text, and a way to read the rest once its layout is known."""

    head: list[list[str]]
    read: Callable[[int, bool], Any]  # (first row, whether all as text)
    separator: str | None
    decimal: str | None

    def first_row(self) -> int:
        """The first row below any title, comments and blank rows."""
        comment = re.compile("#$" if self.separator == " " else "# ")
        filled = [0 if row and comment.match(row[0]) else sum(map(bool, row)) for row in self.head]
        # A header may leave its corner empty; a title with commas may be wider than the table.
        counts = [count for count in filled if count] or [0]
        wide = max(2, max(counts[len(counts) // 2 :]) - 1)
        for index, row in enumerate(self.head):
            text = not all(map(is_value, row))
            if filled[index] >= (wide if text else 1):
                return index
        raise InputError("It holds no table with columns separated by , ; | tabs or spaces.")

    def cells(self, row: int, columns: Sequence[int]) -> list[str]:
        return [self.head[row][c] if c < len(self.head[row]) else "" for c in columns]

    def filled_columns(self, start: int) -> list[int]:
        """The columns that are not just a margin or a trailing separator."""
        columns = itertools.zip_longest(*self.head[start:], fillvalue="")
        return [index for index, cells in enumerate(columns) if any(cells)]


class Body:
    """The rows of a table from `start` on, without the blank ones."""

    def __init__(self, table: Table, start: int) -> None:
        if not any(map(any, table.head[start:])):
            raise InputError("It has a header, but no rows below it.")
        self._table, self._start = table, start
        self._typed: Any = table.read(start, False)
        self.width = self._typed.shape[1]
        unnamed = self._typed[self._typed[0].isna()]
        self.keep(~self._typed.index.isin(unnamed.index[unnamed.isna().all(axis="columns")]))

    def __len__(self) -> int:
        return len(self._typed)

    def keep(self, rows: np.ndarray) -> None:
        if not rows.all():
            self._typed = self._typed.loc[rows]

    def line(self, row: Any) -> int:
        """The line of the file that a row is on, counted from 1."""
        return int(self._typed.index.to_numpy()[row]) + self._start + 1

    def is_text(self, column: int) -> bool:
        return self._typed[column].dtype.kind == "O"

    def require_empty(self, besides: Sequence[int]) -> None:
        """A cell beyond the header is a sign that the cells before it are out of place."""
        rows, _ = np.nonzero(
            self._typed.drop(columns=list(besides), errors="ignore").notna().to_numpy()
        )
        if rows.size:
            raise InputError(
                f"Line {self.line(rows[0])} has more cells than the header. If a number or a name "
                "there contains the separator, put it in quotes."
            )

    def names(self, *columns: int) -> tuple[np.ndarray, list[str]]:
        """Codes of shape (columns, rows), and the distinct texts that they stand for.

        The texts have no padding, and the last of them is always the empty one.
        """
        cells = self._typed[list(columns)]
        kinds = {pd.api.types.infer_dtype(cells[column]) for column in columns}
        first = (row[c] for row in self._table.head[self._start :] for c in columns if c < len(row))
        # Going through numbers would round an 18-digit identifier, and turn 007 into 7.
        exact = kinds == {"integer"} and not any(re.match(r"0\d", cell) for cell in first)
        if not (exact or kinds == {"string"}):
            cells = self._text.loc[cells.index, list(columns)]
        dtype = np.result_type(*cells.dtypes) if exact else object
        dtype = object if dtype == np.float64 else dtype  # signed with unsigned
        codes, distinct = pd.factorize(
            np.concatenate([np.asarray(cells[c], dtype) for c in columns])
        )
        stripped = [tidy(text) or None for text in distinct.tolist()]
        merged, distinct = pd.factorize(np.array([*stripped, None], object))
        return (merged % (len(distinct) + 1))[codes].reshape(len(columns), -1), [*distinct, ""]

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """The cells as floats of shape (rows, columns), with NaN for those that are missing."""
        cells, table = self._typed[list(columns)], self._table
        kinds = {dtype.kind for dtype in cells.dtypes}
        has_points = table.decimal == "." or (table.decimal is None and table.separator != ";")
        if kinds <= set("biuf" if has_points else "biu"):
            return cells.to_numpy(float, copy=True)

        cells = self._text.loc[cells.index, list(columns)].to_numpy(object, na_value="")
        codes, distinct = pd.factorize(cells.ravel())
        texts = [tidy(text).replace("\u2212", "-").lower() for text in distinct]

        def describe(index: int) -> str:
            row, column = divmod(int(np.argmax(codes == index)), len(columns))
            return (
                f"Line {self.line(row)}, column {columns[column] + 1} has {distinct[index]!r:.40}"
            )

        mark = table.decimal or _decimal_mark(texts, table.separator, describe)
        values = np.empty(len(texts))
        for index, text in enumerate(texts):
            try:
                values[index] = _as_number(text, mark)
            except ValueError:
                raise InputError(
                    f"{describe(index)}, which is not a number with `decimal={mark!r}`. "
                    "Correct it, or remove the line."
                ) from None
        return values[codes].reshape(cells.shape)

    @cached_property
    def _text(self) -> pd.DataFrame:
        return self._table.read(self._start, True)


def tidy(cell: object) -> str:
    """A cell's text without its padding, and with one spelling for each accent and space."""
    return unicodedata.normalize("NFKC", str(cell)).strip()


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_value(cell: str) -> bool:
    """Whether a cell is a number or stands in for one, rather than being a name."""
    return is_number(cell) or cell.lower() in (*_MISSING, "true", "false", "inf", "-inf")


def are_names(cells: list[str]) -> bool:
    """One slip of the keyboard among numbers doesn't make a header."""
    words = sum(not is_value(cell) for cell in cells)
    return words > 0 and words >= sum(map(is_number, cells))


def is_counter(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., as pandas and R number things."""
    return any(all(cell == str(i) for i, cell in enumerate(cells, first)) for first in (0, 1))


def open_table(path: Path, name: str | None, decimal: str | None, encoding: str) -> Table:
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        table = _open_sheet(path, name, decimal)
    else:
        reading.refuse_unused("one table", name=name)
        table = _open_text(path, decimal, encoding)
    if not any(map(any, table.head)):
        raise InputError("It is empty.")
    return table


def _open_sheet(path: Path, name: str | None, decimal: str | None) -> Table:
    with pd.ExcelFile(path) as book:

        def sheet(name: str, rows: int | None = None) -> Any:
            return pd.read_excel(
                book, name, header=None, dtype=str, keep_default_na=False, nrows=rows
            )

        names = list(map(str, book.sheet_names))
        used = [key for key in names if name is None and not sheet(key, 100).empty]
        cells = sheet(reading.choose(name, names, used, "sheet with data"))
    cells = cells.fillna("#ERROR").map(tidy)  # pandas reads a failed formula as NaN

    def read(start: int, as_text: bool) -> pd.DataFrame:
        return cells[start:].reset_index(drop=True).replace("", None)

    return Table(cells[:100].to_numpy().tolist(), read, None, decimal)


def _open_text(path: Path, decimal: str | None, encoding: str) -> Table:
    def open_file() -> Any:
        return _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding)

    with open_file() as file:
        lines = list(itertools.islice(io.StringIO(file.read(2**22)), 100))
    if any("\0" in line for line in lines):
        raise UnicodeError("it has zero bytes")
    separator = _separator(lines)
    head = _split(lines, separator)

    def read(start: int, as_text: bool) -> pd.DataFrame:
        width = max(map(len, head[start:]))
        with open_file() as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # such columns are reread
            frame = pd.read_csv(
                file,
                sep=r"\s+" if separator == " " else separator,
                header=None,
                names=list(range(width)),
                skiprows=start,
                nrows=reading.MAX_VALUES // width + 1,
                dtype=object if as_text else None,
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,  # so that rows keep their line numbers
            )
        reading.check_size(*frame.shape)
        return frame

    return Table(head, read, separator, decimal)


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    if separator == " ":
        lines = [line.strip().replace("\t", " ") for line in lines]
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [list(map(tidy, row)) for row in rows]


def _separator(lines: Sequence[str]) -> str:
    """Of the separators that most lines have, the one that leaves the most numbers whole."""
    lines = [line[:1000] for line in lines if line.strip() and line[:2] != "# "]
    lines = lines[len(lines) // 3 :]  # a title may have any punctuation
    scores = {}
    for separator in "\t;,|":
        rows = [row for line in lines for row in _split([line], separator) if len(row) > 1]
        if 2 * len(rows) > len(lines):
            scores[separator] = sum(is_number(cell) for row in rows for cell in row)
    return max(scores, key=lambda separator: scores[separator], default=" ")


def _decimal_mark(texts: list[str], separator: str | None, describe: Callable[[int], str]) -> str:
    """The decimal mark that the numbers show, if they show one."""
    doubtful = None
    for index, text in enumerate(texts):
        if not is_number(text) or not (marks := re.findall("[.,]", text)):
            continue
        if not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text):
            repeated = marks.count(marks[-1]) > 1  # as in 1,000,000
            return ".,".replace(marks[-1], "") if repeated else marks[-1]
        if doubtful is None and (marks == [","] or separator == ";"):
            doubtful = index
    if doubtful is not None:
        raise InputError(
            f"{describe(doubtful)}, which could be a fraction or a number of thousands. "
            'Name the decimal mark with `decimal=","` or `decimal="."`.'
        )
    return "."


def _as_number(text: str, mark: str) -> float:
    if text in _MISSING:
        return np.nan
    if text in ("true", "false"):
        return float(text == "true")
    for group in "'\u2019 " + ("," if mark == "." else "."):
        if group in text:
            if not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?", text):
                raise ValueError(text)
            text = text.replace(group, "")
    return float(text.replace(mark, "."))
