"""A sweep's folder.

sweep.json           the versions, and the settings and inputs that all the cells share
cells/NAME.npz       the arrays of one finished cell; the zip's comment has their checksum
cells/NAME.v2.npz    the same cell, by version 2 of a study's measurement, and so on
failures/NAME.txt    the traceback of a cell that failed, until it succeeds
"""

import dataclasses
import hashlib
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxnet.core.errors import InputError
from jaxnet.files.atomic import clear_partial_files, write_atomically
from jaxnet.sweeps.datasets import FORMAT_VERSION, version_of
from jaxnet.sweeps.grids import Arrays, Cell

# No result's name has a slash, so this entry can't collide with one.
_CELL = "cell/values"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a folder's cells were computed from."""

    settings: dict[str, Any]
    inputs: dict[str, list[str]] | None = None  # the digests that each input may have
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    outside: list[str] = dataclasses.field(default_factory=list)  # sources that aren't files
    code: dict[str, str] = dataclasses.field(default_factory=dict)  # in place of inputs, in 0.1.0
    jaxnet_version: str = dataclasses.field(default_factory=lambda: version_of("jaxnet"))


class Folder:
    """The cells of one sweep on disk. Every file is written whole or not at all."""

    def __init__(self, path: Path, measurement: int = 1) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"`out` must be a folder, but {path} is a file.")
        path.mkdir(parents=True, exist_ok=True)
        self.path, self._manifest = path, path / "sweep.json"
        self._suffix = ".npz" if measurement == 1 else f".v{measurement}.npz"

    def manifest(self) -> Manifest | None:
        """None for a folder that no sweep has claimed."""
        # In this order, since another process may be writing: it writes the manifest first.
        has_cells = any(self.path.glob("cells/*.npz"))
        if not has_cells and not self._manifest.exists():
            return None
        try:
            held = json.loads(self._manifest.read_bytes())
            if held["format_version"] <= FORMAT_VERSION:
                return Manifest(
                    dict(held["settings"]),
                    dict(held["inputs"]) if "inputs" in held else None,
                    dict(held.get("files", {})),
                    list(held.get("outside", [])),
                    dict(held["code"]),
                    held.get("jaxnet_version", "0.1.0"),
                )
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._manifest} is missing or damaged, so the settings of the cells beside it "
                "are unknown. Restore it, or use another folder."
            ) from None
        raise InputError(f"{self.path} was written by a newer jaxnet. Upgrade to open it.")

    def claim(self, manifest: Manifest) -> None:
        content = {"format_version": FORMAT_VERSION, **vars(manifest)}
        write_atomically(self._manifest, json.dumps(content, indent=2).encode())

    def tidy(self) -> None:
        for folder in (self.path, self.path / "cells", self.path / "failures"):
            clear_partial_files(folder)

    def read(self, cell: Cell) -> Arrays | None:
        """A finished cell's arrays. A cell that was damaged since counts as unfinished."""
        try:
            content = self._cell_file(cell).read_bytes()
        except FileNotFoundError:
            return None
        try:
            return from_npz(cell, content)
        except MemoryError:
            raise
        except Exception:  # zip, JSON and NumPy each have errors of their own
            return None

    def write(self, cell: Cell, arrays: Arrays) -> None:
        write_atomically(self._cell_file(cell), as_npz(cell, arrays))
        self._failure_file(cell).unlink(missing_ok=True)

    def write_failure(self, cell: Cell, traceback: str) -> None:
        write_atomically(
            self._failure_file(cell), f"{cell}\n\n{traceback}".encode(errors="replace")
        )

    def _cell_file(self, cell: Cell) -> Path:
        return self.path / "cells" / (cell.name + self._suffix)

    def _failure_file(self, cell: Cell) -> Path:
        return self.path / "failures" / f"{cell.name}.txt"


def as_npz(cell: Cell, arrays: Arrays) -> bytes:
    """A cell and its arrays in NumPy's npz format."""
    content = io.BytesIO()
    # Not numpy.savez, whose own arguments would shadow a result called "file".
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in {_CELL: np.asarray(json.dumps(cell.values)), **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)
        seal = {"jaxnet_version": version_of("jaxnet"), "sha256": _checksum(cell, arrays)}
        archive.comment = json.dumps(seal).encode()
    return content.getvalue()


def from_npz(cell: Cell, content: bytes) -> Arrays:
    """The arrays that `as_npz` was given for this cell. Raises if they may be any others."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        # Reading an entry to its end is what checks its CRC.
        entries = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
    arrays = {name: np.load(io.BytesIO(entry)) for name, entry in entries.items() if name != _CELL}
    if archive.comment:
        whole = json.loads(archive.comment)["sha256"] == _checksum(cell, arrays)
    else:  # from 0.1.0; the zip's last record counts its entries
        whole = len(entries) == int.from_bytes(content[-12:-10], "little")
    if not whole:
        raise zipfile.BadZipFile(f"The cell {cell} is damaged.")
    return arrays


def _checksum(cell: Cell, arrays: Arrays) -> str:
    digest = hashlib.sha256(cell.name.encode())
    for name, array in arrays.items():
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
