"""Patterns of every age are tested, by the criterion that is reported, and old cells stay apart."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from plain_spins import hebb, signs
from scipy.special import erf

import jaxnet as jn
from jaxnet.studies import assays, predictions

QUIET = {"progress": False}
RELEASED = Path(__file__).parent / "format-1"


def newest_half(patterns):
    """A rule that holds the newer half of its patterns, and knows nothing of the rest."""
    return hebb(np.asarray(patterns)[len(patterns) // 2 :])


def test_capacity_and_basins_cue_old_and_new_patterns_alike():
    options = {"samples": 2, "trials": 4, "rule": newest_half, **QUIET}
    assert (jn.capacity(400, [0.04], **options)["retrieved"] == 0.5).all()
    with pytest.warns(UserWarning, match="does not rise"):
        basins = jn.basins([0.04], size=400, cue_overlaps=[0.8], **options)
    assert (basins["retrieved"] == 0.5).all()


@pytest.mark.parametrize(("count", "trials"), [(7, 3), (3, 7)])
def test_every_pattern_is_as_likely_to_be_cued(count, trials):
    keys = jax.random.split(jax.random.key(0), 700)
    cued = np.concatenate([assays.of_all_ages(key, count, trials) for key in keys])
    np.testing.assert_allclose(np.bincount(cued) / len(cued), 1 / count, rtol=0.1)


def test_storkeys_half_load_is_where_half_of_all_patterns_are_fixed_points():
    def fixed_fraction(patterns):
        matrix = np.zeros((150, 150))
        for pattern in patterns:
            learned = np.outer(pattern, pattern / 2 - matrix @ pattern)
            matrix = matrix * (1 + 2 / 150) + (learned + learned.T) / 150
            np.fill_diagonal(matrix, 0)
        return (patterns @ matrix * patterns > 0).all(1).mean()

    data = jn.capacity(150, samples=16, trials=24, rule="storkey", **QUIET)
    count = round(150 * data["half_load"].item())
    plain = np.mean([fixed_fraction(signs(seed, count, 150)) for seed in range(30)])
    assert plain == pytest.approx(0.5, abs=0.05)


def test_the_hebb_rule_as_a_function_gives_the_same_half_load_at_the_same_criterion():
    options = {"sizes": 200, "loads": [0.16, 0.2, 0.24], "samples": 24, "criterion": 0.8, **QUIET}
    named = jn.capacity(**options)
    own = jn.capacity(rule=lambda patterns: hebb(np.asarray(patterns)), **options)
    error = np.hypot(named["half_load_error"].item(), own["half_load_error"].item())
    assert own["half_load"].item() == pytest.approx(named["half_load"].item(), abs=3 * error)
    assert own["half_load"]["criterion"] == 0.8 and own["theory_load"].isnull().all()


def test_theories_follow_the_criterion():
    load = predictions.diluted(5000, 0.6, steps=50)["signal_to_noise"].load
    assert erf(0.6 / np.sqrt(2 * load)) == pytest.approx(0.6, abs=1e-5)
    assert predictions.hebb(100, 0.997999, "random")["replica"].load == pytest.approx(0.1, 1e-3)
    assert "does not apply" in predictions.hebb(100, 0.8, "parallel")["replica"].caveat
    assert predictions.sparse(0.985526, 0.1, 0.56)["replica"].load == pytest.approx(0.22, 1e-3)
    dense = predictions.polynomial(100, 1 - 2 * 0.0092, 3)
    assert dense["signal_to_noise"].load == pytest.approx(600 / 100**2, 0.01)
    assert np.isnan(dense["asymptote"].load)


def test_a_released_folder_of_the_hebb_rule_resumes(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / "hebb", tmp_path / "old")
    released = xr.load_dataset(folder / "capacity.nc")["final_overlap"]
    options = {"sizes": 40, "loads": [0.4], "samples": 1, "trials": 8, **QUIET}
    np.testing.assert_array_equal(jn.capacity(**options)["final_overlap"], released[:, 1:])
    monkeypatch.setattr(assays, "recall", None)
    with pytest.warns(UserWarning, match="kept as"):  # which has one more load
        resumed = jn.capacity(out=folder, **options)
    np.testing.assert_array_equal(resumed["final_overlap"], released[:, 1:])
    xr.testing.assert_equal(xr.load_dataset(folder / "capacity.1.nc")["final_overlap"], released)


def test_biased_cells_of_a_released_folder_are_kept_but_not_used(tmp_path):
    folder = shutil.copytree(RELEASED / "storkey", tmp_path / "old")
    before = {path.read_bytes() for path in folder.rglob("*.n*")}
    options = {"sizes": 40, "loads": [0.4], "samples": 1, "trials": 8, "rule": "storkey", **QUIET}
    with pytest.warns(UserWarning, match=r"kept as capacity\.1\.nc"):
        data = jn.capacity(out=folder, **options)
    xr.testing.assert_identical(data, jn.capacity(**options))
    assert data.attrs["measurement_version"] == 2 and len(list(folder.glob("cells/*.v2.npz"))) == 1
    assert before < {path.read_bytes() for path in folder.rglob("*.n*")}
