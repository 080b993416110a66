"""`jaxnet tune`: remove the drift of a ring with frozen noise in its weights."""

from typing import Annotated, Literal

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

    import matplotlib.pyplot as plt

    import jaxnet as jn
    from jaxnet.experiments.tuning import tune_noisy_ring

    tuned, data = tune_noisy_ring(seed=seed, **settings)
    names = ("predicted_before", "before", "after", "reduction")
    checks = ("position_error", "amplitude", "eigenvalue", "method")
    title = (
        "Rms drift in radians per tau, from held-out angles; error and amplitude at 200 tau; "
        "the leading transverse eigenvalue."
    )
    print_table([{name: data.attrs[name] for name in names + checks}], as_json=as_json, title=title)
    jn.save(folder / "tuned.jaxnet", tuned.model)
    note(f"Wrote {folder / 'tuned.jaxnet'}, which jn.load opens")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    jn.plot.tuning(tuned, left).set(xlabel="starting angle (rad)", ylabel="velocity (rad / τ)")
    jn.plot.tuning(tuned, right, log=True).set(
        xlabel="starting angle (rad)", ylabel="speed (rad / τ)"
    )
    save_results(folder, "tune", data, figure)
