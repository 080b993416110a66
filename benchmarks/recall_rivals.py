"""Other ways to recall. Each takes patterns and cues, and returns the call to be timed.

With no number of `sweeps`, a rival runs to convergence and its time includes storing the patterns.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

Call = Callable[[], Any]


@jax.jit
def hebb_matrix(patterns: Array) -> Array:
    return patterns.T @ patterns - len(patterns) * jnp.eye(patterns.shape[1])


def next_spins(fields: Array, spins: Array) -> Array:
    return jnp.where(fields == 0, spins, jnp.sign(fields))


def plain_loop(patterns: Array, cues: Array, sweeps: int | None = None) -> Call:
    @jax.jit
    def sweep(matrix: Array, states: Array) -> Array:
        def update(i: Array, spins: Array) -> Array:
            # Half a self-connection keeps the spin at a tie. Reading it would copy every state.
            return spins.at[i].set(jnp.sign(matrix[i].at[i].set(0.5) @ spins))

        return lax.fori_loop(0, len(matrix), update, states.T).T

    return _sweeping(sweep, patterns, cues, sweeps)


def plain_dense(patterns: Array, cues: Array, sweeps: int) -> Call:
    sweep = jax.jit(lambda matrix, states: next_spins(states @ matrix, states))
    return _sweeping(sweep, patterns, cues, sweeps)


def plain_factored(patterns: Array, cues: Array, sweeps: int) -> Call:
    """On a GPU the default precision rounds the overlaps, and some spins come out wrong."""

    @jax.jit
    def run(patterns: Array, cues: Array) -> Array:
        def sweep(_: Array, states: Array) -> Array:
            return next_spins(states @ patterns.T @ patterns - len(patterns) * states, states)

        return lax.fori_loop(0, sweeps, sweep, cues)

    return lambda: run(patterns, cues)


def canns(patterns: Array, cues: Array, sweeps: int | None = None) -> Call:
    """Its own update, under `jit` and `vmap`, without its trainer, which takes P N^2 memory."""
    import brainpy.math
    from canns.models.brain_inspired import AmariHopfieldNetwork

    model = AmariHopfieldNetwork(num_neurons=patterns.shape[1], asyn=True)

    def one_trial(matrix: Array, state: Array) -> Array:
        model.W.value, model.s.value = matrix, state
        model.update(None)
        brainpy.math.random.seed(0)  # or its global key is left holding a tracer
        return model.s.value

    return _sweeping(jax.jit(jax.vmap(one_trial, (None, 0))), patterns, cues, sweeps)


def hopfieldkit(patterns: Array, cues: Array) -> Call:
    from hopfieldkit import HopfieldNetwork

    def run() -> np.ndarray:
        network = HopfieldNetwork(patterns.shape[1]).fit(np.asarray(patterns))
        return np.array([network.recall(cue, order="sequential") for cue in np.asarray(cues)])

    return run


@functools.cache
def _compiled_loop() -> Callable[..., None]:
    import numba

    @numba.njit(parallel=True)
    def relax(matrix: np.ndarray, all_fields: np.ndarray, states: np.ndarray) -> None:
        for trial in numba.prange(len(states)):
            fields, spins, flips = all_fields[trial], states[trial], 1
            while flips:
                flips = 0
                for i in range(len(spins)):
                    if fields[i] * spins[i] < 0:
                        spins[i], flips = -spins[i], flips + 1
                        change, row = np.int32(2 * spins[i]), matrix[i]
                        for j in range(len(row)):
                            fields[j] += change * row[j]

    return relax


def event_driven(patterns: Array, cues: Array) -> Call:
    """What an expert would compile: keep every field, and add a row of weights for each flip."""

    def run() -> np.ndarray:
        stored, states = np.asarray(patterns), np.asarray(cues)
        matrix = stored.T @ stored
        np.fill_diagonal(matrix, 0)
        fields, spins = (states @ matrix).astype(np.int32), states.astype(np.int8)
        _compiled_loop()(matrix.astype(np.int16), fields, spins)
        return spins

    return run


def _sweeping(sweep: Callable, patterns: Array, cues: Array, sweeps: int | None) -> Call:
    def to_convergence() -> Array:
        matrix, states = hebb_matrix(patterns), cues
        while not jnp.array_equal(new := sweep(matrix, states), states):
            states = new
        return states

    def counted() -> Array:
        states = cues
        for _ in range(sweeps):
            states = sweep(matrix, states)
        return states

    if sweeps is None:
        return to_convergence
    matrix = hebb_matrix(patterns)
    return counted
