"""Several devices give the numbers of one. JAX fixes its devices at start, hence the subprocess."""

import os
import subprocess
import sys
from pathlib import Path


def test_several_devices_give_the_numbers_of_one():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    settings["PYTHONPATH"] = str(Path(__file__).parents[1])
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True, timeout=300)


def compare_with_one_device():
    import equinox as eqx
    import jax
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from plain_spins import by_matrix, hebb, noisy_cues, orders, signs, trajectory

    import jaxnet as jn
    from jaxnet.memories import patterns as storage
    from jaxnet.memories.engine import sharding as devices

    key, patterns = jax.random.key(0), signs(0, 25, 151)
    cues = noisy_cues(1, patterns, 10)

    spread = jn.recall(jn.Hopfield(patterns), cues, "parallel", 0.3, key, 4)
    with jax.default_device(jax.devices()[1]):
        alone = jn.recall(jn.Hopfield(patterns), cues, "parallel", 0.3, key, 4)
    assert len(spread.states.devices()) == 3 and alone.states.devices() == {jax.devices()[1]}
    assert eqx.tree_equal(*jax.device_get((spread, alone)))

    def assert_equals_plain_loop(memory, patterns, cues, update):
        out = jn.recall(memory, cues, update, key=key)
        each = orders(update, key, memory.size, int(out.sweeps.max()))
        plain = trajectory(by_matrix(hebb(patterns)), cues, each)[:, -1]
        assert out.converged.all() and np.array_equal(out.states, plain)

    mesh = Mesh(jax.devices(), (devices.DEVICE_AXIS,))
    by_rows = NamedSharding(mesh, PartitionSpec(devices.DEVICE_AXIS))
    matrix = jax.device_put(hebb(patterns[:, 1:]).astype(np.float32), by_rows)
    memory = jn.Hopfield(patterns[:, 1:], matrix)
    assert devices.choose_devices(memory, 1, ())[1]
    assert_equals_plain_loop(memory, patterns[:, 1:], cues[:1, 1:], "sequential")

    storage.fits_one_device = devices.fits_one_device = lambda _: False
    memory = jn.Hopfield(patterns)
    shares = devices.place(memory, *devices.choose_devices(memory, 1, ())).patterns
    assert [shard.data.shape for shard in shares.addressable_shards] == 3 * [(25, 51)]
    assert_equals_plain_loop(memory, patterns, cues, "random")


if __name__ == "__main__":
    compare_with_one_device()
