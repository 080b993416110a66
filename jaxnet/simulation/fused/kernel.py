"""The Mosaic GPU kernel: one warpgroup takes one trial through many steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, PyTree

from jaxnet.core.hardware import compute_capability
from jaxnet.core.tracing import Traced
from jaxnet.simulation.fused.program import Operation, TrialProgram, Unsupported
from jaxnet.simulation.fused.tiles import THREADS, Strided, Tiled
from jaxnet.simulation.schedule import Clock

_MOST_NEURONS = 4096
_REGISTERS = 255 - 24  # of a thread, less those for addresses, sums and the loop


def fused_steps(step: Traced, states: PyTree, clock: Clock, count: Array) -> Array:
    """Take `count` steps from `clock` on, all within one stretch, or raise `Unsupported`."""
    if jax.__version_info__ < (0, 11) or compute_capability() < 9:
        raise Unsupported("jax before 0.11, or a GPU before Hopper")
    if not isinstance(states, jax.Array) or states.dtype != jnp.float32 or states.ndim != 2:
        raise Unsupported("a state other than one float32 array")
    trials, size = states.shape
    if size > _MOST_NEURONS:
        raise Unsupported(f"over {_MOST_NEURONS} neurons")
    program = TrialProgram(step, (trials, size), clock)
    if program.harmonics and compute_capability() >= 10:
        raise Unsupported("tensor cores other than Hopper's")
    tile = Tiled(size, program.harmonics) if program.harmonics else Strided(size)
    # What doesn't fit the registers would spill to memory at every step. Constants can instead be
    # read from the cache, which all trials share.
    room = _REGISTERS // (size // THREADS) - program.live_arrays() - tile.working_arrays
    if room < 0:
        raise Unsupported("more stages and neurons than the registers hold")
    held = room >= tile.table_arrays + sum(part.shape[1] > 1 for part in program.operands)

    operands = [
        part.astype(jnp.float32).reshape(len(part), *(tile.shape if part.shape[1] > 1 else ()))
        for part in program.operands
    ]
    arguments = (
        states.reshape(trials, *tile.shape),
        jnp.stack([clock.time, clock.dt]),
        count[None],
        *operands,
        *tile.tables,
    )
    kernel = plgpu.kernel(
        functools.partial(_body, program, tile, held),
        out_type=jax.ShapeDtypeStruct(arguments[0].shape, jnp.float32),
        grid=(trials,),
        grid_names=("trial",),
        scratch_types=list(tile.scratch),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    _require_lowering(kernel, arguments)
    return kernel(*arguments).reshape(trials, size)


def _body(
    program: TrialProgram,
    tile: Strided,
    held: bool,
    states: Any,
    clock: Any,
    count: Any,
    *refs: Any,
) -> None:
    first_table = len(program.operands)
    output = first_table + len(tile.tables)
    trial = lax.axis_index("trial")

    def load(ref: Any, like: Array) -> Array:
        row = trial if ref.shape[0] > 1 else 0
        value = tile.load(ref.at[row]) if ref.ndim > 1 else ref[row]
        return value != 0 if like.dtype == bool else value.astype(like.dtype)

    def loader(read: Callable[[], Any], *, always: bool = False) -> Callable[[], Any]:
        if not (held or always):
            return read
        value = read()
        return lambda: value

    operands = [
        loader(functools.partial(load, ref, like), always=ref.ndim == 1)
        for ref, like in zip(refs, program.operands, strict=False)
    ]
    products = tile.harmonic_products(loader, *refs[first_table:output], *refs[output + 1 :])
    start, dt = clock[0], clock[1]

    def step(index: Array, state: Array) -> Array:
        @functools.cache
        def value(operation: Operation) -> Array:
            arguments = list(map(value, operation.arguments))
            match operation.kind:
                case "state":
                    return state
                case "time":
                    return start + index.astype(dt.dtype) * dt
                case "operand":
                    return operands[operation.detail]()
                case "sum":
                    return tile.total(jnp.broadcast_to(arguments[0], tile.shape))
                case "harmonics":
                    return products[operation.detail](jnp.broadcast_to(arguments[0], tile.shape))
                case _:
                    return operation.detail(*jnp.broadcast_arrays(*arguments))

        return value(program.result)

    refs[output][trial] = lax.fori_loop(0, count[0], step, tile.load(states.at[trial]))


def _require_lowering(kernel: Callable[..., Any], arguments: tuple[Array, ...]) -> None:
    shapes = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in arguments]
    try:
        jax.jit(kernel).trace(*shapes).lower(lowering_platforms=("cuda",))
    except Exception as error:  # Mosaic refuses in many ways, and XLA can run whatever it refuses
        raise Unsupported(str(error)) from error
