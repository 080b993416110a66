"""`jaxnet drift`: how fast an imperfect attractor's memories drift, beside theory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from jaxnet.cli import file_options, network_file
from jaxnet.cli.common import (
    Json,
    Out,
    Row,
    Seed,
    announce_device,
    output_folder,
    parse_list,
    print_table,
    save_results,
)
from jaxnet.core.errors import InputError, SolveError

if TYPE_CHECKING:
    import xarray as xr

_OPTIONS = {"ring": "--sigma", "line": "--mistuning", "maps": "--maps"}
_TITLES = {
    "ring": "Ring with frozen weight noise, sigma = {:g}. Speeds are rms, in radians per tau.",
    "line": "Integrator mistuned by {:g}. Speeds are rms, in eye positions per second.",
    "maps": "One of {:g} maps in one network. Speeds are rms, in radians per tau.",
}


def drift(
    file: network_file.File = None,
    network: Annotated[
        Literal["ring", "line", "maps"],
        Option(help="A ring, the eye-position integrator, or several maps in one network."),
    ] = "ring",
    sizes: Annotated[
        str | None,
        Option(
            "--sizes",
            "--size",
            metavar="N,...",
            help="Numbers of neurons.  [default: 64,128,256; 40 for a line; 1024 for maps]",
        ),
    ] = None,
    sigma: Annotated[
        float | None,
        Option(help="Ring: each weight is off by sigma/N times a normal number.  [default: 2]"),
    ] = None,
    mistuning: Annotated[
        float | None, Option(help="Line: the relative error in the feedback.  [default: -0.01]")
    ] = None,
    maps: Annotated[int | None, Option(help="Maps: how many are stored.  [default: 2]")] = None,
    samples: Annotated[
        int | None,
        Option(min=1, help="Networks at each size.  [default: 20; 1 for a line; 8 for maps]"),
    ] = None,
    gain: network_file.Gain = None,
    bias: network_file.Bias = None,
    form: network_file.Form = None,
    tau: network_file.Tau = None,
    starts: network_file.Starts = None,
    name: file_options.Name = None,
    rows: file_options.Rows = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Predict how an attractor's memories drift, and simulate it: a built-in one, or FILE."""
    own = network_file.NetworkFile(file, gain, bias, form, tau, starts, name, rows)
    built_in = {
        "sizes": sizes,
        "sigma": sigma,
        "mistuning": mistuning,
        "maps": maps,
        "samples": samples,
    }
    own.check(
        network=network != "ring", **{option: v is not None for option, v in built_in.items()}
    )
    if file:
        return _own_network(own, out, as_json)
    given = {"ring": sigma, "line": mistuning, "maps": maps}
    for other, value in given.items():
        if value is not None and other != network:
            raise InputError(f"{_OPTIONS[other]} goes with --network {other}, not with {network}.")
    counts = None if sizes is None else parse_list("--sizes", sizes, int)
    settings = {"network": network, "perturbation": given[network], "seed": seed}
    # Runs that differ only in sizes or samples share their networks, but not their results.
    cells = output_folder(out, "cells/drift", **settings)
    folder = output_folder(out, "drift", sizes=counts, samples=samples, **settings)

    import jaxnet as jn

    announce_device()
    data = jn.drift_study(network, counts, given[network], samples, seed=seed, out=cells)
    title = _TITLES[network].format(data.attrs["perturbation"])
    print_table(_rows(data, rounded=not as_json), as_json=as_json, title=title)
    axes = jn.plot.drift_study(data)
    axes[0].figure.suptitle(title.split(". ")[0], fontsize="medium")
    save_results(folder, "drift", data, axes[0].figure)
    if failed := int((data["failure"] != "").sum()):
        raise SolveError(f"{failed} networks failed; see {cells / 'failures'}.")


def _own_network(own: network_file.NetworkFile, out: Path | None, as_json: bool) -> None:
    import matplotlib.pyplot as plt

    import jaxnet as jn
    from jaxnet.studies.own_network import drift_of, manifold_of
    from jaxnet.sweeps.datasets import with_provenance

    folder, (net, starts) = output_folder(out, "drift", **own.settings()), own.read()
    announce_device()
    data = drift_of(manifold := manifold_of(net, starts))
    report = data.attrs | {
        "first-order theory holds on": data["theory_holds"].mean().item(),
        "stretches passed twice": len(manifold.doubled),
        "predicted drift (rms)": (data["predicted"] ** 2).mean().item() ** 0.5,
        "measured drift (rms)": (data["measured"] ** 2).mean().item() ** 0.5,
    }
    for name in ("stable", "unstable") * (manifold.axes == 1):
        report[f"{name} points"] = data[name].values.astype(float).round(4)
    print_table(
        [{"quantity": name, "value": value} for name, value in report.items()], as_json=as_json
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    jn.plot.state_space(manifold, ax=left)
    jn.plot.flow(manifold, right)
    if manifold.axes == 1:
        right.plot(data["coordinate"], data["measured"], ".", color="#CC79A7", label="simulation")
        right.legend(frameon=False)
    save_results(folder, "drift", with_provenance(data, **own.settings()), figure)


def _rows(data: "xr.Dataset", *, rounded: bool) -> list[Row]:
    names = ["theory_speed", "predicted_speed", "measured_speed", "speed_error"]
    names += ["theory_points", "predicted_points", "ended_as_predicted"]
    table = data[names]
    if "retrieved" in data:
        table["retrieved"] = data["retrieved"].mean("sample")
    frame = table.to_dataframe()
    if rounded:
        frame = frame.map(lambda value: float(f"{value:.3g}"))
    return [{"size": size, **values} for size, values in frame.to_dict("index").items()]
