"""A sweep's folder.

sweep.json           the format's version, and the settings that all the cells share
cells/NAME.npz       the arrays of one finished cell
cells/NAME.v2.npz    the same cell, by version 2 of a study's measurement, and so on
failures/NAME.txt    the traceback of a cell that failed, until it succeeds
"""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxnet.errors import InputError
from jaxnet.experiments.datasets import FORMAT_VERSION
from jaxnet.experiments.grids import Arrays, Cell
from jaxnet.files.atomic import write_atomically

# No result's name has a slash, so this entry can't collide with one.
_CELL = "cell/values"


class Folder:
    """The cells of one sweep on disk. Every file is written whole or not at all."""

    def __init__(self, path: Path, measurement: int = 1) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"`out` must be a folder, but {path} is a file.")
        path.mkdir(parents=True, exist_ok=True)
        self.path, self._manifest = path, path / "sweep.json"
        self._suffix = ".npz" if measurement == 1 else f".v{measurement}.npz"

    def check(self, settings: Mapping[str, Any], code: Mapping[str, str]) -> None:
        """Refuse a folder whose cells come from other settings, or from other code."""
        # In this order, since another process may be writing: it writes the manifest first.
        has_cells = any(self.path.glob("cells/*.npz"))
        if not has_cells and not self._manifest.exists():
            return
        held, held_code = self._read_manifest()
        changes = [
            f"{name} {held.get(name)!r}, not {settings.get(name)!r}"
            for name in held | dict(settings)
            if held.get(name) != settings.get(name)
        ]
        if changes:
            raise InputError(
                f"{self.path} holds results with other settings ({'; '.join(changes[:3])}). "
                "Nothing was changed. Use those settings, or another folder."
            )
        if changes := [
            name for name in held_code if code.get(name, held_code[name]) != held_code[name]
        ]:
            raise InputError(
                f"{self.path} holds results of another function, which differs in "
                f"{', '.join(changes)}. Nothing was changed. Use another folder or, if the "
                "finished cells are still right, pass `check_code=False`."
            )

    def claim(self, settings: Mapping[str, Any], code: Mapping[str, str]) -> None:
        manifest = {"format_version": FORMAT_VERSION, "settings": settings, "code": code}
        write_atomically(self._manifest, json.dumps(manifest, indent=2).encode())

    def read(self, cell: Cell) -> Arrays | None:
        """A finished cell's arrays. A cell that was damaged since counts as unfinished."""
        try:
            return unpack(self._cell_file(cell).read_bytes())
        except (FileNotFoundError, zipfile.BadZipFile):
            return None

    def write(self, cell: Cell, arrays: Arrays) -> None:
        write_atomically(self._cell_file(cell), pack(cell, arrays))
        self._failure_file(cell).unlink(missing_ok=True)

    def write_failure(self, cell: Cell, traceback: str) -> None:
        write_atomically(self._failure_file(cell), f"{cell}\n\n{traceback}".encode())

    def _cell_file(self, cell: Cell) -> Path:
        return self.path / "cells" / (cell.name + self._suffix)

    def _failure_file(self, cell: Cell) -> Path:
        return self.path / "failures" / f"{cell.name}.txt"

    def _read_manifest(self) -> tuple[dict[str, Any], dict[str, str]]:
        try:
            manifest = json.loads(self._manifest.read_bytes())
            if manifest["format_version"] <= FORMAT_VERSION:
                return dict(manifest["settings"]), dict(manifest["code"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._manifest} is missing or damaged, so the settings of the cells beside it "
                "are unknown. Restore it, or use another folder."
            ) from None
        raise InputError(f"{self.path} was written by a newer jaxnet. Upgrade to open it.")


def pack(cell: Cell, arrays: Arrays) -> bytes:
    """A cell and its arrays in NumPy's npz format."""
    content = io.BytesIO()
    # Not numpy.savez, whose own arguments would shadow a result called "file".
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in {_CELL: np.asarray(json.dumps(cell.values)), **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)
    return content.getvalue()


def unpack(content: bytes) -> Arrays:
    with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
        return {name: archive[name] for name in archive.files if name != _CELL}
