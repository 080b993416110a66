"""What sparse coding gains, and how background firing takes the gain away."""

import functools
from collections.abc import Callable, Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import PRNGKeyArray

from jaxnet import theory
from jaxnet.core.checks import as_count, as_number
from jaxnet.core.errors import InputError, SolveError
from jaxnet.memories.recall import recall
from jaxnet.memories.sparse_coding import SparseMemory, sparse_patterns
from jaxnet.studies.assays import check_coding_level, room_for
from jaxnet.sweeps.grids import as_list
from jaxnet.sweeps.processes import idle_cores
from jaxnet.sweeps.sweep import Location, Sweep

STEPS, _CRITERION = 20, 0.7
THRESHOLD_STEP, LOAD_RESOLUTION = 0.02, 1.03


def sparse_capacity(
    coding_levels: Iterable[float] = (0.1, 0.03, 0.01),
    backgrounds: Iterable[float] = (0.0,),
    *,
    size: int = 4000,
    samples: int = 2,
    trials: int = 15,
    seed: int = 0,
    out: Location | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Measure a sparse memory's capacity against its coding level, at the best threshold.

    Updates are parallel, and a neuron below threshold fires anyway with the probability b of
    the background. A trial starts on a pattern, and retrieves if m / (1 - b) > 0.7 after 20
    steps. The capacity of a pattern set is the largest load P/N, to 3%, at which some threshold
    lets most trials retrieve. The other arguments are those of `capacity`.

    Returns:
        By coding_level, background and sample: `capacity`, and its `threshold`. By coding_level:
        `replica_capacity`, the theory for sequential updates, no background and large N.

    >>> data = jn.sparse_capacity([0.1], size=300, samples=1, progress=False)
    >>> 0.3 < data["capacity"].item() < 0.9
    True
    """
    size, trials = as_count("size", size, minimum=2), as_count("trials", trials)
    levels = [check_coding_level(level, size) for level in as_list("coding_levels", coding_levels)]
    rates = [as_number("backgrounds", b, or_zero=True) for b in as_list("backgrounds", backgrounds)]
    if max(rates) >= 1:
        raise InputError(f"`backgrounds` are probabilities below 1, not {max(rates)}.")

    settings = {"size": size, "trials": trials}
    threads = idle_cores(8 * size**2)
    study = Sweep(
        _cell,
        out=out,
        seed=seed,
        settings=settings,
        threads=threads,
        check_code=False,
        progress=progress,
    )
    repeats = range(as_count("samples", samples))
    grid = {"coding_level": sorted(levels), "background": sorted(rates), "sample": repeats}
    data = study.run(grid, label="Searches")
    data["replica_capacity"] = "coding_level", theory.sparse_capacity(sorted(levels))
    study.save("sparse_capacity", data)
    return data


def _cell(
    coding_level: float, background: float, key: PRNGKeyArray, size: int, trials: int
) -> dict[str, float]:
    draw, noise = jax.random.split(key)
    # Only where to look first. The background adds crosstalk of variance load x background.
    guess = size / (1 / float(theory.sparse_capacity(coding_level)) + background / 0.035)
    usual_room = room_for(max(trials, round(1.5 * guess)))

    @functools.lru_cache(maxsize=2)
    def stored(room: int) -> tuple[SparseMemory, np.ndarray]:
        patterns = sparse_patterns(draw, room, size, coding_level=coding_level, exact=trials)
        memory = SparseMemory(
            patterns, threshold=0.0, coding_level=coding_level, background=background or None
        )
        return memory, patterns[:trials].toarray()

    def retrieves(count: int, threshold: float) -> bool:
        memory, patterns = stored(max(usual_room, room_for(count)))
        values = jnp.asarray(count, jnp.int32), jnp.asarray(threshold, float)
        memory = eqx.tree_at(lambda memory: (memory.count, memory.threshold), memory, values)
        cued = np.arange(trials) % count
        out = recall(memory, patterns[cued], "parallel", key=noise, max_sweeps=STEPS)
        final = np.asarray(out.overlaps)[np.arange(trials), cued]
        return bool(np.median(final) > _CRITERION * (1 - background))

    signal = (1 - coding_level) * (1 - background)
    count, threshold = climb(retrieves, max(1, round(0.7 * guess)), ceiling=signal)
    return {"capacity": count / size, "threshold": threshold}


def climb(
    retrieves: Callable[[int, float], bool], start: int, *, ceiling: float
) -> tuple[int, float]:
    """The largest count of patterns that retrieves at some threshold, and that threshold.

    The thresholds that work form an interval that narrows as the count rises. Its lower end
    grows about as the root of the count, and the search follows that end upwards.
    """

    def lowest_working(count: int, low: float, high: float) -> float | None:
        candidates = np.arange(low, min(high, ceiling), THRESHOLD_STEP).round(6)
        return next((float(each) for each in candidates if retrieves(count, each)), None)

    count, ratio = start, 1.3
    while (threshold := lowest_working(count, round(ceiling - 0.6, 2), ceiling - 0.1)) is None:
        if count == 1:
            raise SolveError("Not even one pattern is retrieved. Lower the background.")
        count //= 2
    while ratio > LOAD_RESOLUTION:
        larger = max(count + 1, round(count * ratio))
        reach = threshold + abs(threshold) * (ratio - 1) + 3.5 * THRESHOLD_STEP
        if (found := lowest_working(larger, threshold, reach)) is None:
            ratio = ratio**0.5
        else:
            count, threshold = larger, found
    return count, threshold
