"""A folder in the hands of one sweep: which cells it may use, and what it records of them."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

from jaxnet.core.errors import InputError
from jaxnet.sweeps.datasets import version_of
from jaxnet.sweeps.folders import Folder, Manifest
from jaxnet.sweeps.grids import Arrays, Cell
from jaxnet.sweeps.origins import Origin


class Store:
    """Keeps cells of two origins out of one folder."""

    def __init__(self, folder: Folder, origin: Origin, *, check_code: bool) -> None:
        self.folder, self._origin = folder, origin
        # A study has no `check_code` by which its user could vouch for a rule.
        self._strict = check_code or origin.is_study
        self._axes: list[str] = []
        self._files: set[str] | None = None  # those on record, once the folder is claimed

    @contextlib.contextmanager
    def opened(self, cells: Sequence[Cell]) -> Iterator[None]:
        """Refuse a folder of another origin. Afterwards, record how the inputs were left."""
        self._axes = list(cells[0].values)
        self._origin.files.expect({value for cell in cells for value in cell.values.values()})
        held = self._checked_manifest()
        if held and self._files is None:
            self._accept_cells(held)
        self.folder.tidy()
        try:
            yield
        finally:
            if self._files is not None:
                with contextlib.suppress(OSError):  # which would hide why the sweep stopped
                    self._claim(self.folder.manifest())

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """The context in which the function runs."""
        return self._origin.watching()

    def write(self, cell: Cell, arrays: Arrays) -> None:
        # Claiming late leaves a folder free after a function that never worked.
        if self._files is None:
            self._claim(self._checked_manifest())
        elif self._files != self._sources():
            self._claim(self.folder.manifest())
        self.folder.write(cell, arrays)

    def _sources(self) -> set[str]:
        return {*self._origin.files, *self._origin.files.outside}

    def _claim(self, held: Manifest | None) -> None:
        self._files = self._sources()
        if (manifest := self._origin.manifest(held, self._axes)) != held:
            self.folder.claim(manifest)

    def _checked_manifest(self) -> Manifest | None:
        if (held := self.folder.manifest()) is None:
            return None
        if changes := self._origin.other_settings(held, self._axes):
            raise InputError(
                f"{self.folder.path} holds results with other settings ({'; '.join(changes[:3])}). "
                "Nothing was changed. Use those settings, or another folder."
            )
        if self._strict and (changes := self._origin.other_code(held)):
            raise self._refusal(f"another function, which differs in {', '.join(changes[:5])}")
        return held

    def _accept_cells(self, held: Manifest) -> None:
        """Decide on cells from an earlier call, in which nothing is known to differ."""
        if self._strict and held.inputs is not None and (unknown := self._origin.unreadable(held)):
            raise self._refusal(
                f"a function that reads {', '.join(unknown[:5])}, whose content can't be compared"
            )
        if held.inputs is None or held.jaxnet_version != version_of("jaxnet"):
            if self._strict and not self._origin.is_study:
                warnings.warn(
                    f"{self.folder.path} continues from cells that jaxnet {held.jaxnet_version} "
                    "computed. Use another folder to compute them with this version.",
                    stacklevel=6,
                )
            self._claim(held)

    def _refusal(self, origin: str) -> InputError:
        vouch = " or, if the finished cells are still right, pass `check_code=False`"
        return InputError(
            f"{self.folder.path} holds results of {origin}. Nothing was changed. "
            f"Use another folder{'' if self._origin.is_study else vouch}."
        )
