"""`validate`: run the table of cases."""

import time
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import xarray as xr

from jaxnet.core.checks import as_count
from jaxnet.core.errors import InputError, JaxnetError
from jaxnet.core.progress import progress_bar
from jaxnet.sweeps.datasets import with_provenance
from jaxnet.validation import balanced, linear, lines, memories, rings, tuning
from jaxnet.validation.cases import Case, Evidence, Setting, exact


def _cases_in(family: ModuleType) -> list[Case]:
    return [value for value in vars(family).values() if isinstance(value, Case)]


FAMILIES = {
    family.__name__.rpartition(".")[2]: _cases_in(family)
    for family in (linear, memories, balanced, rings, lines, tuning)
}


def validate(
    names: str | Sequence[str] = (), *, seed: int = 0, full: bool = False, progress: bool = True
) -> xr.Dataset:
    """Hold each theory against its simulation.

    Args:
        names: Families (`"linear"`, `"memories"`, `"balanced"`, `"rings"`, `"lines"`, `"tuning"`)
            or single cases. By default, all.
        seed: Seeds every case, whichever others run with it.
        full: Use sizes fit for a GPU, at which the tolerances are tighter.
        progress: Whether to draw a bar on stderr.

    Returns:
        By `case` and `point`: `x`, `predicted`, `measured`, `error` and `tolerance`. By `case`:
        `passed`, the `worst` point, any `failure` that stopped it, and its description.

    >>> bool(jn.validate("initial_growth", progress=False)["passed"].all())
    True
    """
    chosen = chosen_cases(names)
    setting = Setting(as_count("seed", seed, minimum=0), full)
    rows = []
    with progress_bar("Validating", len(chosen), show=progress) as advance:
        for family, case in chosen:
            rows.append(_row(case, setting).assign(family=family))
            advance(1)
    data = xr.concat(rows, "case", join="outer").transpose("case", "point")
    return with_provenance(data, seed=seed, full=full)


def chosen_cases(names: str | Sequence[str]) -> list[tuple[str, Case]]:
    """The cases that have one of these names, or whose family has, each with its family."""
    names = [names] if isinstance(names, str) else list(names)
    table = [(family, case) for family, cases in FAMILIES.items() for case in cases]
    for name in names:
        if not any(name in (family, case.name) for family, case in table):
            raise InputError(
                f"No family or case is called {name!r:.60}. The families are {', '.join(FAMILIES)}."
            )
    wanted = set(names or FAMILIES)
    return [(family, case) for family, case in table if wanted & {family, case.name}]


def _row(case: Case, setting: Setting) -> xr.Dataset:
    start, failure = time.perf_counter(), ""
    try:
        comparison = case.compare(setting)
    except JaxnetError as error:
        comparison, failure = exact(np.nan, np.nan, np.nan), str(error)
    share = _share_of_tolerance(comparison)
    variables: dict[str, Any] = {
        name: ("point", part) for name, part in comparison._asdict().items()
    }
    variables |= {name: text for name, text in case._asdict().items() if isinstance(text, str)}
    variables |= {"passed": share.max() <= 1, "worst": share.argmax(), "failure": failure}
    variables["seconds"] = time.perf_counter() - start
    return xr.Dataset(variables, {"case": case.name, "point": np.arange(len(share))})


def _share_of_tolerance(comparison: Evidence) -> np.ndarray:
    """Above 1 is a miss, as is anything that is not finite."""
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.abs(comparison.measured - comparison.predicted) / comparison.tolerance
    return np.where(np.isfinite(share) & np.isfinite(comparison.tolerance), share, np.inf)
