"""Writing a file so that it is either whole or as it was."""

import contextlib
import os
import platform
import re
import time
import uuid
import zlib
from pathlib import Path

import psutil

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_PARTIAL = re.compile(r"\.(?:(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{32}\.partial")
_ABANDONED_SECONDS = 3600


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, making its folder. A kill or a full disk leaves no part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def clear_partial_files(folder: Path) -> None:
    """Remove what killed writers left in `folder`, and nothing that is still being written."""
    for file in folder.glob(".*.partial"):
        if writer := _PARTIAL.fullmatch(file.name):
            dead = writer["host"] == _HOST and not psutil.pid_exists(int(writer["pid"]))
            with contextlib.suppress(OSError):
                # Of a writer on another machine, only its silence is known.
                if dead or time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()
