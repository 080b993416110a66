"""`jaxnet capacity`: how many patterns a memory holds, beside theory."""

import math
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from jaxnet.cli.common import (
    Coordinator,
    Json,
    Out,
    Processes,
    ProcessId,
    Row,
    Seed,
    announce_device,
    join,
    output_folder,
    parse_list,
    print_table,
    save_results,
)
from jaxnet.errors import InputError, SolveError

if TYPE_CHECKING:
    import xarray as xr


def capacity(
    sizes: Annotated[
        str | None,
        Option(metavar="N,...", help="Numbers of neurons.  [default: 1000 to 3000 for Hebb]"),
    ] = None,
    loads: Annotated[
        str | None,
        Option(metavar="X,...", help="Patterns per neuron.  [default: around the transition]"),
    ] = None,
    samples: Annotated[
        int | None, Option(min=1, help="Pattern sets at each load.  [default: 16 for Hebb]")
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, help="Patterns tested in each set.  [default: 64 for Hebb]")
    ] = None,
    rule: Annotated[
        Literal["hebb", "storkey", "pseudoinverse", "margin"], Option(help="The storage rule.")
    ] = "hebb",
    degree: Annotated[
        int | None, Option(metavar="K", help="Test a dense memory. Its load is P/N^(K-1).")
    ] = None,
    inputs: Annotated[
        int | None,
        Option(metavar="K", help="Test a diluted network, K inputs a neuron. Its load is P/K."),
    ] = None,
    coding_level: Annotated[
        str | None,
        Option(
            metavar="F,...",
            help="Test 0/1 patterns with this fraction of ones. Several give capacity against "
            "coding level, at the best threshold.",
        ),
    ] = None,
    threshold: Annotated[
        float | None, Option(help="For one coding level.  [default: the best in theory]")
    ] = None,
    background: Annotated[
        str | None,
        Option(metavar="B,...", help="Chances that a silent neuron of a sparse memory fires."),
    ] = None,
    update: Annotated[
        Literal["sequential", "random", "parallel"] | None,
        Option(help="The order of updates.  [default: sequential, or parallel if diluted]"),
    ] = None,
    criterion: Annotated[
        float | None,
        Option(
            help="The final overlap to exceed; 1 is the exact pattern.  [default: 0.8 for Hebb]"
        ),
    ] = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> None:
    """Measure how many patterns a memory holds, beside theory.

    Run it again to resume, or with more sizes, loads or samples to compute only what is new.
    """
    levels = None if coding_level is None else parse_list("--coding-level", coding_level, float)
    given = {
        "sizes": None if sizes is None else parse_list("--sizes", sizes, int),
        "loads": None if loads is None else parse_list("--loads", loads, float),
        "samples": samples,
        "trials": trials,
        "rule": None if rule == "hebb" else rule,
        "degree": degree,
        "inputs": inputs,
        "threshold": threshold,
        "update": update,
        "criterion": criterion,
    }
    options = {name: value for name, value in given.items() if value is not None} | {"seed": seed}
    join(coordinator, processes, process_id)
    if background is not None or (levels and len(levels) > 1):
        backgrounds = parse_list("--background", background or "0", float)
        _against_coding_level(levels, backgrounds, options, out, as_json)
    else:
        _against_load(options | ({"coding_level": levels[0]} if levels else {}), out, as_json)


def _against_load(options: dict[str, Any], out: Path | None, as_json: bool) -> None:
    import jax

    import jaxnet as jn

    cells, folder = _folders(out, "capacity", options, ("sizes", "loads", "samples", "criterion"))
    if options.get("rule") == "margin":
        options["rule"] = jn.margin_rule
    announce_device()
    data = jn.capacity(out=cells, **options)
    if jax.process_index() != 0:
        return

    import matplotlib.pyplot as plt

    title = _title(data)
    print_table(_load_rows(data, rounded=not as_json), as_json=as_json, title=title)
    panels = [jn.plot.overlap, jn.plot.capacity, jn.plot.half_load][: 2 + (data.sizes["size"] > 1)]
    figure, axes = plt.subplots(
        1, len(panels), figsize=(4.2 * len(panels), 4), layout="constrained"
    )
    for draw, ax in zip(panels, axes, strict=True):
        draw(data, ax)
    figure.suptitle(title, fontsize="medium", parse_math=False)
    save_results(folder, "capacity", data, figure)
    _require_complete(data, cells)


def _against_coding_level(
    levels: list[float] | None,
    backgrounds: list[float],
    options: dict[str, Any],
    out: Path | None,
    as_json: bool,
) -> None:
    if levels is None:
        raise InputError("--background is for sparse memories. Give --coding-level too.")
    if unused := sorted(options.keys() - {"sizes", "samples", "trials", "seed"}):
        raise InputError(f"--{unused[0]} does not go with several coding levels or --background.")
    if "sizes" in options:
        options["size"], *others = options.pop("sizes")
        if others:
            raise InputError("Give one size with several coding levels or --background.")

    import jax

    import jaxnet as jn

    request = {"levels": levels, "backgrounds": backgrounds, **options}
    cells, folder = _folders(out, "sparse-capacity", request, ("levels", "backgrounds", "samples"))
    announce_device()
    data = jn.sparse_capacity(levels, backgrounds, out=cells, **options)
    if jax.process_index() == 0:
        title = f"Sparse memory of {data.attrs['size']:,} neurons, at the best threshold."
        print_table(_coding_rows(data, rounded=not as_json), as_json=as_json, title=title)
        save_results(folder, "sparse_capacity", data, jn.plot.sparse_capacity(data).figure)
        _require_complete(data, cells)


def _folders(
    out: Path | None, name: str, options: dict[str, Any], extendable: tuple[str, ...]
) -> tuple[Path, Path]:
    """Where the cells go, and where the results do: both in `out`, if it is given.

    Otherwise runs that differ only in `extendable` options share cells, but not results.
    """
    fixed = {key: value for key, value in options.items() if key not in extendable}
    return output_folder(out, f"cells/{name}", **fixed), output_folder(out, name, **options)


def _require_complete(data: "xr.Dataset", cells: Path) -> None:
    if failed := int((data["failure"] != "").sum()):
        raise SolveError(f"{failed} cells failed; see {cells / 'failures'}. Run again to retry.")


def _title(data: "xr.Dataset") -> str:
    about = data.attrs
    names = ("rule", "degree", "coding_level", "threshold", "inputs", "update")
    settings = [f"{name} = {str(about[name]).split()[0]}" for name in names if name in about]
    end = f"above {about['criterion']:g}" if about["criterion"] < 1 else "of exactly 1"
    return (
        f"{about['memory']} ({', '.join(settings).replace('_', ' ')}). "
        f"Load is {about['load_definition']}.\n"
        f"Retrieved: {about['trial']}, ending at an overlap {end}."
    )


def _load_rows(data: "xr.Dataset", *, rounded: bool) -> list[Row]:
    def row(size: int | None, method: str, load: Any, error: Any, theories: Any) -> Row:
        estimate = _estimate("half_load", load.item(), error.item(), rounded)
        predictions = dict(zip(data["theory"].values.tolist(), theories, strict=True))
        return {"size": size, "method": method, **estimate, **predictions}

    theories = data["theory_load"].values
    columns = data["size"].values, data["half_load"], data["half_load_error"], theories
    rows = [row(size, "measured", *rest) for size, *rest in zip(*columns, strict=True)]
    if "exponent" in data.dims and data["extrapolated_load"].notnull().all():
        powers = [Fraction(power).limit_denominator(9) for power in data["exponent"].values]
        limits = powers, data["extrapolated_load"], data["extrapolated_load_error"]
        for power, load, error in zip(*limits, strict=True):
            rows.append(row(None, f"limit in N^(-{power})", load, error, theories[-1]))
    return rows


def _coding_rows(data: "xr.Dataset", *, rounded: bool) -> list[Row]:
    rows = []
    for level in data["coding_level"].values:
        for background in data["background"].values:
            cells = data.sel(coding_level=level, background=background)
            samples = cells["capacity"].to_series()
            row = {"coding_level": level, "background": background}
            row |= _estimate("capacity", cells["capacity"].mean().item(), samples.sem(), rounded)
            row["threshold"] = round(cells["threshold"].mean().item(), 3)
            rows.append(row | {"replica": None if background else cells["replica_capacity"].item()})
    return rows


def _estimate(name: str, value: float, error: Any, rounded: bool) -> Row:
    """A value and its standard error, for reading to the error's second digit."""
    if not (rounded and error > 0):
        return {name: value, "error": error}
    digits = 1 - math.floor(math.log10(error))
    return {name: round(value, digits), "error": round(error, digits)}
