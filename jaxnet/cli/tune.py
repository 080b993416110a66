"""`jaxnet tune`: remove the drift of a ring with frozen noise in its weights."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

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
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Tune a noisy ring until its bump stays put, and save the tuned network."""
    settings = {"size": size, "noise": noise, "maps": maps, "train": train, "steps": steps}
    folder = output_folder(out, "tune", seed=seed, **settings)
    announce_device()

    import jaxnet as jn
    from jaxnet.studies.noisy_ring import tune_noisy_ring

    tuned, data = tune_noisy_ring(seed=seed, **settings)
    predicted = (data["theory_velocity"].values ** 2).mean() ** 0.5
    rows = [
        ("drift before (rad / tau)", tuned.before, predicted),
        ("drift after (rad / tau)", tuned.after, None),
        ("reduction", tuned.reduction, None),
        ("position error at 200 tau (rad)", tuned.position_error, 0),
        ("amplitude at 200 tau", tuned.amplitude, 1),
        ("leading transverse eigenvalue", tuned.eigenvalue, -data.attrs["target_gap"]),
    ]
    print_table(
        [dict(zip(("quantity", "simulation", "theory"), row, strict=True)) for row in rows],
        as_json=as_json,
        title=f"Tuned by {tuned.method}, and tested from held-out angles.",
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
    if data["theory_velocity"].notnull().all():
        left.plot(data["theory_angle"], data["theory_velocity"], c=THEORY, lw=1, label="theory")
    tuning(tuned, left).set(xlabel="starting angle (rad)", ylabel="velocity (rad / τ)")
    tuning(tuned, right, log=True).set(xlabel="starting angle (rad)", ylabel="speed (rad / τ)")
    return figure
