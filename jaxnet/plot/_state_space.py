"""States in the plane or in space: fixed points, manifolds, trajectories, flows and branches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxnet.analysis.bifurcations.diagram import Bifurcations
from jaxnet.analysis.field import flat_field, velocities
from jaxnet.analysis.fixed_points import FixedPoints
from jaxnet.analysis.manifolds.manifold import Manifold
from jaxnet.analysis.slow_points import SlowPoints
from jaxnet.core.chunks import in_chunks
from jaxnet.core.errors import InputError
from jaxnet.networks.base import Network, as_network
from jaxnet.networks.driven import driven
from jaxnet.networks.probing import guessed_state
from jaxnet.plot._ei_memory import mean_field_diagram, mean_field_plane
from jaxnet.plot._style import MARKS, THEORY, colour, labelled_axes
from jaxnet.simulation.simulate import Run
from jaxnet.theory._ei_memory import EIMeanField

_GRID = 80  # points along each side of a phase plane
_MOST_TRIALS = 100  # more would only hide each other
_ORDINALS = "first", "second", "third"
_SYMBOLS = {"fold": "v", "hopf": "D", "branch": "s", "flip": "^"}


class _Shape(NamedTuple):
    rows: np.ndarray  # (lines, points, n)
    style: dict[str, Any]


class _View(NamedTuple):
    centre: np.ndarray
    basis: np.ndarray  # (dimensions, n), orthonormal
    labels: list[str]


def state_space(*items: Any, dimensions: int = 2, ax: Axes | None = None) -> Axes:
    """Fixed points, slow points, manifolds and runs in one figure.

    The axes are the model's own variables if it has no more than `dimensions`, 2 or 3, of them.
    Otherwise they are the principal components of all that is drawn.
    """
    if dimensions not in (2, 3):
        raise InputError(f"`dimensions` must be 2 or 3, not {dimensions!r}.")
    shapes, names = _shapes(items)
    return _draw(shapes, _view(shapes, names, dimensions), ax)


def fixed_points(points: FixedPoints, ax: Axes | None = None) -> Axes:
    """The points, marked by their stability, in the plane that spreads them most."""
    return state_space(points, ax=ax)


@functools.singledispatch
def phase_plane(
    net: Network, *items: Any, limits: Any = None, input: Any = None, ax: Axes | None = None
) -> Axes:
    """The flow of any network in a plane, under the `items` that `state_space` takes.

    A model of two variables is drawn in them, with its nullclines. A larger one is drawn in the
    plane of the items' two principal components, with the part of its flow that lies in that plane.
    `limits` is ((left, right), (bottom, top)); by default it surrounds the items.

    It also takes `(field, rates, overlaps)`: a `jn.theory.EIMeanField`, and any simulated paths.
    """
    if items:
        shapes, names = _shapes(items)
        example = _first_state(items[0])
    elif limits is None:
        raise InputError("`phase_plane` needs `limits`, or something to draw, such as a run.")
    else:
        example = as_network(net).initial_state()
        example = guessed_state(net, 1) if example is None else example
        example = example if len(_names(example)) > 1 else np.zeros(2)
        shapes, names = [], _names(example)
    field, _ = flat_field("states", driven(net, input), example)
    if field.size < 2 or (field.size > 2 and not items):
        raise InputError(
            f"This network has {field.size} variables, and a plane has two. For a larger one, pass "
            "runs, fixed points or a manifold, whose principal components then choose the plane."
        )
    view = _view(shapes, names, 2)
    if limits is None:
        places = np.concatenate([_projected(shape, view).reshape(-1, 2) for shape in shapes])
        low, high = np.nanmin(places, axis=0), np.nanmax(places, axis=0)
        margin = 0.15 * np.where(high > low, high - low, np.abs(high) + 1)
        limits = np.transpose([low - margin, high + margin])
    if np.shape(limits) != (2, 2) or not np.all(np.diff(limits) > 0):
        raise InputError(f"`limits` must be ((left, right), (bottom, top)), not {limits}.")
    x, y = (np.linspace(low, high, _GRID) for low, high in np.asarray(limits, float))
    rows = view.centre + np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2) @ view.basis
    flow = in_chunks(velocities, field, rows.astype(jnp.result_type(float))) @ view.basis.T
    across, up = np.ma.masked_invalid(flow.T.reshape(2, _GRID, _GRID))

    ax = labelled_axes(ax, *view.labels)
    ax.streamplot(x, y, across, up, color="0.75", linewidth=0.6, arrowsize=0.7, zorder=0)
    for index, change in enumerate((across, up) if field.size == 2 else ()):
        ax.contour(x, y, change, [0], colors=colour(4 + index), linewidths=1.2)
        ax.add_line(Line2D([], [], color=colour(4 + index), label=f"{names[index]} nullcline"))
    ax = _draw(shapes, view, ax)
    ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
    return ax


@functools.singledispatch
def bifurcation(
    found: Bifurcations, observe: Callable[[Any], Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Branches against the parameter: solid where they are stable, and dashed where not.

    `observe` maps one state to the number that is drawn. By default that is the first variable, or
    the largest of them all if there are more than three.

    It also takes `(field, strongest)`: a `jn.theory.EIMeanField`, drawn up to that strength.
    """
    names = _names(_first(found.branches[0].states, 1))
    label = "observed" if observe else names[0] if len(names) <= 3 else "largest variable"

    def heights(states: Any) -> np.ndarray:
        if observe is not None:
            return np.asarray(jax.vmap(observe)(states)).ravel()
        return _rows(states, 1)[:, 0] if len(names) <= 3 else _rows(states, 1).max(axis=1)

    ax = labelled_axes(ax, "parameter", label)
    styles = {True: ("stable", "-", colour(0)), False: ("unstable", "--", colour(1))}
    for branch in found.branches:
        is_stable, y = branch.unstable_modes == 0, heights(branch.states)
        # A segment is stable if both its ends are, and a bifurcation counts as either.
        segments = is_stable[1:] & is_stable[:-1]
        for stable, (name, dashes, tint) in styles.items():
            drawn = np.r_[segments == stable, False] | np.r_[False, segments == stable]
            if drawn.any():
                ax.plot(
                    branch.parameter, np.where(drawn, y, np.nan), dashes, color=tint, label=name
                )
    for point in found.points:
        height = heights(jax.tree.map(lambda part: part[None], point.state))
        ax.plot(point.parameter, height, _SYMBOLS[point.kind], color=THEORY, ms=5, label=point.kind)
    return _with_legend(ax)


phase_plane.register(EIMeanField, mean_field_plane)
bifurcation.register(EIMeanField, mean_field_diagram)


def _shapes(items: tuple[Any, ...]) -> tuple[list[_Shape], list[str]]:
    shapes = [shape for item in items for shape in _shapes_of(item) if shape.rows.size]
    if not shapes:
        raise InputError("There are no fixed points, manifolds or runs to draw.")
    if len(sizes := {shape.rows.shape[-1] for shape in shapes}) > 1:
        raise InputError(
            f"These have {sorted(sizes)} variables. A run must keep whole states: no `observe`."
        )
    return shapes, _names(_first_state(items[0]))


def _shapes_of(item: Any) -> list[_Shape]:
    def dots(rows: np.ndarray, label: str, **style: Any) -> _Shape:
        return _Shape(rows[None], {"linestyle": "", "zorder": 3, "label": label, **style})

    if isinstance(item, FixedPoints):
        rows = _rows(item.states, 1)
        return [dots(rows[item.stability == name], name, **mark) for name, mark in MARKS.items()]
    if isinstance(item, SlowPoints):
        return [dots(_rows(item.states, 1), "slow", marker="x", color=colour(3))]
    if isinstance(item, Run):
        rows = _rows(item.states, item.status.ndim + 1).reshape(
            item.status.size, len(item.times), -1
        )
        return [_Shape(rows[:_MOST_TRIALS], {"color": "0.55", "linewidth": 0.7, "label": "trials"})]
    if not isinstance(item, Manifold):
        raise InputError(
            f"Only fixed or slow points, manifolds and runs are drawn, not a {type(item).__name__}."
        )
    rows, style = _rows(item.states, 1), {"color": THEORY, "label": "manifold"}
    if item.axes == 2:
        grid = rows.reshape(round(len(rows) ** 0.5), -1, rows.shape[-1])
        lines = zip((grid.swapaxes(0, 1), grid), item.periods, strict=True)
        return [_Shape(_joined(each, period), style | {"linewidth": 0.4}) for each, period in lines]
    ends = {"stable": item.stable, "unstable": item.unstable}
    points = [
        dots(_rows(item.at(c), 1), name, **MARKS[name])
        for name, c in ends.items()
        if c is not None and np.size(c)
    ]
    return [_Shape(_joined(rows[None], item.closed), style), *points]


def _joined(lines: np.ndarray, closed: Any) -> np.ndarray:
    return np.concatenate([lines, lines[:, : int(bool(closed))]], axis=1)


def _view(shapes: list[_Shape], names: list[str], dimensions: int) -> _View:
    if len(names) <= dimensions:
        labels = names + [""] * (dimensions - len(names))
        return _View(np.zeros(len(names)), np.eye(dimensions, len(names)), labels)
    rows = np.concatenate([shape.rows.reshape(-1, len(names)) for shape in shapes])
    rows = rows[np.isfinite(rows).all(axis=1)][:: 1 + len(rows) // 2000]
    centred = np.pad(rows - rows.mean(axis=0), ((0, dimensions), (0, 0)))
    basis = np.linalg.svd(centred, full_matrices=False)[2][:dimensions]
    return _View(
        rows.mean(axis=0), basis, [f"{nth} principal component" for nth in _ORDINALS[:dimensions]]
    )


def _projected(shape: _Shape, view: _View) -> np.ndarray:
    return (shape.rows - view.centre) @ view.basis.T


def _draw(shapes: list[_Shape], view: _View, ax: Any) -> Axes:
    if len(view.basis) == 2:
        ax = labelled_axes(ax, *view.labels)
    else:
        ax = ax or plt.figure(figsize=(6, 5)).add_subplot(projection="3d")
        ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), view.labels, strict=True)))
    for shape in shapes:
        for line in _projected(shape, view):
            ax.plot(*line.T, **shape.style)
    return _with_legend(ax)


def _with_legend(ax: Axes) -> Axes:
    handles, labels = ax.get_legend_handles_labels()
    if distinct := dict(zip(labels, handles, strict=True)):
        ax.legend(distinct.values(), distinct.keys(), fontsize="small")
    return ax


def _rows(states: Any, batch_axes: int) -> np.ndarray:
    parts = [np.asarray(part, float) for part in jax.tree.leaves(states)]
    shapes = (
        (np.prod(p.shape[:batch_axes]), np.prod(p.shape[batch_axes:], dtype=int)) for p in parts
    )
    return np.hstack(list(map(np.reshape, parts, shapes)))


def _first(states: Any, batch_axes: int) -> Any:
    return jax.tree.map(lambda part: np.zeros(np.shape(part)[batch_axes:]), states)


def _first_state(item: Any) -> Any:
    return _first(item.states, item.status.ndim + 1 if isinstance(item, Run) else 1)


def _names(state: Any) -> list[str]:
    """One for each variable, with any dollar signs in a user's names kept as text."""
    names = []
    for path, part in jax.tree.leaves_with_path(state):
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace("$", r"\$")
        numbered = (f"{name or 'state'}[{index}]" for index in range(np.size(part)))
        names += [name] if name and np.size(part) == 1 else numbered
    return names
