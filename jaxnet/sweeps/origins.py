"""What a sweep's cells are computed from, and whether a folder's cells came from the same."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxnet.sweeps.dependencies import UNREADABLE, Inputs, was_filled
from jaxnet.sweeps.fingerprints import fingerprint, fingerprints
from jaxnet.sweeps.folders import Manifest
from jaxnet.sweeps.input_files import InputFiles

_OWN = ("sweep seed", "axes", "precision")


class Origin:
    """A function, its settings and all that they read, as they were before the first cell."""

    def __init__(
        self, function: Callable[..., Any], settings: Mapping[str, Any], seed: int
    ) -> None:
        self._function, self._seed, self._described = function, seed, describe(settings)
        # The description of any other setting says all that there is to say.
        self._settings = {
            name: value
            for name, value in sorted(settings.items())
            if name in _OWN or not isinstance(value, int | float | str | np.generic | None)
        }
        # A study's own code is known by the version of its measurement.
        self.is_study = str(getattr(function, "__module__", "")).startswith("jaxnet.studies.")
        self._start, self.files = self._inputs(), InputFiles()
        self.files.expect([*self._start.texts, *settings.values()])

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """A context that notes the files read by the user's code, if there is any."""
        if self.is_study and not any(map(callable, self._settings.values())):
            return contextlib.nullcontext()
        return self.files.watching()

    def other_settings(self, held: Manifest, axes: list[str]) -> list[str]:
        """How a folder's settings differ from these."""
        old, new = held.settings, self._identity(axes)
        return [
            f"{name} {old.get(name)!r}, not {new.get(name)!r}"
            for name in old | new
            if old.get(name) != new.get(name)
        ] or [f"another {name}" for name in self._changed(held, "settings")]

    def other_code(self, held: Manifest) -> list[str]:
        """What the function is or reads that differs from a folder's record."""
        if held.inputs is None:
            now = {} if self.is_study else fingerprints(self._function)
            return [name for name, digest in held.code.items() if now.get(name, digest) != digest]
        files = [
            name
            for name, digest in held.files.items()
            if self.files.digest(name) not in (None, digest)
        ]
        return self._changed(held, "function") + [f"the file {name}" for name in files]

    def unreadable(self, held: Manifest) -> list[str]:
        """The values and sources of which nobody can say whether they have changed."""
        values = [_shown(path) for path, got in self._start.digests.items() if got == UNREADABLE]
        return values + held.outside

    def manifest(self, held: Manifest | None, axes: list[str]) -> Manifest:
        """The record for a folder to which this function has added cells.

        A value that the function changes itself may be found as it first was, or as it was left.
        An empty collection that it fills is a log or a cache, and may be found in any state.
        """
        known, now, inputs = (held and held.inputs) or {}, self._inputs().digests, {}
        for path, start in self._start.digests.items():
            before, left = known.get(path, [start]), now.get(path, start)
            first = before[0] if start in before else start
            is_log = not before or was_filled(start, left)
            inputs[path] = [] if is_log else list(dict.fromkeys([first, start, left]))
        files = {
            name: self.files.digest(name) for name in [*(held.files if held else ()), *self.files]
        }
        files = {name: digest for name, digest in files.items() if digest}
        outside = sorted({*(held.outside if held else ()), *self.files.outside})
        return Manifest(self._identity(axes), inputs, files, outside)

    def _inputs(self) -> Inputs:
        function = {} if self.is_study else {"function": self._function}
        return Inputs(function | {"settings": self._settings})

    def _identity(self, axes: list[str]) -> dict[str, Any]:
        own = self._seed, sorted(axes), str(jax.numpy.result_type(float))
        return self._described | dict(zip(_OWN, own, strict=True))

    def _changed(self, held: Manifest, root: str) -> list[str]:
        # A path that has come or gone shows in the digest of its parent.
        now = self._start.digests
        paths = [
            path
            for path, digests in (held.inputs or {}).items()
            if path.partition("/")[0] == root and digests and now.get(path) not in (None, *digests)
        ]
        return [_shown(path) for path in [path for path in paths if path != root] or paths]


def describe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each setting as it reads back from JSON, or else its name and a digest."""
    return {name: _describe(value) for name, value in settings.items()}


def _describe(setting: Any) -> Any:
    if isinstance(setting, np.generic):
        setting = setting.item()
    try:
        return json.loads(json.dumps(setting, allow_nan=False))
    except (TypeError, ValueError):
        return f"{getattr(setting, '__name__', type(setting).__name__)} {fingerprint(setting)}"


def _shown(path: str) -> str:
    return path.partition("/")[2] or f"choice of {path}"
