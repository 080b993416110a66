"""How many patterns a memory holds, measured beside theory."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxnet.core.checks import as_count, as_number
from jaxnet.core.errors import InputError
from jaxnet.core.limits import free_bytes, require_memory
from jaxnet.memories.base import AbstractMemory
from jaxnet.memories.engine.event_plan import event_bytes
from jaxnet.memories.plan import sets_at_once
from jaxnet.studies.assays import (
    Assay,
    Overlaps,
    Rule,
    check_load,
    choose_assay,
    room_for,
)
from jaxnet.studies.half_loads import with_fits
from jaxnet.studies.transitions import find_window
from jaxnet.sweeps.datasets import with_provenance
from jaxnet.sweeps.grids import Grid, as_list
from jaxnet.sweeps.processes import idle_cores
from jaxnet.sweeps.sweep import Location, Sweep


def capacity(
    sizes: Iterable[int] | int | None = None,
    loads: Iterable[float] | None = None,
    samples: Iterable[int] | int | None = None,
    trials: int | None = None,
    seed: int = 0,
    out: Location | None = None,
    *,
    rule: Rule = "hebb",
    memory: Callable[[Array, PRNGKeyArray], AbstractMemory] | None = None,
    patterns: ArrayLike | None = None,
    degree: int | None = None,
    coding_level: float | None = None,
    threshold: float | None = None,
    inputs: int | None = None,
    update: str | None = None,
    criterion: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Measure the load at which a memory retrieves half of its patterns, for each size.

    At each size and load, `samples` sets of patterns are stored, and `trials` of each set are
    tested, old and new alike. The fraction retrieved is fitted by H((load - half_load) / width).
    For the Hebb rule the half load is then extrapolated in N^(-1/2). Unless the network is diluted,
    N^(-2/3) gives a second limit, and the load at which the sizes' curves cross gives a third.

    Args:
        sizes: Numbers of neurons. Like `samples` and `trials`, by default what suits the memory.
        loads: Patterns per neuron. By default each size gets its own, around its transition.
        samples: Independent pattern sets at each load: one number, or one for each size.
        trials: Patterns tested in each set, if it has that many.
        seed: The source of all the patterns.
        out: A folder for the cells, as in `sweep`, and for the dataset, capacity.nc.
        rule: "hebb", "storkey", "pseudoinverse", or a function from patterns to weights.
        memory: Makes any other memory from +-1 patterns, (P, N), and a random key.
        patterns: Your own, (P, N) of +1 and -1. Each sample stores a random choice of them.
        degree: Test a dense memory of this degree k. Its load is P / N^(k-1).
        coding_level: Test sparse 0/1 patterns, with this fraction of ones.
        threshold: The sparse memory's threshold; by default the best in theory.
        inputs: Test a diluted network with K inputs to each neuron. Its load is P / K.
        update: The order of updates, as in `recall`.
        criterion: The final overlap that a trial must exceed, or 1 for the exact pattern. By
            default 0.8 for the Hebb rule and your own `memory`, 1 for other rules, your own
            patterns and dense memories, 0.7 for sparse patterns, and 0.2 for diluted networks.
        progress: Whether to draw bars on stderr.

    Returns:
        By size, load and sample: `retrieved`, a fraction of the trials, and their mean `overlap`.
        By size: `half_load`, `half_load_error`, `width`, and `theory_load` for each theory, at the
        `criterion` in use. `theory_caveat` says where a theory is known not to apply.
        By exponent: `extrapolated_load`, `extrapolated_load_error` and the fit's `chi_squared`.
        Where the curves cross: `crossing_load`, `crossing_load_error` and `crossing_chi_squared`.
        A load that a size was not tested at is NaN.

    >>> data = jn.capacity([200], [0.05, 0.2, 0.4], samples=2, trials=8, progress=False)
    >>> data["retrieved"].mean("sample").values[0, [0, 2]]
    array([1., 0.])
    """
    assay = choose_assay(
        rule=rule,
        memory=memory,
        patterns=patterns,
        degree=degree,
        coding_level=coding_level,
        threshold=threshold,
        inputs=inputs,
        trials=trials,
        update=update,
    )
    sizes = as_list("sizes", assay.sizes if sizes is None else sizes)
    sizes = [as_count("sizes", size, minimum=2) for size in sizes]
    sets = _samples_by_size(assay.samples if samples is None else samples, sizes)
    criterion = assay.criterion if criterion is None else as_number("criterion", criterion)
    if criterion > 1:
        raise InputError(f"`criterion` is an overlap, so it must be at most 1, not {criterion}.")
    if loads is not None:
        loads = sorted(as_number("loads", load) for load in as_list("loads", loads))
    largest = max(_cell_bytes(assay, size, loads or [], criterion) for size in sizes)
    # A user's rule may not be safe to call from several threads.
    threads = 1 if callable(memory or rule) else idle_cores(largest)

    study = _Study(assay, criterion, threads, seed=seed, out=out, progress=progress)
    grids = [
        _grid(size, loads, count) if loads else study.find_grid(size, count)
        for size, count in sets.items()
    ]
    data = with_fits(study.measure(grids), assay, criterion)
    missed = set(data["size"].values[data["half_load"].isnull()].tolist()) - study.hopeless
    if missed and data.sizes["load"] > 1:
        warnings.warn(
            f"At N = {', '.join(map(str, sorted(missed)))} retrieval does not fall through one "
            "half at these loads, so the half load is NaN. Widen the loads, or leave them out.",
            stacklevel=2,
        )
    counts = list(sets.values())
    data = with_provenance(
        data,
        memory=assay.memory,
        trial=assay.trial,
        criterion=criterion,
        load_definition=assay.load,
        samples=counts if len(set(counts)) > 1 else counts[0],
    )
    study.sweep.save("capacity", data)
    return data


class _Study:
    """The cells of one assay, measured in as many rounds as finding the loads takes."""

    def __init__(self, assay: Assay, criterion: float, threads: int, **options: Any) -> None:
        self.assay, self.criterion = assay, criterion
        self.hopeless: set[int] = set()  # the sizes at which a search found no transition
        self._rooms: dict[int, int] = {}
        settings = {field.name: getattr(assay, field.name) for field in dataclasses.fields(assay)}
        self.sweep = Sweep(
            self._cells,
            settings={"memory": assay.memory, **settings},
            batch=self._batch,
            threads=threads,
            measurement=assay.measurement,
            check_code=False,
            **options,
        )

    def measure(self, grids: list[Grid], *, label: str | None = "Cells") -> xr.Dataset:
        """The trials of these grids, each of one size, and the fraction of them retrieved."""
        for grid in grids:
            [size] = grid["size"]
            self._rooms[size] = max(self._rooms.get(size, 0), self._count(size, max(grid["load"])))
        data = self.sweep.run(grids, dims={"final_overlap": ["trial"]}, label=label).sortby("load")
        final = data["final_overlap"].astype(float)
        # Each bar lies clear of the overlaps that can occur, so that rounding can't matter.
        success = final > np.minimum(self.criterion + 1e-7, 1 - 1 / data["size"])
        data["retrieved"] = success.where(final.notnull()).mean("trial")
        data["overlap"] = final.mean("trial")
        data["retrieved_overlap"] = final.where(success).mean("trial")
        return data

    def find_grid(self, size: int, samples: int) -> Grid:
        """Loads around the transition or, if there is none, the few at which it was sought."""
        unit, most = self.assay.unit(size), self.assay.most(size)
        pilots: dict[int, float] = {}
        few = min(samples, self.assay.pilot_samples)

        def pilot(count: int) -> float:
            data = self.measure([_grid(size, [count / unit], few)], label=None)
            return pilots.setdefault(count, data["retrieved"].mean().item())

        if (loads := self.assay.known_loads(size, self.criterion)) is None:
            # From below, where trials settle soonest.
            guess = round(0.8 * self.assay.first_guess(size, self.criterion) * unit)
            if (window := find_window(pilot, min(max(1, guess), most), most)) is None:
                self._give_up(size, pilots)
                return _grid(size, [count / unit for count in sorted(pilots)], few)
            loads = np.linspace(*window, 5) / unit
            del self._rooms[size]  # a pilot may have gone far past the loads that are left
        easy = [load for load in self.assay.easy_loads() if load < loads[0]]
        counts = sorted({max(1, self._count(size, load)) for load in [*easy, *loads]})
        return self._spanning(size, counts, samples)

    def _spanning(self, size: int, counts: list[int], samples: int) -> Grid:
        """These numbers of patterns, extended until they are seen to span the transition."""
        unit, most = self.assay.unit(size), self.assay.most(size)
        step = max(1, counts[-1] - counts[max(0, len(counts) - 2)])
        while True:
            grid = _grid(size, [count / unit for count in counts], samples)
            data = self.measure([grid], label=f"N = {size}")
            fractions = data["retrieved"].mean("sample").values[0]
            # Among a few trials, a steep fall is as likely to be chance.
            falls = -np.diff(fractions) * (np.diff(counts) > 1) * (samples * self.assay.trials >= 8)
            if fractions[0] < 0.6 and counts[0] > 1:
                counts.insert(0, max(1, counts[0] - step))
            elif fractions[-1] > 0.4 and counts[-1] < most:
                counts.append(min(counts[-1] + step, most))
            elif falls.max(initial=0) > 0.7:
                counts.insert(falls.argmax() + 1, sum(counts[falls.argmax() :][:2]) // 2)
            else:
                return grid
            step *= 2

    def _give_up(self, size: int, pilots: Mapping[int, float]) -> None:
        self.hopeless.add(size)
        finding = "not even one stored pattern is retrieved"
        if pilots[count := max(pilots)] > 0.5:
            finding = f"most patterns are still retrieved with {count:,} stored, the most to try"
        warnings.warn(
            f"At N = {size} retrieval does not fall through one half, so the half load is NaN: "
            f"at a criterion of {self.criterion:g}, {finding}.",
            stacklevel=5,
        )

    def _count(self, size: int, load: float) -> int:
        return round(load * self.assay.unit(size))

    def _batch(self, size: int) -> int:
        return sets_at_once(size, self._rooms[size], self.assay.trials) if self.assay.exact else 1

    def _cells(self, size: int, load: np.ndarray, key: PRNGKeyArray, **_: Any) -> dict[str, Any]:
        counts = [self._count(size, each) for each in load]
        room = self._rooms[size] if self.assay.exact else room_for(counts[0])
        if len(counts) == 1:
            overlaps = np.asarray(self.assay.overlaps(key[0], size, counts[0], room))[None]
        else:
            overlaps = overlaps_together(self.assay, key, size, np.array(counts, np.int32), room)
        return {"final_overlap": overlaps, "patterns": counts}


@functools.partial(jax.jit, static_argnums=(0, 2, 4))
def overlaps_together(
    assay: Assay, keys: PRNGKeyArray, size: int, counts: Any, room: int
) -> Overlaps:
    return jax.vmap(lambda key, count: assay.overlaps(key, size, count, room))(keys, counts)


def _grid(size: int, loads: list[float], samples: int) -> Grid:
    return {"size": [size], "load": loads, "sample": range(samples)}


def _cell_bytes(assay: Assay, size: int, loads: list[float], criterion: float) -> int:
    """The memory that a cell of this size may take. A size that can't be run is refused now."""
    unit = assay.unit(size)
    assay.check(size, loads, criterion)
    if loads:
        check_load(loads[0], size, unit)
    load = loads[-1] if loads else assay.first_guess(size, criterion)
    needed = assay.least_bytes(size, round(load * unit))
    require_memory(
        needed,
        f"Testing {load * unit:,.0f} patterns of {size:,} neurons",
        "Lower the size, the load or the number of trials.",
    )
    # Cells that start together would each count on the same free memory for their matrices.
    matrix = event_bytes(size, round(load * unit), assay.trials)
    return 8 * needed + 2 * matrix * (2 * matrix < free_bytes())


def _samples_by_size(samples: Any, sizes: list[int]) -> dict[int, int]:
    each = list(samples) if np.iterable(samples) else [samples]
    if len(each) not in (1, len(sizes)):
        raise InputError(
            f"`samples` must be one number, or one for each of the {len(sizes)} sizes, not {each}."
        )
    counts = itertools.cycle([as_count("samples", count) for count in each])
    return dict(sorted(zip(sizes, counts, strict=False)))
