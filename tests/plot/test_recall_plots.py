import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import jaxnet as jn

STATES = np.array([[[1, -1, -1, -1, -1, -1], [1, 1, 1, -1, -1, -1]]])
OVERLAPS = np.array([[[0.1, 0.5, 0.0, -0.2], [0.0, 1.0, 0.1, -0.3]]])


def result(recorded=None, history=None):
    one = np.ones(1, int)
    return jn.Recall(STATES[:, -1], OVERLAPS[:, -1], -one, one, one > 0, one < 0, history, recorded)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_recall_figure_shows_what_was_recorded():
    assert_array_equal(jn.plot.recall(result()).lines[-1].get_ydata(), OVERLAPS[0, -1])
    assert_array_equal(jn.plot.recall(result("energy", [[0, -1]])).lines[0].get_ydata(), [0, -1])
    best = jn.plot.recall(result("overlaps", OVERLAPS)).lines[0]
    assert best.get_label() == "pattern 1"
    assert_array_equal(best.get_ydata(), [0.5, 1.0])
    with pytest.raises(jn.InputError, match="from 0 to 0"):
        jn.plot.recall(result(), trial=1)


def test_images_lie_side_by_side():
    drawn = jn.plot.images(STATES[0], (2, 3)).images[0].get_array().filled(9)
    assert_array_equal(drawn, [[1, 0, 0, 9, 1, 1, 1], [0, 0, 0, 9, 0, 0, 0]])
    with pytest.raises(jn.InputError, match=r"\(\.\.\., 4\)"):
        jn.plot.images(STATES, (2, 2))


def test_an_animation_has_a_frame_for_each_sweep(tmp_path):
    jn.plot.animate_recall(result("states", STATES), (2, 3)).save(tmp_path / "a.gif", "pillow")
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames == 2
    with pytest.raises(jn.InputError, match='record="states"'):
        jn.plot.animate_recall(result(), (2, 3))
