"""What `jaxnet capacity` prints: its title, its rows, and what to know when reading them."""

import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from jaxnet.cli.common import Row

if TYPE_CHECKING:
    import xarray as xr


def title(data: "xr.Dataset") -> str:
    about = data.attrs
    names = ("rule", "degree", "coding_level", "threshold", "inputs", "update")
    settings = [f"{name} = {str(about[name]).split()[0]}" for name in names if name in about]
    end = f"above {about['criterion']:g}" if about["criterion"] < 1 else "of exactly 1"
    return (
        f"{about['memory']} ({', '.join(settings).replace('_', ' ')}). "
        f"Load is {about['load_definition']}.\n"
        f"Retrieved: {about['trial']}, ending at an overlap {end}."
    )


def load_rows(data: "xr.Dataset", *, rounded: bool) -> list[Row]:
    """A row for each size, and then one for each estimate of the limit."""

    def row(size: int | None, method: str, load: Any, error: Any, more: dict[str, Any]) -> Row:
        about = {"size": size, "method": method, "criterion": data.attrs["criterion"]}
        theories = {}
        if "theory" in data.dims:
            loads = data["theory_load"].sel(size=size or data["size"].values[-1])
            theories = (loads.round(4) if rounded else loads).to_series().to_dict()
        return about | _estimate("half_load", load.item(), error.item(), rounded) | theories | more

    def fit(chi_squared: Any, freedom: Any) -> dict[str, Any]:
        if rounded:
            return {"chi2/dof": f"{chi_squared.item():.1f}/{freedom.item():.0f}"}
        return {"chi_squared": chi_squared.item(), "degrees_of_freedom": int(freedom)}

    def held(size: int, load: Any) -> dict[str, Any]:
        count = load.item() * size
        return {"patterns_held": round(count, 1) if rounded else count}

    given = "given_patterns" in data.attrs
    columns = data["size"].values.tolist(), data["half_load"], data["half_load_error"]
    rows = [
        row(size, "measured", load, error, held(size, load) if given else {})
        for size, load, error in zip(*columns, strict=True)
    ]
    if "exponent" in data.dims and data["extrapolated_load"].notnull().all():
        for exponent in data["exponent"].values:
            line, power = data.sel(exponent=exponent), Fraction(exponent).limit_denominator(9)
            limit = line["extrapolated_load"], line["extrapolated_load_error"]
            misfit = fit(line["chi_squared"], line["degrees_of_freedom"])
            rows.append(row(None, f"limit in N^(-{power})", *limit, misfit))
    if "crossing_load" in data and data["crossing_load"].notnull():
        limit = data["crossing_load"], data["crossing_load_error"]
        misfit = fit(data["crossing_chi_squared"], data["crossing_degrees_of_freedom"])
        rows.append(row(None, "curves cross", *limit, misfit))
    return rows


def caveats(data: "xr.Dataset") -> list[str]:
    if "theory" not in data.dims:
        return ["No theory is shown: each assumes random patterns."]
    return [
        f"The {str(name).replace('_', ' ')} value {caveat}"
        for name, caveat in data["theory_caveat"].to_series().items()
        if caveat
    ]


def coding_rows(data: "xr.Dataset", *, rounded: bool) -> list[Row]:
    rows = []
    for level in data["coding_level"].values:
        for background in data["background"].values:
            cells = data.sel(coding_level=level, background=background)
            samples = cells["capacity"].to_series()
            row = {"coding_level": level, "background": background}
            row |= _estimate("capacity", cells["capacity"].mean().item(), samples.sem(), rounded)
            row["threshold"] = round(cells["threshold"].mean().item(), 3)
            rows.append(row | {"replica": None if background else cells["replica_capacity"].item()})
    return rows


def _estimate(name: str, value: float, error: Any, rounded: bool) -> dict[str, Any]:
    """A value and its standard error, for reading to the error's second digit."""
    if not (rounded and error > 0):
        return {name: value, "error": error}
    digits = 1 - math.floor(math.log10(error))
    return {name: round(value, digits), "error": round(error, digits)}
