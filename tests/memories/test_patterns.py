import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

import jaxnet as jn
from jaxnet.memories.random_table import lowest, random_words

KEY = jax.random.key(0)


def test_random_patterns_are_unbiased_and_independent():
    patterns = np.asarray(jn.random_patterns(KEY, 200, 1001))
    assert set(np.unique(patterns)) == {-1, 1}
    assert abs(patterns.mean()) < 4 / np.sqrt(patterns.size)
    for rows in patterns, patterns.T:
        overlaps = (rows @ rows.T)[np.triu_indices(len(rows), 1)] / np.sqrt(rows.shape[1])
        assert overlaps.std() == pytest.approx(1, abs=0.02)
        assert abs(overlaps).max() < 5.5


def test_a_larger_set_extends_a_smaller_one_and_can_be_indexed():
    patterns = np.asarray(jn.random_patterns(KEY, 200, 1001))
    lazy = jn.RandomPatterns(KEY, 70, 300)
    np.testing.assert_array_equal(lazy, patterns[:70, :300])
    np.testing.assert_array_equal(lazy[-1], patterns[69, :300])
    np.testing.assert_array_equal(jax.jit(lambda i: lazy[i])(65), patterns[65, :300])
    with pytest.raises(IndexError):
        lazy[70]


def test_corrupt_flips_an_exact_number_of_uniformly_chosen_neurons():
    fractions = np.array([0, 0.15, 0.5, 1])[:, None]
    flipped = np.asarray(jn.corrupt(KEY, np.ones((2000, 41)), fractions)) < 0
    assert (flipped.sum(-1) == [[0], [6], [20], [41]]).all()
    np.testing.assert_allclose(flipped[1].mean(0), 6 / 41, atol=0.03)


def test_the_table_is_threefry_in_numpy_and_in_jax():
    seed, places = np.array([2**32 - 5, 77], np.uint32), np.arange(6, dtype=np.uint32) ** 13
    expected = threefry_2x32(jnp.asarray(seed), places.reshape(2, 3))
    for words in random_words, jax.jit(random_words):
        np.testing.assert_array_equal(words(seed, places[:3], places[3:]), expected)


def test_small_and_large_jobs_flip_the_same_neurons():
    few = jn.corrupt(KEY, np.ones((3, 41)), np.full((4, 1), 0.15))
    many = jn.corrupt(KEY, np.ones((2000, 41)), np.full((4, 1), 0.15))
    np.testing.assert_array_equal(few[0], many[0, :3])


def test_tied_scores_still_give_an_exact_number():
    scores = np.array([7, 3, 2**32 - 1, 3, 3, 0], jnp.uint32)
    marked = lowest(scores, np.arange(7)[:, None])
    np.testing.assert_array_equal(marked, np.array([4, 1, 5, 2, 3, 0]) < np.arange(7)[:, None])


def test_sparse_patterns_have_their_coding_level():
    patterns = jn.sparse_patterns(KEY, 400, 500, coding_level=0.1, exact=10).toarray()
    assert set(np.unique(patterns)) == {0, 1}
    assert (patterns[:10].sum(1) == 50).all()
    assert patterns[10:].sum(1).std() == pytest.approx(np.sqrt(45), rel=0.15)
    assert patterns.mean() == pytest.approx(0.1, abs=0.003)
    fewer = jn.sparse_patterns(KEY, 30, 500, coding_level=0.1, exact=10).toarray()
    np.testing.assert_array_equal(fewer, patterns[:30])
