"""Run the benchmarks: check that the answers agree, time them, and judge the targets."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.report import Row, draw_ratios, write_docs

MODULES = (
    "ceilings",
    "recall",
    "capacity",
    "rates",
    "fixed_steps",
    "attractors",
    "trained",
    "tuning",
    "linear",
    "balanced",
)
FOR_GPUS = ("agreement", "headline")
DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "modules", nargs="*", default=MODULES, help=f"any of {', '.join(MODULES + FOR_GPUS)}"
    )
    parser.add_argument("--only", default="", help="run the jobs whose names contain this text")
    parser.add_argument("--full", action="store_true", help="add the jobs that take minutes")
    parser.add_argument("--out", type=Path, default=Path("jaxnet-results/benchmarks"))
    parser.add_argument("--docs", action="store_true", help="put these modules' results in docs/")
    options = parser.parse_args()

    # Several processes share the GPU, so none may claim all of its memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    from benchmarks.measure import run_module

    options.out.mkdir(parents=True, exist_ok=True)
    measured: list[Row] = []
    for name in options.modules:
        # A process each, so that no module starts with another's compilations or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(run_module, name, options.only, options.full).result()
        path = options.out / f"{name}.json"
        kept = {row["job"]: row for row in (_read(path) if options.only else []) + rows}
        path.write_text(json.dumps(list(kept.values()), indent=1))
        measured += rows
        if options.docs:  # at once, in case a later module runs out of time
            write_docs(list(kept.values()), DOCS)
    everything = [_read(options.out / f"{name}.json") for name in MODULES]
    if options.docs and all(everything):
        draw_ratios([row for rows in everything for row in rows], DOCS / "images" / "speed.png")
    if missed := [row["job"] for row in measured if not row["met"]]:
        sys.exit("Missed: " + "; ".join(missed))


def _read(path: Path) -> list[Row]:
    return json.loads(path.read_text()) if path.exists() else []


if __name__ == "__main__":
    main()
