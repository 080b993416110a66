import jax
import numpy as np
import pytest
from scipy.optimize import nnls

import jaxnet as jn


def best_margin(patterns, neuron):
    """The exact optimum, as the distance from the origin to a convex hull."""
    points = np.delete(patterns * patterns[:, [neuron]], neuron, axis=1)
    system = np.vstack([points.T, np.ones(len(points))])
    mixture = nnls(system, np.eye(len(system))[-1])[0]
    return np.linalg.norm(mixture @ points / mixture.sum())


def test_each_neuron_gets_its_largest_possible_margin(dtype):
    patterns = jn.random_patterns(jax.random.key(0), 60, 60)
    matrix = np.asarray(jn.margin_rule(patterns))
    best = [best_margin(np.asarray(patterns, float), neuron) for neuron in range(60)]
    np.testing.assert_allclose(jn.margins(matrix, patterns).min(0), best, atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(matrix, axis=1), 1, rtol=1e-5)
    assert matrix.dtype == dtype and not matrix.diagonal().any()


def test_every_pattern_is_held_at_ten_times_hebbs_capacity():
    patterns = jn.random_patterns(jax.random.key(1), 300, 200)
    memory = jn.Hopfield(patterns, rule=jn.margin_rule)
    np.testing.assert_array_equal(jn.recall(memory, patterns).states, patterns)
    assert jn.margins(memory, patterns).min(0).mean() == pytest.approx(0.186, abs=0.06)


def test_patterns_beyond_a_traced_count_are_not_stored():
    patterns = jn.random_patterns(jax.random.key(0), 60, 60)
    padded = jax.jit(lambda count: jn.Hopfield(patterns, jn.margin_rule, count=count))(30)
    np.testing.assert_allclose(padded.weights.matrix, jn.margin_rule(patterns[:30]), atol=1e-3)


def test_a_neuron_that_cannot_store_two_patterns_still_stores_the_rest():
    patterns = np.array(jn.random_patterns(jax.random.key(2), 30, 60))
    patterns[1] = patterns[0] * np.where(np.arange(60) == 7, -1, 1)
    margins = np.asarray(jn.margins(jn.margin_rule(patterns), patterns))
    assert margins[2:].min() > 0.3 and np.delete(margins, 7, axis=1).min() > 0.3


def test_the_loss_reaches_a_margin_with_symmetric_weights():
    patterns = jn.random_patterns(jax.random.key(0), 30, 60)
    memory = jn.Hopfield(patterns, "storkey")
    assert jn.margins(memory, patterns).min() < 0.5
    rules = jn.Symmetric(), jn.ZeroDiagonal()
    loss = jn.MarginLoss(patterns, 0.7)
    model = jn.fit(memory, loss, lambda m: m.weights, 300, constraints=rules, progress=False).model
    assert jn.margins(model, patterns).min() > 0.69


def test_patterns_must_be_spins():
    with pytest.raises(jn.InputError, match="Convert 0/1"):
        jn.margin_rule([[0, 1, 1]])
