"""The contract of `AbstractMemory`: a memory that says only what its fields are."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plain_spins import KEY, noisy_cues, orders, signs, trajectory

import jaxnet as jn

UPDATES = pytest.mark.parametrize("update", ["sequential", "random", "parallel"])


class Toy(jn.AbstractMemory):
    """Each pattern pulls by a function of its overlap with the other neurons."""

    patterns: jax.Array
    pull: Callable

    def local_fields(self, state):
        others = (self.patterns @ state)[:, None] - self.patterns * state
        return (self.patterns * self.pull(others)).sum(axis=0) / len(state)


def rectified_square(overlaps):
    return (overlaps > 0) * overlaps**2


def plain_rule(patterns):
    def rule(states, i):
        others = np.delete(states, i, 1) @ np.delete(patterns, i, 1).T
        field = rectified_square(others) @ patterns[:, i]
        return np.where(field == 0, states[:, i], np.sign(field))

    return rule


@UPDATES
def test_recall_equals_the_plain_loop(dtype, update):
    patterns = signs(1, 70, 37)
    cues = noisy_cues(2, patterns, 21, 0.3)
    memory = Toy(patterns, rectified_square)
    out = jn.recall(memory, cues.reshape(3, 7, 37), update, key=KEY, max_sweeps=4, record="states")
    plain = trajectory(plain_rule(patterns), cues, orders(update, KEY, 37, 4))
    assert (plain[:, 1] != plain[:, 2]).any()
    np.testing.assert_array_equal(out.history.reshape(plain.shape), plain)
    np.testing.assert_allclose(out.overlaps[0], plain[:7, -1] @ patterns.T / 37, atol=1e-6)


@UPDATES
@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_with_hebbs_fields_it_is_the_hopfield_network(update, temperature):
    patterns = signs(3, 9, 64)
    cues, memories = noisy_cues(4, patterns, 12), (Toy(patterns, jnp.array), jn.Hopfield(patterns))
    own, built_in = (jn.recall(each, cues, update, temperature, KEY, 6) for each in memories)
    np.testing.assert_array_equal(own.states, built_in.states)
    np.testing.assert_array_equal(own.sweeps, built_in.sweeps)
    np.testing.assert_allclose(own.energy, built_in.energy, rtol=1e-5)


def test_neurons_may_be_silent_at_zero():
    class Majority(jn.AbstractMemory):
        patterns: jax.Array
        silent = 0

        def local_fields(self, state):
            return state.sum() - state - 2.5

    cues = np.array([[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0]])
    out = jn.recall(Majority(jnp.ones((1, 6))), cues)
    np.testing.assert_array_equal(out.states, [6 * [0], 6 * [1]])


def test_a_changed_global_is_noticed():
    class Pulled(jn.AbstractMemory):
        patterns: jax.Array

        def local_fields(self, state):
            return direction * self.patterns[0]

    for direction in (1, -1):
        assert jn.recall(Pulled(signs(5, 1, 8)), np.ones(8)).overlaps[0] == direction


def test_capacity_takes_it_and_resumes(tmp_path):
    def hebbian(patterns, key):
        return Toy(patterns, jnp.array)

    grid = {"sizes": [100], "loads": [0.15, 0.25, 0.35], "trials": 16, "progress": False}
    own = jn.capacity(memory=hebbian, samples=6, out=tmp_path, **grid)
    built_in = jn.capacity(memory=lambda patterns, key: jn.Hopfield(patterns), samples=6, **grid)
    np.testing.assert_array_equal(own["final_overlap"], built_in["final_overlap"])
    hebb = jn.capacity(samples=12, **grid)  # on other patterns
    assert own["half_load"].item() == pytest.approx(hebb["half_load"].item(), abs=0.03)

    stamps = {cell: cell.stat().st_mtime_ns for cell in tmp_path.glob("cells/*")}
    jn.capacity(memory=hebbian, samples=7, out=tmp_path, **grid)
    assert len(stamps) == 18 and all(cell.stat().st_mtime_ns == t for cell, t in stamps.items())


def test_capacity_finds_its_transition_far_above_hebbs():
    data = jn.capacity(
        [30], memory=lambda patterns, _: Toy(patterns, rectified_square), samples=2, progress=False
    )
    assert 1 < data["half_load"].item() < 8


def test_bad_memories_name_the_cause():
    class Fieldless(jn.AbstractMemory):
        patterns: jax.Array

    class Short(Fieldless):
        def local_fields(self, state):
            return state[1:]

    with pytest.raises(jn.InputError, match="local_fields"):
        jn.recall(Fieldless(signs(0, 2, 8)), np.ones(8))
    with pytest.raises(jn.InputError, match=r"\(8,\), not \(7,\)"):
        jn.recall(Short(signs(0, 2, 8)), np.ones(8))
    with pytest.raises(jn.InputError, match=r"memory\(patterns, key\)"):
        jn.capacity([20], memory=jn.Hopfield(signs(0, 2, 20)), progress=False)
    with pytest.raises(jn.InputError, match="choose different memories"):
        jn.capacity([20], memory=lambda patterns, key: None, degree=3, progress=False)
