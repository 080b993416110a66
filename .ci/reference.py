"""A mkdocs hook that lists every public name on the reference page, layer by layer."""

import inspect
from typing import Any

import jaxnet as jn

LAYERS = "weights networks dynamics analysis tuning files experiments theory plot errors"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "reference.md":
        return markdown
    public = [
        getattr(package, name) for package in (jn, jn.theory, jn.plot) for name in package.__all__
    ]
    paths = sorted(
        f"{item.__module__}.{item.__name__}" for item in public if not inspect.ismodule(item)
    )
    for layer in LAYERS.split():
        entries = [f"::: {path}" for path in paths if path.split(".")[1] == layer]
        markdown += "\n\n".join(["", f"## {layer.capitalize()}", *entries])
    return markdown
