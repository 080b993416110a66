"""A study's dataset: what it says of its origin, and how it is saved."""

import functools
import importlib.metadata
import io
import itertools
import json
import re
import urllib.parse
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxnet.files.atomic import clear_partial_files, write_atomically
from jaxnet.sweeps.grids import FAILURE

FORMAT_VERSION = 1
_PACKAGES = ("jaxnet", "jax", "numpy")
_VERSIONS = {f"{name}_version" for name in _PACKAGES}
# Names that mean something to jaxnet, xarray or HDF5, as do those that start with an underscore.
_RESERVED = {"format_version", "device", "coordinates", *_VERSIONS}
_RESERVED |= {"CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}


@functools.cache
def version_of(package: str) -> str:
    return importlib.metadata.version(package)


def device_name() -> str:
    """The devices at work, such as "cpu" or "4 x NVIDIA H100"."""
    kind, count = jax.local_devices()[0].device_kind, jax.device_count()
    return kind if count == 1 else f"{count} x {kind}"


def with_provenance(data: xr.Dataset, /, **parameters: Any) -> xr.Dataset:
    """`data` with the parameters, the device and the versions that made it among its attributes.

    netCDF holds numbers and text, so any other parameter is kept as JSON.
    """
    return data.assign_attrs(
        {name: _attribute(value) for name, value in parameters.items()},
        format_version=FORMAT_VERSION,
        device=device_name(),
        **{f"{name}_version": version_of(name) for name in _PACKAGES},
    )


def as_attributes(settings: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """Settings under names that a file can hold: their own, or else "setting_" and their own."""
    attributes = {}
    for name, value in settings.items():
        if name in _RESERVED or name in taken or not re.fullmatch(r"[^\W_][\w .-]*", name):
            name = "setting_" + urllib.parse.quote(name, safe="", errors="backslashreplace")
            while name in settings or name in attributes:
                name += "_"
        attributes[name] = value
    return attributes


def as_text(text: str) -> str:
    """`text` with escapes for the characters that netCDF can't hold."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def save_dataset(path: Path, data: xr.Dataset, companions: Sequence[Path] = ()) -> None:
    """Write `data` as netCDF, which `xarray.load_dataset` reads back.

    An earlier result that `data` doesn't contain is kept as NAME.1.nc or the like. Its figure and
    its other `companions` get the same number.
    """
    content = io.BytesIO()
    with_provenance(data, **data.attrs).to_netcdf(content, engine="h5netcdf")  # pyright: ignore[reportCallIssue, reportArgumentType]
    written = content.getvalue()
    if not (path.exists() and _is_superseded(path, content)):
        _set_aside([path, path.with_suffix(".png"), *companions])
    clear_partial_files(path.parent)
    write_atomically(path, written)


def _is_superseded(path: Path, content: io.BytesIO) -> bool:
    """Whether the new dataset has the settings and all the measurements of the saved one."""
    try:
        old, new = (xr.load_dataset(file, engine="h5netcdf") for file in (path, content))
        if _settings_of(old) != _settings_of(new):
            return False
        if FAILURE not in old or (old.sizes == new.sizes and (old[FAILURE] == "").all()):
            return old.equals(new[list(old.data_vars)])
        # A sweep was extended or retried. Its summaries change, but its finished cells must not.
        new, done = new.sel({axis: old[axis] for axis in old.indexes}), old[FAILURE] == ""
        measured = [name for name in old.data_vars if set(done.dims) <= set(old[name].dims)]
        return all(((old[n] == new[n]) | old[n].isnull() | ~done).all() for n in measured)
    except (OSError, ValueError, KeyError, TypeError):  # a foreign file, or other axes
        return False


def _settings_of(data: xr.Dataset) -> dict[str, str]:
    """What decided a result, apart from how much of it there is."""
    ignored, attributes = {"device", "samples", *_VERSIONS}, {"measurement_version": 1} | data.attrs
    return {name: str(value) for name, value in attributes.items() if name not in ignored}


def _set_aside(files: Sequence[Path]) -> None:
    def numbered(file: Path, number: int) -> Path:
        return file.with_stem(f"{file.stem}.{number}")

    if present := [file for file in files if file.exists()]:
        free = (n for n in itertools.count(1) if not any(numbered(f, n).exists() for f in files))
        number = next(free)
        for file in present:
            file.rename(numbered(file, number))
        kept = numbered(present[0], number).name
        warnings.warn(f"{present[0]} held another result, and is kept as {kept}.", stacklevel=3)


def _attribute(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Path | str):
        return as_text(str(value))
    if isinstance(value, float) or (type(value) is int and abs(value) < 2**63):
        return value
    return json.dumps(value, default=_attribute_inside_json)


def _attribute_inside_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
