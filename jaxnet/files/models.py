"""Saving and loading models: a zip of one JSON description and plain .npy arrays."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.added_fields import added_names, is_left_out
from jaxnet.core.checks import is_concrete
from jaxnet.core.errors import InputError, JaxnetError
from jaxnet.core.limits import require_memory
from jaxnet.files.atomic import clear_partial_files, write_atomically
from jaxnet.files.model_names import BUILT_IN

FORMAT = "jaxnet model"
VERSION = 1
_DESCRIPTION = "model.json"


def save(path: str | PathLike[str], model: Any, *, custom: Mapping[str, Any] | None = None) -> None:
    """Write a network, a memory, weights, or a tuple, list or dict of them, to `path`.

    The file holds numbers and names, and no code. It is either written whole or left as it was.
    If the model uses functions or module classes of your own, give each a name in `custom`, as in
    `custom={"my gain": my_gain}`, and pass the same to `load`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jn.save(f"{folder}/ring.jaxnet", jn.ring(64))
    ...     jn.load(f"{folder}/ring.jaxnet").size
    64
    """
    path = _as_path(path, "jn.save(path, model)")
    if not is_concrete(model):
        raise InputError("A traced model has no values to save: call `save` outside `jit`.")
    writer = _Writer(_as_custom(custom))
    description = {
        "format": FORMAT,
        "version": VERSION,
        "precision": jnp.result_type(float).name,
        "model": writer.describe(model, "model"),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        # A bare ZipInfo has a fixed date, so that the same model gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_DESCRIPTION), json.dumps(description, indent=1))
        for name, array in writer.arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    clear_partial_files(path.parent)
    write_atomically(path, content.getvalue())


def load(path: str | PathLike[str], *, custom: Mapping[str, Any] | None = None) -> Any:
    """Read what `save` wrote, in the current working precision.

    A file can name only jaxnet's own classes, a fixed list of gains, and what you pass in `custom`.
    Nothing in it is imported or run.
    """
    path, custom = _as_path(path, "jn.load(path)"), _as_custom(custom)
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, custom)
        except JaxnetError as error:
            raise type(error)(f"Can't load {path}. {error}") from None
        except Exception as error:  # zip, JSON and NumPy each have errors of their own
            raise InputError(
                f"Can't load {path}: it is damaged, or was not written by `jn.save` "
                f"({type(error).__name__}: {error!s:.200}). For a matrix, use `jn.load_weights`."
            ) from error


def is_saved_model(path: Path) -> bool:
    """Whether `save` wrote it, or it has the name of such a file."""
    if not zipfile.is_zipfile(path):
        return path.suffix == ".jaxnet"
    with zipfile.ZipFile(path) as archive:
        return _DESCRIPTION in archive.namelist()


def _read(archive: zipfile.ZipFile, custom: Mapping[str, Any]) -> Any:
    unpacked = sum(member.file_size for member in archive.infolist())
    require_memory(2 * unpacked, "Its model", "Load it where there is more memory.", host=True)
    description = json.loads(archive.read(_DESCRIPTION))
    if description["format"] != FORMAT or description["version"] < 1:
        raise ValueError("unknown format")
    if description["version"] > VERSION:
        raise InputError(
            f"It is in format {description['version']}, and this jaxnet reads formats up to "
            f"{VERSION}. It comes from a newer release: upgrade jaxnet."
        )
    return _Reader(archive, custom, description["precision"]).build(description["model"])


@dataclasses.dataclass
class _Writer:
    custom: Mapping[str, Any]
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def describe(self, value: Any, where: str) -> Any:
        """`value` as JSON, with its arrays set aside. `where` is its place in the model."""
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return self._array(value, where)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (tuple, list):
            items = [self.describe(item, f"{where}[{k}]") for k, item in enumerate(value)]
            return {type(value).__name__: items}
        if type(value) is dict and all(type(key) is str for key in value):
            return {"dict": {k: self.describe(v, f"{where}[{k!r}]") for k, v in value.items()}}
        if name := self._name(value):
            return name
        if (name := self._name(type(value))) and (fields := _field_names(type(value))) is not None:
            fields = [field for field in fields if not is_left_out(value, field)]
            parts = {f: self.describe(getattr(value, f), f"{where}.{f}") for f in fields}
            return name | {"fields": parts}
        raise InputError(f"Can't save `{where}`, so nothing was written. {_advice(value)}")

    def _array(self, value: Any, where: str) -> dict[str, str]:
        if getattr(value.dtype, "kind", "?") not in "biufcU":
            raise InputError(f"Can't save `{where}`, an array of {value.dtype}: convert it first.")
        name = f"{len(self.arrays)}.npy"
        self.arrays[name] = np.asarray(value)
        if isinstance(value, jax.Array):
            return {"array": name}
        return {"numpy" if isinstance(value, np.ndarray) else "scalar": name}

    def _name(self, definition: Any) -> dict[str, str] | None:
        for kind, table in (("name", BUILT_IN), ("custom", self.custom)):
            for name, known in table.items():
                if known is definition:
                    return {kind: name}
        return None


@dataclasses.dataclass
class _Reader:
    archive: zipfile.ZipFile
    custom: Mapping[str, Any]
    precision: str

    def build(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"array": name}:
                return self._on_device(self._array(name))
            case {"numpy": name}:
                return self._array(name)
            case {"scalar": name}:
                return self._array(name)[()]
            case {"tuple": list(items)}:
                return tuple(map(self.build, items))
            case {"list": list(items)}:
                return list(map(self.build, items))
            case {"dict": dict(items)}:
                return {key: self.build(item) for key, item in items.items()}
            case {"fields": dict(fields)}:
                return _assembled(self._definition(node), self.build({"dict": fields}))
            case _:
                return self._definition(node)

    def _array(self, name: str) -> np.ndarray:
        # Reading the whole member first has its checksum verified.
        return np.load(io.BytesIO(self.archive.read(name)), allow_pickle=False)

    def _on_device(self, array: np.ndarray) -> jax.Array:
        wanted = jnp.result_type(float if array.dtype == self.precision else array.dtype)
        with np.errstate(over="ignore"):
            narrowed = array.astype(wanted, copy=False)
        kept = np.isinf(narrowed) == np.isinf(array) if wanted.kind in "fc" else narrowed == array
        if not np.all(kept):
            raise InputError(f"It holds numbers too large for {wanted}: set `jax_enable_x64`.")
        return jax.device_put(narrowed)

    def _definition(self, node: dict[str, str]) -> Any:
        if "custom" in node:
            if node["custom"] not in self.custom:
                raise InputError(
                    f"It uses a function or class that was saved as {node['custom']!r:.80}. "
                    f"Define it, and pass `custom={{{node['custom']!r:.80}: ...}}`."
                )
            return self.custom[node["custom"]]
        if node["name"] not in BUILT_IN:
            raise InputError(
                f"It uses {node['name']!r:.80}, which this jaxnet doesn't have. If it comes from "
                "a newer release, upgrade jaxnet."
            )
        return BUILT_IN[node["name"]]


def _field_names(kind: Any) -> tuple[str, ...] | None:
    """The fields of a module, a dataclass or a named tuple."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None)


def _assembled(kind: Any, fields: dict[str, Any]) -> Any:
    """An instance with these fields. Its `__init__` may convert or draw, so it is not called."""
    names, fields = _field_names(kind), dict.fromkeys(added_names(kind)) | fields
    if names is None or set(names) != set(fields):
        raise InputError(
            f"It gives {getattr(kind, '__name__', kind)} the fields {sorted(fields)}, but that "
            f"has {sorted(names or ())}."
        )
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [fields[name] for name in names])
    instance = object.__new__(kind)
    for name in names:
        object.__setattr__(instance, name, fields[name])
    return instance


def _advice(value: Any) -> str:
    """What to do about a value that has no name."""
    if _field_names(type(value)) is not None and not isinstance(value, type):
        if type(value).__module__.startswith("jaxnet."):
            return f"A {type(value).__name__} is not a model: save the model that it holds."
        name = type(value).__name__
    elif callable(value):
        name = getattr(value, "__name__", "")
    else:
        return f"A file holds arrays, numbers, text and modules, but no {type(value).__name__}."
    name = name if name.isidentifier() else "function"
    return (
        f"A file holds no code, so give {name} a name, and pass it to both `save` and `load`: "
        f'`custom={{"{name}": {name}}}`.'
    )


def _as_path(path: Any, call: str) -> Path:
    if not isinstance(path, str | PathLike):
        raise InputError(f"`path` must be the path of a file, as in `{call}`, not {path!r:.60}.")
    return Path(path).expanduser()


def _as_custom(custom: Any) -> Mapping[str, Any]:
    if custom is None:
        return {}
    if not isinstance(custom, Mapping) or not all(isinstance(name, str) for name in custom):
        raise InputError(
            f"`custom` must map names to functions and classes, not be {custom!r:.60}."
        )
    return custom
