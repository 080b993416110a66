"""`jaxnet capacity`: how many patterns a memory holds, beside theory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from jaxnet.cli import capacity_tables as tables
from jaxnet.cli.common import (
    Coordinator,
    Json,
    Out,
    Processes,
    ProcessId,
    Seed,
    announce_device,
    join,
    note,
    output_folder,
    parse_list,
    print_table,
    save_results,
)
from jaxnet.cli.file_options import Decimal, Encoding, LabelColumn, Name, Shape, read_patterns
from jaxnet.core.errors import InputError, SolveError

if TYPE_CHECKING:
    import xarray as xr

_RULES = ("hebb", "storkey", "pseudoinverse", "margin")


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
        str | None,
        Option(
            metavar="S,...",
            help="Pattern sets at each load, or a number for each size.  [default: 16 for Hebb]",
        ),
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, help="Patterns tested in each set.  [default: 64 for Hebb]")
    ] = None,
    rule: Annotated[
        str,
        Option(metavar="NAME,...", help=f"Storage rules to compare, among {', '.join(_RULES)}."),
    ] = "hebb",
    patterns: Annotated[
        Path | None,
        Option(metavar="FILE", help="Store your own patterns: a table, an array or images."),
    ] = None,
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
        float | None,
        Option(
            help="For one coding level, the neurons' threshold  [default: the best in theory]. "
            "For --patterns, the value above which a pixel is +1  [default: the middle]."
        ),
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
    name: Name = None,
    label_column: LabelColumn = None,
    shape: Shape = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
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
    sets = None if samples is None else parse_list("--samples", samples, int)
    if sets and min(sets) < 1:
        raise InputError(f"--samples must be at least 1, not {min(sets)}.")
    rules = _as_rules(rule)
    given = {
        "sizes": None if sizes is None else parse_list("--sizes", sizes, int),
        "loads": None if loads is None else parse_list("--loads", loads, float),
        "samples": sets[0] if sets and len(sets) == 1 else sets,
        "trials": trials,
        "degree": degree,
        "inputs": inputs,
        "threshold": threshold if patterns is None else None,
        "update": update,
        "criterion": criterion,
    }
    options = {key: value for key, value in given.items() if value is not None} | {"seed": seed}
    join(coordinator, processes, process_id)
    reading = {"name": name, "label_column": label_column, "shape": shape}
    reading |= {"decimal": decimal, "encoding": encoding}
    if patterns is not None:
        options["patterns"] = read_patterns(patterns, threshold=threshold, **reading)
    elif unused := [key for key, value in reading.items() if value is not None]:
        raise InputError(f"--{unused[0].replace('_', '-')} is for reading --patterns.")
    if background is not None or (levels and len(levels) > 1):
        backgrounds = parse_list("--background", background or "0", float)
        _against_coding_level(levels, backgrounds, _with_rule(options, rule), out, as_json)
    else:
        options |= {"coding_level": levels[0]} if levels else {}
        _against_load(rules, options, out, as_json)


def _against_load(
    rules: list[str], options: dict[str, Any], out: Path | None, as_json: bool
) -> None:
    import jax

    if len(rules) > 1:  # on equal terms, where each rule alone has the defaults that suit it
        options = {"criterion": 1.0} | ({} if "patterns" in options else {"sizes": [400]}) | options
    extendable = ("sizes", "loads", "samples", "criterion")
    folder = _folders(out, "capacity", _with_rule(options, ",".join(rules)), extendable)[1]
    announce_device()
    studies, cells = {}, {}
    for rule in rules:
        own = out / rule if out and len(rules) > 1 else out
        cells[rule] = _folders(own, "capacity", _with_rule(options, rule), extendable)[0]
        studies[rule] = _measure(rule, options, cells[rule], named=len(rules) > 1)
    if jax.process_index() == 0:
        _report(studies, folder, as_json)
        for rule in rules:
            _require_complete(studies[rule], cells[rule])


def _with_rule(options: dict[str, Any], rule: str) -> dict[str, Any]:
    return options if rule == "hebb" else options | {"rule": rule}


def _measure(rule: str, options: dict[str, Any], cells: Path, *, named: bool) -> "xr.Dataset":
    import jaxnet as jn

    if named:
        note(f"Rule: {rule}")
    return jn.capacity(out=cells, rule=jn.margin_rule if rule == "margin" else rule, **options)


def _report(studies: dict[str, "xr.Dataset"], folder: Path, as_json: bool) -> None:
    """Print one table, and save one dataset and one figure, for all the rules."""
    import matplotlib.pyplot as plt

    import jaxnet as jn

    several = len(studies) > 1
    data = _stacked(studies) if several else next(iter(studies.values()))
    rows = [
        {"rule": rule, **row} if several else row
        for rule, study in studies.items()
        for row in tables.load_rows(study, rounded=not as_json)
    ]
    title = tables.title(data)
    print_table(rows, as_json=as_json, title=title)
    for caveat in dict.fromkeys(
        line for study in studies.values() for line in tables.caveats(study)
    ):
        (note if as_json else print)(caveat)

    panels = [jn.plot.overlap, jn.plot.capacity]
    panels += [jn.plot.half_load] * (data.sizes["size"] > 1 and not several)
    figure, axes = plt.subplots(
        1, len(panels), figsize=(4.2 * len(panels), 4), layout="constrained"
    )
    for draw, ax in zip(panels, axes, strict=True):
        for rule, study in studies.items():
            draw(study, ax, **({"label": rule} if several else {}))
    figure.suptitle(title, fontsize="medium", parse_math=False)
    save_results(folder, "capacity", data, figure)


def _stacked(studies: dict[str, "xr.Dataset"]) -> "xr.Dataset":
    """The studies along an axis of rules, with the attributes that they share."""
    import xarray as xr

    data = xr.concat(
        list(studies.values()),
        xr.DataArray(list(studies), dims="rule", name="rule"),
        data_vars="all",
        coords="minimal",
        compat="override",
        join="outer",
        fill_value={"failure": "", "theory_caveat": ""},
        combine_attrs="drop_conflicts",
    )
    return data.assign_attrs(memory="Hopfield network", rule=",".join(studies))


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
        print_table(tables.coding_rows(data, rounded=not as_json), as_json=as_json, title=title)
        save_results(folder, "sparse_capacity", data, jn.plot.sparse_capacity(data).figure)
        _require_complete(data, cells)


def _folders(
    out: Path | None, name: str, options: dict[str, Any], extendable: tuple[str, ...]
) -> tuple[Path, Path]:
    """Where the cells go, and where the results do: both in `out`, if it is given.

    Otherwise runs that differ only in `extendable` options share cells, but not results.
    """
    if "patterns" in options:
        from jaxnet.sweeps.fingerprints import fingerprint

        options = options | {"patterns": fingerprint(options["patterns"])}
    fixed = {key: value for key, value in options.items() if key not in extendable}
    return output_folder(out, f"cells/{name}", **fixed), output_folder(out, name, **options)


def _require_complete(data: "xr.Dataset", cells: Path) -> None:
    if failed := int((data["failure"] != "").sum()):
        raise SolveError(f"{failed} cells failed; see {cells / 'failures'}. Run again to retry.")


def _as_rules(text: str) -> list[str]:
    rules = [rule.strip() for rule in text.split(",")]
    if not set(rules) <= set(_RULES) or len(set(rules)) < len(rules):
        raise InputError(f"--rule takes any of {', '.join(_RULES)}, each once, not {text!r}.")
    return rules
