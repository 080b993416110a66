import os
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.core.hardware import assume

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


@pytest.mark.slow
def test_the_code_chosen_for_a_gpu_gives_the_cpus_states_and_gradients(h100):
    rng = np.random.default_rng(0)
    net = jn.cosine_ring(1024).perturbed(weights=rng.normal(size=(1024, 1024)) / 100)
    starts = rng.random((64, 1024))

    def results():
        def final(starts):
            return jn.simulate(net, starts, 1.3, dt=0.1, times=[1.3], solver=diffrax.Euler()).final

        return final(starts), jax.grad(lambda s: jnp.square(final(s)).sum())(starts)

    expected = results()
    with assume(h100):
        got = results()
    for ours, plain in zip(got, expected, strict=True):
        assert 0 < np.linalg.norm(ours - plain) < 1e-3 * np.linalg.norm(plain)
    np.testing.assert_allclose(got[0], expected[0], atol=1e-5)


def test_a_gpus_sparse_product_equals_the_dense_one(h100):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(50, 70)) * (rng.random((50, 70)) < 0.05)
    rates = rng.random((3, 2, 70)).astype(np.float32)
    with assume(h100):
        product = jax.jit(lambda weights: weights.product(6)(rates))(jn.Sparse(matrix))
    np.testing.assert_allclose(product, rates @ matrix.T, atol=1e-6)
