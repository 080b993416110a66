"""Results as lines on the terminal, and as the table and figure in the docs."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_PREFACE = """\
# Benchmark results

Written by `python -m benchmarks --docs`; [Speed](speed.md) gives the method.

![How many times faster jaxnet is than each alternative](images/speed.png)
"""
_TIMES = "| Job | Warm | First call | Memory | jaxnet is | Target |\n|---|--:|--:|--:|--:|---|"
_VALUES = "| Quantity | Measured | Target |\n|---|--:|---|"


def as_lines(row: Row) -> Iterator[str]:
    for cells in _cells(row):
        yield f"{cells[0]:<78}" + "".join(f"  {cell:>9}" for cell in cells[1:])


def write_docs(rows: list[Row], docs: Path) -> None:
    """Rewrite the sections that these rows belong to, and keep the others."""
    page = docs / "benchmarks.md"
    kept = page.read_text(encoding="utf-8").split("\n## ")[1:]
    sections = {section.partition("\n")[0]: section for section in kept}
    for (module, gpu), members in itertools.groupby(rows, lambda row: (row["module"], row["gpu"])):
        group, title = list(members), module.capitalize().replace("_", " ") + " on a GPU" * gpu
        machines = "; ".join(dict.fromkeys(row["machine"] for row in group))
        parts = [f"{title}\n\nOn {machines}.\n"]
        for header, timed in ((_TIMES, True), (_VALUES, False)):
            table = [cells for row in group if ("warm" in row) == timed for cells in _cells(row)]
            lines = [
                "| " + " | ".join(cell.strip().replace("|", r"\|") for cell in cells) + " |"
                for cells in table
            ]
            parts += ["\n".join([header, *lines, ""])] * bool(lines)
        sections[title] = "\n".join(parts)
    page.write_text("\n## ".join([_PREFACE, *sections.values()]), encoding="utf-8")


def _cells(row: Row) -> Iterator[list[str]]:
    if "failure" in row:
        yield [row["job"], f"failed with {row['failure']}", ""]
        return
    if "value" in row:
        low, high = row["range"]
        bounds = [f"≥ {low:.6g}"] * math.isfinite(low) + [f"≤ {high:.6g}"] * math.isfinite(high)
        yield [row["job"], f"{row['value']:.6g}", _verdict(", ".join(bounds), row["met"])]
        return
    limits = []
    if seconds := row["within_seconds"]:
        limits.append(_verdict(f"≤ {_duration(seconds)}", row["warm"] <= seconds))
    if room := row["within_bytes"]:
        limits.append(_verdict(f"≤ {_size(room)}", row["bytes"] <= room))
    yield [row["job"], *_costs(row), "", ", ".join(limits)]
    for rival in row["rivals"]:
        targets = [
            _verdict(f"{kind} {rival[kind]:g}x", rival["ratio"] >= rival[kind])
            for kind in ("must", "goal")
            if rival[kind]
        ]
        yield [f"  ↳ {rival['name']}", *_costs(rival), _ratio(rival["ratio"]), ", ".join(targets)]


def _costs(row: Row) -> list[str]:
    return [_duration(row["warm"]), _duration(row["first"]), _size(row["bytes"])]


def _verdict(target: str, met: bool) -> str:
    return target if met else f"{target} (missed)"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _size(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


def _ratio(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 99 else f"{ratio:.3g}x"


def draw_ratios(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt  # the processes that measure never need it

    judged = [(row, rival) for row in rows for rival in row.get("rivals", ()) if rival["must"]]
    figure, ax = plt.subplots(figsize=(11, 1 + 0.4 * len(judged)), layout="constrained")
    places, ratios = range(len(judged)), [rival["ratio"] for _, rival in judged]
    bars = ax.barh(places, ratios, color="#56B4E9", label="measured")
    ax.bar_label(bars, list(map(_ratio, ratios)), padding=6)
    ax.plot([rival["must"] for _, rival in judged], places, "k|", markersize=14, label="required")
    ax.set_yticks(
        places, [f"{row['job']}\nagainst {rival['name']}" for row, rival in judged], size=8
    )
    ax.set(
        xscale="log",
        xlabel="alternative's time / jaxnet's time",
        xlim=(0.5, 4 * max(ratios, default=1)),
    )
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
