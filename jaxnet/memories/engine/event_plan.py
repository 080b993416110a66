"""When event-driven sweeps are worth the matrix that they must first store.

That depends on how many sweeps the trials will take, which is seldom known beforehand. If it is
not, block sweeps run until they have cost as much as the matrix would, and then hand over what is
left. So a wrong guess at the number of sweeps costs a small factor, whatever the size.
"""

from typing import NamedTuple

from jaxnet.core.hardware import cores, on_cpu
from jaxnet.core.tracing import is_transformed
from jaxnet.memories.plan import Costs, Plan, memory_budget

INT16_MOST = 2**15 - 1
_FEW_SWEEPS = 4  # what a cue takes well inside its basin
_CROWDED = 0.125  # the Hebb load from which even a stored pattern takes dozens of sweeps
_CALLS_NS = 2e5  # block sweeps are one compiled call, and event-driven ones are three
_LEAST_BATCH_NS = 5e5  # handing a batch to a thread costs a fifth of this


class EventPlan(NamedTuple):
    plan: Plan
    block_sweeps: int  # to run first


class _Times(NamedTuple):
    """In nanoseconds on two cores, as measured. Only their ratios matter."""

    storing: float
    block_sweep: float
    flips: float  # of a typical cue, in which one spin in eight is wrong


def plan_events(costs: Costs, trials: int, update: str, limit: int) -> EventPlan | None:
    """None if event-driven sweeps don't apply, don't fit, or can't pay within `limit` sweeps."""
    if update == "parallel" or not _fits(costs, trials):
        return None
    times = _times(costs, trials)
    if min(_expected_sweeps(costs), limit) * times.block_sweep > times.storing + times.flips:
        return EventPlan(event_layout(costs, trials, update), 0)
    # Handing over compiles a second program, which a few more sweeps or tiny ones can't repay.
    block_sweeps = max(_FEW_SWEEPS + 2, round(times.storing / times.block_sweep))
    if limit < 2 * block_sweeps or times.block_sweep < _CALLS_NS / 4 or is_transformed():
        return None
    return EventPlan(event_layout(costs, trials, update), block_sweeps)


def event_layout(costs: Costs, trials: int, update: str) -> Plan:
    """All neurons in one block, and the trials in batches for the cores to take in turn."""
    # Several batches to a core even out the slow trials, but each draws its own random orders.
    most = 1 if is_transformed() or cores() == 1 else cores() * (1 if update == "random" else 4)
    batches = min(most, max(1, round(2 * _times(costs, trials).flips / _LEAST_BATCH_NS)))
    if batches > cores():
        batches -= batches % cores()
    batch = -(-trials // batches)
    return Plan(
        size=costs.shape[1],
        update=update,
        can_cycle=update == "sequential" and not costs.is_symmetric,
        block=costs.shape[1],
        stages=((batch, batch),),
        keep_blocks=False,
        keep_bits=False,
        split=False,
        on_gpu=False,
    )


def event_bytes(size: int, count: int, trials: int, *, dense: bool = False) -> int:
    """The int16 matrix, and what is held while it and the first fields are made."""
    return size * ((8 if dense else 2) * size + 4 * count + 24 * trials)


def _fits(costs: Costs, trials: int) -> bool:
    """Whether the weights fit 16 bits, the fields 32, and the matrix half of the free memory."""
    (count, size), dense = costs.shape, costs.matrix == "real"
    if not on_cpu() or costs.matrix is None:
        return False
    largest_weight = INT16_MOST if dense else count
    needed = event_bytes(size, count, trials, dense=dense)
    exact = largest_weight <= INT16_MOST and size * largest_weight < 2**31
    return exact and (needed < 2**26 or needed <= memory_budget(needed) // 2)


def _times(costs: Costs, trials: int) -> _Times:
    count, size = costs.shape
    # However few the trials, a block sweep reads all the weights; but `vmap` may add more trials.
    read_once = not is_transformed()
    if costs.matrix == "integer":
        storing = size**2 * (0.4 + count / 1500)
        block_sweep = (trials + 8 * read_once) * size * (1.5 + count / 70)
    else:
        storing, block_sweep = 4 * size**2, (trials + 20 * read_once) * size * (3 + size / 80)
    return _Times(storing + _CALLS_NS, block_sweep, 0.09 * size * trials * size / 8)


def _expected_sweeps(costs: Costs) -> float:
    # By the patterns given and not the `count` stored, so that every count runs the same program.
    crowded = costs.matrix == "integer" and costs.shape[0] > _CROWDED * costs.shape[1]
    return max(_FEW_SWEEPS, crowded * costs.shape[1] ** 0.5 / 2)
