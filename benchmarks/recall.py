"""Recall in binary memories, beside plain JAX and other packages."""

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxnet as jn
from benchmarks import recall_rivals as rivals
from benchmarks.harness import ON_GPU, Figure, Job, Rival
from benchmarks.recall_rivals import Call

KEY, OTHER_KEY = jax.random.key(0), jax.random.key(1)
GIB = 2**30
FIRST_RECALL = """
import jax, jaxnet as jn
patterns = jn.random_patterns(jax.random.key(0), 5, 100)
jn.recall(jn.Hopfield(patterns), jn.corrupt(jax.random.key(1), patterns, 0.1)).states.tolist()
"""


def jobs(full: bool) -> Iterator[Job | Figure]:
    yield from () if ON_GPU else capacity_cells()
    yield from sequential()
    yield parallel()
    yield from large(full)
    start = partial(subprocess.check_call, [sys.executable, "-c", FIRST_RECALL])
    yield Job("Recall, N 100, from a cold start", lambda: start, within_seconds=2.0)
    yield from width(full)
    yield from against_theory(full)


def task(count: int, size: int, trials: int, wrong: float) -> tuple[Array, Array]:
    """Patterns, and a cue for each of the first few."""
    patterns = jn.random_patterns(KEY, count, size)
    return patterns, jn.corrupt(OTHER_KEY, patterns[np.arange(trials) % count], wrong)


def recalling(update: str, patterns: Array, cues: Array, sweeps: int | None = None) -> Call:
    if sweeps is None:
        return lambda: jn.recall(jn.Hopfield(patterns), cues, update).states
    memory = jn.Hopfield(patterns)
    return lambda: jn.recall(memory, cues, update, key=KEY, max_sweeps=sweeps).states


def capacity_cells() -> Iterator[Job]:
    """64 trials at each size's half load, storing included."""
    for size, load in {1000: 0.165, 4000: 0.152, 16_000: 0.1465}.items():
        setting = round(load * size), size, 64, 0.0
        compiled = Rival(lambda s=setting: rivals.event_driven(*task(*s)), 1, 2, "numba")
        yield Job(
            f"One capacity cell, N {size:,}, load {load}, 64 trials",
            lambda s=setting: recalling("sequential", *task(*s)),
            {"event-driven numba": compiled},
        )


def sequential() -> Iterator[Job]:
    if ON_GPU:
        name, setting, options = "4 sweeps, N 4096, P 512", (512, 4096, 512, 0.15), {"sweeps": 4}
    else:
        # An odd P with an even N leaves no ties, which each package breaks in its own way.
        name, setting, options = "to convergence, N 2048, load 0.14", (287, 2048, 128, 0.0), {}

    def states(method: Callable[..., Call]) -> Callable[[], Call]:
        return lambda: method(*task(*setting), **options)

    def mean_overlap(method: Callable[..., Call]) -> Callable[[], Call]:
        def prepare() -> Call:
            patterns, cues = task(*setting)
            call, overlap = method(patterns, cues, **options), jax.jit(jnp.vdot)
            cued = patterns[: len(cues)] / cues.size
            return lambda: overlap(call(), cued)

        return prepare

    others = {"plain JAX loop": Rival(states(rivals.plain_loop), must=80 if ON_GPU else 10)}
    if not ON_GPU:
        others["hopfieldkit"] = Rival(states(rivals.hopfieldkit), must=10, needs="hopfieldkit")
    name, ours = f"Sequential recall {name}, {setting[2]} cues", partial(recalling, "sequential")
    yield Job(name, states(ours), others)
    # canns visits the neurons in an order of its own, so only the mean overlap can agree.
    must, goal = (40, 120) if ON_GPU else (10, None)
    canns = Rival(mean_overlap(rivals.canns), must=must, goal=goal, needs="canns")
    yield Job(f"{name}: mean overlap", mean_overlap(ours), {"canns": canns}, tolerance=0.03)


def parallel() -> Job:
    count, size, trials = (4480, 32768, 1024) if ON_GPU else (573, 4096, 256)

    def ten_steps(method: Callable[..., Call]) -> Callable[[], Call]:
        def prepare() -> Call:
            call = method(*task(count, size, trials, 0.1), sweeps=10)
            # A GPU's rounding costs the factored rival some spins: there, compare their means.
            return (lambda: call().mean(0)) if ON_GPU else call

        return prepare

    others = {
        "plain JAX, dense": Rival(ten_steps(rivals.plain_dense), must=5 if ON_GPU else None),
        "plain JAX, factored": Rival(
            ten_steps(rivals.plain_factored), *((None, 2.2) if ON_GPU else (1.2, 3))
        ),
    }
    name = f"Parallel recall, 10 steps, N {size}, P {count}, {trials} cues"
    return Job(name, ten_steps(partial(recalling, "parallel")), others, tolerance=0.1 * ON_GPU)


def large(full: bool) -> Iterator[Job]:
    """Patterns that are never held whole. The time includes one pass for the cues' overlaps."""
    size, load, trials, sweeps = (2**20, 0.13, 256, 10) if ON_GPU else (2**17, 0.14, 16, 1)
    seconds, room = (0.7 * sweeps, 10 * GIB) if ON_GPU else (6.0, 2 * GIB)

    def prepare(update: str) -> Call:
        patterns = jn.RandomPatterns(KEY, round(load * size), size)
        return recalling(update, patterns, patterns[:trials], sweeps)

    for update in ("parallel", "sequential", "random")[: 3 if full else 2]:
        yield Job(
            f"Recall, {update} order, N {size}, load {load}, {trials} cues, sweeps: {sweeps}",
            partial(prepare, update),
            within_seconds=seconds if update == "parallel" else None,
            within_bytes=room,
        )


def width(full: bool) -> Iterator[Job]:
    """Each rule and order at sizes that nothing was tuned on, storing included."""

    def prepare(store: Callable, setting: tuple, options: dict[str, Any]) -> Call:
        patterns, cues = task(*setting, 0.1)
        return lambda: jn.recall(store(patterns), cues, key=KEY, **options).states

    def sparse(update: str) -> Call:
        patterns = jn.sparse_patterns(KEY, 5003, 5003, coding_level=0.02, exact=20)
        store = partial(jn.SparseMemory, threshold=0.66, coding_level=0.02)
        return lambda: jn.recall(store(patterns), patterns[:20], update).states

    hot = {"temperature": 0.3, "max_sweeps": 20}
    diluted = partial(jn.Hopfield, rule=jn.diluted_rule(KEY, inputs=100))
    cases = {
        "Hebb, one trial": (jn.Hopfield, (301, 3001, 1), {}),
        "Hebb, 10,000 trials": (jn.Hopfield, (31, 307, 10_000), {}),
        "Hebb, random order": (jn.Hopfield, (201, 1999, 100), {"update": "random"}),
        "Hebb, 20 sweeps at T = 0.3": (jn.Hopfield, (101, 1999, 100), hot),
        "Storkey": (partial(jn.Hopfield, rule="storkey"), (251, 997, 100), {}),
        "Storkey near capacity": (partial(jn.Hopfield, rule="storkey"), (1201, 2999, 64), {}),
        "pseudo-inverse": (partial(jn.Hopfield, rule="pseudoinverse"), (251, 997, 100), {}),
        "cubic": (jn.PolynomialMemory, (2003, 307, 100), {}),
        "diluted, 20 steps": (diluted, (30, 20_011, 10), {"update": "parallel", "max_sweeps": 20}),
    }
    for name, case in cases.items():
        yield Job(f"Recall, {name}, N {case[1][1]}, P {case[1][0]}", partial(prepare, *case))
    for update in ("sequential", "parallel")[: 1 + full]:
        yield Job(f"Recall, sparse coding, {update}, N 5003, P 5003", partial(sparse, update))


def against_theory(full: bool) -> Iterator[Figure]:
    def graded() -> float:
        patterns, cues = task(40, 2000, 40, 0.1)
        net = jn.Hopfield(patterns).graded(2.0)
        return float((net.gain(jn.simulate(net, cues, 30.0).final) * patterns).mean())

    def diluted(load: float) -> float:
        patterns, cues = task(round(100 * load), 100_000, 8, 0.0)
        memory = jn.Hopfield(patterns, jn.diluted_rule(OTHER_KEY, inputs=100))
        return float(jn.recall(memory, cues, "parallel", max_sweeps=30).overlaps.diagonal().mean())

    yield Figure("Overlap of a graded memory, N 2000, P 40, gain tanh(2u)", graded, 0.942, 0.952)
    for load in (0.4, 0.2, 0.5, 0.8)[: 4 if full else 1]:
        overlap = 1.0
        for _ in range(1000):
            overlap = math.erf(overlap / math.sqrt(2 * load))
        name = f"Overlap of a diluted memory, N 100,000, P/K {load}"
        yield Figure(name, partial(diluted, load), overlap - 0.04, overlap + 0.04)
