import json

import numpy as np
import pytest
import xarray as xr
from scipy.special import erfinv

import jaxnet as jn
from jaxnet.cli.main import main
from jaxnet.studies import assays, capacity

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def hebb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hebb")
    return jn.capacity([1000], out=folder, **QUIET), folder


def test_the_half_load_of_a_thousand_neurons(hebb):
    data, folder = hebb
    assert data["half_load"].item() == pytest.approx(0.1653, abs=0.002)
    assert 1e-4 < data["half_load_error"].item() < 1e-3
    assert data["width"].item() == pytest.approx(0.59 / np.sqrt(1000), rel=0.1)
    assert data["retrieved"].dims == data["overlap"].dims == ("size", "load", "sample")
    overlap = data["retrieved_overlap"].sel(load=0.1).mean()
    assert overlap == pytest.approx(jn.theory.hopfield_overlap(0.1), abs=0.002)
    xr.testing.assert_identical(xr.load_dataset(folder / "capacity.nc"), data)


def test_the_command_reuses_the_cells_and_reports_them(hebb, capsys, monkeypatch):
    data, folder = hebb
    monkeypatch.setattr(assays, "recall", None)
    assert main(["capacity", "--sizes", "1000", "--out", str(folder), "--json"]) == 0
    printed = capsys.readouterr()
    [row] = json.loads(printed.out)
    assert row["half_load"] == data["half_load"].item()
    simple = 0.8**2 / (2 * erfinv(0.8) ** 2)  # the load at which m = erf(m / sqrt(2 load)) is 0.8
    assert (row["replica"], row["signal_to_noise"]) == pytest.approx((0.137906, simple), 1e-5)
    assert row["criterion"] == 0.8 and "does not apply to a fully connected" in printed.err
    assert "Running on" in printed.err and (folder / "capacity.png").stat().st_size > 10_000


def test_the_command_refuses_a_folder_of_other_settings(hebb, capsys):
    assert main(["capacity", "--sizes", "1000", "--trials", "8", "--out", str(hebb[1])]) == 1
    assert "trials 64, not 8" in capsys.readouterr().err


def test_plain_runs_with_other_settings_keep_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["capacity", "--sizes", "40,48", "--loads", "0.1,0.25,0.4,0.5", "--trials", "8"]
    for more in (["--samples", "2"], ["--samples", "3"], ["--samples", "2", "--seed", "1"]):
        assert main(command + more) == 0
    cells = sorted(len(list(folder.iterdir())) for folder in tmp_path.glob("*/cells/*/cells"))
    assert cells == [16, 24]
    results = [xr.load_dataset(path) for path in tmp_path.glob("*/capacity-*/capacity.nc")]
    assert sorted((data.seed, data.samples) for data in results) == [(0, 2), (0, 3), (1, 2)]
    assert "limit in N^(-2/3)" in capsys.readouterr().out


def test_padding_and_batching_change_no_number(monkeypatch):
    options = {"sizes": 40, "samples": 2, "trials": 8, **QUIET}
    alone = jn.capacity(loads=[0.1, 0.25, 0.4, 0.5], **options)["final_overlap"]
    monkeypatch.setattr(capacity, "sets_at_once", lambda *_: 3)
    together = jn.capacity(loads=[0.1, 0.4, 0.8], **options)["final_overlap"]
    xr.testing.assert_equal(*xr.align(alone, together))
    assert alone.sel(load=0.1).count() == 2 * 4  # four patterns make only four trials


def test_the_table_has_three_limits_and_each_fits_chi_squared(tmp_path, capsys):
    command = ["capacity", "--sizes", "800,100,300", "--samples", "4,16,8", "--json"]
    assert main([*command, "--out", str(tmp_path)]) == 0
    rows = {row["method"]: row for row in json.loads(capsys.readouterr().out)}
    data = xr.load_dataset(tmp_path / "capacity.nc")
    assert data["retrieved"].count("sample").max("load").values.tolist() == [16, 8, 4]
    x, errors = data["size"].values ** -0.5, data["half_load_error"].values
    misfit = np.polyfit(x, data["half_load"].values, 1, w=1 / errors, full=True)[1].item()
    assert rows["limit in N^(-1/2)"]["chi_squared"] == pytest.approx(misfit)
    crossing = rows["curves cross"]
    assert crossing["degrees_of_freedom"] == 1 and crossing["error"] < 0.01
    assert crossing["half_load"] == pytest.approx(0.14, abs=3 * crossing["error"])


def test_a_search_that_finds_no_transition_says_so_after_a_few_cells():
    with pytest.warns(UserWarning, match="still retrieved with 512 stored"):
        data = jn.capacity(32, rule=lambda _: np.eye(32), **QUIET)
    assert data["half_load"].isnull().all() and data["retrieved"].size < 8


def test_loads_that_miss_the_transition_give_no_half_load():
    with pytest.warns(UserWarning, match="does not fall through one half"):
        data = jn.capacity(40, [0.025, 0.05], samples=2, trials=8, **QUIET)
    assert data["half_load"].isnull().all()


def test_the_pseudoinverse_fails_when_the_patterns_span_everything():
    data = jn.capacity(32, [0.5, 0.9, 1.1], samples=2, rule="pseudoinverse", **QUIET)
    assert data["retrieved"].mean("sample").values.tolist() == [[1, 1, 0]]


def test_a_rule_of_the_users_own_that_stores_nothing_retrieves_nothing():
    def forget_if_many(patterns):
        return (len(patterns) < 10) * np.eye(32)

    data = jn.capacity(32, samples=1, rule=forget_if_many, **QUIET)
    assert data["half_load"].item() == pytest.approx(9.5 / 32)


def test_a_dense_memory_follows_its_theory():
    data = jn.capacity(60, [0.045, 0.051, 0.0711, 0.08], samples=8, degree=3, **QUIET)
    expected = jn.theory.dense_half_count(60, 3) / 60**2
    assert data["half_load"].item() == pytest.approx(expected, rel=0.1)


def test_a_diluted_network_follows_the_signal_to_noise_map():
    data = jn.capacity(4000, [0.2, 0.3, 1.0], samples=1, trials=4, inputs=20, **QUIET)
    expected = jn.theory.signal_to_noise_overlap([3 / 20, 5 / 20, 1.0])  # P - 1 others interfere
    np.testing.assert_allclose(data["overlap"].values.ravel(), expected, atol=0.06)
    assert len(jn.plot.overlap(data).get_legend().get_texts()) == 2


def test_a_sparse_memory_follows_its_theory():
    data = jn.capacity(1000, [0.22, 0.9], samples=1, coding_level=0.1, **QUIET)
    assert data.attrs["threshold"] == 0.56
    assert data["overlap"].values[0, 0, 0] == pytest.approx(0.9855, abs=0.015)
    assert data["retrieved"].values[0, 1, 0] < 0.2


def test_background_firing_takes_away_capacity(tmp_path, capsys):
    command = ["capacity", "--coding-level", "0.1", "--background", "0,0.1", "--sizes", "200"]
    assert main([*command, "--samples", "1", "--json", "--out", str(tmp_path)]) == 0
    silent, noisy = json.loads(capsys.readouterr().out)
    assert 0.4 < silent["capacity"] < 0.8 and noisy["capacity"] < 0.6 * silent["capacity"]


def test_basins_are_smaller_than_amari_and_maginu_predict():
    data = jn.basins([0.1], size=1000, samples=2, **QUIET)
    assert data["critical_overlap"].item() == pytest.approx(0.34, abs=0.04)
    assert data["amari_maginu_overlap"].item() == pytest.approx(0.2094, abs=1e-4)
    [points] = jn.plot.basins(data).containers
    assert points[0].get_ydata() == data["critical_overlap"].values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sizes 10,x", "whole numbers"),
        ("--sizes 0", "at least 2"),
        ("--sizes 100,100", "each once"),
        ("--sizes 100 --loads 0.001", "stores no pattern"),
        ("--loads nan", "`loads`"),
        ("--sizes 1000000000000", "GiB"),
        ("--sizes 1000000 --rule storkey", "GiB"),
        ("--degree 9", "GiB"),
        ("--samples 0", "--samples"),
        ("--rule oja", "--rule"),
        ("--rule hebb,hebb", "each once"),
        ("--sizes 100,200 --samples 1,2,3", "one for each of the 2 sizes"),
        ("--patterns no-such-file.csv", "no-such-file.csv"),
        ("--label-column 0", "--patterns"),
        ("--degree 3 --inputs 10", "different memories"),
        ("--inputs 100 --sizes 50", "below the 50 neurons"),
        ("--threshold 0.5", "coding_level"),
        ("--coding-level 1.5", "coding_level"),
        ("--background 0.1", "--coding-level"),
        ("--coding-level 0.1,0.2 --loads 1", "--loads"),
        ("--criterion 2", "at most 1"),
        ("--processes 2", "give all three"),
        ("--no-such-option", "No such option"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(options, message, tmp_path, capsys):
    assert main(["capacity", *options.split(), "--out", str(tmp_path / "out")]) != 0
    printed = capsys.readouterr()
    [line] = [line for line in printed.err.splitlines() if not line.startswith("Running on")]
    assert message in line and not printed.out and not (tmp_path / "out").exists()
