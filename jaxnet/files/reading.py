"""What all readers share: the size limits, and clear errors for files that can't be read."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from jaxnet.core.errors import InputError, JaxnetError, TooLargeError
from jaxnet.core.limits import require_memory

MAX_BYTES = 2 * 2**30
MAX_VALUES = 150_000_000

_SMALLER = "Save the part that you need, as a SciPy sparse .npz if it is mostly zeros."


@contextmanager
def reading(path: str | PathLike[str]) -> Iterator[Path]:
    """Refuse a file past the limit, and name the file in whatever goes wrong inside."""
    if not isinstance(path, str | PathLike):
        raise InputError(f"`path` must be the path of a file, not {path!r:.60}.")
    path = Path(path).expanduser()
    if (size := path.stat().st_size) > MAX_BYTES:
        raise TooLargeError(
            f"{path} has {size / 2**30:.1f} GiB, and the limit is {MAX_BYTES / 2**30:g}. {_SMALLER}"
        )
    try:
        yield path
    except JaxnetError as error:
        raise type(error)(f"{path.name}: {error}") from None
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not text in the expected encoding ({error}). If it is a table, save "
            'it as UTF-8 or name its encoding, such as `encoding="cp1252"` or `"utf-16"`.'
        ) from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InputError(f"{path.name} can't be read: {str(error).strip()}") from error


def check_size(*shape: int) -> None:
    """Refuse an array or a table past the limit, before it is read."""
    if (count := math.prod(map(int, shape))) > MAX_VALUES:
        raise TooLargeError(f"It holds more than the limit of {MAX_VALUES:,} values. {_SMALLER}")
    require_memory(24 * count, "Reading it", _SMALLER, host=True)


def choose(name: str | None, names: Sequence[str], suitable: Sequence[str], kind: str) -> str:
    """The variable or sheet that the user named, or else the only one that could be meant."""
    if name is not None:
        matches = [item for item in names if item.casefold() == str(name).casefold()]
        if name not in names and len(matches) != 1:
            raise InputError(f"There is no `name={name!r}`. It holds {listed(names)}.")
        return name if name in names else matches[0]
    if not suitable:
        raise InputError(f"It has no {kind}. It holds {listed(names)}.")
    if len(suitable) > 1:
        raise InputError(f"It has more than one {kind}: {listed(suitable)}. Pick one with `name=`.")
    return suitable[0]


def refuse_unused(what: str, **options: object) -> None:
    """An option that has no effect is a misunderstanding about the file."""
    for option, value in options.items():
        if value is not None:
            raise InputError(f"It holds {what}, to which `{option}=` doesn't apply.")


def listed(items: Iterable[object], most: int = 12) -> str:
    """The first few items, quoted, for a message."""
    items = list(items)
    shown = ", ".join(repr(str(item)[:40]) for item in items[:most]) or "nothing"
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown
