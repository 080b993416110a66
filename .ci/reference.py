"""The reference page for mkdocs: every public name, layer by layer."""

import inspect
import re
from typing import Any

import griffe

import jaxnet as jn

LAYERS = (
    "weights networks simulation memories analysis tuning files sweeps studies validation theory "
    "plot core"
)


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


class FenceExamples(griffe.Extension):
    """Markdown would read the `>>>` of a docstring's example as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            example = r"^>>> .*(\n.+)*"
            obj.docstring.value = re.sub(
                example, r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.M
            )
