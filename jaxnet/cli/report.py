"""The report of `jaxnet validate`: one HTML file that needs no other."""

import base64
import io
from collections.abc import Sequence
from html import escape

import xarray as xr
from matplotlib.figure import Figure

from jaxnet.cli.common import Row
from jaxnet.plot._validation import validation
from jaxnet.validation.cases import FALSE_ALARM

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: left; border-bottom: 1px solid #ddd }
section { display: flex; flex-wrap: wrap; gap: 1.5rem; padding: 1rem 0; border-top: 1px solid #ddd }
section > div { flex: 1 1 24rem }
img { max-width: 100% }
pre { white-space: pre-wrap; background: #f4f4f4; padding: .6rem }
.pass { color: #0072b2 }
.MISS { color: #d55e00; font-weight: bold }
"""
_NUMBERS = {"predicted": ".6g", "measured": ".6g", "error": ".2g", "tolerance": ".2g"}


def report(data: xr.Dataset, rows: Sequence[Row]) -> str:
    """The table of `rows`, then each case's figure and equation."""
    about = "jaxnet {jaxnet_version} with jax {jax_version}, on {device}, seed {seed}."
    headings = "".join(f"<th>{name}" for name in ("family", "quantity", *_NUMBERS, "verdict"))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>jaxnet: theory against simulation</title>
<style>{_STYLE}</style>
<h1>{int(data["passed"].sum())} of {len(rows)} cases agree with theory</h1>
<p>{escape(about.format_map(data.attrs))} Each row shows the point that is nearest to missing.
Errors are standard errors. A tolerance is the gap that sampling alone exceeds with probability
{FALSE_ALARM:g}, plus what the theory is known to leave out.
<table><tr>{headings}
{"".join(map(_table_row, rows))}</table>
<h2>The cases</h2>
{"".join(_section(data, row) for row in rows)}</html>
"""


def _table_row(row: Row) -> str:
    link = f'<a href="#{escape(row["case"])}">{escape(row["quantity"])}</a>'
    numbers = "".join(f"<td>{row[name]:{digits}}" for name, digits in _NUMBERS.items())
    return f"<tr><td>{escape(row['family'])}<td>{link}{numbers}<td>{_verdict(row)}\n"


def _section(data: xr.Dataset, row: Row) -> str:
    case = data.sel(case=row["case"])
    name, quantity, equation, allows_for, failure = (
        escape(case[part].item())
        for part in ("case", "quantity", "equation", "allows_for", "failure")
    )
    return f"""<section id="{name}">
<img alt="{quantity}" src="data:image/svg+xml;base64,{_figure(data, row["case"])}">
<div><h3>{quantity}: {_verdict(row)}</h3>
<pre>{equation}</pre>
<p>The tolerance allows for {allows_for}.
<p class="MISS">{failure}
<p><code>jaxnet validate {name}</code></div>
</section>
"""


def _verdict(row: Row) -> str:
    return f'<span class="{row["verdict"]}">{row["verdict"]}</span>'


def _figure(data: xr.Dataset, case: str) -> str:
    figure, image = Figure(figsize=(4.6, 3)), io.BytesIO()
    validation(data, case, figure.add_axes((0.16, 0.17, 0.8, 0.7)))
    figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()
