"""The options of every command that reads a file of weights or of patterns."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxnet.cli.common import parse_list
from jaxnet.core.errors import InputError

if TYPE_CHECKING:
    from jaxnet.files.weight_files import LoadedWeights


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


Rows = Annotated[
    str | None, _option("--rows", "pre|post", "Whether a matrix's rows send or receive.")
]
Name = Annotated[str | None, _option("--name", "NAME", "The variable or sheet to read.")]
Where = Annotated[
    list[str] | None,
    _option(
        "--where", "COLUMN=VALUES", "Rows of an edge list, such as type=chemical or Type=S,Sp."
    ),
]
Inhibitory = Annotated[
    str | None,
    _option("--inhibitory", "CELLS", "Cells that inhibit, such as 'DD*,RIS' or 110:152."),
]
Columns = Annotated[
    str | None,
    _option("--columns", "PRE,POST,WEIGHT", "An edge list's columns, by name or position from 0."),
]
Missing = Annotated[float | None, _option("--missing", "WEIGHT", "What blank cells stand for.")]
MatchCase = Annotated[
    bool | None,
    typer.Option("--match-case/--no-match-case", help="Whether AVAL and aval are two cells."),
]
Decimal = Annotated[str | None, _option("--decimal", ".|,", "The decimal mark, if in doubt.")]
Encoding = Annotated[str | None, _option("--encoding", "NAME", "A text file's, if not UTF-8.")]
LabelColumn = Annotated[
    str | None,
    _option("--label-column", "I|False", "A column of labels to leave out, counted from 0."),
]
Shape = Annotated[str | None, _option("--shape", "HEIGHT,WIDTH", "The size to give all images.")]


def read_weights(
    path: Path,
    *,
    where: list[str] | None = None,
    inhibitory: str | None = None,
    columns: str | None = None,
    **options: Any,
) -> "LoadedWeights":
    """`load_weights`, from the options as they were typed, and with errors in the same terms."""
    from jaxnet.files.weight_files import load_weights

    if where:
        options["where"] = _conditions(where)
    if inhibitory:
        options["inhibitory"] = [_cells(item) for item in inhibitory.split(",")]
    if columns:
        options["columns"] = [_column(item) for item in columns.split(",")]
    return _read(load_weights, path, options)


def read_patterns(
    path: Path, *, label_column: str | None, shape: str | None, **options: Any
) -> Any:
    """`load_patterns`, in the same way."""
    from jaxnet.files.pattern_files import load_patterns

    if label_column is not None:
        if not re.fullmatch(r"-?\d+|false", label_column.lower()):
            raise InputError(f"--label-column takes a position or False, not {label_column!r}.")
        options["label_column"] = label_column.lower() != "false" and int(label_column)
    if shape is not None:
        options["shape"] = tuple(parse_list("--shape", shape, int))
        if len(options["shape"]) != 2:
            raise InputError(f"--shape takes HEIGHT,WIDTH, not {shape!r}.")
    return _read(load_patterns, path, options)


def _read(load: Callable[..., Any], path: Path, options: dict[str, Any]) -> Any:
    def in_flags(message: object) -> str:
        return re.sub(r"`(\w+)(?:=([^`]*))?`", _as_flag, str(message))

    try:
        with warnings.catch_warnings(record=True) as caught:
            loaded = load(path, **{name: v for name, v in options.items() if v is not None})
    except InputError as error:
        raise InputError(in_flags(error)) from None
    for warning in caught:
        warnings.warn(in_flags(warning.message), warning.category, stacklevel=3)
    return loaded


def _conditions(texts: list[str]) -> dict[str | int, list[str]]:
    conditions: dict[str | int, list[str]] = {}
    for text in texts:
        column, equals, values = text.partition("=")
        if not equals:
            raise InputError(f"--where takes COLUMN=VALUE, such as type=chemical, not {text!r}.")
        conditions.setdefault(_column(column), []).extend(values.split(","))
    return conditions


def _column(text: str) -> str | int:
    return int(text) if text.strip().isdecimal() else text.strip()


def _cells(text: str) -> str | slice:
    if span := re.fullmatch(r"\s*(\d*):(\d*)\s*", text):
        return slice(*(int(end) if end else None for end in span.groups()))
    return text


def _as_flag(argument: re.Match[str]) -> str:
    """Turn `where={"type": "chemical"}` into `--where type=chemical`."""
    flag, value = argument[1].replace("_", "-"), argument[2] or ""
    if value in ("True", "False"):
        return f"`--{'no-' * (value == 'False')}{flag}`"
    value = re.sub(r"""[][{}()"']""", "", value).replace(": ", "=").replace(", ", ",")
    return f"`--{flag} {value}`" if value else f"`--{flag}`"
