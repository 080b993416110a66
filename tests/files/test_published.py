"""Public files, byte for byte as their authors saved them."""

import numpy as np
import pytest

import jaxnet as jn

COOK, VARSHNEY = "herm_full_edgelist.csv", "NeuronConnectFormatted.xlsx"
WHITE, FLY = "aconnectome_white_1986_whole.csv", "connectivity_matrix_drosophila_janelia.npy"


def matrix_of(loaded):
    return np.asarray(loaded.weights.as_matrix(), float)


@pytest.mark.parametrize(
    ("file", "options", "cells", "total", "radius", "ashl_to_aval"),
    [
        (FLY, {"rows": "pre"}, 152, 129_473, 899.2387, None),
        ("PBconnectivity.mat", {"rows": "pre", "name": "PBa"}, 60, 3009.92, 172.3989, None),
        ("saved_weights.npz", {"rows": "post", "name": "W_rec"}, 50, -0.63251, 1.3105, None),
        (COOK, {"where": {"type": "chemical"}}, 419, 27_019, 107.4312, 15),
        (COOK, {"where": {"Type": "electrical"}}, 443, 12_683, 127.2423, None),
        (WHITE, {"where": {"type": "chemical"}}, 303, 7943, 29.9171, 2),
        (VARSHNEY, {"where": {"Type": ["S", "Sp"]}}, 279, 6394, 29.9171, 2),
        (VARSHNEY, {"where": {"Type": ["R", "Rp"]}}, 279, 6394, 29.9171, 2),
    ],
)
def test_facts(published, file, options, cells, total, radius, ashl_to_aval):
    loaded = jn.load_weights(published / file, **options)
    matrix = matrix_of(loaded)
    assert matrix.shape == (cells, cells)
    assert matrix.sum() == pytest.approx(total, rel=1e-5)
    assert np.abs(np.linalg.eigvals(matrix)).max() == pytest.approx(radius, rel=5e-5)
    if ashl_to_aval:
        ashl, aval = map(loaded.labels.index, ("ASHL", "AVAL"))
        assert (matrix[aval, ashl], matrix[ashl, aval]) == (ashl_to_aval, 0)


def test_presynaptic_rows_become_columns(published):
    bridge = matrix_of(jn.load_weights(published / "PBconnectivity.mat", "pre", "PBa"))
    assert np.flatnonzero((bridge < 0).any(axis=0)).tolist() == list(range(50, 60))
    fly = jn.load_weights(published / FLY, "pre", inhibitory=slice(110, 152))
    signs = np.where(np.arange(152) < 110, 1, -1)
    np.testing.assert_array_equal(matrix_of(fly), np.load(published / FLY).T * signs)


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (FLY, {}, "rows="),
        ("PBconnectivity.mat", {"rows": "pre"}, "'PBa', 'PBaBlank'.*name="),
        ("saved_weights.npz", {"rows": "post"}, "W_rec.*name="),
        ("saved_weights.npz", {"rows": "post", "name": "dale_ratio"}, "never unpickles"),
        (COOK, {}, "'chemical', 'electrical'.*where="),
        (VARSHNEY, {"where": {"Type": ["S", "R"]}}, "other way round"),
    ],
)
def test_nothing_is_guessed(published, file, options, message):
    with pytest.raises(jn.InputError, match=message):
        jn.load_weights(published / file, **options)


def test_mnist(published):
    with pytest.warns(UserWarning, match="last of the 785 columns"):
        digits = np.asarray(jn.load_patterns(published / "mnist_5k.csv.gz"))
    assert digits.shape == (5000, 784)
    assert (digits == 1).sum() == 520_651
    overlaps = digits[::500] @ digits[::500].T / 784
    assert overlaps[np.triu_indices(10, 1)].mean() == pytest.approx(0.667, abs=1e-3)
