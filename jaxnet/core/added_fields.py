"""Fields that were added to a class after it was released."""

import dataclasses
from typing import Any

import equinox as eqx


def added_field() -> Any:
    """While it is None, files and a sweep's digests leave it out, and so stay as they were."""
    return eqx.field(default=None, kw_only=True, metadata={"added": True})


def added_names(kind: Any) -> set[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name for field in fields if field.metadata.get("added")}


def is_left_out(value: Any, name: str) -> bool:
    return name in added_names(value) and getattr(value, name) is None
