"""What the device can do at best: large matrix products, and a pass through memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import ON_GPU, Figure, time_call

SIZE = 8192 if ON_GPU else 2048


def operations_per_second(factors: Any, result: Any) -> float:
    matrix = jax.random.rademacher(jax.random.key(0), (SIZE, SIZE), factors)
    multiply = jax.jit(partial(jnp.matmul, precision="highest", preferred_element_type=result))
    return 2 * SIZE**3 / time_call(lambda: multiply(matrix, matrix)).warm_seconds


def bytes_per_second() -> float:
    values, passes = jnp.ones(2**26), 20
    update = jax.jit(lambda values: jax.lax.fori_loop(0, passes, lambda _, v: 0.5 * v + 1, values))
    return 2 * passes * values.nbytes / time_call(lambda: update(values)).warm_seconds


def jobs(full: bool) -> Iterator[Figure]:
    yield Figure(
        "int8 products, tera-operations a second",
        lambda: operations_per_second(jnp.int8, jnp.int32) / 1e12,
    )
    yield Figure(
        "float32 products, tera-operations a second",
        lambda: operations_per_second(jnp.float32, jnp.float32) / 1e12,
    )
    yield Figure("Memory read and written, GB a second", lambda: bytes_per_second() / 1e9)
