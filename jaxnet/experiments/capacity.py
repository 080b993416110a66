"""How many patterns a memory holds, measured beside theory."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import PRNGKeyArray

from jaxnet.checks import as_count, as_number
from jaxnet.dynamics.spins.plan import sets_at_once
from jaxnet.errors import InputError
from jaxnet.experiments.assays import (
    Assay,
    Hebb,
    Overlaps,
    Rule,
    check_load,
    choose_assay,
    room_for,
)
from jaxnet.experiments.datasets import with_provenance
from jaxnet.experiments.grids import as_list
from jaxnet.experiments.processes import idle_cores
from jaxnet.experiments.sweeps import Location, Sweep
from jaxnet.experiments.transitions import extrapolate, find_window, fit_transition
from jaxnet.limits import require_memory


def capacity(
    sizes: Iterable[int] | int | None = None,
    loads: Iterable[float] | None = None,
    samples: int | None = None,
    trials: int | None = None,
    seed: int = 0,
    out: Location | None = None,
    *,
    rule: Rule = "hebb",
    degree: int | None = None,
    coding_level: float | None = None,
    threshold: float | None = None,
    inputs: int | None = None,
    update: str | None = None,
    criterion: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Measure the load at which a memory retrieves half of its patterns, for each size.

    At each size and load, `samples` sets of random patterns are stored, and `trials` of each set
    are tested. The fraction retrieved is fitted by H((load - half_load) / width). For the Hebb
    rule the half load is then extrapolated in N^(-1/2) and, unless diluted, in N^(-2/3).

    Args:
        sizes: Numbers of neurons. Like `samples` and `trials`, by default what suits the memory.
        loads: Patterns per neuron. By default each size gets its own, around its transition.
        samples: Independent pattern sets at each size and load.
        trials: Patterns tested in each set, if it has that many.
        seed: The source of all the patterns.
        out: A folder for the cells, as in `sweep`, and for the dataset, capacity.nc.
        rule: "hebb", "storkey", "pseudoinverse", or a function from patterns to weights.
        degree: Test a dense memory of this degree k. Its load is P / N^(k-1).
        coding_level: Test sparse 0/1 patterns, with this fraction of ones.
        threshold: The sparse memory's threshold; by default the best in theory.
        inputs: Test a diluted network with K inputs to each neuron. Its load is P / K.
        update: The order of updates, as in `recall`.
        criterion: The final overlap that a trial must exceed, or 1 for the exact pattern. By
            default 0.8 for the Hebb rule, 1 for other rules and dense memories, 0.7 for sparse
            patterns, and 0.2 for diluted networks.
        progress: Whether to draw bars on stderr.

    Returns:
        By size, load and sample: `retrieved`, a fraction of the trials, and their mean `overlap`.
        By size: `half_load`, `half_load_error`, `width`, and `theory_load` for each theory.
        By exponent: `extrapolated_load` and `extrapolated_load_error`.
        A load that a size was not tested at is NaN.

    >>> data = jn.capacity([200], [0.05, 0.2, 0.4], samples=2, trials=8, progress=False)
    >>> data["retrieved"].mean("sample").values[0, [0, 2]]
    array([1., 0.])
    """
    assay = choose_assay(
        rule=rule,
        degree=degree,
        coding_level=coding_level,
        threshold=threshold,
        inputs=inputs,
        trials=trials,
        update=update,
    )
    sizes = as_list("sizes", assay.sizes if sizes is None else sizes)
    sizes = sorted(as_count("sizes", size, minimum=2) for size in sizes)
    samples = as_count("samples", assay.samples if samples is None else samples)
    criterion = assay.criterion if criterion is None else as_number("criterion", criterion)
    if criterion > 1:
        raise InputError(f"`criterion` is an overlap, so it must be at most 1, not {criterion}.")
    if loads is not None:
        loads = sorted(as_number("loads", load) for load in as_list("loads", loads))
    largest = max(_cell_bytes(assay, size, loads, criterion) for size in sizes)
    # A user's rule may not be safe to call from several threads.
    threads = 1 if callable(rule) else idle_cores(8 * largest)

    study = _Study(assay, criterion, threads, seed=seed, out=out, progress=progress)
    plan = {size: loads or study.find_loads(size, samples) for size in sizes}
    data = _with_fits(study.measure(plan, samples), assay, criterion)
    data = with_provenance(
        data,
        memory=assay.memory,
        trial=assay.trial,
        criterion=criterion,
        load_definition=assay.load,
        samples=samples,
    )
    study.sweep.save("capacity", data)
    return data


class _Study:
    """The cells of one assay, measured in as many rounds as finding the loads takes."""

    def __init__(self, assay: Assay, criterion: float, threads: int, **options: Any) -> None:
        self.assay, self.criterion = assay, criterion
        self._rooms: dict[int, int] = {}
        settings = {field.name: getattr(assay, field.name) for field in dataclasses.fields(assay)}
        self.sweep = Sweep(
            self._cells,
            settings={"memory": assay.memory, **settings},
            batch=self._batch,
            threads=threads,
            check_code=False,
            **options,
        )

    def measure(
        self, plan: Mapping[int, list[float]], samples: int, *, label: str | None = "Cells"
    ) -> xr.Dataset:
        """The trials at each size's loads, and the fraction of them retrieved."""
        for size, loads in plan.items():
            self._rooms[size] = max(self._rooms.get(size, 0), self._count(size, max(loads)))
        grids = [{"size": [size], "load": plan[size], "sample": range(samples)} for size in plan]
        data = self.sweep.run(grids, dims={"final_overlap": ["trial"]}, label=label).sortby("load")
        final = data["final_overlap"].astype(float)
        # Each bar lies clear of the overlaps that can occur, so that rounding can't matter.
        success = final > np.minimum(self.criterion + 1e-7, 1 - 1 / data["size"])
        data["retrieved"] = success.where(final.notnull()).mean("trial")
        data["overlap"] = final.mean("trial")
        data["retrieved_overlap"] = final.where(success).mean("trial")
        return data

    def find_loads(self, size: int, samples: int) -> list[float]:
        """Loads around the transition, extended until they are seen to span it."""
        unit, most = self.assay.unit(size), self.assay.most(size)
        counts = self._first_counts(size)
        step = max(1, counts[-1] - counts[max(0, len(counts) - 2)])
        while True:
            loads = [count / unit for count in counts]
            data = self.measure({size: loads}, samples, label=f"N = {size}")
            fractions = data["retrieved"].mean("sample").values[0]
            # Among a few trials, a steep fall is as likely to be chance.
            falls = -np.diff(fractions) * (np.diff(counts) > 1) * (samples * self.assay.trials >= 8)
            if fractions[0] < 0.6 and counts[0] > 1:
                counts.insert(0, max(1, counts[0] - step))
            elif fractions[-1] > 0.4 and counts[-1] < most:
                counts.append(counts[-1] + step)
            elif falls.max(initial=0) > 0.7:
                counts.insert(falls.argmax() + 1, sum(counts[falls.argmax() :][:2]) // 2)
            else:
                return loads
            step *= 2

    def _first_counts(self, size: int) -> list[int]:
        unit, most = self.assay.unit(size), self.assay.most(size)

        def pilot(count: int) -> float:
            return self.measure({size: [count / unit]}, 1, label=None)["retrieved"].item()

        if (loads := self.assay.known_loads(size, self.criterion)) is None:
            # From below, where trials settle soonest.
            guess = 0.8 * min(1, *self.assay.predictions(size, self.criterion).values()) * unit
            loads = np.linspace(*find_window(pilot, max(1, round(guess)), most), 5) / unit
        easy = [load for load in self.assay.easy_loads() if load < loads[0]]
        return sorted({max(1, self._count(size, load)) for load in [*easy, *loads]})

    def _count(self, size: int, load: float) -> int:
        return round(load * self.assay.unit(size))

    def _batch(self, size: int) -> int:
        together = isinstance(self.assay, Hebb)
        return sets_at_once(size, self._rooms[size], self.assay.trials) if together else 1

    def _cells(self, size: int, load: np.ndarray, key: PRNGKeyArray, **_: Any) -> dict[str, Any]:
        counts = [self._count(size, each) for each in load]
        # Only the Hebb rule's arithmetic is exact whatever the padding.
        room = self._rooms[size] if isinstance(self.assay, Hebb) else room_for(counts[0])
        if len(counts) == 1:
            overlaps = np.asarray(self.assay.overlaps(key[0], size, counts[0], room))[None]
        else:
            overlaps = _together(self.assay, key, size, np.array(counts, np.int32), room)
        return {"final_overlap": overlaps, "patterns": counts}


@functools.partial(jax.jit, static_argnums=(0, 2, 4))
def _together(assay: Assay, keys: PRNGKeyArray, size: int, counts: Any, room: int) -> Overlaps:
    return jax.vmap(lambda key, count: assay.overlaps(key, size, count, room))(keys, counts)


def _cell_bytes(assay: Assay, size: int, loads: list[float] | None, criterion: float) -> int:
    """The least memory that this size needs. A size that can't be run is refused now."""
    unit = assay.unit(size)
    assay.check_size(size)
    if loads:
        check_load(loads[0], size, unit)
    load = loads[-1] if loads else min(assay.predictions(size, criterion).values())
    needed = assay.least_bytes(size, round(load * unit))
    require_memory(
        needed,
        f"Testing {load * unit:,.0f} patterns of {size:,} neurons",
        "Lower the size, the load or the number of trials.",
    )
    return needed


def _with_fits(data: xr.Dataset, assay: Assay, criterion: float) -> xr.Dataset:
    """`data` with each size's half load, the theories beside it, and its extrapolations."""
    sizes, fits = data["size"].values.tolist(), []
    for size in sizes:
        cells = data.sel(size=size)
        trials = cells["final_overlap"].count("trial").values
        loads = cells["patterns"].values / float(assay.unit(size))
        fits.append(fit_transition(loads, np.round(cells["retrieved"].values * trials), trials))
    half, error, width = np.array(fits).T
    missed = [size for size, load in zip(sizes, half, strict=True) if np.isnan(load)]
    if missed and data.sizes["load"] > 1:
        warnings.warn(
            f"At N = {', '.join(map(str, missed))} retrieval does not fall through one half at "
            "these loads, so the half load is NaN. Widen the loads, or leave them out.",
            stacklevel=3,
        )
    data = data.assign(half_load=("size", half), half_load_error=("size", error))
    data["width"] = "size", width

    predictions = [assay.predictions(size, criterion) for size in sizes]
    data["theory_load"] = ("size", "theory"), [list(loads.values()) for loads in predictions]
    data = data.assign_coords(theory=list(predictions[0]))
    if not assay.exponents or criterion == 1:
        return data
    limits = [extrapolate(np.float_power(sizes, -p), half, error) for p in assay.exponents]
    names = ("extrapolated_load", "extrapolated_load_error", "slope", "chi_squared")
    columns = {
        name: ("exponent", column) for name, column in zip(names, np.array(limits).T, strict=True)
    }
    return data.assign(columns).assign_coords(exponent=list(assay.exponents))
