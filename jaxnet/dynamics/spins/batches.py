"""The compiled core of `recall`: all the trials, a batch at a time, on each device."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxnet.dynamics.spins.covariance import CovarianceFields
from jaxnet.dynamics.spins.devices import partition
from jaxnet.dynamics.spins.fields import Fields
from jaxnet.dynamics.spins.matrix import DenseFields, ProductFields, SparseFields
from jaxnet.dynamics.spins.overlaps import HebbFields, PolynomialFields, RunningHebbFields
from jaxnet.dynamics.spins.plan import DEVICE_AXIS, Plan, round_up
from jaxnet.dynamics.spins.settle import Stop, settle
from jaxnet.dynamics.spins.sweep import Sweep
from jaxnet.networks.hopfield import Hopfield
from jaxnet.networks.memory import Memory
from jaxnet.networks.polynomial import PolynomialMemory
from jaxnet.networks.sparse_coding import SparseMemory
from jaxnet.weights.matrices import Dense


@partial(jax.jit, static_argnames=("plan", "mesh"))
def run_trials(
    memory: Memory, cues: Array, noise: Any, stop: Stop, plan: Plan, mesh: Mesh | None
) -> dict[str, Any]:
    """The fields of a `Recall`, for int8 `cues` (..., N). `noise` is (temperature, key)."""
    shape, cues = cues.shape[:-1], cues.reshape(-1, plan.size)
    total = round_up(len(cues), plan.batch * (mesh.size if mesh else 1))
    index = jnp.where(jnp.arange(total) < len(cues), jnp.arange(total, dtype=jnp.int32), -1)
    run = partial(_on_one_device, plan)
    if mesh:
        shared, everywhere = PartitionSpec(DEVICE_AXIS), PartitionSpec()
        specs = partition(memory, plan.split), shared, shared, everywhere, everywhere
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=shared, check_vma=False)
    results = run(memory, jnp.pad(cues, ((0, total - len(cues)), (0, 0))), index, noise, stop)

    def finished(array: Array) -> Array:
        array = array[: len(cues)].reshape(shape + array.shape[1:])
        return array.astype(float) if array.dtype == jnp.int8 else array

    return jax.tree.map(finished, results)


def _on_one_device(
    plan: Plan, memory: Memory, cues: Array, index: Array, noise: Any, stop: Stop
) -> dict[str, Any]:
    sweep, width = Sweep(_fields_of(memory, plan), *noise), plan.batch
    if len(cues) == width:
        return settle(sweep, stop, cues, index)
    batches = cues.reshape(-1, width, plan.size), index.reshape(-1, width)
    results = lax.map(lambda batch: settle(sweep, stop, *batch), batches)
    return jax.tree.map(lambda array: array.reshape(len(cues), *array.shape[2:]), results)


def _fields_of(memory: Memory, plan: Plan) -> Fields:
    if isinstance(memory, SparseMemory):
        return CovarianceFields(memory, plan)
    if isinstance(memory, PolynomialMemory):
        return PolynomialFields(memory, plan)
    assert isinstance(memory, Hopfield)
    if memory.matrix is None:
        whole = plan.update == "parallel" and plan.block == plan.size
        fits = plan.size * memory.shape[0] < 2**31
        return (RunningHebbFields if whole and fits else HebbFields)(memory, plan)
    if not plan.by_rows:
        return ProductFields(memory, plan)
    if isinstance(memory.matrix, Dense):
        return DenseFields(memory, plan)
    return SparseFields(memory, plan)
