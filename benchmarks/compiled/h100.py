"""Compiling for an H100 that isn't there. It needs jax's CUDA plugin, but no driver."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import equinox as eqx
import jax
from jax.experimental import topologies

from jaxnet.core.hardware import Card, Program

_MEMORY = 84_942_979_072
CARD = Card(free_bytes=_MEMORY * 3 // 4, compute_capability=9.0)  # JAX takes three quarters

# An H100 SXM, in the fields of XLA's GpuDeviceInfoProto.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": _MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": 2 ** (31 if axis == "x" else 16) - 1 for axis in "xyz"},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.12.0"',
    "cub_version": '"3.1.2"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_TARGET = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 13 }}
    dnn_version_info {{ major: 9 minor: 12 }}
    gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _LIMITS.items())} }}
"""


def compile_for_h100(program: Program) -> tuple[jax.stages.Compiled, str]:
    """The compiled program, and what the compiler printed, which is where spills are reported."""
    devices = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology="1x1x1"
    ).devices
    on_card = jax.NamedSharding(jax.sharding.Mesh(devices, "card"), jax.P())
    arrays, static = eqx.partition(program.arguments, eqx.is_array)

    def placed(array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on_card)

    def run(arrays: tuple) -> object:
        return program.function(*eqx.combine(arrays, static))

    lowered = jax.jit(run).lower(jax.tree.map(placed, arrays))
    with tempfile.TemporaryFile("w+") as log:
        with _redirected(log):
            compiled = lowered.compile()
        log.seek(0)
        return compiled, log.read()


@contextmanager
def _redirected(log: IO[str]) -> Iterator[None]:
    """The compiler writes from C++, past `sys.stdout`."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(log.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
