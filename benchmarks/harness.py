"""How a benchmark is declared, checked and timed.

A module of benchmarks has `jobs(full: bool) -> Iterator[Job | Figure]`. Run one with
`python -m benchmarks MODULE`, or part of it with `--only TEXT`. Yield lazily, and do heavy work
inside the callables, so that what is not selected costs nothing.
"""

import dataclasses
import importlib.util
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import psutil

ON_GPU = jax.default_backend() == "gpu"


@dataclasses.dataclass(frozen=True)
class Rival:
    """Another way to do a job, and by what factor jaxnet must, and aims to, be faster."""

    prepare: Callable[[], Callable[[], Any]]
    must: float | None = None
    goal: float | None = None
    needs: str | None = None  # an optional package, without which the rival is skipped


@dataclasses.dataclass(frozen=True)
class Job:
    """One timed public call. `prepare` does the untimed set-up and returns the call.

    Rivals return the same answer as the call, to within `tolerance` of its largest entry.
    """

    name: str
    prepare: Callable[[], Callable[[], Any]]
    rivals: Mapping[str, Rival] = dataclasses.field(default_factory=dict)
    tolerance: float = 0.0
    within_seconds: float | None = None
    within_bytes: float | None = None


@dataclasses.dataclass(frozen=True)
class Figure:
    """A measured number other than a time, with the range in which it must lie."""

    name: str
    measure: Callable[[], float]
    at_least: float = -np.inf
    at_most: float = np.inf


@dataclasses.dataclass(frozen=True)
class Timing:
    answer: Any
    first_seconds: float
    warm_seconds: float
    peak_bytes: int


def is_available(rival: Rival) -> bool:
    return rival.needs is None or importlib.util.find_spec(rival.needs) is not None


def time_call(call: Callable[[], Any], *, budget_seconds: float = 1.0) -> Timing:
    """Time the first call, then take the best of as many more as fit the budget."""
    with _peak_memory() as peak:
        answer, first = _timed(call)
    if first > 20:  # compiling is a small part of so long a call
        return Timing(answer, first, first, peak())
    warm = [_timed(call)[1]]
    while sum(warm) < budget_seconds and len(warm) < 200:
        warm.append(_timed(call)[1])
    return Timing(answer, first, min(warm), peak())


def time_calls(calls: list[Callable[[], Any]]) -> list[Timing]:
    """Time rivals in alternating rounds, so that a busy moment can't fall on one of them alone."""
    timings = list(map(time_call, calls))
    for _ in range(10 if len(calls) > 1 else 0):
        for index, timing in enumerate(timings):
            if timing.warm_seconds < 0.7:
                best = min(timing.warm_seconds, _timed(calls[index])[1])
                timings[index] = dataclasses.replace(timing, warm_seconds=best)
    return timings


def disagreement(answer: Any, other: Any) -> float:
    """The largest difference between two answers, relative to the first one's largest entry."""
    answer, other = np.asarray(answer, float), np.asarray(other, float)
    if answer.shape != other.shape:
        return np.inf
    return float(np.abs(answer - other).max() / np.abs(answer).max())


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return answer, time.perf_counter() - start


@contextmanager
def _peak_memory() -> Iterator[Callable[[], int]]:
    """Sample the growth of the device's memory in use; on a CPU that includes the compiler's."""
    device, process = jax.local_devices()[0], psutil.Process()

    def in_use() -> int:
        stats = device.memory_stats()
        return stats["bytes_in_use"] if stats else process.memory_info().rss

    samples, done = [in_use()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        done.set()
        watcher.join()
