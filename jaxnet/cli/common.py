"""What every command shares: its options, the device line, the table and the saved files."""

import hashlib
import io
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from jaxnet.core.errors import InputError

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import FigureBase

T = TypeVar("T")
Row = Mapping[str, Any]

Out = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        help="Folder for the data and the figure.  [default: one in ./jaxnet-results]",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the table as a JSON list of rows.")]
Seed = Annotated[
    int, typer.Option("--seed", min=0, max=2**32 - 1, help="Seed of all the random numbers.")
]
Coordinator = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Share the work among processes that meet here."),
]
Processes = Annotated[int | None, typer.Option(metavar="N", help="How many processes there are.")]
ProcessId = Annotated[
    int | None,
    typer.Option(metavar="I", help="Which one this is; 0 runs on the coordinator's host."),
]


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join other processes, if asked to."""
    if coordinator is not None and processes is not None and process_id is not None:
        from jaxnet.sweeps.processes import join_processes

        join_processes(coordinator, processes, process_id)
    elif (coordinator, processes, process_id) != (None, None, None):
        raise InputError("--coordinator, --processes and --process-id go together: give all three.")


def parse_list(option: str, text: str, kind: Callable[[str], T]) -> list[T]:
    """The values of an option such as `--sizes 1000,2000`."""
    try:
        return [kind(item) for item in text.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{option} takes {wanted} separated by commas, not {text!r}.") from None


def output_folder(out: Path | None, command: str, **settings: Any) -> Path:
    """`out`, or else a folder named after the settings, so that unlike runs never meet."""
    digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    folder = out or Path("jaxnet-results", f"{command}-{digest[:8]}")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out must be a folder, but {folder} is a file.")
    return folder


def note(message: str) -> None:
    """Tell the user something, on stderr, which leaves stdout to the table."""
    print(message, file=sys.stderr)


def announce_device() -> None:
    """Say what the command runs on, and how to get a GPU that JAX can't see."""
    import jax

    from jaxnet.cli.gpu_advice import gpu_advice
    from jaxnet.sweeps.datasets import device_name

    note(f"Running on {device_name()}.")
    if jax.default_backend() == "cpu" and (advice := gpu_advice()):
        note(advice)


def print_table(rows: Sequence[Row], *, as_json: bool = False, title: str | None = None) -> None:
    """Print rows of numbers and text on stdout. What is missing or not finite is null in JSON."""
    rows = [{name: _plain(value) for name, value in row.items()} for row in rows]
    if as_json:
        print(json.dumps(rows, indent=2, allow_nan=False))
        return

    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    names = list(dict.fromkeys(name for row in rows for name in row))
    for name in names:
        is_text = any(isinstance(row.get(name), str) for row in rows)
        table.add_column(
            name.replace("_", " "), justify="left" if is_text else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(_shown(row.get(name)) for name in names))
    if title:
        print(*map(_shown, title.splitlines()), sep="\n")
    # A file or a pipe has no width to fold at.
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def save_results(
    folder: Path,
    name: str,
    data: "xr.Dataset",
    figure: "FigureBase | None" = None,
    companions: Sequence[Path] = (),
) -> None:
    """Write `name`.nc and `name`.png in `folder`, say so, and close the figure.

    `companions` are the files that the command writes next. They move aside with an earlier result.
    """
    from jaxnet.files.atomic import write_atomically
    from jaxnet.sweeps.datasets import save_dataset

    save_dataset(folder / f"{name}.nc", data, companions)
    note(f"Wrote {folder / name}.nc")
    if figure is not None:
        import matplotlib.pyplot as plt
        from matplotlib.figure import Figure

        image, whole = io.BytesIO(), figure.figure
        assert isinstance(whole, Figure)
        whole.savefig(image, format="png", dpi=150, bbox_inches="tight")
        plt.close(whole)
        write_atomically(folder / f"{name}.png", image.getvalue())
        note(f"Wrote {folder / name}.png")


def _plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, complex):
        value = [value.real, value.imag]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _shown(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    # A label read from a file must not be able to steer the terminal.
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
