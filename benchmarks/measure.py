"""One benchmark, turned into a row of results."""

import importlib
import math
import platform
import sys
import traceback
from pathlib import Path

import jax
import psutil

from benchmarks.harness import ON_GPU, Figure, Job, Timing, disagreement, is_available, time_calls
from benchmarks.report import Row, as_lines


def run_module(name: str, only: str, full: bool) -> list[Row]:
    rows = []
    for case in importlib.import_module(f"benchmarks.{name}").jobs(full):
        if only in case.name:
            rows.append(
                _attempt(case) | {"module": name, "machine": describe_machine(), "gpu": ON_GPU}
            )
            print(*as_lines(rows[-1]), sep="\n", flush=True)
    return rows


def _attempt(case: Job | Figure) -> Row:
    """A job that fails, as one too large for the card would, must not cost the others' results."""
    try:
        return measure(case)
    except Exception as error:
        traceback.print_exc()
        return {"job": case.name, "failure": type(error).__name__, "met": False}


def measure(case: Job | Figure) -> Row:
    if isinstance(case, Figure):
        value = float(case.measure())
        met = bool(case.at_least <= value <= case.at_most)
        return {
            "job": case.name,
            "value": value,
            "range": [case.at_least, case.at_most],
            "met": met,
        }

    present = {name: rival for name, rival in case.rivals.items() if is_available(rival)}
    for name in case.rivals.keys() - present.keys():
        print(f"Skipping {name}: `pip install '.[peers]'` brings it.", file=sys.stderr)
    ours, *others = time_calls([entrant.prepare() for entrant in (case, *present.values())])
    rivals = []
    for (name, rival), theirs in zip(present.items(), others, strict=True):
        error = disagreement(ours.answer, theirs.answer)
        if not error <= case.tolerance:
            raise RuntimeError(f"{case.name}: {name} gives another answer, off by {error:.1e}.")
        ratio = theirs.warm_seconds / ours.warm_seconds
        rivals.append(
            {"name": name, "ratio": ratio, "must": rival.must, "goal": rival.goal} | _costs(theirs)
        )
    met = (
        ours.warm_seconds <= (case.within_seconds or math.inf)
        and ours.peak_bytes <= (case.within_bytes or math.inf)
        and all(rival["ratio"] >= (rival["must"] or 0) for rival in rivals)
    )
    limits = {"within_seconds": case.within_seconds, "within_bytes": case.within_bytes}
    return {"job": case.name, "rivals": rivals, "met": met} | limits | _costs(ours)


def describe_machine() -> str:
    if ON_GPU:
        device = jax.devices()[0].device_kind
    else:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
        device = f"{psutil.cpu_count()} cores of {next(models, platform.processor())}"
        flags = {flag for line in lines if line.startswith("flags") for flag in line.split()}
        sets = {"avx512_vnni": "AVX-512 with VNNI", "avx512f": "AVX-512", "avx2": "AVX2"}
        device += next((f" ({name})" for flag, name in sets.items() if flag in flags), "")
    return f"{device}, jax {jax.__version__}, Python {platform.python_version()}"


def _costs(timing: Timing) -> Row:
    return {"warm": timing.warm_seconds, "first": timing.first_seconds, "bytes": timing.peak_bytes}
