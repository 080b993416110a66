"""Running a function over a grid, in a way that survives being killed."""

import contextlib
import inspect
import itertools
import math
import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxnet.core.checks import as_count
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.progress import progress_bar
from jaxnet.sweeps.datasets import as_attributes, as_text, save_dataset, with_provenance
from jaxnet.sweeps.fingerprints import fingerprint
from jaxnet.sweeps.folders import Folder, as_npz, from_npz
from jaxnet.sweeps.grids import (
    FAILURE,
    Arrays,
    Cell,
    Grid,
    as_arrays,
    as_dataset,
    cells_of,
    keys_of,
)
from jaxnet.sweeps.origins import Origin, describe
from jaxnet.sweeps.processes import Channel, on_local_devices
from jaxnet.sweeps.stores import Store

Dims = Mapping[str, Sequence[str]]
Location = str | os.PathLike[str]


def sweep(
    function: Callable[..., Any],
    grid: Grid | Sequence[Grid],
    *,
    out: Location | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    dims: Dims | None = None,
    check_code: bool = True,
    progress: bool = True,
) -> xr.Dataset:
    """Call `function` on every cell of a grid, and collect what it returns in a dataset.

    Cells spread over the local devices, and over processes after `join_processes`. A cell that
    raises is reported and left as NaN, with its message in `data["failure"]`, and the others go
    on. If all of them raise, so does the sweep.

    Args:
        function: Takes a cell's values by name, and a random `key` if it has such a parameter.
            The key depends on `seed` and the cell alone. Returns an array or a dict of arrays.
        grid: The values, numbers or text, along each axis; or a list of such grids, for their
            union. An axis named "sample" is for repeats, and `function` need not take it.
        out: A folder, in which each cell is kept as it finishes, and the dataset as sweep.nc. A
            later call computes only the cells that it lacks. A folder that holds another seed,
            other settings or the results of another function is refused.
        seed: The source of every cell's key.
        settings: Further arguments of `function`, the same for every cell.
        dims: Names for the axes of results that are arrays, as in `{"angle": ["time"]}`.
        check_code: If False, continue in `out` although the function, or a value or file that it
            reads, has changed or can't be compared.
        progress: Whether to draw a bar on stderr.

    >>> def walk(steps, key):
    ...     return {"distance": abs(jax.random.normal(key, (steps,)).sum())}
    >>> data = jn.sweep(walk, {"steps": [4, 16], "sample": range(3)}, progress=False)
    >>> dict(data["distance"].sizes)
    {'steps': 2, 'sample': 3}
    """
    study = Sweep(
        function, out=out, seed=seed, settings=settings, check_code=check_code, progress=progress
    )
    data = study.run(grid, dims=dims)
    study.save("sweep", data)
    return data


class Sweep:
    """A function and the cells computed so far, for studies that choose cells in several rounds.

    With `batch`, cells that share their first axis's value are computed `batch(value)` at a time:
    the function gets arrays for the other axes and for `key`, and returns a row for each cell.
    A lone device runs `threads` such calls at once. A study raises `measurement`, its version, when
    cells that it finished earlier should no longer be used.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        out: Location | None,
        seed: int,
        settings: Mapping[str, Any] | None = None,
        batch: Callable[[Any], int] | None = None,
        threads: int = 1,
        measurement: int = 1,
        check_code: bool = True,
        progress: bool = True,
    ) -> None:
        if not callable(function):
            raise InputError(f"`function` must be callable, not {function!r:.60}.")
        self._function, self._signature = function, inspect.signature(function)
        self._seed = as_count("seed", seed, minimum=0)
        if self._seed >= 2**63:
            raise InputError(f"`seed` must be below 2**63, not {seed}.")
        self._settings, self._batch, self._threads = dict(settings or {}), batch, threads
        self._described, self._measurement = describe(self._settings), measurement
        self._store = None
        if out is not None:
            origin = Origin(function, self._settings, self._seed)
            self._store = Store(Folder(Path(out), measurement), origin, check_code=check_code)
        self._progress = progress and jax.process_index() == 0
        self._results: dict[str, Arrays] = {}
        self._first_error: Exception | None = None

    def run(
        self, grid: Grid | Sequence[Grid], *, dims: Dims | None = None, label: str | None = "Cells"
    ) -> xr.Dataset:
        """The dataset of these cells, computing those that are new. No label, no progress bar."""
        cells, self._first_error = cells_of(grid), None
        self._check_call(cells[0])
        new = [cell for cell in cells if cell.name not in self._results]
        show = self._progress and label is not None and bool(new)
        opened = self._store.opened(cells) if self._store else contextlib.nullcontext()
        with opened, progress_bar(label or "", len(new), show=show) as advance:
            for cell, arrays in self._shared(new) if jax.process_count() > 1 else self._local(new):
                if not self._results:
                    as_dataset(
                        [cell], [arrays], dims or {}
                    )  # finds wrong `dims` before the long wait
                self._results[cell.name] = arrays
                advance(1)
        self._report_failures(cells)
        data = as_dataset(cells, [self._results[cell.name] for cell in cells], dims or {})
        own = {"seed": self._seed, "measurement_version": self._measurement}
        return with_provenance(data, **own, **as_attributes(self._described, taken=own))

    def save(self, name: str, data: xr.Dataset) -> None:
        """Write `name`.nc beside the cells, from one process."""
        if self._store and jax.process_index() == 0:
            save_dataset(self._store.folder.path / f"{name}.nc", data)

    def _shared(self, cells: list[Cell]) -> Iterator[tuple[Cell, Arrays]]:
        """Every process takes its turn of the cells, and then learns the others' results."""
        channel, rank, count = Channel(), jax.process_index(), jax.process_count()
        job = fingerprint([self._seed, self._described, [cell.name for cell in cells]]).encode()
        channel.send(f"job/{rank}", job)
        if any(channel.receive(f"job/{other}", other) != job for other in range(count)):
            raise InputError("The processes were given different sweeps. Give all the same one.")
        for cell, arrays in self._local(cells[rank::count]):
            channel.send(cell.name, as_npz(cell, arrays))
            yield cell, arrays
        for index, cell in enumerate(cells):
            if index % count != rank:
                yield cell, from_npz(cell, channel.receive(cell.name, index % count))
        channel.close()

    def _local(self, cells: list[Cell]) -> Iterator[tuple[Cell, Arrays]]:
        missing = []
        for cell in cells:
            if self._store and (arrays := self._store.folder.read(cell)) is not None:
                yield cell, arrays
            else:
                missing.append(cell)
        done = on_local_devices(self._compute, self._batches(missing), threads=self._threads)
        with contextlib.closing(done):
            for batch, outcome in done:
                for index, cell in enumerate(batch):
                    if isinstance(outcome, Exception):
                        yield cell, self._keep_failure(cell, outcome)
                    else:
                        yield cell, self._keep(cell, outcome[index])

    def _batches(self, cells: list[Cell]) -> list[list[Cell]]:
        batches = []
        for first, group in itertools.groupby(cells, lambda cell: next(iter(cell.values.values()))):
            alike = list(group)
            share = math.ceil(len(alike) / jax.local_device_count())
            most = min(share, self._batch(first) if self._batch else 1)
            batches += [alike[start : start + most] for start in range(0, len(alike), most)]
        return batches

    def _compute(self, batch: list[Cell]) -> list[Arrays] | Exception:
        cell, keys = batch[0], keys_of(batch, self._seed)
        try:
            if self._batch is None:
                return [as_arrays(self._call(cell.values, keys[0]), cell)]
            _, *others = cell.values
            columns = {axis: np.array([each.values[axis] for each in batch]) for axis in others}
            rows = as_arrays(self._call({**cell.values, **columns}, keys), cell)
            return [{name: np.asarray(rows[name][i]) for name in rows} for i in range(len(batch))]
        except Exception as error:
            # Its frames would keep the failed cell's arrays alive on the device.
            traceback.clear_frames(error.__traceback__)
            return error

    def _call(self, values: Mapping[str, Any], key: Any) -> Any:
        with self._store.watching() if self._store else contextlib.nullcontext():
            return self._function(**self._arguments(values, key))

    def _arguments(self, values: Mapping[str, Any], key: Any) -> dict[str, Any]:
        arguments = {**self._settings, **values, "key": key}
        unwanted = {"key", "sample"} - set(self._signature.parameters)
        return {name: value for name, value in arguments.items() if name not in unwanted}

    def _keep(self, cell: Cell, arrays: Arrays) -> Arrays:
        if self._store:
            self._store.write(cell, arrays)
        return arrays

    def _keep_failure(self, cell: Cell, error: Exception) -> Arrays:
        self._first_error = self._first_error or error
        if self._store:
            self._store.folder.write_failure(cell, "".join(traceback.format_exception(error)))
        return {FAILURE: np.asarray(as_text(f"{type(error).__name__}: {error}"))}

    def _check_call(self, cell: Cell) -> None:
        if both := sorted(cell.values.keys() & self._settings.keys()):
            raise InputError(f"{both[0]!r} is both an axis of the grid and a setting.")
        if "key" in self._settings:
            raise InputError("Each cell gets its own `key`, so give the setting another name.")
        try:
            self._signature.bind(**self._arguments(cell.values, None))
        except TypeError as error:
            raise InputError(
                f"`function` must take the grid's axes {list(cell.values)} by name: {error}."
            ) from None

    def _report_failures(self, cells: list[Cell]) -> None:
        failed = [cell for cell in cells if FAILURE in self._results[cell.name]]
        if len(failed) == len(cells):
            raise self._first_error or SolveError(str(self._results[cells[0].name][FAILURE]))
        if failed:
            warnings.warn(
                f"{len(failed)} of {len(cells)} cells failed and are NaN; running again retries "
                f"them. The first, at {failed[0]}: {self._results[failed[0].name][FAILURE]}",
                stacklevel=4,
            )
