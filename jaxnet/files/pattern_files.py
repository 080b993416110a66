"""Patterns to store, from arrays, tables and images."""

import math
import warnings
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Array, Float
from PIL import Image, ImageOps, ImageSequence

from jaxnet.core.checks import as_count, as_floats
from jaxnet.core.errors import InputError
from jaxnet.files.arrays import holds_arrays, read_array
from jaxnet.files.reading import check_size, listed, reading, refuse_unused

_IMAGES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".pbm",
    ".pgm",
    ".ppm",
)
_LABEL_HEADERS = {"label", "labels", "class", "digit", "target", "category", "id", "index", "name"}


def load_patterns(
    path: str | PathLike[str],
    *,
    name: str | None = None,
    threshold: float | Literal["middle"] | None = "middle",
    label_column: int | Literal[False] | None = None,
    shape: tuple[int, int] | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8-sig",
) -> Float[Array, "P N"]:
    """Read patterns of +1 and -1, one to a row, from an array, a table, or images.

    Args:
        path: An array whose first axis counts the patterns, a table with one in each row, an
            image (one for each frame), or a folder of images, taken in order of name.
        name: The variable or sheet, if there are several.
        threshold: Values above it become +1 and the rest -1, so bright pixels are +1. By default
            it is the middle of the file's range; None keeps the values as they are.
        label_column: The position of a column to leave out, or False to keep all. By default a
            column is left out if it has text or a header such as "label", or, with a warning,
            if it has class numbers beside the pixels, as in MNIST.
        shape: The (height, width) to resize images to.
        decimal: The decimal mark, if a table's numbers leave it in doubt.
        encoding: The encoding of a text file.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "patterns.csv")
    >>> _ = path.write_text("0,1,1\\n1,0,1")
    >>> jn.load_patterns(path).tolist()
    [[-1.0, 1.0, 1.0], [1.0, -1.0, 1.0]]
    """
    with reading(path) as path:
        if path.is_dir() or path.suffix.lower() in _IMAGES:
            refuse_unused("images", name=name)
            values = _read_images(path, shape)
        else:
            refuse_unused("no image", shape=shape)
            if holds_arrays(path):
                values = read_array(
                    path, name, lambda shape: sum(n > 1 for n in shape) > 1, "matrix"
                )
                values = _without_label(_as_rows(values), label_column)
            else:
                values = _read_table(path, name, label_column, decimal, encoding)
        if not values.size:
            raise InputError("It holds no patterns.")
        if not np.isfinite(values).all():
            pattern, unit = np.argwhere(~np.isfinite(values))[0] + 1
            raise InputError(f"Value {unit} of pattern {pattern} is blank or not finite.")

    if threshold == "middle":
        low, high = values.min(), values.max()
        threshold = (low + high) / 2 if low < high else 0
    if threshold is not None:
        values = 2 * (values > float(as_floats("threshold", threshold))).astype(np.int8) - 1
    return as_floats("patterns", values)


def _as_rows(array: np.ndarray) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        check_size(*array.shape)
        array = array.toarray()
    array = np.atleast_2d(array)
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _read_table(
    path: Path, name: str | None, label_column: int | None, decimal: str | None, encoding: str
) -> np.ndarray:
    from jaxnet.files.tables import Body, are_names, is_counter, open_table  # pandas starts slowly

    table = open_table(path, name, decimal, encoding)
    start = table.first_row()
    columns = table.filled_columns(start)
    top = table.cells(start, columns)
    has_header = are_names(top[1:]) or (len(top) > 2 and is_counter(top))
    has_header |= len(top) > 3 and (is_counter(top[1:]) or is_counter(top[:-1]))
    body = Body(table, start + has_header)
    body.require_empty(besides=columns)

    def is_label(position: int) -> bool:
        if has_header and top[position].casefold() in ("", *_LABEL_HEADERS):
            return True
        cells = [table.cells(row, [columns[position]])[0] for row in range(start, len(table.head))]
        return are_names(cells[has_header:])

    if label_column is None:
        kept = [column for position, column in enumerate(columns) if not is_label(position)]
        return _without_label(body.numbers(kept), None)
    return body.numbers(_without_label(np.array([columns]), label_column)[0].tolist())


def _without_label(values: np.ndarray, column: int | None) -> np.ndarray:
    width = values.shape[1]
    if column is None:
        found = [end for end in (0, -1) if width > 2 and _holds_classes(values, end)]
        if len(found) > 1:
            raise InputError("Either end could hold labels. Pass `label_column=0`, -1 or False.")
        if not found:
            return values
        warnings.warn(
            f"The {('first', 'last')[column := found[0]]} of the {width} columns holds labels, and "
            f"is left out. Pass `label_column={column}` to confirm it, or False to keep it.",
            stacklevel=4,
        )
    if column is False:
        return values
    if column is True or column not in range(-width, width):
        raise InputError(
            f"`label_column` must be False or a position below {width}, not {column!r}."
        )
    return np.delete(values, column, axis=1)


def _holds_classes(values: np.ndarray, end: int) -> bool:
    """Whether an end column has whole numbers that are unlike the rest."""
    classes, rest = np.unique(values[:, end]), values[:, :-1] if end else values[:, 1:]
    if not classes.size or np.any(classes != classes.round()) or classes[0] < 0:
        return False
    low, high = rest.min(), rest.max()
    if np.all((rest == low) | (rest == high)):
        return low < high and not np.isin(classes, (low, high)).all()
    # Beside grey levels, it takes a square image, or a pixel that is very unlike its neighbour.
    neighbour = rest[:, end]
    is_square = rest.shape[1] >= 16 and math.isqrt(rest.shape[1]) ** 2 == rest.shape[1]
    counts_up = 1 < len(classes) > classes[-1] / 2
    if is_square:
        return counts_up or (not neighbour.any() and classes[-1] > 0)
    return counts_up and len(values) > 2 * len(classes) and np.median(neighbour) > 4 * classes[-1]


def _read_images(path: Path, shape: tuple[int, int] | None) -> np.ndarray:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [f for f in files if f.suffix.lower() in _IMAGES and (f == path or f.name[0] != ".")]
    if not files:
        raise InputError(f"The folder has no images ({listed(_IMAGES)}).")
    frames = []
    for file in files:
        with Image.open(file) as image:
            for frame in ImageSequence.Iterator(image):
                check_size(len(frames) + 1, *(shape or frame.size))
                frames.append(_brightness(frame, shape))
                if frames[-1].shape != frames[0].shape:
                    raise InputError(
                        f"{file.name} has shape {frames[-1].shape}, but {files[0].name} has "
                        f"{frames[0].shape}. Pass `shape=(height, width)` to resize them all."
                    )
    return _as_rows(np.stack(frames))


def _brightness(image: Image.Image, shape: tuple[int, int] | None) -> np.ndarray:
    """From 0 to 255, as a viewer shows the image: upright, and on white."""
    image = ImageOps.exif_transpose(image)
    scale = 255 / 65535 if image.mode.startswith("I;16") else 1
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("F" if image.mode[0] in "IF" else "L").convert("F")
    if shape is not None:
        height, width = (as_count("shape", side) for side in shape)
        image = image.resize((width, height), Image.Resampling.BOX)
    return np.asarray(image) * scale
