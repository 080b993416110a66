import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from jaxnet.cli import gpu_advice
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


@pytest.mark.parametrize(
    ("cards", "installed", "system", "advice"),
    [
        ("9.0, 580.65.06", "", "linux", 'run: pip install "jax[cuda13]"'),
        ("9.0, 550.54.15", "", "linux", 'run: pip install "jax[cuda12]"'),
        ("9.0, 580.1\n7.0, 580.1", "cuda13", "linux", 'cuda13-pjrt && pip install "jax[cuda12]"'),
        ("8.0, 580.65.06", "cuda13", "linux", "JAX_PLATFORMS=cuda shows why"),
        ("8.6, 581.15", "", "win32", "WSL 2"),
        ("7.0, 515.43", "", "linux", "Update its driver"),
        ("3.7, 470.1", "", "linux", "needs 5.2"),
        ("No devices were found", "", "linux", "can't describe a GPU"),
    ],
)
def test_the_advice_fits_the_card(cards, installed, system, advice, capsys, monkeypatch):
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": "/usr/bin/nvidia-smi"}.get)
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(stdout=cards))
    monkeypatch.setattr(gpu_advice, "find_spec", lambda name: name == f"jax_{installed}_plugin")
    monkeypatch.setattr(gpu_advice, "sys", SimpleNamespace(platform=system))
    announce_device()
    assert advice in capsys.readouterr().err
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert gpu_advice.gpu_advice() is None


def test_an_out_that_cannot_be_a_folder_is_one_line(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    for out in (tmp_path / "file", tmp_path / "file" / "below"):
        assert main(["capacity", "--out", str(out)]) == 1
        assert capsys.readouterr().err.splitlines()[-1].startswith("jaxnet: ")
    assert (tmp_path / "file").read_text() == "mine"
