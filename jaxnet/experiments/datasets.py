"""A study's dataset: what it says of its origin, and how it is saved."""

import importlib.metadata
import io
import json
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from jaxnet.files.atomic import write_atomically

FORMAT_VERSION = 1


def device_name() -> str:
    """The devices at work, such as "cpu" or "4 x NVIDIA H100"."""
    kind, count = jax.local_devices()[0].device_kind, jax.device_count()
    return kind if count == 1 else f"{count} x {kind}"


def with_provenance(data: xr.Dataset, /, **parameters: Any) -> xr.Dataset:
    """`data` with the parameters, the device and the versions that made it among its attributes.

    netCDF holds numbers and text, so any other parameter is kept as JSON.
    """
    packages = ("jaxnet", "jax", "numpy")
    return data.assign_attrs(
        {name: _attribute(value) for name, value in parameters.items()},
        format_version=FORMAT_VERSION,
        device=device_name(),
        **{f"{name}_version": importlib.metadata.version(name) for name in packages},
    )


def save_dataset(path: Path, data: xr.Dataset) -> None:
    """Write `data` as netCDF, which `xarray.load_dataset` reads back."""
    content = io.BytesIO()
    with_provenance(data, **data.attrs).to_netcdf(content, engine="h5netcdf")  # pyright: ignore[reportCallIssue, reportArgumentType]
    write_atomically(path, content.getvalue())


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
