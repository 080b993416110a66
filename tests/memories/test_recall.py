"""The Hebb rule, against a plain loop over neurons."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from plain_spins import (
    KEY,
    assert_equals_plain_loop,
    by_matrix,
    correlated,
    hebb,
    noisy_cues,
    signs,
    trajectory,
)

import jaxnet as jn
from jaxnet.core.hardware import assume
from jaxnet.memories.digits import SATURATION, contract, join, split


@pytest.mark.parametrize("update", ["sequential", "random", "parallel"])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**31), count=st.integers(1, 40), similarity=st.floats(0, 1))
def test_recall_equals_the_plain_loop(update, seed, count, similarity):
    patterns = correlated(seed, 40, 263, similarity**3)
    cues = noisy_cues(seed, patterns, 12)
    out = jn.recall(jn.Hopfield(patterns, count=count), cues, update, key=KEY)
    stored = patterns * (np.arange(40) < count)[:, None]
    assert_equals_plain_loop(out, stored, cues, update)


@given(seed=st.integers(0, 2**31), count=st.integers(1, 40))
def test_energy_never_rises_under_sequential_updates(seed, count):
    memory = jn.Hopfield(signs(seed, 40, 100), count=count)
    out = jn.recall(memory, signs(seed + 1, 12, 100), max_sweeps=30, record="energy")
    assert (np.diff(out.history) <= 0).all()
    assert (out.history[:, 0] > out.history[:, -1]).any()
    assert_array_equal(out.history[:, -1], out.energy)


@pytest.mark.parametrize(
    ("update", "count", "size", "plan"),
    [
        ("sequential", 1, 1, {}),
        (
            "sequential",
            50,
            300,
            {"stages": ((16, 16), (4, 4), (1, 1)), "block": 48, "on_gpu": True},
        ),
        ("parallel", 50, 700, {"on_gpu": True}),
        ("parallel", 50, 300, {"stages": ((16, 16), (9, 3)), "block": 112, "keep_blocks": False}),
        ("random", 2100, 67, {"on_gpu": True, "block": 32}),
    ],
)
def test_any_size_and_layout_equals_the_plain_loop(replan, update, count, size, plan):
    replan(**plan)
    patterns = correlated(0, count, size, 0.1)
    cues = noisy_cues(1, patterns, 37)
    out = jn.recall(jn.Hopfield(patterns), cues, update, key=KEY)
    assert_equals_plain_loop(out, patterns, cues, update)


def test_float64_changes_no_spin(float64):
    patterns = signs(0, 40, 263)
    cues = noisy_cues(1, patterns, 12)
    out = jn.recall(jn.Hopfield(patterns), cues)
    assert out.overlaps.dtype == np.float64
    assert_equals_plain_loop(out, patterns, cues, "sequential")


@pytest.mark.parametrize("bound", [127, 128, 32639, 32640, 2**23])
def test_products_from_digits_are_exact_or_keep_their_sign(bound):
    values = np.random.default_rng(0).integers(-bound, bound + 1, (6, 600))
    values[:2] = [[bound], [-bound]]
    pattern = np.concatenate([signs(1, 6, 600), np.ones((1, 600), int)])
    multiply = jax.jit(lambda v, x: join(contract(split(v, bound), x), 600 * bound))
    product = multiply(values.astype(np.int32), pattern.astype(np.int8))
    assert_array_equal(product, np.clip(values @ pattern.T, -SATURATION, SATURATION))


def test_saturated_fields_change_no_spin(monkeypatch, replan):
    monkeypatch.setattr("jaxnet.memories.digits.SATURATION", 2**11)
    replan(block=16)
    patterns = correlated(0, 40, 257, 0.6)
    cues = noisy_cues(1, patterns, 8, 0.47)
    assert_equals_plain_loop(jn.recall(jn.Hopfield(patterns), cues), patterns, cues, "sequential")


def test_a_perfect_recall_has_an_overlap_of_exactly_one():
    pattern = signs(0, 1, 41)  # 41 * (1 / 41) is below 1 in float32
    assert jn.recall(jn.Hopfield(pattern), pattern, "parallel").overlaps.item() == 1


def test_a_zero_field_keeps_the_spin():
    cues = np.array(list(itertools.product([-1, 1], repeat=2)))
    out = jn.recall(jn.Hopfield([[1, 1], [1, -1]]), cues.reshape(2, 2, 2), "parallel")
    assert_array_equal(out.states, cues.reshape(2, 2, 2))
    assert_array_equal(out.sweeps, np.ones((2, 2)))


def test_a_cycle_ends_as_it_would_after_max_sweeps():
    memory, cue = jn.Hopfield([[1, 1]]), np.array([1, -1])
    for sweeps in 0, 1, 2, 101, 102:
        out = jn.recall(memory, cue, "parallel", max_sweeps=sweeps)
        assert_array_equal(out.states, cue * (-1) ** sweeps)
        assert out.sweeps <= 3 and not out.converged and out.cycling == (sweeps > 1)


def test_the_history_carries_finished_trials_on(replan):
    replan(stages=((12, 12), (6, 3)))
    patterns = signs(0, 40, 263)
    cues = noisy_cues(1, patterns, 12)
    out = jn.recall(jn.Hopfield(patterns), cues, "parallel", record="overlaps")
    assert out.cycling.any() and out.converged.any()
    plain = trajectory(by_matrix(hebb(patterns)), cues, [None] * int(out.sweeps.max()))
    assert_allclose(out.history, plain @ patterns.T / 263, atol=1e-6)


@pytest.mark.parametrize(
    ("update", "plan"),
    [
        ("sequential", {}),
        ("random", {"keep_bits": True}),
        ("parallel", {"keep_blocks": False, "keep_bits": False, "block": 112}),
    ],
)
def test_regenerated_patterns_equal_stored_ones(replan, update, plan):
    replan(**plan)
    patterns = jn.RandomPatterns(KEY, 70, 300)
    stored = np.asarray(patterns, int)
    cues = noisy_cues(1, stored, 5)
    out = jn.recall(jn.Hopfield(patterns), cues, update, key=KEY)
    assert_equals_plain_loop(out, stored, cues, update)


def test_a_million_neurons_compile_to_less_than_ten_gibibytes(h100):
    memory = jn.Hopfield(jn.RandomPatterns(KEY, 146_801, 2**20))
    cues = jax.ShapeDtypeStruct((256, 2**20), jnp.int8)
    with assume(h100):
        use = jax.jit(jn.recall).lower(memory, cues).compile().memory_analysis()
    assert use.temp_size_in_bytes + use.output_size_in_bytes < 9 * 2**30


def test_sets_of_patterns_run_together_under_vmap(replan):
    replan(stages=((12, 12), (6, 3)))
    patterns, counts = signs(0, 3, 20, 64), np.array([3, 20, 11])
    cues = signs(1, 12, 64)
    run = jax.vmap(lambda patterns, count: jn.recall(jn.Hopfield(patterns, count=count), cues))
    together = jax.jit(run)(patterns, counts)
    for index, count in enumerate(counts):
        out = jax.tree.map(lambda array, index=index: np.asarray(array)[index], together)
        stored = patterns[index] * (np.arange(20) < count)[:, None]
        assert_equals_plain_loop(out, stored, cues, "sequential")


@pytest.mark.parametrize("update", ["sequential", "random"])
def test_visits_follow_the_boltzmann_distribution(update):
    patterns, trials, temperature = signs(3, 3, 5), 40_000, 0.8
    out = jn.recall(jn.Hopfield(patterns), np.ones((trials, 5)), update, temperature, KEY, 60)
    states = np.array(list(itertools.product([-1, 1], repeat=5)))
    weights = np.exp((states @ hebb(patterns) * states).sum(1) / (10 * temperature))
    expected = trials * weights / weights.sum()
    visits = np.bincount((np.asarray(out.states) > 0) @ 2 ** np.arange(5)[::-1], minlength=32)
    assert ((visits - expected) ** 2 / expected).sum() < 61  # chi-squared, p = 0.001
    assert (out.sweeps == 60).all() and not out.converged.any()


def test_noise_does_not_depend_on_the_layout_or_on_later_cues(replan):
    memory, cues = jn.Hopfield(signs(0, 9, 101)), signs(1, 11, 101)
    whole = jn.recall(memory, cues, "sequential", 0.7, KEY, 4)
    replan(stages=((3, 3),), block=16)
    assert_array_equal(
        jn.recall(memory, cues[:7], "sequential", 0.7, KEY, 4).states, whole.states[:7]
    )


def test_new_values_neither_recompile_nor_leak(caplog):
    def run(seed):
        memory = jn.Hopfield(signs(seed, 9, 101), count=1 + seed % 9)
        key, heat = jax.random.key(seed), 0.1 + seed / 100
        jn.recall(memory, signs(seed, 11, 101), "sequential", heat, key, 1 + seed % 3)

    run(0)
    arrays = len(jax.live_arrays())
    with jax.log_compiles():
        for seed in range(100):
            run(seed)
    assert "Compiling" not in caplog.text
    assert len(jax.live_arrays()) <= arrays
