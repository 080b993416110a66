"""The memory limit: how much there is, and early refusal of what can't fit."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxnet.core.errors import TooLargeError
from jaxnet.core.hardware import assumed_card

_PROCESS = Path("/proc/self")


class _Cgroup(NamedTuple):
    """What a version of Linux's control groups calls its figures."""

    limit: str
    usage: str
    caches: tuple[str, ...]


_CGROUPS = {
    "cgroup2": _Cgroup("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": _Cgroup(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_bytes() -> int:
    """Memory that this thread's default device can still allocate."""
    if card := assumed_card():
        return card.free_bytes
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return free_host_bytes()


def free_host_bytes() -> int:
    """Main memory that is left, under the limits of the process, its container and its job."""
    machine = psutil.virtual_memory().available
    return max(0, min([machine, *_left_by_rlimits(), *_left_by_cgroups(), *_left_by_slurm()]))


def require_memory(needed: float, what: str, remedy: str, *, host: bool = False) -> None:
    """Raise `TooLargeError` unless `needed` bytes are free on the device, or else on the `host`."""
    # Asking the system takes longer than a small job does.
    if needed > 2**26 and needed > (free := free_host_bytes() if host else free_bytes()):
        raise TooLargeError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB is free. {remedy}"
        )


def _left_by_rlimits() -> Iterator[int]:
    if sys.platform == "linux":  # no other system enforces them
        import resource

        for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - getattr(psutil.Process().memory_info(), used)


def _left_by_slurm() -> Iterator[int]:
    """A cluster without control groups polls a job's memory, and kills it past the limit."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    if megabytes := number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"):
        yield megabytes * 2**20 - psutil.Process().memory_info().rss


def _left_by_cgroups() -> Iterator[int]:
    for folder, names in _limited_cgroups(_PROCESS):
        try:
            limit, usage = (int((folder / name).read_text()) for name in (names.limit, names.usage))
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):
            continue
        # The usage counts cached files, which the kernel drops when memory is wanted.
        yield limit - usage + sum(int(stats.get(name, 0)) for name in names.caches)


@functools.cache
def _limited_cgroups(process: Path) -> list[tuple[Path, _Cgroup]]:
    """The groups around a process that limit its memory. Most machines have none to read again."""
    limited = []
    for folder, names in _cgroups(process):
        try:
            if int((folder / names.limit).read_text()) < 2**60:
                limited.append((folder, names))
        except (OSError, ValueError):  # no such controller, or "max"
            continue
    return limited


def _cgroups(process: Path) -> Iterator[tuple[Path, _Cgroup]]:
    try:
        groups = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
    except (OSError, ValueError):
        return
    for _, controllers, group in groups:
        kind = "cgroup" if controllers else "cgroup2"
        if controllers and "memory" not in controllers.split(","):
            continue
        for root, mount in (fields[3:5] for fields in mounts if fields[-3] == kind):
            # A container's mount starts at its own group.
            below = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
            yield from ((mount / part, _CGROUPS[kind]) for part in (below, *below.parents))
