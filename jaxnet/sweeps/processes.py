"""Work shared among local devices, and among processes joined by `jax.distributed`."""

import atexit
import contextlib
import functools
import itertools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NoReturn, TypeVar

import jax

from jaxnet.core.checks import as_count
from jaxnet.core.errors import InputError, SolveError
from jaxnet.core.hardware import cores, on_cpu, share_cores
from jaxnet.core.limits import free_bytes

T = TypeVar("T")
R = TypeVar("R")

_FINISHED = "jaxnet/finished/{}"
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
    # That service would catch SIGTERM, and leave the process running.
    jax.config.update("jax_enable_preemption_service", False)
    with _killed_by_interrupt():
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if host in ("127.0.0.1", "localhost") else None,
            heartbeat_timeout_seconds=30,
        )
    atexit.register(_leave, processes, process_id)
    sys.excepthook = functools.partial(_report_and_exit, sys.excepthook)


@contextlib.contextmanager
def _killed_by_interrupt() -> Iterator[None]:
    """Python's own handler of Ctrl-C can't run while JAX waits for the other processes."""
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
        yield


def _leave(processes: int, process_id: int) -> None:
    """Wait for the others to finish, however long they take.

    JAX's own barrier comes next. It is deaf to Ctrl-C, and aborts them all after five minutes.
    """
    if not jax.distributed.is_initialized():
        return
    try:
        _client().key_value_set_bytes(_FINISHED.format(process_id), b"yes")
        for other in range(processes):
            _wait_for(_FINISHED.format(other), other)
    except KeyboardInterrupt as interrupt:
        _exit_now(interrupt)


def _report_and_exit(report: Callable[..., Any], *exception: Any) -> None:
    """After an error or Ctrl-C, wait neither for the cells in flight nor for the others."""
    report(*exception)
    if not (hasattr(sys, "ps1") or sys.flags.inspect):
        _exit_now(exception[1])


def _exit_now(error: BaseException) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _client() -> Any:
    # JAX has no public way to its store, so only joined processes depend on this one.
    from jax._src.distributed import global_state

    return global_state.client


def _look_up(key: str) -> bytes | None:
    try:
        return _client().key_value_try_get_bytes(key)
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" in str(error):
            return None
        raise


def _wait_for(key: str, sender: int) -> bytes:
    """A cell may take days, so there is no time limit. The heartbeat notices a dead process."""
    pause = 0.001
    while True:
        finished = _look_up(_FINISHED.format(sender))
        if (content := _look_up(key)) is not None:
            return content
        if finished:
            raise SolveError(f"Process {sender} ended before it had done its share of the sweep.")
        time.sleep(pause := min(2 * pause, 0.5))


class Channel:
    """Named messages between processes, each of which opens its channels in the same order.

    They go through the coordinator's store, since a collective would time out waiting for the
    process with the slowest cells.
    """

    def __init__(self) -> None:
        self._prefix = f"jaxnet/{next(_channels)}"

    def send(self, name: str, content: bytes) -> None:
        _client().key_value_set_bytes(f"{self._prefix}/{name}", content)

    def receive(self, name: str, sender: int) -> bytes:
        return _wait_for(f"{self._prefix}/{name}", sender)

    def close(self) -> None:
        """Free the coordinator's copy of the messages, once every process has read them."""
        self.send(f"closed/{jax.process_index()}", b"yes")
        if jax.process_index() == 0:
            for other in range(jax.process_count()):
                self.receive(f"closed/{other}", other)
            _client().key_value_delete(f"{self._prefix}/")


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
