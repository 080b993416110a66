"""How poor a cue may be and still retrieve its pattern."""

import warnings
from collections.abc import Iterable

import jax
import numpy as np
import xarray as xr
from jaxtyping import PRNGKeyArray

from jaxnet import theory
from jaxnet.core.checks import as_count, as_number, check_choice
from jaxnet.core.errors import InputError
from jaxnet.memories.hopfield import Hopfield
from jaxnet.memories.patterns import corrupt
from jaxnet.memories.recall import recall
from jaxnet.studies.assays import (
    Rule,
    Update,
    check_load,
    check_rule,
    draw_cues,
    of_all_ages,
    room_for,
)
from jaxnet.studies.transitions import fit_transition
from jaxnet.sweeps.grids import as_list
from jaxnet.sweeps.processes import idle_cores
from jaxnet.sweeps.sweep import Location, Sweep

SWEEPS, _CRITERION = 40, 0.9


def basins(
    loads: Iterable[float] = (0.03, 0.05, 0.08, 0.10, 0.12),
    *,
    size: int = 2000,
    cue_overlaps: Iterable[float] | None = None,
    samples: int = 4,
    trials: int = 16,
    rule: Rule = "hebb",
    update: Update = "parallel",
    seed: int = 0,
    out: Location | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Measure a Hopfield network's basins of attraction against its load.

    A cue retrieves if its overlap exceeds 0.9 after 40 sweeps. `cue_overlaps` defaults to 0,
    0.04, ... 1, and the other arguments are those of `capacity`.

    Returns:
        By load, cue_overlap and sample: `retrieved`, a fraction of the trials, and their mean
        final `overlap`. By load: `critical_overlap`, from which half of the cues retrieve, and
        `critical_overlap_error`. For the Hebb rule in parallel, `amari_maginu_overlap` is that
        approximation's critical overlap, which is too small.

    >>> data = jn.basins([0.05], size=200, cue_overlaps=[0.0, 0.8], samples=1, progress=False)
    >>> data["retrieved"].values.ravel()
    array([0., 1.])
    """
    check_rule(rule)
    check_choice("update", update, ("sequential", "random", "parallel"))
    size, trials = as_count("size", size, minimum=2), as_count("trials", trials)
    loads = sorted(as_number("loads", load) for load in as_list("loads", loads))
    check_load(loads[0], size, size)
    cues = as_list("cue_overlaps", np.arange(26) / 25 if cue_overlaps is None else cue_overlaps)
    cues = sorted(as_number("cue_overlaps", cue, or_zero=True) for cue in cues)
    if cues[-1] > 1:
        raise InputError(f"`cue_overlaps` must lie between 0 and 1, not at {cues[-1]}.")

    settings = {"size": size, "trials": trials, "rule": rule, "update": update}
    threads = idle_cores(64 * trials * size) if rule == "hebb" else 1
    study = Sweep(
        _cell,
        out=out,
        seed=seed,
        settings=settings,
        threads=threads,
        check_code=False,
        measurement=1 if rule == "hebb" else 2,  # the first version cued only the oldest patterns
        progress=progress,
    )
    grid = {"load": loads, "cue_overlap": cues, "sample": range(as_count("samples", samples))}
    data = _with_fits(study.run(grid, label="Basins"), trials)
    if rule == "hebb" and update == "parallel":
        data["amari_maginu_overlap"] = "load", theory.amari_maginu_basin(loads)
    study.save("basins", data)
    return data


def _cell(
    load: float,
    cue_overlap: float,
    key: PRNGKeyArray,
    size: int,
    trials: int,
    rule: Rule,
    update: Update,
) -> dict[str, np.floating]:
    count = round(load * size)
    patterns, cues, key = draw_cues(key, size, count, room_for(count), trials)
    flips, order = jax.random.split(key)
    cued = np.arange(trials) % count
    if rule != "hebb":  # which alone is sure to treat old and new patterns alike
        cues = patterns[cued := of_all_ages(jax.random.fold_in(key, 2), count, trials)]
    cues = corrupt(flips, cues, (1 - cue_overlap) / 2)
    out = recall(Hopfield(patterns, rule, count=count), cues, update, key=order, max_sweeps=SWEEPS)
    final = np.asarray(out.overlaps)[np.arange(trials), cued]
    return {"retrieved": np.mean(final > _CRITERION), "overlap": final.mean()}


def _with_fits(data: xr.Dataset, trials: int) -> xr.Dataset:
    fits = []
    for retrieved in data["retrieved"]:
        cues = data["cue_overlap"].broadcast_like(retrieved).values
        counted = trials * retrieved.notnull().values
        fits.append(fit_transition(cues, np.round((1 - retrieved.values) * trials), counted))
    critical, error, _ = np.array(fits).T
    if missed := data["load"].values[np.isnan(critical)].tolist():
        warnings.warn(
            f"At the loads {missed} retrieval does not rise through one half over these cues, "
            "so the critical overlap is NaN.",
            stacklevel=3,
        )
    return data.assign(critical_overlap=("load", critical), critical_overlap_error=("load", error))
