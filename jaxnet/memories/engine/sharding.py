"""Which devices a recall uses, and which of the memory's arrays they share out by neurons."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnet.core.checks import is_concrete
from jaxnet.core.devices import unclaimed_devices
from jaxnet.core.limits import require_memory
from jaxnet.memories.base import Memory, fits_one_device
from jaxnet.memories.engine.plan import DEVICE_AXIS
from jaxnet.weights.matrices import Dense


def choose_devices(memory: Memory, trials: int, arguments: Any) -> tuple[Mesh | None, bool]:
    """The devices to use, or None to stay on one; and whether to split the memory among them."""
    devices, table = unclaimed_devices((memory, arguments)), _neuron_table(memory)[0](memory)
    if not is_concrete(table):
        return None, False
    patterns = table if getattr(memory, "matrix", None) is None else None
    too_large = isinstance(patterns, np.ndarray | jax.Array) and not fits_one_device(patterns)
    split = too_large or (isinstance(table, jax.Array) and not table.is_fully_replicated)
    if too_large:
        require_memory(
            3 * math.prod(memory.shape) / max(len(devices), 1),
            f"Recalling from {memory.shape[0]:,} stored patterns of {memory.size:,} neurons",
            "`RandomPatterns` take no room, and more devices would share the neurons.",
        )
    if len(devices) < 2 or (trials < len(devices) and not split):
        return None, False
    return Mesh(devices, (DEVICE_AXIS,)), split


def partition(memory: Memory, split: bool) -> Any:
    """For each array of the memory, the axis that is shared out, if any."""
    specs = jax.tree.map(lambda _: PartitionSpec(), memory)
    where, axis = _neuron_table(memory)
    return eqx.tree_at(where, specs, PartitionSpec(*[None] * axis, DEVICE_AXIS)) if split else specs


def place(memory: Memory, mesh: Mesh, split: bool) -> Memory:
    """The memory on every device, or with a share of its neurons on each."""
    where, axis = _neuron_table(memory)
    if split and (missing := -memory.size % mesh.size):
        pad = np.pad if isinstance(where(memory), np.ndarray) else jnp.pad
        widths = [(0, missing * (axis == index)) for index in range(2)]
        memory = eqx.tree_at(where, memory, pad(where(memory), widths))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), partition(memory, split))
    return jax.device_put(memory, shardings)


def _neuron_table(memory: Memory) -> tuple[Callable[[Any], Any], int]:
    """Where the memory's one large array is, and which of its axes runs over neurons."""
    matrix = getattr(memory, "matrix", None)
    if isinstance(matrix, Dense):
        return lambda memory: memory.matrix.matrix, 0
    return lambda memory: getattr(memory, "patterns", None) if matrix is None else None, 1
