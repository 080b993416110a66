import json
import shutil
import subprocess
import sys

import numpy as np

from jaxnet.cli.common import announce_device, print_table
from jaxnet.cli.main import main


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "jaxnet", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "capacity" in done.stdout
    assert not imported & {"jax", "numpy", "matplotlib", "rich.console"}


def test_text_in_a_table_stays_text(capsys):
    print_table([{"label": "[bold]:smile:\x1b[2J", "x": np.float32(0.5)}], title="[red]")
    printed = capsys.readouterr().out
    assert "[bold]:smile:\\x1b[2J" in printed and "[red]" in printed and "\x1b" not in printed


def test_json_is_strict(capsys):
    print_table([{"a": np.nan, "b": np.array([np.inf, 1]), "c": np.int64(3)}], as_json=True)
    assert json.loads(capsys.readouterr().out) == [{"a": None, "b": [None, 1], "c": 3}]


def test_an_unused_gpu_is_pointed_out(capsys, monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": "/usr/bin/nvidia-smi"}.get)
    announce_device()
    assert "jax[cuda13]" in capsys.readouterr().err


def test_an_out_that_cannot_be_a_folder_is_one_line(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    for out in (tmp_path / "file", tmp_path / "file" / "below"):
        assert main(["capacity", "--out", str(out)]) == 1
        assert capsys.readouterr().err.splitlines()[-1].startswith("jaxnet: ")
    assert (tmp_path / "file").read_text() == "mine"
