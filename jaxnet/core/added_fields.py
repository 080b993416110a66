"""Fields that were added to a class after it was released."""

import dataclasses
from typing import Any

# A field's metadata. While it is None, files and a sweep's digests leave it out.
ADDED = {"added": True}


def added_names(kind: Any) -> set[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {field.name for field in fields if field.metadata.get("added")}


def is_left_out(value: Any, name: str) -> bool:
    return name in added_names(value) and getattr(value, name) is None
