"""The hardware that jaxnet chooses its algorithms for: this machine's, or a card that is absent.

Every such choice asks this module, so a machine without a GPU can test and compile the GPU's path.
"""

import contextvars
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import jax

T = TypeVar("T")


class Card(NamedTuple):
    """What the choices for a GPU depend on."""

    free_bytes: int
    compute_capability: float


class Program(NamedTuple):
    """A compiled function, and what it is called with."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class _Launched(Exception):
    pass


# `jit` keeps a separate cache for each value, so a trace for one device never serves another.
_card = jax.make_user_context(None)
_intercepting = contextvars.ContextVar("intercepting", default=False)
_busy_threads = contextvars.ContextVar("busy_threads", default=1)


def assume(card: Card) -> AbstractContextManager[Any]:
    """Within this context, and on this thread, choose as if `card` were the device."""
    return _card(card)


def assumed_card() -> Card | None:
    return _card.value


def on_cpu() -> bool:
    return assumed_card() is None and jax.default_backend() == "cpu"


def on_gpu() -> bool:
    return assumed_card() is not None or jax.default_backend() == "gpu"


def compute_capability() -> float:
    """The generation of an NVIDIA card, such as 9.0 for an H100. Zero for any other device."""
    return float(getattr(assumed_card() or jax.local_devices()[0], "compute_capability", 0))


def cores() -> int:
    """How many CPU cores this thread may keep busy."""
    total = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, total // _busy_threads.get())


def share_cores(threads: int) -> None:
    """Note that this thread is one of so many that work side by side."""
    _busy_threads.set(threads)


def launch(function: Callable[..., T], *arguments: Any) -> T:
    """Run the compiled core of a public call, unless `program_of` is waiting for it."""
    if _intercepting.get():
        raise _Launched(Program(function, arguments))
    return function(*arguments)


def program_of(call: Callable[..., Any], *arguments: Any, **options: Any) -> Program:
    """What a public call would launch, without running it.

    Wrapping the call in `jit` would give another program, since it then has fewer values to go by.
    """
    token = _intercepting.set(True)
    try:
        call(*arguments, **options)
    except _Launched as launched:
        return launched.args[0]
    finally:
        _intercepting.reset(token)
    raise ValueError(f"{call.__name__} launched no program.")
