"""A sweep's grid: its cells, their names and keys, and the dataset that their results make."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import PRNGKeyArray

from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory

Value = bool | int | float | str
Grid = Mapping[str, Iterable[Any]]
Arrays = dict[str, np.ndarray]

FAILURE = "failure"


@dataclasses.dataclass(frozen=True)
class Cell:
    """One point of a grid."""

    values: Mapping[str, Value]

    def __str__(self) -> str:
        return ", ".join(f"{axis}={value!r}" for axis, value in self.values.items())

    @functools.cached_property
    def name(self) -> str:
        """The same for the same values, whatever the order of the axes or the rest of the grid."""
        values = {axis: _canonical(value) for axis, value in self.values.items()}
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def keys_of(cells: Sequence[Cell], seed: int) -> PRNGKeyArray:
    """A random key for each cell, which depends on the seed and that cell alone."""
    words = b"".join(hashlib.sha256(f"{seed} {cell.name}".encode()).digest()[:8] for cell in cells)
    bits = jax.device_put(np.frombuffer(words, "<u4").reshape(-1, 2))
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def cells_of(grid: Grid | Sequence[Grid]) -> list[Cell]:
    """Every combination of a grid's values; for several grids, their union."""
    grids: list[Any] = list(grid) if isinstance(grid, list | tuple) else [grid]
    if not grids or not all(isinstance(part, Mapping) and part for part in grids):
        raise InputError("`grid` must map names to values, as in {'noise': [0.1, 0.2]}.")
    if any(set(part) != set(grids[0]) for part in grids):
        raise InputError("Grids that are swept together must have the same axes.")
    cells = {}
    for part in grids:
        axes = {axis: _checked_axis(axis, part[axis]) for axis in grids[0]}
        _require_room(math.prod(map(len, axes.values())))
        for values in itertools.product(*axes.values()):
            cell = Cell(dict(zip(axes, values, strict=True)))
            cells.setdefault(cell.name, cell)
    return list(cells.values())


def as_list(name: str, values: Any) -> list[Any]:
    """The distinct values of one of a study's axes, which may be given as a single value."""
    return _checked_axis(name, values if np.iterable(values) else [values])


def as_arrays(result: Any, cell: Cell) -> Arrays:
    """What a function returned for a cell, as named arrays on the host."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, tuple):
        raise InputError("Name a function's several results: return a dict, not a tuple.")
    named = result if isinstance(result, Mapping) else {"value": result}
    # Copies, since a function may fill the same buffer for its next cell.
    arrays = {name: np.asarray(value).copy() for name, value in named.items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or name == FAILURE or name in cell.values or "/" in name:
            raise InputError(f"A result can't be named {name!r}: choose another name.")
        if array.dtype.kind not in "biufcU":
            raise InputError(
                f"The result {name!r} is a {type(named[name]).__name__}. "
                "Return a number, an array, or a dict of them."
            )
    return arrays


def as_dataset(
    cells: Sequence[Cell], results: Sequence[Arrays], dims: Mapping[str, Sequence[str]]
) -> xr.Dataset:
    """The results by their cells' values. What is missing or shorter than the rest is NaN."""
    coords, indices = {}, []
    for axis in cells[0].values:
        values = {_canonical(cell.values[axis]): cell.values[axis] for cell in cells}
        position = {value: index for index, value in enumerate(values)}
        coords[axis] = list(values.values())
        indices.append([position[_canonical(cell.values[axis])] for cell in cells])
    places = list(zip(*indices, strict=True))
    shape = tuple(map(len, coords.values()))

    variables = {}
    for name in dict.fromkeys([*(name for result in results for name in result), FAILURE]):
        parts = {at: got[name] for at, got in zip(places, results, strict=True) if name in got}
        array = _stacked(name, parts, shape) if parts else np.full(shape, "")
        own = [f"{name}_dim_{index}" for index in range(array.ndim - len(shape))]
        given = dims.get(name, own)
        given = [given] if isinstance(given, str) else list(given)
        if len(given) != len(own):
            raise InputError(f"`dims` names {len(given)} axes of {name!r}, which has {len(own)}.")
        variables[name] = ([*coords, *given], array)
    return xr.Dataset(variables, coords)


def _stacked(name: str, parts: Mapping[tuple, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    shapes = {part.shape for part in parts.values()}
    if len(set(map(len, shapes))) > 1:
        raise InputError(f"The result {name!r} must have as many axes in every cell: {shapes}.")
    dtype = np.result_type(*{part.dtype for part in parts.values()})
    array = np.zeros(shape + tuple(map(max, zip(*shapes, strict=True))), dtype)
    if dtype.kind != "U" and (len(shapes) > 1 or len(parts) < math.prod(shape)):
        array = np.full(array.shape, np.nan, np.result_type(dtype, np.float32))
    for place, part in parts.items():
        array[place + tuple(map(slice, part.shape))] = part
    return array


def _checked_axis(axis: str, given: Any) -> list[Value]:
    if not isinstance(axis, str) or axis in ("key", FAILURE) or "/" in axis:
        raise InputError(f"An axis can't be named {axis!r}: choose another name.")
    if isinstance(given, str) or not np.iterable(given):
        raise InputError(f"`{axis}` must be a list of values, not {given!r:.60}.")
    if isinstance(given, range):
        _require_room(len(given))
    values = [_plain(axis, value) for value in given]
    if not values or len(set(map(_canonical, values))) < len(values):
        raise InputError(f"`{axis}` must have values, each once, not {values!r:.60}.")
    return values


def _plain(axis: str, value: Any) -> Value:
    array = np.asarray(value, None if np.isscalar(value) or hasattr(value, "dtype") else object)
    if array.ndim or array.dtype.kind not in "biufU" or array != array:
        raise InputError(f"`{axis}` must hold numbers or text, not {value!r:.60}.")
    # Through text, so that a float32 0.1 is the cell 0.1.
    return float(str(array)) if array.dtype.kind == "f" else array.item()


def _canonical(value: Value) -> Value:
    """Values that differ only by type or by rounding, as 0.3 and 3 * 0.1 do, are one value."""
    if not isinstance(value, float):
        return value
    value = float(f"{value:.14g}")
    return int(value) if value.is_integer() else value


def _require_room(cells: int) -> None:
    remedy = "Do more of the work in each cell."
    require_memory(2000 * cells, f"A grid of {cells:,} cells", remedy, host=True)
