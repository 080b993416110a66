"""Binary memories as plain NumPy loops over neurons, sharing nothing with jaxnet."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

KEY = jax.random.key(0)


def signs(seed, *shape):
    return np.random.default_rng(seed).choice([-1, 1], shape)


def noisy_cues(seed, patterns, trials, fraction=0.25):
    cued = patterns[np.arange(trials) % len(patterns)]
    return np.where(np.random.default_rng(seed).random(cued.shape) < fraction, -cued, cued)


def hebb(patterns):
    """N J, in integers."""
    matrix = patterns.T @ patterns
    np.fill_diagonal(matrix, 0)
    return matrix


def by_matrix(matrix):
    """The rule for one neuron, in a batch of states: the sign of its field, or itself at a tie."""

    def rule(states, i):
        field = states @ matrix[i]
        return np.where(field == 0, states[:, i], np.sign(field))

    return rule


def sweep(rule, states, order=None):
    """One sweep in the given order, or in parallel."""
    new = states.copy()
    for i in range(states.shape[1]) if order is None else order:
        new[:, i] = rule(states if order is None else new, i)
    return new


def trajectory(rule, cues, orders):
    """(trials, sweeps + 1, N), with a sweep for each of `orders`."""
    states = [np.asarray(cues)]
    for order in orders:
        states.append(sweep(rule, states[-1], order))
    return np.stack(states, 1)


def orders(update, key, size, sweeps):
    """The neurons that each sweep visits. A random order is jaxnet's, as it has to be."""
    if update != "random":
        return [range(size) if update == "sequential" else None] * sweeps
    keys = (jax.random.fold_in(jax.random.fold_in(key, 0), sweep) for sweep in range(sweeps))
    return [np.asarray(jax.random.permutation(key, size)) for key in keys]


def correlated(seed, count, size, similarity):
    return noisy_cues(seed, signs(seed, 1, size), count, (1 - similarity) / 2)


def assert_equals_plain_loop(out, patterns, cues, update):
    size, sweeps = patterns.shape[1], np.asarray(out.sweeps)
    plain = trajectory(by_matrix(hebb(patterns)), cues, orders(update, KEY, size, sweeps.max()))
    final, before = (plain[np.arange(len(cues)), sweeps - back] for back in (0, 1))
    assert_array_equal(out.states, final)
    assert_array_equal(out.converged, (final == before).all(1))
    assert_array_equal(out.cycling, ~np.asarray(out.converged))
    assert_allclose(out.overlaps, final @ patterns.T / size, atol=1e-6)
    energy = -(final @ hebb(patterns) * final).sum(1) / (2 * size)
    assert_allclose(out.energy, energy, rtol=1e-5, atol=1e-4)
    moves = (plain[:, 1:] != plain[:, :-1]).any(-1).sum(1)
    assert_array_equal(sweeps[out.converged], moves[out.converged] + 1)
