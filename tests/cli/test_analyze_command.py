import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import jaxnet as jn
from jaxnet.analysis import linearisation as system
from jaxnet.cli.main import main

PAIR = "pre,post,weight,type\nE,E,4,chemical\nE,I,4,chemical\nI,E,4.4,chemical\nI,I,4.4,chemical\n"


@pytest.fixture
def run(tmp_path, capsys):
    (tmp_path / "pair.csv").write_text(PAIR + "E,I,-9,electrical\n")

    def run(*options, file=True):
        arguments = [str(tmp_path / "pair.csv")] * file + ["--out", str(tmp_path), "--json"]
        status = main(["analyze", *arguments, *options])
        out, err = capsys.readouterr()
        return err if status else {row["quantity"]: row for row in json.loads(out)}

    return run


def test_a_file_gives_the_reference_values(run, tmp_path):
    rows = run("--where", "type=chemical", "--inhibitory", "I")
    values = [rows[name]["value"] for name in ("neurons", "peak gain", "Kreiss constant")]
    assert values == pytest.approx([2, 2.642518, 1.905101], abs=1e-6)
    assert (rows["Dale's law"]["value"], rows["stability"]["value"]) == ("obeyed", "stable")
    assert rows["time constant of mode 2"]["value"] == pytest.approx(1 / 1.4)
    assert xr.load_dataset(tmp_path / "analyze.nc")["dale_sign"].sel(neuron="I") == -1
    assert (tmp_path / "analyze.png").stat().st_size > 10_000


def test_an_unstable_network_has_no_gain(run):
    rows = run("--where", "type=chemical,electrical", "--radius", "3")
    assert rows["spectral radius"]["value"] == pytest.approx(3)
    assert (rows["stability"]["value"], rows["peak gain"]["value"]) == ("unstable", None)
    assert rows["Dale's law"]["note"].endswith("signs: E")


def test_the_built_in_network(run):
    rows = run(file=False)
    assert rows["spectral radius"]["value"] == pytest.approx(jn.theory.dale_radius(), rel=0.15)
    assert rows["peak gain"]["value"] > rows["Kreiss constant"]["value"] > 2


def test_errors_name_the_option(run):
    assert "--where type=chemical" in run()
    assert "COLUMN=VALUE" in run("--where", "chemical")
    assert "--rows needs a FILE" in run("--rows", "pre", file=False)


def test_a_large_network_is_reported_without_its_matrix(monkeypatch):
    monkeypatch.setattr(system, "DENSE_SIZE", 10)
    monkeypatch.setattr(system.Linearisation, "matrix", None)
    data = jn.analyze(jn.linear_network(jn.Diagonal(np.linspace(-1, 0.5, 601))))
    np.testing.assert_allclose(data["growth_rate"], -0.5 - np.arange(6) / 400, rtol=1e-6)
    assert (data["weights"].shape, data["peak_gain"]) == ((500, 500), 1)


def test_each_result_has_a_labelled_plot():
    net = jn.balanced_pair()
    for name in ("modes", "schur_form", "pseudospectrum", "transient_gain", "weights"):
        ax = getattr(jn.plot, name)(net if name == "weights" else getattr(jn, name)(net))
        assert ax.has_data() and ax.get_xlabel() and ax.get_ylabel()
        plt.close(ax.figure)
