"""How a recall is laid out: block and batch sizes, and what is kept, given the free memory.

No choice made here changes a result.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxnet.core.hardware import on_cpu
from jaxnet.core.limits import free_bytes, require_memory

DEVICE_AXIS = "devices"


class Costs(NamedTuple):
    """What the engine must know of a memory, to lay a recall out."""

    shape: tuple[int, int]  # (P, N)
    row_bytes: int  # roughly the data that updating one neuron touches
    summary_size: int  # the numbers that each trial keeps
    block: int | None = None  # the neurons to a block, if any block costs as much as all of them
    is_symmetric: bool = False  # so that ordered updates lower an energy, and must settle
    is_coupled: bool = True  # or else each flip in a block works its fields out anew
    is_generated: bool = False  # whether the patterns are made when they are needed
    keeps_blocks: bool = True  # whether the blocks' data are worth arranging beforehand
    keeps_sums: bool = False  # whether parallel updates of one whole block can reuse their sums
    matrix: Literal["integer", "real"] | None = None  # its weights, if event-driven sweeps apply


class BlockSizes(NamedTuple):
    """The sizes at which a kind of device works best."""

    ordered_block: int  # neurons resolved together in sequential or random order, at most
    ordered_spins: int  # and how many that makes over the batch, if it allows
    block_bytes: int  # a block's data
    batch_bytes: int  # the working memory of the trials that run together
    byte_patterns: int  # random patterns up to this size are kept as bytes
    bit_patterns: int  # and up to this size as bits; larger ones are regenerated
    narrowest: int  # a batch is not shrunk below this
    small_sweep: int  # nor at all once a sweep takes fewer multiplications than this


CPU = BlockSizes(128, 2**14, 2**22, 2**28, 2**27, 2**30, 4, 2**21)
GPU = BlockSizes(4096, 2**21, 2**30, 2**32, 2**31, 2**32, 16, 2**30)


@dataclasses.dataclass(frozen=True)
class Plan:
    size: int
    update: str
    can_cycle: bool
    block: int
    stages: tuple[tuple[int, int], ...]  # as a batch shrinks: (trials held, trials swept at once)
    keep_blocks: bool  # or else fetch each block's data on every visit
    keep_bits: bool
    split: bool  # whether each device holds only some neurons' data
    on_gpu: bool

    @property
    def batch(self) -> int:
        return self.stages[0][0]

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
    costs: Costs, trials: int, update: str, *, noisy: bool, recording: bool, split: bool
) -> Plan:
    """The plan for one device's share of the trials."""
    on_gpu = not on_cpu()
    best, (count, size) = GPU if on_gpu else CPU, costs.shape
    ordered, row_bytes = update != "parallel", costs.row_bytes
    budget = memory_budget(size * (row_bytes + 64 * trials))
    room = min(budget // 4, best.byte_patterns) if costs.is_generated else budget // 4
    fits = size * (2 * row_bytes + 2 * best.ordered_block * ordered) <= room
    keep_blocks = fits and costs.keeps_blocks and update != "random" and not split
    bits_fit = size * count // 8 <= min(budget // 4, best.bit_patterns)

    most = max(64, min(best.block_bytes, budget // 8) // row_bytes)
    if costs.block:
        most = costs.block
    elif ordered:
        most = min(most, _ordered_block(costs, trials, keep_blocks, best))
    elif keep_blocks and costs.keeps_sums:
        most = size
    block = _even_share(size, most, 16)

    trial_bytes = 8 * size + 24 * block + 16 * costs.summary_size
    require_memory(
        trial_bytes + block * row_bytes,
        f"One trial of {size:,} neurons and {count:,} patterns",
        "Use a smaller network or a lower load.",
    )
    batch = _even_share(trials, max(1, min(best.batch_bytes, budget // 2) // trial_bytes), 1)
    # Where a sweep has little to set up, and little to copy, a CPU loses little on narrow ones.
    grouped = keep_blocks and not on_gpu and not recording
    stages = _stages(batch, size * row_bytes, grouped, best)
    can_cycle = update == "parallel" or (update == "sequential" and not costs.is_symmetric)
    return Plan(
        size=size,
        update=update,
        can_cycle=can_cycle and not noisy,
        block=block,
        stages=stages[: 1 if noisy else 4],
        keep_blocks=keep_blocks,
        keep_bits=costs.is_generated and bits_fit and not keep_blocks,
        split=split,
        on_gpu=on_gpu,
    )


def sets_at_once(size: int, count: int, trials: int) -> int:
    """How many sets of patterns to recall together, under `vmap`, so that the device is full.

    A CPU gains nothing from it, since all the sets then wait for the slowest.
    """
    if on_cpu():
        return 1
    block = min(size, GPU.ordered_block)
    set_bytes = size * (3 * count + 8 * block) + trials * (32 * size + 16 * count)
    return max(1, min(256, GPU.byte_patterns // set_bytes, memory_budget(2**40) // 2 // set_bytes))


def padded_count(count: int) -> int:
    """Tensor cores and vector units take patterns in multiples of 16."""
    return round_up(count, 16)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _ordered_block(costs: Costs, trials: int, kept: bool, best: BlockSizes) -> int:
    """Large blocks take fewer steps, but more work goes into their couplings and rounds."""
    largest = best.ordered_block
    if not costs.is_coupled:
        return max(32, largest // 16)
    block = min(largest, max(largest // 4, best.ordered_spins // trials))
    if not kept:  # the coupling is built anew each sweep
        block = min(block, max(64, largest // 4, trials))
    return max(1, min(block, 2**28 // costs.shape[0]))  # so that flips can't overflow a field


def _stages(
    batch: int, trial_work: int, grouped: bool, best: BlockSizes
) -> tuple[tuple[int, int], ...]:
    """Each width is compiled, so there are few. In groups, one width serves many batch sizes."""
    stages, width = [(batch, batch)], batch
    while width >= 4 * best.narrowest and width * trial_work >= best.small_sweep:
        narrower = max(width // 16, min(width // 4, 8)) if grouped else width // 4
        stages.append((width // 2 // narrower * narrower if grouped else narrower, narrower))
        width = narrower
    return tuple(stages)


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts, each of about `most` at most, that cover `total`."""
    parts = -(-total // most)
    share = -(-total // parts)
    return share if parts == 1 or share < multiple else round_up(share, multiple)


def memory_budget(wanted: int) -> int:
    """The free memory, rounded down to a power of two so that its jitter recompiles nothing."""
    return 2**28 if wanted < 2**22 else 2 ** (free_bytes().bit_length() - 1)
