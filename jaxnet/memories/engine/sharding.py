"""Which devices a recall uses, and which of the memory's arrays they share out by neurons."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnet.core.checks import is_concrete
from jaxnet.core.devices import unclaimed_devices
from jaxnet.core.limits import require_memory
from jaxnet.memories.base import AbstractMemory
from jaxnet.memories.patterns import fits_one_device
from jaxnet.memories.plan import DEVICE_AXIS


def choose_devices(memory: AbstractMemory, trials: int, arguments: Any) -> tuple[Mesh | None, bool]:
    """The devices to use, or None to stay on one; and whether to split the memory among them."""
    devices, (table, axis) = unclaimed_devices((memory, arguments)), memory.neuron_table()
    if not is_concrete(table):
        return None, False
    # A table by patterns is copied as it is arranged. One by neurons is used as it lies.
    too_large = axis == 1 and eqx.is_array(table) and not fits_one_device(table)
    split = too_large or (isinstance(table, jax.Array) and not table.is_fully_replicated)
    if too_large:
        require_memory(
            3 * table.size / max(len(devices), 1),
            f"Recalling from {len(table):,} stored patterns of {memory.size:,} neurons",
            "`RandomPatterns` take no room, and more devices would share the neurons.",
        )
    if len(devices) < 2 or (trials < len(devices) and not split):
        return None, False
    return Mesh(devices, (DEVICE_AXIS,)), split


def partition(memory: AbstractMemory, split: bool) -> Any:
    """For each array of the memory, the axis that is shared out, if any."""
    specs = jax.tree.map(lambda _: PartitionSpec(), memory)
    shared = PartitionSpec(*[None] * memory.neuron_table()[1], DEVICE_AXIS)
    return _with_table(specs, shared) if split else specs


def place(memory: AbstractMemory, mesh: Mesh, split: bool) -> AbstractMemory:
    """The memory on every device, or with a share of its neurons on each."""
    table, axis = memory.neuron_table()
    if split and (missing := -memory.size % mesh.size):
        pad = np.pad if isinstance(table, np.ndarray) else jnp.pad
        widths = [(0, missing * (axis == index)) for index in range(2)]
        memory = _with_table(memory, pad(table, widths))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), partition(memory, split))
    return jax.device_put(memory, shardings)


def _with_table(memory: AbstractMemory, table: Any) -> AbstractMemory:
    return eqx.tree_at(lambda memory: memory.neuron_table()[0], memory, table)
