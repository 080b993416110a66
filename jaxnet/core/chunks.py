"""Running a compiled function over any number of rows, in bounded memory and few compilations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxnet.core.hardware import on_cpu
from jaxnet.core.limits import require_memory


def in_chunks(
    function: Callable[..., Any], model: Any, *rows: Any, like: Any = None, **options: Any
) -> Any:
    """`function(model, *rows, **options)`, a chunk of rows at a time, joined into NumPy arrays.

    `like` is an earlier, longer batch of rows, whose compiled function is then used again.
    """
    count, size = np.shape(rows[0])
    # A CPU is fastest when a chunk's Krylov basis stays in its cache.
    budget = 2**16 if on_cpu() else 2**22
    wanted = 1 << (len(rows[0] if like is None else like) - 1).bit_length()
    chunk = min(wanted, max(budget // size, 16 if size < 2**14 else 1))
    require_memory(
        100 * chunk * size * rows[0].dtype.itemsize,
        f"Analysing states of {size:,} variables",
        "Use a smaller network.",
    )
    parts = []
    for start in range(0, count, chunk):
        taken = np.minimum(np.arange(start, start + chunk), count - 1)
        parts.append(function(model, *(np.asarray(part)[taken] for part in rows), **options))
    return jax.tree.map(lambda *chunks: np.concatenate(chunks)[:count], *parts)
