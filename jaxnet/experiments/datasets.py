"""A study's dataset: what it says of its origin, and how it is saved."""

import importlib.metadata
import io
import itertools
import json
import warnings
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxnet.files.atomic import write_atomically

FORMAT_VERSION = 1
_PACKAGES = ("jaxnet", "jax", "numpy")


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
        **{f"{name}_version": importlib.metadata.version(name) for name in _PACKAGES},
    )


def save_dataset(path: Path, data: xr.Dataset) -> None:
    """Write `data` as netCDF, which `xarray.load_dataset` reads back.

    An earlier result with other settings is kept, with its figure, as NAME.1.nc or the like.
    """
    content = io.BytesIO()
    with_provenance(data, **data.attrs).to_netcdf(content, engine="h5netcdf")  # pyright: ignore[reportCallIssue, reportArgumentType]
    if path.exists() and _settings_in(path) != _settings_in(content):
        _set_aside(path)
    write_atomically(path, content.getvalue())


def _settings_in(file: Path | io.BytesIO) -> dict[str, str] | None:
    """What decided a saved result, apart from how much of it there is. None for a foreign file."""
    try:
        with xr.open_dataset(file, engine="h5netcdf") as data:
            attributes = {"measurement_version": 1} | data.attrs
    except (OSError, ValueError):
        return None
    ignored = {"device", "samples", *(f"{name}_version" for name in _PACKAGES)}
    return {name: str(value) for name, value in attributes.items() if name not in ignored}


def _set_aside(path: Path) -> None:
    files = [file for file in (path, path.with_suffix(".png")) if file.exists()]
    names = (f"{path.stem}.{number}" for number in itertools.count(1))
    stem = next(name for name in names if not any(f.with_stem(name).exists() for f in files))
    for file in files:
        file.rename(file.with_stem(stem))
    warnings.warn(f"{path} had other settings, and is kept as {stem}.nc.", stacklevel=2)


def _attribute(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        return value
    return json.dumps(value, default=_attribute_inside_json)


def _attribute_inside_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
