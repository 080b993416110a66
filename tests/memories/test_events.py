"""Event-driven sweeps against a plain loop over neurons, and the choice of them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plain_spins import (
    KEY,
    assert_equals_plain_loop,
    by_matrix,
    correlated,
    hebb,
    noisy_cues,
    orders,
    signs,
    trajectory,
)

import jaxnet as jn
from jaxnet.core.hardware import assume
from jaxnet.memories.engine.bits import pack, sign_products
from jaxnet.memories.engine.event_plan import plan_events

ORDERED = pytest.mark.parametrize("update", ["sequential", "random"])


@pytest.mark.parametrize("terms", [1, 33, 2500])
def test_counting_bits_gives_the_dot_products(terms):
    left, right = signs(0, terms, 5), signs(1, 7, terms)
    multiply = jax.jit(lambda a, b: sign_products(pack(a, 0), pack(b, 1), terms))
    assert_array_equal(multiply(left.astype(np.int8), right.astype(np.int8)), (right @ left).T)


@ORDERED
@pytest.mark.parametrize("block_sweeps", [0, 2])
def test_hebb_recall_equals_the_plain_loop(by_events, update, block_sweeps):
    by_events(block_sweeps)
    patterns = signs(0, 60, 263)
    cues = noisy_cues(1, patterns, 12)
    for count in (60, 38, 2):  # an even count has ties
        out = jn.recall(jn.Hopfield(patterns, count=count), cues, update, key=KEY)
        assert_equals_plain_loop(out, patterns * (np.arange(60) < count)[:, None], cues, update)
        assert count < 60 or out.sweeps.max() > 4


def test_correlated_patterns_with_fields_past_int16(by_events, dtype):
    by_events()
    patterns = correlated(0, 900, 130, 0.9)
    cues = noisy_cues(1, patterns, 12, 0.48)
    assert abs(patterns @ hebb(patterns)).max() > 2**16
    out = jn.recall(jn.Hopfield(patterns), cues)
    assert out.states.dtype == dtype
    assert_equals_plain_loop(out, patterns, cues, "sequential")


@pytest.mark.parametrize("count", [2**15 - 1, 2**15])
def test_weights_at_the_edge_of_int16(count):
    patterns = np.repeat(signs(0, 1, 40), count, 0)
    memory, cues = jn.Hopfield(patterns), signs(1, 9, 40)
    assert (plan_events(memory.costs(True, False), 9, "sequential", 1000) is None) == (
        count == 2**15
    )
    assert_equals_plain_loop(jn.recall(memory, cues), patterns, cues, "sequential")


def test_regenerated_patterns_equal_stored_ones(by_events):
    by_events()
    patterns = jn.RandomPatterns(KEY, 70, 300)
    cues = noisy_cues(1, np.asarray(patterns, int), 5)
    out = jn.recall(jn.Hopfield(patterns), cues)
    assert_equals_plain_loop(out, np.asarray(patterns, int), cues, "sequential")


def whole_numbers(kind, size=150):
    """Matrices whose exact fields NumPy knows, and whose rounded ones would mislead."""
    random = np.random.default_rng(3)
    small = random.integers(-2, 3, (size, size))
    if kind == "ties":
        return hebb(signs(0, 24, size)) * (np.arange(size) != 7)[:, None]
    if kind == "rows of unlike size":
        return (small + small.T) * 10 ** (np.arange(size) % 12)[:, None]
    if kind == "beyond 16 bits":  # where the two large weights cancel, the rest decide
        return small + 10**5 * (
            np.roll(np.eye(size, dtype=int), 1, 1) + np.roll(np.eye(size, dtype=int), 2, 1)
        )
    return small


@pytest.mark.parametrize("kind", ["ties", "rows of unlike size", "beyond 16 bits", "asymmetric"])
@pytest.mark.parametrize(("update", "unit"), [("sequential", 1 / 7), ("random", 3e-15)])
def test_any_dense_matrix_equals_the_plain_loop(by_events, dtype, kind, update, unit):
    by_events()
    patterns, cues, matrix = signs(0, 3, 150), signs(1, 7, 150), whole_numbers(kind)
    out = jn.recall(jn.Hopfield(patterns, unit * matrix), cues, update, key=KEY, max_sweeps=40)
    final = trajectory(by_matrix(matrix), cues, orders(update, KEY, 150, 40))[:, -1]
    assert_array_equal(out.states, final)
    assert_allclose(out.overlaps, final @ patterns.T / 150, atol=1e-6)
    energy = -unit * (final @ matrix * final).sum(1) / 2
    assert_allclose(out.energy, energy, atol=1e-5 * abs(energy).max())


@pytest.mark.parametrize("max_sweeps", [None, 20, 21])
def test_a_cycle_is_found_at_the_same_sweep_across_a_handover(by_events, replan, max_sweeps):
    rotation = np.kron(np.eye(3), [[0, 1], [-1, 0]]) + np.eye(6, k=-2) * 0.5
    memory, cues = jn.Hopfield(signs(0, 1, 6), rotation), signs(1, 11, 6)
    replan()
    expected = jn.recall(memory, cues, max_sweeps=max_sweeps)
    assert expected.cycling.all()
    for block_sweeps in range(4):
        by_events(block_sweeps)
        assert eqx.tree_equal(jn.recall(memory, cues, max_sweeps=max_sweeps), expected)


@ORDERED
def test_sets_of_patterns_under_jit_and_vmap(update):
    patterns, cues = signs(0, 2, 50, 260), signs(1, 3, 60, 260)

    def run(patterns, cues):
        assert (
            plan_events(jn.Hopfield(patterns).costs(True, False), 60, update, 1000).block_sweeps
            == 0
        )
        return jn.recall(jn.Hopfield(patterns), cues, update, key=KEY)

    together = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(patterns, cues)
    out = jax.tree.map(lambda array: np.asarray(array)[1, 2], together)
    assert_equals_plain_loop(out, patterns[1], cues[2], update)


def test_the_energy_has_its_gradient_in_the_weights(by_events):
    by_events()
    patterns, matrix = signs(0, 3, 20), jnp.asarray(hebb(signs(0, 3, 20)), float)

    def energy(matrix):
        return jn.recall(jn.Hopfield(patterns, matrix), patterns[0]).energy

    final = jn.recall(jn.Hopfield(patterns), patterns[0]).states
    assert_allclose(jax.grad(energy)(matrix), -np.outer(final, final) / 2)


def test_the_matrix_is_stored_only_where_it_pays_and_fits(h100, monkeypatch):
    def block_sweeps(size, load, limit=1000):
        memory = jn.Hopfield(jn.RandomPatterns(KEY, round(load * size), size))
        plan = plan_events(memory.costs(True, False), 64, "sequential", limit)
        return plan and plan.block_sweeps

    monkeypatch.setattr("jaxnet.memories.plan.free_bytes", lambda: 2**33)
    assert block_sweeps(16_000, 0.146) == 0
    assert block_sweeps(16_000, 0.01) > 4
    assert block_sweeps(16_000, 0.146, limit=2) is None
    assert block_sweeps(64_000, 0.146) is None
    with assume(h100):
        assert block_sweeps(16_000, 0.146) is None
