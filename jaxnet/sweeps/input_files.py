"""The files that a swept function depends on: those it opens, and its packages' source."""

import contextlib
import contextvars
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxnet.sweeps.fingerprints import fingerprint, is_library_file

# Libraries open these from C, where Python doesn't see it, so they are known by their names.
_OPENED_UNSEEN = (".h5", ".hdf5", ".hdf", ".nc", ".mat", ".parquet", ".feather", ".db", ".sqlite")
_PATH = str | bytes | os.PathLike
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")

# What another program or a server tells a function can't be compared.
_OUTSIDE = {
    "subprocess.Popen": "another program",
    "os.system": "another program",
    "socket.connect": "a server",
}

_watcher = contextvars.ContextVar["InputFiles | None"]("watcher", default=None)


class InputFiles:
    """The files that were read, and not written, while it watched."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[int, int] | None] = {}
        self._written: set[str] = set()
        self._digests: dict[str, str] = {}
        self.outside: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note the files that this thread opens."""
        _install_hook()
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def expect(self, values: Iterable[Any]) -> None:
        """Note the files that these values name, if their opening would go unseen."""
        for value in values:
            if isinstance(value, str) and value.lower().endswith(_OPENED_UNSEEN):
                self.note(value, writing=False)

    def note(self, name: str, *, writing: bool) -> None:
        if writing:
            self._written.add(os.path.realpath(name))
        elif name not in self._read and _is_data(name):
            self._read[name] = _stamp(name)

    def digest(self, name: str) -> str | None:
        """Of a file as it was first seen. None for one that has turned out to be an output."""
        if os.path.realpath(name) in self._written:
            return None
        if name not in self._digests:
            changed = name in self._read and self._read[name] != _stamp(name)
            if changed and name.lower().endswith(_OPENED_UNSEEN):
                return None
            self._digests[name] = "changed while in use" if changed else file_digest(name)
        return self._digests[name]

    def __iter__(self) -> Iterator[str]:
        """The names under which the files were opened."""
        return (name for name, stamp in self._read.copy().items() if stamp is not None)


def file_digest(name: str | Path) -> str:
    """A digest of a file's content."""
    try:
        with Path(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return "missing"


@functools.cache
def package_digest(name: str) -> str | None:
    """A digest of a package's Python files. None for Python's own, jaxnet and what it requires."""
    requirements = importlib.metadata.requires("jaxnet") or ()
    required = {re.split(r"\W", item)[0] for item in requirements if "extra" not in item}
    if name in {"jaxnet", "jaxlib", *required, *sys.stdlib_module_names}:
        return None
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    folders = spec.submodule_search_locations or ()
    files = sorted(file for folder in folders for file in Path(folder).rglob("*.py"))
    return fingerprint([file_digest(file) for file in files or [spec.origin or ""]])


def _stamp(name: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        if (path := Path(name)).is_file():
            return path.stat().st_size, path.stat().st_mtime_ns
    return None


def _is_data(name: str) -> bool:
    """Whether a file is neither code, nor part of the system, nor a library's cache."""
    path = Path(name).absolute()
    if path.suffix in (".py", ".pyc") or is_library_file(str(path)):
        return False
    if any(
        part == "matplotlib" or part.endswith((".egg-info", ".dist-info")) for part in path.parts
    ):
        return False
    if (cache := jax.config.values["jax_compilation_cache_dir"]) and path.is_relative_to(
        Path(cache).absolute()
    ):
        return False
    return str(path).startswith("/dev/shm/") or not str(path).startswith(_SYSTEM)


@functools.cache
def _install_hook() -> None:
    import h5py

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (watcher := _watcher.get()) is None:
            return
        if event in ("open", "sqlite3.connect") and isinstance(arguments[0], _PATH):
            writing = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_CREAT))
            watcher.note(os.fsdecode(arguments[0]), writing=writing)
        elif event in _OUTSIDE and not _is_importing():
            watcher.outside.add(_OUTSIDE[event])

    @functools.wraps(open_hdf5 := h5py.File.__init__)
    def audited(self: Any, name: Any, mode: str = "r", *options: Any, **named: Any) -> None:
        hook("open", (name, mode, os.O_RDONLY if mode.startswith("r") else os.O_CREAT))
        open_hdf5(self, name, mode, *options, **named)

    sys.addaudithook(hook)
    h5py.File.__init__ = audited  # it opens files from C, and has no hook of its own


def _is_importing() -> bool:
    """Libraries run programs as they load, to find their own parts."""
    return any("importlib" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
