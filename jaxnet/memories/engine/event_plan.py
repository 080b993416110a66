"""When event-driven sweeps are worth the matrix that they must first store.

That depends on how many sweeps the trials will take, which is seldom known beforehand. If it is
not, block sweeps run until they have cost as much as the matrix would, and then hand over what is
left. So a wrong guess at the number of sweeps costs a small factor, whatever the size.
"""

from typing import NamedTuple

from jaxnet.core.hardware import cores, on_cpu
from jaxnet.core.tracing import is_transformed
from jaxnet.memories.engine.plan import Plan, memory_budget
from jaxnet.memories.hopfield import Hopfield
from jaxnet.weights.matrices import Dense

INT16_MOST = 2**15 - 1
_FEW_SWEEPS = 4  # what a cue takes well inside its basin
_CROWDED = 0.125  # the Hebb load from which even a stored pattern takes dozens of sweeps
_CALLS_NS = 2e5  # block sweeps are one compiled call, and event-driven ones are three
_LEAST_BATCH_NS = 5e5  # handing a batch to a thread costs a fifth of this


class EventPlan(NamedTuple):
    plan: Plan
    block_sweeps: int  # to run first


class _Costs(NamedTuple):
    """In nanoseconds on two cores, as measured. Only their ratios matter."""

    storing: float
    block_sweep: float
    flips: float  # of a typical cue, in which one spin in eight is wrong


def plan_events(memory: Hopfield, trials: int, update: str, limit: int) -> EventPlan | None:
    """None if event-driven sweeps don't apply, don't fit, or can't pay within `limit` sweeps."""
    if update == "parallel" or not _fits(memory, trials):
        return None
    costs = _costs(memory, trials)
    if min(_expected_sweeps(memory), limit) * costs.block_sweep > costs.storing + costs.flips:
        return EventPlan(event_layout(memory, trials, update), 0)
    # Handing over compiles a second program, which a few more sweeps or tiny ones can't repay.
    block_sweeps = max(_FEW_SWEEPS + 2, round(costs.storing / costs.block_sweep))
    if limit < 2 * block_sweeps or costs.block_sweep < _CALLS_NS / 4 or is_transformed():
        return None
    return EventPlan(event_layout(memory, trials, update), block_sweeps)


def event_layout(memory: Hopfield, trials: int, update: str) -> Plan:
    """All neurons in one block, and the trials in batches for the cores to take in turn."""
    # Several batches to a core even out the slow trials, but each draws its own random orders.
    most = 1 if is_transformed() or cores() == 1 else cores() * (1 if update == "random" else 4)
    batches = min(most, max(1, round(2 * _costs(memory, trials).flips / _LEAST_BATCH_NS)))
    if batches > cores():
        batches -= batches % cores()
    batch = -(-trials // batches)
    return Plan(
        size=memory.size,
        update=update,
        can_cycle=update == "sequential" and memory.matrix is not None,
        block=memory.size,
        stages=((batch, batch),),
        keep_blocks=False,
        keep_bits=False,
        by_rows=False,
        split=False,
        on_gpu=False,
    )


def event_bytes(size: int, count: int, trials: int, *, dense: bool = False) -> int:
    """The int16 matrix, and what is held while it and the first fields are made."""
    return size * ((8 if dense else 2) * size + 4 * count + 24 * trials)


def _fits(memory: Hopfield, trials: int) -> bool:
    """Whether the weights fit 16 bits, the fields 32, and the matrix half of the free memory."""
    (count, size), dense = memory.shape, isinstance(memory.matrix, Dense)
    if not on_cpu() or not (dense or memory.matrix is None):
        return False
    largest_weight = INT16_MOST if dense else count
    needed = event_bytes(size, count, trials, dense=dense)
    exact = largest_weight <= INT16_MOST and size * largest_weight < 2**31
    return exact and (needed < 2**26 or needed <= memory_budget(needed) // 2)


def _costs(memory: Hopfield, trials: int) -> _Costs:
    count, size = memory.shape
    # However few the trials, a block sweep reads all the weights; but `vmap` may add more trials.
    read_once = not is_transformed()
    if memory.matrix is None:
        storing = size**2 * (0.4 + count / 1500)
        block_sweep = (trials + 8 * read_once) * size * (1.5 + count / 70)
    else:
        storing, block_sweep = 4 * size**2, (trials + 20 * read_once) * size * (3 + size / 80)
    return _Costs(storing + _CALLS_NS, block_sweep, 0.09 * size * trials * size / 8)


def _expected_sweeps(memory: Hopfield) -> float:
    # By the patterns given and not the `count` stored, so that every count runs the same program.
    crowded = memory.matrix is None and memory.shape[0] > _CROWDED * memory.size
    return max(_FEW_SWEEPS, crowded * memory.size**0.5 / 2)
