"""Linear analysis, from a thousand dense neurons to 100,000 sparse ones, and reading files."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import expm_multiply

import jaxnet as jn
from benchmarks.harness import Figure, Job, Rival
from jaxnet.core.devices import few_threads

FLY_CELLS, FLY_ROWS = 140_000, 5_000_000
AXIS, TIMES = np.linspace(-1.4, 1.5, 20), np.linspace(0, 10, 101)


def jobs(full: bool) -> Iterator[Job | Figure]:
    yield Job(
        "Full linear report, N 1000",
        lambda: functools.partial(report, balanced(1000)),
        within_seconds=20,
    )
    yield Job(
        "Pseudospectrum, N 211, 400 points",
        lambda: lambda: jn.pseudospectrum(balanced(211), real=AXIS - 1, imag=AXIS).distance,
        {"SciPy, an SVD at each point": Rival(lambda: svd_at_each_point, must=2)},
        tolerance=0.02,
    )
    yield Job(
        "Stationary covariance, N 1000",
        lambda: lambda: jn.stationary_covariance(balanced(1000), noise=1.0),
        {"SciPy's Lyapunov solver": Rival(lambda: scipy_covariance, goal=2)},
        tolerance=1e-6,
    )
    yield Job(
        "Exact solution, N 333, 101 times",
        lambda: lambda: jn.exact_solution(balanced(333), np.cos(np.arange(333)), TIMES),
        {"SciPy's expm_multiply": Rival(lambda: scipy_solution)},
        tolerance=1e-4,
    )
    yield Job(
        "Six slowest modes and peak gain, sparse, N 100,000",
        lambda: functools.partial(report, sparse_balanced()),
        within_bytes=2**30,
    )
    yield Figure("Sparse peak gain, N 10,007: error against SciPy", gain_error, at_most=1e-4)
    yield Job(
        "Load an edge list of 140,000 cells and 5 million rows",
        lambda: functools.partial(load, fly_brain()),
        {"pandas by hand": Rival(lambda: functools.partial(load_by_hand, fly_brain()))},
        within_seconds=10,
    )
    yield Figure("Dale network's spectral radius over theory, N 1000", radius_ratio, 0.93, 1.07)
    if full:
        yield Figure("Sparse slowest modes: largest residual", mode_residual, at_most=1e-5)
        yield Job("Full linear report, N 1999", lambda: functools.partial(report, balanced(1999)))


@functools.cache
def balanced(n: int) -> jn.RateNetwork:
    return jn.dale_network(jax.random.key(0), n)


def generator(n: int) -> np.ndarray:
    return np.asarray(balanced(n).weights.as_matrix(), float) - np.eye(n)


@functools.cache
def sparse_weights(n: int = 100_000) -> Any:
    """Each neuron hears 16 of the excitatory four fifths, and 4 of the inhibitory fifth."""
    random, count = np.random.default_rng(0), 4 * n // 5
    senders = np.hstack([random.integers(0, count, (n, 16)), random.integers(count, n, (n, 4))])
    values = np.where(senders < count, 0.08, -0.32)
    return scipy.sparse.csr_array((values.ravel(), senders.ravel(), 20 * np.arange(n + 1)), (n, n))


def sparse_balanced() -> jn.RateNetwork:
    return jn.linear_network(sparse_weights())


def report(net: jn.RateNetwork) -> float:
    return float(jn.analyze(net)["peak_gain"])


def gain_error() -> float:
    weights = sparse_weights(10_007)
    gain = jn.transient_gain(jn.linear_network(weights))
    reached = np.exp(-gain.time) * expm_multiply(gain.time * weights, gain.initial_state)
    return float(abs(np.linalg.norm(reached) / gain.peak - 1))


def mode_residual() -> float:
    modes = jn.modes(sparse_balanced(), k=6)
    residuals = sparse_weights() @ modes.patterns.T - (1 + modes.eigenvalues) * modes.patterns.T
    return float(np.linalg.norm(residuals, axis=0).max())


def radius_ratio() -> float:
    net = jn.dale_network(jax.random.key(0), 1000, mean=3, deviations=(1, 2))
    return jn.spectral_radius(net) / jn.theory.dale_radius(0.8, (1, 2))


# The rivals get the same cap on BLAS threads, without which a busy machine slows them most.
@few_threads
def svd_at_each_point() -> np.ndarray:
    matrix, identity = generator(211), np.eye(211)
    points = AXIS - 1 + 1j * AXIS[:, None]
    return np.array([[scipy.linalg.svdvals(z * identity - matrix)[-1] for z in r] for r in points])


@few_threads
def scipy_covariance() -> np.ndarray:
    return scipy.linalg.solve_continuous_lyapunov(generator(1000), -np.eye(1000))


@few_threads
def scipy_solution() -> np.ndarray:
    return expm_multiply(generator(333), np.cos(np.arange(333)), 0, TIMES[-1], len(TIMES))


@functools.cache
def fly_brain() -> tempfile.TemporaryDirectory:
    """A table with the columns of FlyWire's, in a folder that is removed at exit."""
    folder, random = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    cells = 720_575_940_600_000_000 + random.choice(10**8, FLY_CELLS, replace=False)
    block = pd.DataFrame(
        {
            "pre_root_id": random.choice(cells, FLY_ROWS),
            "post_root_id": random.choice(cells, FLY_ROWS),
            "neuropil": pd.Categorical.from_codes(random.integers(2, size=FLY_ROWS), ["EB", "FB"]),
            "syn_count": random.integers(1, 50, FLY_ROWS),
        }
    )
    block.to_csv(Path(folder.name, "connections.csv"), index=False)
    return folder


def load(folder: tempfile.TemporaryDirectory) -> Any:
    return jn.load_weights(Path(folder.name, "connections.csv")).weights.values


def load_by_hand(folder: tempfile.TemporaryDirectory) -> np.ndarray:
    table = pd.read_csv(Path(folder.name, "connections.csv"))
    cells, ends = np.unique(table[["post_root_id", "pre_root_id"]], return_inverse=True)
    entries = table["syn_count"].to_numpy(float), tuple(ends.reshape(-1, 2).T)
    return scipy.sparse.csr_array(entries, 2 * cells.shape).data
