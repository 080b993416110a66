"""A manifold from a batch of starts: choosing them, finding it, and describing it."""

import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.analysis.field import FlatField, flat_field, own_field
from jaxnet.analysis.manifolds.charts import Axis, grid_of, rounding_floor
from jaxnet.analysis.manifolds.curves import find_curve
from jaxnet.analysis.manifolds.manifold import Manifold, resting_coordinates
from jaxnet.analysis.manifolds.readouts import as_readout
from jaxnet.analysis.manifolds.relaxing import Found
from jaxnet.analysis.manifolds.surfaces import find_surface
from jaxnet.core.checks import as_floats
from jaxnet.core.errors import InputError
from jaxnet.core.limits import require_memory
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.coordinates import AbstractCoordinates
from jaxnet.numerics.polylines import radius_of

_RANDOM_STARTS = 64


def manifold_from_starts(
    net: Network,
    starts: PyTree | None,
    coordinates: Any,
    own: AbstractCoordinates | None,
    max_slowness: float,
) -> Manifold:
    field, rows = _as_starts(net, starts, own)
    if field.size == 1:
        raise InputError(
            "A network of one variable has no faster modes: its flow is `vector_field`."
        )
    if coordinates is None and own and field.coordinates():
        coordinates = own
    readout = None if coordinates is None else as_readout(field, coordinates)
    require_memory(
        30_000 * field.size, f"A manifold of {field.size:,} variables", "Use fewer.", host=True
    )
    if readout is not None and readout.axes == 2:
        return _described(find_surface(field, rows, readout, max_slowness))
    if (found := find_curve(field, rows, readout, max_slowness)).is_cut_short:
        warnings.warn("This is only part of a curve, which goes on beyond it.", stacklevel=3)
    return _described(found)


def _as_starts(
    net: Network, starts: PyTree | None, own: AbstractCoordinates | None
) -> tuple[FlatField, np.ndarray]:
    if starts is not None:
        field, starts = flat_field("starts", net, starts)
        return field, np.asarray(field.pack(starts))
    if own is not None:
        field = own_field(net, own.shape[1])
        return field, np.asarray(_own_starts(field, own))
    if (rest := as_network(net).initial_state()) is None:
        raise InputError(
            "This network has neither `positions` nor an `initial_state`, so `slow_manifold` needs "
            "`starts`: a dozen or more states, random or cued, of shape (count, N)."
        )
    field, rest = flat_field("initial_state", net, rest)
    # The size of its states is unknown, and a kick that is too weak or too strong may miss.
    sizes, row = np.geomspace(0.1, 10, _RANDOM_STARTS)[:, None], np.asarray(field.pack(rest))
    kicks = sizes * np.random.default_rng(0).normal(size=(_RANDOM_STARTS, field.size))
    return field, (row + kicks).astype(row.dtype)


@eqx.filter_jit
def _own_starts(field: FlatField, coordinates: AbstractCoordinates) -> Array:
    return field.with_activity(coordinates.starts())


def _described(found: Found) -> Manifold:
    chart, nodes = found.chart, jax.device_get(found.chart.nodes)
    numbers = np.asarray(chart.first, float), np.asarray(chart.spacing, float)
    coordinates = grid_of(
        list(map(Axis, *numbers, chart.shape, chart.closed, chart.periods))
    ).squeeze()
    holds = np.asarray(chart.holds)
    # Where theory fails, the left vectors can be far longer than anywhere else.
    trusted = nodes._replace(left=nodes.left * (holds | ~holds.any())[:, None])
    floor, closed = float(rounding_floor(trusted, found.rate)), all(chart.closed)
    zeros, doubled = [None, None], np.zeros((0, 2))
    if coordinates.ndim == 1:
        zeros = resting_coordinates(coordinates, nodes.flow[:, 0], closed, floor)
        zeros = [as_floats("zeros", _distinct(found, coordinates, each)) for each in zeros]
        changes = np.flatnonzero(np.diff(np.r_[False, found.doubled, False]))
        doubled = coordinates[changes.reshape(-1, 2) - [0, 1]]
    measures = {
        "coordinates": coordinates,
        "gap": found.gap,
        "speed": np.abs(nodes.flow).max(),
        "floor": floor,
        "slowness": found.slowness,
        "invariance": found.invariance,
        "doubled": doubled,
    }
    return Manifold(
        closed=closed,
        stable=zeros[0],
        unstable=zeros[1],
        periods=tuple(np.multiply(chart.periods, chart.closed).tolist()),
        is_cut_short=found.is_cut_short,
        _chart=chart,
        _is_slow=found.is_slow,
        **{name: as_floats(name, value) for name, value in measures.items()},
    )


def _distinct(found: Found, coordinates: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Without the second visit to a point, where the curve passes it twice."""
    nodes, states = (
        np.abs(zeros[:, None] - coordinates).argmin(axis=1),
        np.asarray(found.chart.nodes.states),
    )
    gaps = np.linalg.norm(states[nodes, None] - states[nodes], axis=-1)
    is_repeat = np.tril(gaps < 0.03 * radius_of(states), -1).any(axis=1)
    return zeros[~(is_repeat & found.doubled[nodes])]
