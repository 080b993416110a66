"""`jaxnet tune`: remove the drift of a noisy ring, or of a user's own network."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from jaxnet.cli import file_options, network_file
from jaxnet.cli.common import (
    Json,
    Out,
    Seed,
    announce_device,
    note,
    output_folder,
    print_table,
    save_results,
)

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from jaxnet.tuning.tune_drift import Tuning


def tune(
    file: network_file.File = None,
    size: Annotated[int, Option(min=16, metavar="N", help="The number of neurons.")] = 128,
    noise: Annotated[
        float, Option(min=0, metavar="S", help="Each weight is off by S/N times a standard normal.")
    ] = 2.0,
    maps: Annotated[int, Option(min=1, metavar="L", help="How many rings share the neurons.")] = 1,
    train: Annotated[
        Literal["weights", "cells"],
        Option(help="Train every weight, or only each cell's gain and bias, and one velocity."),
    ] = "weights",
    steps: Annotated[
        int, Option(min=1, metavar="K", help="Gradient steps, where a regression won't do.")
    ] = 600,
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
    """Tune a noisy ring, or FILE, until its memory stays put, and save the tuned network."""
    own = network_file.NetworkFile(file, gain, bias, form, tau, starts, name, rows)
    own.check(size=size != 128, noise=noise != 2, maps=maps != 1)
    if file:
        return _own_network(own, out, as_json, train=train, steps=steps, seed=seed)
    settings = {"size": size, "noise": noise, "maps": maps, "train": train, "steps": steps}
    folder = output_folder(out, "tune", seed=seed, **settings)
    announce_device()

    from jaxnet.studies.noisy_ring import tune_noisy_ring

    tuned, data = tune_noisy_ring(seed=seed, **settings)
    predicted = (data["theory_velocity"].values ** 2).mean() ** 0.5
    _report(tuned, data, predicted, folder, as_json, "rad")


def _own_network(
    own: network_file.NetworkFile, out: Path | None, as_json: bool, **options: Any
) -> None:
    from jaxnet.studies.own_network import tune_own_network
    from jaxnet.sweeps.datasets import with_provenance

    settings = own.settings() | options
    folder, (net, starts) = output_folder(out, "tune", **settings), own.read()
    announce_device()
    tuned, data = tune_own_network(net, starts, **options)
    _report(
        tuned, with_provenance(data, **settings), data.attrs["theory_drift"], folder, as_json, None
    )


def _report(
    tuned: "Tuning",
    data: "xr.Dataset",
    predicted: float,
    folder: Path,
    as_json: bool,
    unit: str | None,
) -> None:
    import jaxnet as jn

    speed, place = (f" ({unit} / tau)", f" ({unit})") if unit else ("", "")
    rows = [
        (f"drift before{speed}", tuned.before, predicted),
        (f"drift after{speed}", tuned.after, None),
        ("reduction", tuned.reduction, None),
        (f"position error at 200 tau{place}", tuned.position_error, 0),
        ("amplitude at 200 tau", tuned.amplitude, 1),
        (
            "leading transverse eigenvalue",
            tuned.eigenvalue,
            -data.attrs["target_gap"] if unit else None,
        ),
    ]
    print_table(
        [dict(zip(("quantity", "simulation", "theory"), row, strict=True)) for row in rows],
        as_json=as_json,
        title=f"Tuned by {tuned.method}, and tested from held-out positions.",
    )
    model = folder / "tuned.jaxnet"
    save_results(folder, "tune", data, _figure(tuned, data), [model])
    jn.save(model, tuned.model)
    note(f"Wrote {model}, which jn.load opens")


def _figure(tuned: "Tuning", data: "xr.Dataset") -> "Figure":
    import matplotlib.pyplot as plt

    from jaxnet.plot._style import THEORY
    from jaxnet.plot._tuning import tuning

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    if (is_ring := "theory_velocity" in data) and data["theory_velocity"].notnull().all():
        left.plot(data["theory_angle"], data["theory_velocity"], c=THEORY, lw=1, label="theory")
    tuning(tuned, left)
    tuning(tuned, right, log=True)
    for ax, quantity in ((left, "velocity"), (right, "speed")) * is_ring:
        ax.set(xlabel="starting angle (rad)", ylabel=f"{quantity} (rad / τ)")
    return figure
