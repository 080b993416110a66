"""The working precision, and products that keep it. A GPU's default keeps only three digits."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.core.hardware import on_cpu


def epsilon() -> float:
    """The rounding error of the working precision."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def in_float64(tree: Any) -> Any:
    """`tree` with its real arrays widened. Call it with float64 enabled."""

    def widened(leaf: Any) -> Any:
        is_real = eqx.is_inexact_array(leaf) and not jnp.iscomplexobj(leaf)
        return jax.device_put(np.asarray(leaf, np.float64)) if is_real else leaf

    return jax.tree.map(widened, tree)


def full_precision() -> str | None:
    """A CPU's products are always in full precision, and asking for it picks slower code."""
    return None if on_cpu() else "highest"


def accurate_products() -> AbstractContextManager[Any]:
    """Makes a user's own `@` accurate too, unless they have set JAX's default precision."""
    if on_cpu() or jax.default_matmul_precision.value:
        return nullcontext()
    return jax.default_matmul_precision("highest")


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    return jnp.matmul(a, b, precision=full_precision())
