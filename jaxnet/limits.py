"""The memory limit: how much there is, and early refusal of what can't fit."""

import jax
import psutil

from jaxnet.errors import TooLargeError
from jaxnet.hardware import assumed_card


def free_bytes() -> int:
    """Memory that the default device can still allocate."""
    if card := assumed_card():
        return card.free_bytes
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Raise `TooLargeError` unless `needed` bytes are free."""
    # Asking the system takes longer than a small job does.
    if needed > 2**26 and needed > (free := free_bytes()):
        raise TooLargeError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB is free. {remedy}"
        )
