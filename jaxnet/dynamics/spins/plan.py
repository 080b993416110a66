"""How a recall is laid out: block and batch sizes, and what is kept, given the free memory.

No choice made here changes a result.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.limits import free_bytes, require_memory
from jaxnet.networks.hopfield import Hopfield
from jaxnet.networks.memory import Memory
from jaxnet.networks.patterns import RandomPatterns
from jaxnet.networks.polynomial import PolynomialMemory
from jaxnet.networks.sparse_coding import SparseMemory
from jaxnet.weights.matrices import Dense, Sparse

DEVICE_AXIS = "devices"


class Appetite(NamedTuple):
    """The sizes at which a kind of device works best."""

    ordered_block: int  # neurons resolved together in sequential or random order
    block_bytes: int  # a block's data
    batch_bytes: int  # the working memory of the trials that run together
    byte_patterns: int  # random patterns up to this size are kept as bytes
    bit_patterns: int  # and up to this size as bits; larger ones are regenerated
    narrowest: int  # a batch is not shrunk below this
    small_sweep: int  # nor at all once a sweep takes fewer multiplications than this


CPU = Appetite(128, 2**22, 2**28, 2**27, 2**30, 4, 2**21)
GPU = Appetite(4096, 2**30, 2**32, 2**31, 2**32, 16, 2**30)


@dataclasses.dataclass(frozen=True)
class Plan:
    size: int
    update: str
    can_cycle: bool
    block: int
    widths: tuple[int, ...]  # the trials in a batch, and the sizes through which it shrinks
    keep_blocks: bool  # or else fetch each block's data on every visit
    keep_bits: bool
    by_rows: bool  # whether a weight matrix is read row by row, or through its own product
    split: bool  # whether each device holds only some neurons' data
    on_gpu: bool

    @property
    def padded_size(self) -> int:
        return round_up(self.size, self.block)

    def in_blocks(self, array: Array) -> Array:
        """(..., padded size) -> (blocks, ..., block)."""
        return jnp.moveaxis(array.reshape(*array.shape[:-1], -1, self.block), -2, 0)

    def neurons(self) -> Array:
        """The neurons of each block, in sequential order."""
        return self.in_blocks(jnp.arange(self.padded_size))


def make_plan(
    memory: Memory, trials: int, update: str, *, noisy: bool, split: bool, on_gpu: bool
) -> Plan:
    """The plan for one device's share of the trials."""
    appetite, (count, size) = GPU if on_gpu else CPU, memory.shape
    ordered, matrix = update != "parallel", getattr(memory, "matrix", None)
    by_rows = _reads_rows(memory, ordered, split)
    row_bytes = _row_bytes(memory, trials, ordered)
    budget = _budget(size * (row_bytes + 64 * trials))

    block = min(appetite.block_bytes, budget // 8) // row_bytes
    if matrix is not None and not by_rows:
        block = 512 if ordered else size
    elif isinstance(memory, PolynomialMemory) and ordered:
        block = 1
    else:
        # The last bound keeps a block's flips from overflowing a field.
        block = min(max(block, 64), appetite.ordered_block if ordered else size, 2**28 // count)
    block = _even_share(size, max(block, 1), 16)

    trial_bytes = 8 * size + 24 * block + 16 * (count if matrix is None else size)
    require_memory(
        trial_bytes + block * row_bytes,
        f"One trial of {size:,} neurons and {count:,} patterns",
        "Use a smaller network or a lower load.",
    )
    batch = _even_share(trials, max(1, min(appetite.batch_bytes, budget // 2) // trial_bytes), 1)
    widths = [batch]
    while not noisy and widths[-1] // 4 >= appetite.narrowest and len(widths) < 4:
        if widths[-1] * size * row_bytes < appetite.small_sweep:
            break
        widths.append(widths[-1] // 4)

    room = budget // 4
    generated = isinstance(getattr(memory, "patterns", None), RandomPatterns)
    kept_bytes = size * ((1 + on_gpu) * row_bytes + 4 * block * ordered)
    keep_blocks = (
        update != "random"
        and not split
        and not (by_rows and isinstance(matrix, Dense))
        and kept_bytes <= (min(room, appetite.byte_patterns) if generated else room)
    )
    bits_fit = size * count // 8 <= min(room, appetite.bit_patterns)
    # Ordered updates of symmetric weights lower the energy, and so can't cycle.
    can_cycle = not noisy and (update == "parallel" or (update == "sequential" and bool(matrix)))
    keep_bits = generated and bits_fit and not keep_blocks
    return Plan(
        size,
        update,
        can_cycle,
        block,
        tuple(widths),
        keep_blocks,
        keep_bits,
        by_rows,
        split,
        on_gpu,
    )


def sets_at_once(size: int, count: int, trials: int) -> int:
    """How many sets of patterns to recall together, under `vmap`, so that the device is full.

    A CPU gains nothing from it, since all the sets then wait for the slowest.
    """
    if jax.default_backend() == "cpu":
        return 1
    block = min(size, GPU.ordered_block)
    set_bytes = size * (3 * count + 8 * block) + trials * (32 * size + 16 * count)
    return max(1, min(256, GPU.byte_patterns // set_bytes, _budget(2**40) // 2 // set_bytes))


def padded_count(count: int) -> int:
    """Tensor cores and vector units take patterns in multiples of 16."""
    return round_up(count, 16)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts, each of about `most` at most, that cover `total`."""
    parts = -(-total // most)
    share = -(-total // parts)
    return share if parts == 1 or share < multiple else round_up(share, multiple)


def _budget(wanted: int) -> int:
    """The free memory, rounded down to a power of two so that its jitter recompiles nothing."""
    return 2**28 if wanted < 2**22 else 2 ** (free_bytes().bit_length() - 1)


def _reads_rows(memory: Memory, ordered: bool, split: bool) -> bool:
    if not isinstance(memory, Hopfield):
        return False
    if isinstance(memory.matrix, Sparse) and memory.most_inputs:
        return ordered or memory.size * memory.most_inputs <= 4 * memory.matrix.values.size
    return isinstance(memory.matrix, Dense) and (ordered or split)


def _row_bytes(memory: Memory, trials: int, ordered: bool) -> int:
    """Roughly the data that updating one neuron touches."""
    gathered = 8 + 4 * min(trials, 64)
    if isinstance(memory, SparseMemory):
        return gathered * memory.members.shape[-1] + ordered * memory.shape[0]
    if isinstance(memory, Hopfield) and memory.matrix is not None:
        return gathered * memory.most_inputs if memory.most_inputs else 4 * memory.size
    return padded_count(memory.shape[0]) * (5 if isinstance(memory, PolynomialMemory) else 1)
