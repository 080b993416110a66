"""The names of cells: telling which are the same, and picking cells by name."""

import fnmatch
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from jaxnet.core.errors import InputError
from jaxnet.files.reading import listed

_WRITTEN_AS_FLOAT = re.compile(r"\d+[.,]\d+[eE][-+]\d\d|\d+[.,]0+")


def identify(names: Sequence[str], match_case: bool | None) -> tuple[np.ndarray, list[str]]:
    """Each name's cell number, and each cell's label, in order of first appearance."""
    names = [_as_integer(name) if _WRITTEN_AS_FLOAT.fullmatch(name) else name for name in names]
    if match_case is None and (twins := case_twins(names)):
        raise InputError(
            f"The names {listed(twins)} differ only in letter case. Pass `match_case=False` if "
            "they are one cell, or `match_case=True` if they are not."
        )
    keys = names if match_case in (True, None) else [name.casefold() for name in names]
    labels: dict[str, str] = {}
    for key, name in zip(keys, names, strict=True):
        labels.setdefault(key, name)
    numbers = {key: number for number, key in enumerate(labels)}
    return np.array([numbers[key] for key in keys]), list(labels.values())


def case_twins(names: Sequence[str]) -> list[str]:
    """The first two names that differ only in letter case, if there are any."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(name.casefold(), name)) != name:
            return [first, name]
    return []


def select(cells: Any, labels: Sequence[str] | None, size: int) -> np.ndarray:
    """A mask of the cells given as names, wildcards, positions, slices or a mask."""
    items = [cells] if isinstance(cells, str | slice | int | np.integer) else list(cells)
    if items and not isinstance(items[0], str | slice) and np.asarray(items[0]).dtype == bool:
        if len(items) != size:
            raise InputError(f"A mask of `inhibitory` cells needs {size} values, not {len(items)}.")
        return np.asarray(items, bool)

    labels = labels or ()
    # Where cells are named by numbers, a number is a name.
    numbered = bool(labels) and all(label.isdigit() for label in labels)
    positions: dict[str, list[int]] = {}
    for position, label in enumerate(labels):
        positions.setdefault(label, []).append(position)

    def find(item: Any) -> Sequence[int]:
        if isinstance(item, slice):
            return range(size)[item] if (item.stop or 0) <= size else []
        name = str(item).strip()
        if name.isdigit() and not numbered and name not in positions:
            return range(size)[int(name) : int(name) + 1]
        pattern = name.casefold()
        return positions.get(name) or [
            i for i, label in enumerate(labels) if fnmatch.fnmatchcase(label.casefold(), pattern)
        ]

    mask = np.zeros(size, bool)
    for item in items:
        if not (found := find(item)):
            known = f"are {listed(labels, 6)}" if labels else f"have positions 0 to {size - 1}"
            raise InputError(f"`inhibitory` has {item!r:.40}, but the cells {known}.")
        mask[found] = True
    return mask


def _as_integer(name: str) -> str:
    """An identifier that a program wrote as 12.0 or 1.2000e+01."""
    number = Decimal(name.replace(",", "."))
    if number >= 2**53 or int(number.as_tuple().exponent) > 0:
        raise InputError(
            f"The identifier {name!r} has been rounded, which merges different cells. "
            "Export the table again with its identifiers as text."
        )
    return str(int(number)) if number == int(number) else name
