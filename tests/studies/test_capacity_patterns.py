"""Capacity for a user's own patterns."""

import json

import numpy as np
import pytest
import xarray as xr
from plain_spins import correlated, signs
from scipy.linalg import hadamard

import jaxnet as jn
from jaxnet.cli.main import main

QUIET = {"progress": False}


@pytest.mark.parametrize("rule", ["hebb", "pseudoinverse"])
def test_orthogonal_patterns_are_held_until_they_span_everything(rule):
    data = jn.capacity(patterns=hadamard(32), rule=rule, samples=2, **QUIET)
    assert data["half_load"].item() == pytest.approx(31.5 / 32)


def test_each_sample_stores_its_own_choice_whatever_the_files_order():
    # The first ten are so alike that Hebb's rule would hold none of any four of them.
    patterns = np.concatenate([correlated(0, 10, 200, 0.9), signs(1, 190, 200)])
    data = jn.capacity(loads=[0.02], patterns=patterns, **QUIET)
    assert data["retrieved"].mean() > 0.9 and data.attrs["criterion"] == 1


def test_a_rule_that_holds_them_all_says_so():
    with pytest.warns(UserWarning, match="still retrieved with 9 stored"):
        data = jn.capacity(patterns=signs(0, 9, 64), rule="pseudoinverse", **QUIET)
    assert data["half_load"].isnull().all() and data["patterns"].max() == 9


def test_a_criterion_that_needs_no_memory_is_pointed_out():
    with pytest.warns(UserWarning, match="with nothing stored"):
        jn.capacity(loads=[0.05], patterns=correlated(0, 9, 99, 0.9), criterion=0.8, **QUIET)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": 50}, "have 64 neurons"),
        ({"loads": [0.5]}, "only 9 were given"),
        ({"degree": 3}, "don't go with `degree`"),
        ({"patterns": np.eye(9)}, r"only \+1 and -1"),
        ({"patterns": np.ones(9)}, r"shape \(P, N\)"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(jn.InputError, match=message):
        jn.capacity(**{"patterns": signs(0, 9, 64)} | options)


def test_the_command_compares_rules_and_keeps_files_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["capacity", "--patterns", "grey.csv", "--samples", "4", "--json"]
    command += ["--label-column", "0", "--rule", "hebb,pseudoinverse"]
    held = []
    for similarity in (0, 0.7):
        grey = 100 + 50 * correlated(0, 60, 40, similarity)
        np.savetxt("grey.csv", np.c_[np.arange(60) % 7, grey], "%d", ",")
        assert main(command) == 0
        rows = json.loads(capsys.readouterr().out)
        assert [(row["size"], row["criterion"]) for row in rows] == 2 * [(40, 1)]
        held.append({row["rule"]: row["patterns_held"] for row in rows})
    assert held[0]["hebb"] > 2 * held[1]["hebb"] and held[1]["pseudoinverse"] > 10
    saved = [xr.load_dataset(path) for path in tmp_path.glob("*/capacity-*/capacity.nc")]
    assert [data["half_load"].dims for data in saved] == 2 * [("rule", "size")]


def test_studies_share_a_figure_with_a_legend():
    ax = None
    for rule in ("hebb", "pseudoinverse"):
        data = jn.capacity(patterns=hadamard(32), rule=rule, samples=2, **QUIET)
        ax = jn.plot.capacity(data, ax, label=f"${rule}^$")
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().texts] == ["$hebb^$", "$pseudoinverse^$"]
    assert len({points[0].get_color() for points in ax.containers}) == 2
    assert ax.containers[0][0].get_xdata().max() == 32


@pytest.mark.slow
def test_only_the_pseudoinverse_holds_many_digits(published):
    digits = jn.load_patterns(published / "mnist_5k.csv.gz", label_column=-1)
    held = {
        rule: 784 * jn.capacity(patterns=digits, rule=rule, samples=4, **QUIET)["half_load"].item()
        for rule in ("hebb", "pseudoinverse")
    }
    assert 2 < held["hebb"] < 3.5 and 500 < held["pseudoinverse"] < 540
