"""`jaxnet analyze`: the linear analysis of a weight matrix."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxnet.cli import common, file_options
from jaxnet.core.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

_MODES_SHOWN = 3
_OFFENDERS_SHOWN = 8


def analyze(
    file: Annotated[
        Path | None,
        typer.Argument(help="A matrix or an edge list.  [default: a random balanced network]"),
    ] = None,
    rows: file_options.Rows = None,
    name: file_options.Name = None,
    where: file_options.Where = None,
    inhibitory: file_options.Inhibitory = None,
    radius: Annotated[
        float | None,
        typer.Option(metavar="R", help="Rescale the weights to this spectral radius, such as 0.9."),
    ] = None,
    tau: Annotated[float, typer.Option(metavar="TIME", help="The neurons' time constant.")] = 1.0,
    columns: file_options.Columns = None,
    missing: file_options.Missing = None,
    match_case: file_options.MatchCase = None,
    decimal: file_options.Decimal = None,
    encoding: file_options.Encoding = None,
    seed: common.Seed = 0,
    out: common.Out = None,
    as_json: common.Json = False,
) -> None:
    """Report a weight matrix's Dale's law, stability, slowest modes and transient gain."""
    import jax

    import jaxnet as jn
    from jaxnet.core.checks import as_number
    from jaxnet.sweeps.datasets import with_provenance

    reading = {"rows": rows, "name": name, "where": where, "inhibitory": inhibitory}
    reading |= {"columns": columns, "missing": missing, "match_case": match_case}
    reading |= {"decimal": decimal, "encoding": encoding}
    reading = {option: value for option, value in reading.items() if value is not None}
    if file is None and reading:
        raise InputError(f"--{next(iter(reading)).replace('_', '-')} needs a FILE to read.")
    settings = {"tau": as_number("--tau", tau), **reading}
    settings |= {} if radius is None else {"radius": as_number("--radius", radius)}
    settings |= {"seed": seed} if file is None else {"file": str(file)}
    version = file and (file.resolve(), file.stat().st_mtime_ns)
    folder = common.output_folder(out, "analyze", version=version, **settings)

    if file is None:
        weights, labels = jn.dale_network(jax.random.key(seed), 200).weights, None
    else:
        loaded = file_options.read_weights(file, **reading)
        weights, labels = loaded.weights, loaded.labels
    common.announce_device()
    if radius is not None:
        weights = jn.rescale(weights, radius)
    data = jn.analyze(jn.linear_network(weights, tau), labels=labels, progress=True)

    theory = jn.theory.dale_radius() if file is None and radius is None else None
    common.print_table(_report(data, tau, theory), as_json=as_json)
    if data.attrs["stability"] == "unstable":
        common.note("To see the gain of these weights at a stable strength, add --radius 0.9.")
    figure = jn.plot.analysis(data)[0].figure
    common.save_results(folder, "analyze", with_provenance(data, **settings), figure)


def _report(data: "xr.Dataset", tau: float, theory: float | None) -> list[dict[str, Any]]:
    def row(quantity: str, value: Any, note: str = "") -> dict[str, Any]:
        return {"quantity": quantity, "value": getattr(value, "values", value), "note": note}

    stability, size = data.attrs["stability"], data.sizes["neuron"]
    rates, frequencies = data["growth_rate"].values, data["frequency"].values
    rows = [
        row("neurons", size),
        row("connections", data["connections"]),
        row("matrix class", data.attrs["matrix_class"]),
        row("Dale's law", *_dale(data)),
        row("stability", stability, f"the largest real part of W's eigenvalues is "
            f"{1 + tau * rates[0]:.6g}; stable means below 1"),
    ]  # fmt: skip
    if len(rates) == size:
        radius = abs(1 + tau * (rates + 1j * frequencies)).max()
        rows.append(row("spectral radius", radius, f"theory: {theory:.4g}" if theory else ""))

    # A pair of complex eigenvalues is one oscillation.
    for number, mode in enumerate((frequencies >= 0).nonzero()[0][:_MODES_SHOWN], 1):
        lifetime = float(data["time_constant"][mode])
        motion = "grows" if lifetime < 0 else "persists" if lifetime == float("inf") else "decays"
        turning = f", oscillating at {frequencies[mode]:.4g} rad per unit time"
        note = motion + (turning if frequencies[mode] else "")
        rows.append(row(f"time constant of mode {number}", lifetime, note))

    if "gain" in data:
        rows += [row("peak gain", data["peak_gain"]), row("time of peak gain", data["peak_time"])]
    else:
        rows.append(row("peak gain", None, f"none, because the network is {stability}"))
    measures = {
        "kreiss": ("Kreiss constant", "the peak gain is at least this"),
        "numerical_abscissa": ("numerical abscissa", "the fastest initial growth rate"),
        "departure": ("departure from normality", "the size of the hidden feedforward weights"),
    }
    return rows + [
        row(name, data[key], note) for key, (name, note) in measures.items() if key in data
    ]


def _dale(data: "xr.Dataset") -> tuple[str, str]:
    signs, offenders = data["dale_sign"].values, data["neuron"].values[data["breaks_dale"].values]
    if not len(offenders):
        return "obeyed", f"{(signs > 0).sum():,} excitatory, {(signs < 0).sum():,} inhibitory"
    shown = ", ".join(map(str, offenders[:_OFFENDERS_SHOWN]))
    more = ", ..." * (len(offenders) > _OFFENDERS_SHOWN)
    return "broken", f"{len(offenders):,} send both signs: {shown}{more}"
