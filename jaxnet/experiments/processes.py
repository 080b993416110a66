"""Work shared among local devices, and among processes joined by `jax.distributed`."""

import itertools
import queue
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

import jax
from jax._src.distributed import global_state

from jaxnet.checks import as_count
from jaxnet.errors import InputError
from jaxnet.hardware import cores, on_cpu, share_cores
from jaxnet.limits import free_bytes

T = TypeVar("T")
R = TypeVar("R")

# A cell may take days. It is the heartbeat, not this limit, that notices a dead process.
_PATIENCE_MS = 20 * 24 * 3600 * 1000
_channels = itertools.count()


def join_processes(coordinator: str, processes: int, process_id: int) -> None:
    """Join this process to others that run the same script, so that they share its sweeps.

    Call it before any other use of JAX. `coordinator` is "HOST:PORT" of process 0, and
    `process_id` runs from 0 to `processes` - 1. Each process uses all the devices that it sees.
    """
    host, _, port = str(coordinator).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"The coordinator must be HOST:PORT, not {coordinator!r}.")
    if as_count("process_id", process_id, minimum=0) >= as_count("processes", processes):
        raise InputError(f"The process id must be below {processes}, not {process_id}.")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if host in ("127.0.0.1", "localhost") else None,
        heartbeat_timeout_seconds=30,
    )


class Channel:
    """Named messages between processes, each of which opens its channels in the same order.

    They go through the coordinator's store, since a collective would time out waiting for the
    process with the slowest cells.
    """

    def __init__(self) -> None:
        self._prefix = f"jaxnet/{next(_channels)}"

    def send(self, name: str, content: bytes) -> None:
        assert global_state.client is not None
        global_state.client.key_value_set_bytes(f"{self._prefix}/{name}", content)

    def receive(self, name: str) -> bytes:
        assert global_state.client is not None
        return global_state.client.blocking_key_value_get_bytes(
            f"{self._prefix}/{name}", _PATIENCE_MS
        )


def idle_cores(bytes_each: int) -> int:
    """How many cells to run at once on a CPU, where one cell keeps only about one core busy."""
    if not on_cpu():
        return 1
    return max(1, min(cores(), free_bytes() // (bytes_each + 2**31)))


def on_local_devices(
    work: Callable[[T], R], items: Sequence[T], *, threads: int = 1
) -> Generator[tuple[T, R], None, None]:
    """Each item with its result, as it finishes.

    Several devices take one item each at a time. A lone device takes `threads` of them.
    """
    devices, chosen = jax.local_devices(), jax.default_device.value
    if len(devices) == 1 or chosen is not None:
        devices = [chosen] * threads
    # A lone item is left free to spread itself over the devices.
    if len(devices) == 1 or len(items) <= 1:
        yield from ((item, work(item)) for item in items)
        return

    idle, x64 = queue.SimpleQueue(), jax.enable_x64.value
    for device in devices:
        idle.put(device)

    def on_idle_device(item: T) -> tuple[T, R]:
        device = idle.get()
        try:
            with jax.default_device(device), jax.enable_x64(x64):  # both are per thread
                return item, work(item)
        finally:
            idle.put(device)

    workers = min(len(devices), len(items))
    pool = ThreadPoolExecutor(workers, initializer=share_cores, initargs=(workers,))
    try:
        for future in as_completed([pool.submit(on_idle_device, item) for item in items]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
