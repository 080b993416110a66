"""Whether a GPU gives the CPU's results, and its fused kernel those of XLA."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxnet as jn
from benchmarks import moving_bump, rates
from benchmarks.harness import Figure, disagreement
from jaxnet.core.hardware import compute_capability, program_of

KEY = jax.random.key(0)


def _recall(update: str, rule: Any = "hebb") -> Any:
    patterns = jn.RandomPatterns(KEY, 290, 2003)
    cues = jn.corrupt(KEY, patterns[:64], 0.1)
    return jn.recall(jn.Hopfield(patterns, rule), cues, update, key=KEY, max_sweeps=20).states


def _run(net: jn.RateNetwork, trials: int = 64, **options: Any) -> Any:
    return jn.simulate(
        net, rates.random_states(trials, net.size), 3.0, times=[3.0], **options
    ).final


def _gradient() -> Any:
    return rates.bump_gradient(moving_bump.with_jaxnet, 8)(moving_bump.speeds_for(8))


def _stiff() -> Any:
    net = jn.ei_memory(np.arange(2000)[None] < 200)
    return jn.simulate(net, np.full(net.size, 0.1), 100.0, times=[100.0]).final


# Each with the largest difference allowed, relative to the largest entry. Spins must be equal.
CASES: dict[str, tuple[Callable[[], Any], float]] = {
    "sequential recall": (lambda: _recall("sequential"), 0),
    "parallel recall": (lambda: _recall("parallel"), 0),
    "recall in random order": (lambda: _recall("random"), 0),
    "recall by the pseudo-inverse": (lambda: _recall("sequential", "pseudoinverse"), 0),
    "capacity": (lambda: jn.capacity(500, [0.18], 8, progress=False)["final_overlap"], 1e-6),
    "cosine ring": (lambda: _run(jn.cosine_ring(1024), dt=0.1), 1e-5),
    "dense network": (lambda: _run(rates.dense_network(1024), dt=0.1), 1e-5),
    "sparse network": (
        lambda: _run(jn.RateNetwork(rates.sparse_matrix(3000, 20), jnp.tanh), dt=0.1),
        1e-5,
    ),
    "noisy ring": (lambda: _run(jn.ring(512), dt=0.1, noise=0.02, key=KEY), 1e-5),
    "adaptive steps": (lambda: _run(jn.ring(512)), 1e-4),
    "stiff network": (_stiff, 1e-3),
    "gradient": (_gradient, 1e-3),
    "left null vector": (
        lambda: jn.null_vectors(jn.ring(512), jn.bump(jn.ring(512), 1.0))[1],
        1e-3,
    ),
}
FUSED: dict[str, Callable[..., Any]] = {
    "cosine ring, Euler": lambda **how: _run(
        jn.cosine_ring(4096), dt=0.1, solver=diffrax.Euler(), **how
    ),
    "cosine ring, Heun": lambda **how: _run(jn.cosine_ring(4096), dt=0.1, **how),
    "ring, Heun": lambda **how: _run(jn.ring(4096), dt=0.1, **how),
    "moving cue": lambda **how: moving_bump.with_jaxnet(8, **how)(moving_bump.speeds_for(8)),
}


def jobs(full: bool) -> Iterator[Figure]:
    for name, (case, tolerance) in CASES.items():
        yield Figure(
            f"Difference from the CPU: {name}",
            lambda name=name, case=case: disagreement(_on_cpu()[name], case()),
            at_most=tolerance,
        )
    if compute_capability() < 9 or jax.__version_info__ < (0, 11):
        print("Skipping the fused kernel: it needs a Hopper GPU and jax 0.11.", file=sys.stderr)
        return
    for name, case in FUSED.items():
        difference = functools.partial(_fused_difference, case)
        yield Figure(f"Difference of fused from unfused: {name}", difference, at_most=1e-5)


def _fused_difference(case: Callable[..., Any]) -> float:
    function, arguments = program_of(case, fused=True)
    traced = jax.jit(lambda: function(*arguments)).trace()
    if "mosaic_gpu" not in traced.lower(lowering_platforms=("cuda",)).as_text():
        raise RuntimeError("the fused kernel was not used")
    return disagreement(case(fused=False), case(fused=True))


@functools.cache
def _on_cpu() -> dict[str, np.ndarray]:
    """From a process that sees no GPU, and so makes all of the CPU's choices."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.npz")
        command = [sys.executable, "-m", "benchmarks.agreement", file]
        subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
        with np.load(file) as results:
            return dict(results)


if __name__ == "__main__":
    np.savez(sys.argv[1], **{name: np.asarray(case()) for name, (case, _) in CASES.items()})
