"""The programs behind the public calls, at the sizes of the GPU benchmarks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import jax
import numpy as np

import jaxnet as jn
from benchmarks import moving_bump, rates
from jaxnet.core.hardware import Program, program_of
from jaxnet.studies.assays import Hebb
from jaxnet.studies.capacity import overlaps_together

KEY = jax.random.key(0)
EULER = {"solver": diffrax.Euler()}


def _recall(update: str, count: int, size: int, trials: int, **options: Any) -> Program:
    regenerated = count * size > 2**28
    patterns = jn.RandomPatterns(KEY, count, size) if regenerated else np.ones((count, size), "i1")
    memory, cues = jn.Hopfield(patterns), np.ones((trials, size), np.int8)
    return program_of(jn.recall, memory, cues, update, key=KEY, **options)


def _capacity(size: int, sets: int) -> Program:
    counts = np.full(sets, size // 7, np.int32)
    return Program(
        overlaps_together, (Hebb(), jax.random.split(KEY, sets), size, counts, size // 6)
    )


def _steps(net: jn.RateNetwork, trials: int = 1024, **options: Any) -> Program:
    start = np.zeros((trials, net.size))
    return program_of(jn.simulate, net, start, 100.0, times=[100.0], dt=0.1, **options)


def _moving_cue(trials: int, **options: bool) -> Program:
    return program_of(moving_bump.with_jaxnet(trials, **options), moving_bump.speeds_for(trials))


def _gradient(trials: int) -> Program:
    gradient = rates.bump_gradient(partial(moving_bump.with_jaxnet, throw=False), trials)
    return Program(gradient, (moving_bump.speeds_for(trials),))


def _sparse(trials: int) -> Program:
    return _steps(jn.RateNetwork(rates.sparse_matrix(30_000, 50), jax.numpy.tanh), trials, **EULER)


def _low_rank(size: int, rank: int) -> jn.RateNetwork:
    factors = np.random.default_rng(0).normal(size=(2, size, rank)) / size**0.5
    return jn.RateNetwork(jn.LowRank(*factors), jax.numpy.tanh)


# Those named "recall" must have int8 products, and those named "fused" must use the kernel.
PROGRAMS: dict[str, Callable[[], Program]] = {
    "recall, sequential": lambda: _recall("sequential", 512, 4096, 512, max_sweeps=4),
    "recall, parallel": lambda: _recall("parallel", 4480, 32768, 1024, max_sweeps=10),
    "recall, a million neurons": lambda: _recall("parallel", 136_315, 2**20, 256, max_sweeps=10),
    "recall for capacity": lambda: _capacity(4000, 16),
    "cosine ring": lambda: _steps(jn.cosine_ring(4096), **EULER),
    "dense": lambda: _steps(rates.dense_network(4096), **EULER),
    "moving cue, 2 trials": lambda: _moving_cue(2),
    "moving cue": lambda: _moving_cue(1024),
    "gradient": lambda: _gradient(1024),
    "noisy ring": lambda: _steps(jn.ring(1024), noise=0.02, key=KEY, **EULER),
    "adaptive ring": lambda: program_of(jn.simulate, jn.ring(1024), np.zeros((64, 1024)), 20.0),
    "sparse, 1 trial": lambda: _sparse(1),
    "sparse, 40 trials": lambda: _sparse(40),
    "null vectors": lambda: program_of(jn.null_vectors, jn.ring(2048), np.zeros((8, 2048))),
    "fused cosine ring": lambda: _steps(jn.cosine_ring(4096), fused=True, **EULER),
    "fused moving cue": lambda: _moving_cue(1024, fused=True),
    "fused cosine ring, Heun": lambda: _steps(jn.cosine_ring(4096), fused=True),
    "fused ring, Heun": lambda: _steps(jn.ring(4096), fused=True),
    "fused Gaussian ring, Heun": lambda: _steps(jn.gaussian_ring(4096), fused=True),
    "fused rank 8, Heun": lambda: _steps(_low_rank(4096, 8), fused=True),
}
