"""`jaxnet validate`: every theory held against simulation."""

from typing import TYPE_CHECKING, Annotated

import typer

from jaxnet.cli.common import (
    Json,
    Out,
    Row,
    Seed,
    announce_device,
    note,
    output_folder,
    print_table,
    save_results,
)

if TYPE_CHECKING:
    import xarray as xr


def validate(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            help="Families (linear, memories, balanced, rings, lines, tuning) or single cases.",
        ),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Use sizes fit for a GPU.")] = False,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Hold every theory against simulation, and write a report.

    Each row shows the point of its case that is nearest to missing. A miss makes the exit
    status 1.
    """
    folder = output_folder(out, "validate", names=sorted(names or ()), full=full, seed=seed)

    from jaxnet.cli.report import report
    from jaxnet.files.atomic import write_atomically
    from jaxnet.validation import table

    table.chosen_cases(names or ())
    announce_device()
    data = table.validate(names or (), seed=seed, full=full)
    rows = [_row(data.sel(case=name)) for name in data["case"].values]
    print_table(rows, as_json=as_json)
    page = folder / "validate.html"
    save_results(folder, "validate", data, companions=[page])
    write_atomically(page, report(data, rows).encode())
    note(f"Wrote {page}")
    for name, failure in zip(data["case"].values, data["failure"].values, strict=True):
        if failure:
            note(f"{name} could not be measured: {failure}")
    note(f"{int(data['passed'].sum())} of {len(rows)} cases agree with theory.")
    if not data["passed"].all():
        raise typer.Exit(1)


def _row(case: "xr.Dataset") -> Row:
    worst = case.isel(point=int(case["worst"]))
    columns = ("family", "case", "quantity", "predicted", "measured", "error", "tolerance")
    row = {name: worst[name].item() for name in columns}
    return row | {"verdict": "pass" if case["passed"] else "MISS"}
