"""The studies of binary memories: their reference values, their speed, and how they grow."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

import jaxnet as jn
from benchmarks.harness import Figure, Job, Rival, Timing, time_call
from benchmarks.recall_rivals import event_driven


def jobs(full: bool) -> Iterator[Job | Figure]:
    yield _study()
    yield from _command_line(full)
    yield from _theory()
    yield from _reference_values()
    yield from _growth(full)
    if full:
        yield from _long_reference_values()


def _study() -> Job:
    """The same cells by both, each on patterns of its own: so only the mean overlaps can agree."""
    sizes, samples = [1000, 2000, 4000, 8000], 2

    def ours() -> xr.Dataset:
        return jn.capacity(sizes, samples=samples, progress=False)

    def by_hand() -> Callable[[], np.ndarray]:
        counts, random = ours()["patterns"], np.random.default_rng(0)

        def overlap(count: int, size: int) -> float:
            patterns = random.integers(2, size=(count, size), dtype=np.int8) * np.float32(2) - 1
            return np.mean(event_driven(patterns, patterns[:64])() * patterns[:64])

        def mean_overlap(size: int) -> float:
            cells = counts.sel(size=size).to_series().dropna()
            return np.mean([overlap(int(count), size) for count in cells])

        return lambda: np.array(list(map(mean_overlap, sizes)))

    return Job(
        f"A whole study, N 1,000 to 8,000, {samples} samples",
        lambda: lambda: ours()["overlap"].mean(["load", "sample"]).values,
        {"event-driven numba": Rival(by_hand, must=1, goal=3, needs="numba")},
        tolerance=0.06,
    )


def _command_line(full: bool) -> Iterator[Job]:
    yield Job("jaxnet --help", lambda: _command("--help"), within_seconds=0.3)
    small = ("capacity", "--sizes", "500,1000", "--samples", "4")
    yield Job("jaxnet capacity, N 500 and 1000, 4 samples", lambda: _command(*small))
    if full:
        yield Job("jaxnet capacity", lambda: _command("capacity"), within_seconds=60)


def _command(*arguments: str) -> Callable[[], int]:
    """A whole process in an empty folder. Its compilation cache is cold only at the first call."""
    cache = tempfile.TemporaryDirectory()

    def call() -> int:
        with tempfile.TemporaryDirectory() as folder:
            return subprocess.run(
                [sys.executable, "-m", "jaxnet", *arguments],
                cwd=folder,
                env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache.name},
                capture_output=True,
                check=True,
            ).returncode

    return call


def _theory() -> Iterator[Job]:
    loads, temperatures = np.linspace(0, 0.2, 200), np.linspace(0, 1.2, 200)[:, None]
    yield Job(
        "Replica overlap on a 200 x 200 phase diagram",
        lambda: lambda: jn.theory.hopfield_overlap(loads, temperatures),
        within_seconds=3,
    )
    yield Job(
        "Sparse-coding theory at 20 coding levels, best threshold",
        lambda: lambda: jn.theory.sparse_capacity(np.geomspace(0.001, 0.3, 20)),
        within_seconds=3,
    )


def _near(name: str, measure: Callable[[], Any], expected: float, tolerance: float) -> Figure:
    return Figure(name, measure, expected - tolerance, expected + tolerance)


def _reference_values() -> Iterator[Figure]:
    for size, expected in {1000: 0.1653, 2000: 0.1573}.items():
        yield _near(f"Half load at N {size}", functools.partial(_half_load, size), expected, 0.002)

    basins = functools.cache(lambda: jn.basins(size=4000, samples=1, progress=False))
    for load, expected in {0.03: 0.11, 0.05: 0.16, 0.08: 0.26, 0.1: 0.34, 0.12: 0.44}.items():
        yield _near(
            f"Least cue that retrieves at load {load}, N 4000",
            lambda load=load: basins()["critical_overlap"].sel(load=load).item(),
            expected,
            0.03,
        )


def _half_load(size: int) -> float:
    return jn.capacity(size, progress=False)["half_load"].item()


def _long_reference_values() -> Iterator[Figure]:
    for size, expected in {4000: 0.1523, 8000: 0.1484}.items():
        yield _near(f"Half load at N {size}", functools.partial(_half_load, size), expected, 0.002)

    for load, expected in {0.2: 0.969899, 0.4: 0.786118, 0.5: 0.617447, 0.8: 0.0}.items():
        name = f"Diluted overlap at P/K {load}, N 100,000"
        yield _near(name, functools.partial(_diluted_overlap, load), expected, 0.04)

    gain = "Capacity gained from coding level 0.1 to 0.003, N 8000"
    yield Figure(f"{gain}, no background", lambda: _sparse_gain(0.0), at_least=10)
    yield Figure(f"{gain}, background 0.05", lambda: _sparse_gain(0.05), at_most=3)


@functools.cache
def _diluted() -> xr.Dataset:
    return jn.capacity(100_000, [0.2, 0.4, 0.5, 0.8], samples=1, inputs=100, progress=False)


def _diluted_overlap(load: float) -> float:
    return _diluted()["overlap"].sel(load=load).item()


def _sparse_gain(background: float) -> float:
    data = jn.sparse_capacity([0.003, 0.1], [background], size=8000, samples=1, progress=False)
    sparse, dense = data["capacity"].values.ravel()
    return sparse / dense


def _growth(full: bool) -> Iterator[Job | Figure]:
    """Ten times the size, against the work that it adds. A ratio of 1 is exact proportion."""
    yield Job("Sweep of 1000 trivial cells, each written to disk", lambda: lambda: _sweep(1000))
    studies = {"sweep, cells": (_sweep, 300, 10), "capacity, samples": (_many_samples, 8, 10)}
    if full:
        studies |= {"capacity, N": (_large_network, 2000, 100), "basins, N": (_basins, 2000, 100)}
    for name, (study, usual, work) in studies.items():
        yield from _growth_of(name, study, usual, work)


def _growth_of(name: str, study: Callable[[int], Any], usual: int, work: int) -> Iterator[Figure]:
    @functools.cache
    def timing(size: int) -> Timing:
        return time_call(lambda: study(size), budget_seconds=0)

    yield Figure(
        f"Time per unit of work at ten times the size, relative ({name} {usual})",
        lambda: timing(10 * usual).warm_seconds / timing(usual).warm_seconds / work,
        at_most=1.5,
    )
    yield Figure(
        f"Peak MiB at ten times the size ({name} {usual})",
        lambda: timing(10 * usual).peak_bytes / 2**20,
        at_most=1024,
    )


def _sweep(cells: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        data = jn.sweep(lambda x: x * x, {"x": range(cells)}, out=folder, progress=False)
    return data["value"].values


def _many_samples(samples: int) -> np.ndarray:
    return jn.capacity(500, [0.15, 0.18, 0.21], samples, progress=False)["retrieved"].values


def _large_network(size: int) -> np.ndarray:
    # Near the transition the number of sweeps grows with N too, so the loads lie far from it.
    return jn.capacity(size, [0.1], samples=4, progress=False)["retrieved"].values


def _basins(size: int) -> np.ndarray:
    data = jn.basins([0.05], size=size, cue_overlaps=[0.04, 0.4], samples=2, progress=False)
    return data["retrieved"].values
