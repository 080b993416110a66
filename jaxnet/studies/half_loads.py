"""What a capacity study's trials say: each size's half load, and its limit for large networks."""

import numpy as np
import xarray as xr

from jaxnet.studies.assays import Assay
from jaxnet.studies.transitions import extrapolate, find_crossing, fit_probit, fit_transition


def with_fits(data: xr.Dataset, assay: Assay, criterion: float) -> xr.Dataset:
    """`data` with each size's half load, the theories beside it, and the estimates of its limit."""
    sizes = data["size"].values.tolist()
    counted = [_counted(data.sel(size=size), assay.unit(size)) for size in sizes]
    fits = [fit_transition(*counts, skewed=assay.skewed) for counts in counted]
    half, error, width = np.array(fits).T
    data = data.assign(half_load=("size", half), half_load_error=("size", error))
    data = data.assign(width=("size", width)).assign_coords(criterion=criterion)

    predictions = [assay.predictions(size, criterion) for size in sizes]
    if predictions[0]:
        loads = [[each.load for each in at_size.values()] for at_size in predictions]
        data["theory_load"] = ("size", "theory"), loads
        data["theory_caveat"] = "theory", [each.caveat for each in predictions[0].values()]
        data = data.assign_coords(theory=list(predictions[0]))
    if not assay.exponents or criterion == 1:
        return data

    limits = [extrapolate(np.float_power(sizes, -p), half, error) for p in assay.exponents]
    names = ("extrapolated_load", "extrapolated_load_error", "slope", "chi_squared")
    columns = zip((*names, "degrees_of_freedom"), np.array(limits).T, strict=True)
    data = data.assign({name: ("exponent", column) for name, column in columns})
    if assay.discontinuous:
        crossing = find_crossing([curve for counts in counted if (curve := fit_probit(*counts))])
        names = ("load", "load_error", "fraction", "chi_squared", "degrees_of_freedom")
        data = data.assign({f"crossing_{n}": v for n, v in zip(names, crossing, strict=True)})
    return data.assign_coords(exponent=list(assay.exponents))


def _counted(cells: xr.Dataset, unit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's true load, its successes and its trials."""
    trials = cells["final_overlap"].count("trial").values
    successes = np.round(cells["retrieved"].values * trials)
    return cells["patterns"].values / float(unit), successes, trials
