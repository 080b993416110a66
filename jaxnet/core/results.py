"""The base of named results."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxnet.core.checks import is_concrete


class Result(eqx.Module):
    """A pytree that prints as one short line per public field."""

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        lines = [f"  {name}: {_summary(getattr(self, name))}" for name in names]
        return "\n".join([type(self).__name__, *lines])


def _summary(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, eqx.Module):
        return type(value).__name__
    if not isinstance(value, jax.Array | np.ndarray):
        return eqx.tree_pformat(value, width=10**6)[:80]
    if value.size <= 4 and is_concrete(value):
        return np.array2string(np.asarray(value), precision=6).replace("\n", "")
    return f"{value.dtype} array of shape {value.shape}"
