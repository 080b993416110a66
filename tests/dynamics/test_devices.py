import os
import subprocess
import sys

SCRIPT = """
import jax, numpy as np, jaxnet as jn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

rng = np.random.default_rng(0)
matrix, starts = np.float32(rng.normal(size=(256, 256)) / 16), rng.random((600, 256))

def final(weights, starts):
    options = dict(noise=0.1, key=jax.random.key(0), dt=0.1, times=[1])
    return jn.simulate(jn.RateNetwork(weights), starts, 1, **options).final

spread = final(matrix, starts)
assert spread.sharding.shard_shape(spread.shape) == (300, 256)
alone = final(jax.device_put(matrix, jax.devices()[1]), starts[:4])
assert alone.devices() == {jax.devices()[1]}
np.testing.assert_allclose(spread[:4], alone, atol=1e-6)

by_neurons = NamedSharding(Mesh(jax.devices(), ("neurons",)), PartitionSpec("neurons"))
np.testing.assert_allclose(final(jax.device_put(matrix, by_neurons), starts[:4]), alone, atol=1e-6)
"""


def test_trials_or_neurons_spread_over_devices_with_the_same_numbers():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
