"""Using the hardware: every device that is free, and the whole width of a CPU's vectors."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree
from threadpoolctl import ThreadpoolController

from jaxnet.core.hardware import cores, on_cpu
from jaxnet.core.tracing import is_transformed

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

# With fewer numbers than this on each, devices would spend their time waiting for each other.
_SMALLEST_SHARE = 2**16
_caller = threading.local()


def unclaimed_devices(arguments: PyTree) -> list[Any]:
    """All local devices, or none if the caller has chosen: by tracing, or by placing an array."""
    if is_transformed() or jax.default_device.value is not None:
        return []
    devices = jax.local_devices()
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    return [] if any(a.committed and a.devices() != set(devices) for a in arrays) else devices


def spread_trials(states: PyTree, devices: tuple[Any, ...]) -> PyTree:
    """Share the leading axis out. XLA then splits all the work on it the same way."""
    parts = jax.tree.leaves(states)
    share = sum(part.size for part in parts) / max(len(devices), 1)
    if len(devices) < 2 or len(parts[0]) < len(devices) or share < _SMALLEST_SHARE:
        return states
    sharding = NamedSharding(Mesh(devices, ("trials",)), PartitionSpec("trials"))
    return jax.lax.with_sharding_constraint(states, sharding)


def on_cores(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` for each item, on this thread's share of the cores. Its calls would run in turn."""
    device, x64 = jax.default_device.value, jax.enable_x64.value
    waiting, results = collections.deque(enumerate(items)), {}

    def take_items() -> None:
        with jax.default_device(device), jax.enable_x64(x64):  # both are per thread
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = jax.block_until_ready(work(item))

    # Each caller keeps its own helpers, since starting them takes as long as a small recall.
    if not hasattr(_caller, "pool"):
        _caller.pool = ThreadPoolExecutor(cores(), "jaxnet")
    helpers = [_caller.pool.submit(take_items) for _ in range(min(cores(), len(items)) - 1)]
    try:
        take_items()
    finally:
        waiting.clear()  # after an error or Ctrl-C
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]


def with_wide_vectors(
    jit: Callable[..., Any], **settings: Any
) -> Callable[..., Callable[..., Any]]:
    """`jit`, asking for 512-bit vectors, which XLA otherwise leaves half idle.

    Only the outermost `jit` may ask, so inside a transformation this is the plain one.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        inner = jit(function, **settings)
        outer = jit(function, compiler_options={"xla_cpu_prefer_vector_width": 512}, **settings)

        def call(*arguments: Any) -> Any:
            may_ask = on_cpu() and not is_transformed()
            return (outer if may_ask else inner)(*arguments)

        return call

    return decorate


def few_threads(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with BLAS on at most a quarter of the cores.

    BLAS threads spin while they wait for each other. Over thousands of short products that makes
    a job several times slower whenever anything else is running.
    """

    @functools.wraps(function)
    def limited(*args: P.args, **kwargs: P.kwargs) -> T:
        blas = _blas()
        allowed = [max(1, (os.cpu_count() or 1) // 4), *(lib["num_threads"] for lib in blas.info())]
        with blas.limit(limits=min(allowed)):
            return function(*args, **kwargs)

    return limited


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
