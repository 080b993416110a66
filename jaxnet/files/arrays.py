"""Arrays from NumPy, SciPy, MATLAB and Matrix Market files. Nothing is ever unpickled."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import scipy.sparse

from jaxnet.core.errors import InputError
from jaxnet.files.reading import check_size, choose, refuse_unused


class Variable(NamedTuple):
    """An array in a file, not yet read."""

    shape: tuple[int, ...]
    read: Callable[[], Any]
    stored: int | None = None  # how many values, if it is sparse
    numeric: bool = True


def holds_arrays(path: Path) -> bool:
    return _format(path) in _READERS


def read_array(
    path: Path, name: str | None, suits: Callable[[tuple[int, ...]], bool], kind: str
) -> Any:
    """The named array, or the only one whose shape suits: a NumPy or SciPy sparse array."""
    variables = dict(_READERS[_format(path)](path))
    if list(variables) == [""]:
        refuse_unused("one array", name=name)
        variable = variables[""]
    else:
        suitable = [key for key, item in variables.items() if item.numeric and suits(item.shape)]
        variable = variables[choose(name, list(variables), suitable, kind)]
    if not variable.numeric:
        raise InputError(
            "The array holds text or Python objects, and jaxnet never unpickles. Save a plain "
            "array of numbers with `numpy.save`, or a sparse one with `scipy.sparse.save_npz`."
        )
    sparse = variable.stored is not None
    check_size(*([max(variable.stored or 0, *variable.shape)] if sparse else variable.shape))
    array = variable.read()
    if array.dtype.kind not in "biuf":
        raise InputError(f"The array must hold real numbers, not {array.dtype}.")
    # Unsigned counts would wrap round when they are summed or made negative.
    return array.astype(float, copy=False)


def _format(path: Path) -> str:
    return ".mtx" if path.name.lower().endswith((".mtx.gz", ".mtx.bz2")) else path.suffix.lower()


def _npy_variable(file: Any, read: Callable[[], Any]) -> Variable:
    major, _ = np.lib.format.read_magic(file)
    read_header = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
    shape, _, dtype = read_header(file)
    return Variable(shape, read, numeric=dtype.kind in "biufc")


def _npy(path: Path) -> Iterator[tuple[str, Variable]]:
    with path.open("rb") as file:
        yield "", _npy_variable(file, lambda: np.load(path, allow_pickle=False))


def _npz(path: Path) -> Iterator[tuple[str, Variable]]:
    def read(key: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as archive:
            return archive[key]

    with ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        found = {k: _npy_variable(archive.open(f"{k}.npy"), lambda k=k: read(k)) for k in keys}
    if {"format", "shape", "data"} <= found.keys():
        stored = int(np.prod(found["data"].shape))
        yield "", Variable(tuple(read("shape")), lambda: scipy.sparse.load_npz(path), stored)
    else:
        yield from found.items()


def _matrix_market(path: Path) -> Iterator[tuple[str, Variable]]:
    from scipy.io import mminfo, mmread

    rows, columns, stored, *_ = mminfo(path)
    yield "", Variable((rows, columns), lambda: mmread(path, spmatrix=False), stored)


def _matlab(path: Path) -> Iterator[tuple[str, Variable]]:
    import h5py
    from scipy.io import loadmat, whosmat

    if h5py.is_hdf5(path):
        yield from _matlab_hdf5(path)
        return

    def read(key: str, **options: bool) -> Any:
        return loadmat(path, variable_names=[key], spmatrix=False, **options)[key]

    for key, shape, kind in whosmat(path):
        if kind == "struct":
            yield from _fields(key, read(key, simplify_cells=True))
        else:
            # MATLAB reports a sparse logical matrix as just "logical".
            stored = 0 if kind in ("sparse", "logical") else None
            numeric = kind not in ("char", "cell", "object", "opaque", "function")
            yield key, Variable(shape, lambda key=key: read(key), stored, numeric)


def _fields(key: str, value: Any) -> Iterator[tuple[str, Variable]]:
    """The arrays in a MATLAB struct, under names such as `model.W`."""
    if isinstance(value, dict):
        for field, item in value.items():
            yield from _fields(f"{key}.{field}", item)
    elif hasattr(value, "dtype"):
        stored = getattr(value, "nnz", None)
        yield key, Variable(value.shape, lambda: value, stored, value.dtype.kind in "biufc")


def _matlab_hdf5(path: Path) -> Iterator[tuple[str, Variable]]:
    """MATLAB's v7.3 format: HDF5, with the axes reversed and sparse matrices stored by column."""
    import h5py

    def read(key: str) -> Any:
        with h5py.File(path) as file:
            item: Any = file[key]
            if isinstance(item, h5py.Dataset):
                return item[()].T
            parts = item.get("data", np.zeros(0))[:], item.get("ir", np.zeros(0, int))[:]
            return scipy.sparse.csc_array((*parts, item["jc"][:]), found[key].shape)

    def note(key: str, item: Any) -> None:
        if "MATLAB_sparse" in item.attrs:
            shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
            found[key] = Variable(shape, lambda: read(key), len(item.get("data", ())))
        elif isinstance(item, h5py.Dataset) and "MATLAB_sparse" not in item.parent.attrs:
            numeric = item.attrs.get("MATLAB_class") not in (b"char", b"cell", b"string")
            found[key] = Variable(item.shape[::-1], lambda: read(key), numeric=numeric)

    found: dict[str, Variable] = {}
    with h5py.File(path) as file:
        file.visititems(note)
    # Groups such as #refs# are MATLAB's own book-keeping.
    yield from ((key.replace("/", "."), item) for key, item in found.items() if key[0] != "#")


_READERS = {
    ".npy": _npy,
    ".npz": _npz,
    ".mat": _matlab,
    ".mtx": _matrix_market,
    ".mm": _matrix_market,
}
