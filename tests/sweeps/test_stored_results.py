"""What is on disk reads back as it was written, and is never lost to a later run."""

import functools
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import xarray as xr

import jaxnet as jn
from jaxnet.cli.common import save_results
from jaxnet.cli.main import main
from jaxnet.sweeps.folders import Folder, as_npz
from jaxnet.sweeps.grids import Cell

sweep = functools.partial(jn.sweep, progress=False)


@pytest.mark.parametrize("released", [False, True])
def test_no_flipped_bit_reads_back_as_another_result(tmp_path, released):
    folder, cell = Folder(tmp_path), Cell({"n": 3})
    arrays = {"rate": np.arange(3.0), "peak": np.asarray(7)}
    folder.write(cell, arrays)
    [file] = tmp_path.glob("cells/*")
    content = file.read_bytes()
    if released:  # the same zip without its comment
        content = content[: content.rindex(b"PK\5\6") + 20] + b"\0\0"
    file.write_bytes(content)
    np.testing.assert_equal(folder.read(cell), arrays)
    for place in range(len(content)):
        for bit in (1, 16, 128):
            file.write_bytes(content[:place] + bytes([content[place] ^ bit]) + content[place + 1 :])
            if (read := folder.read(cell)) is not None:
                np.testing.assert_equal(read, arrays)


def test_a_cell_under_another_cells_name_is_computed_again(tmp_path):
    sweep(lambda n: 5 * n, {"n": [3]}, out=tmp_path)
    next(tmp_path.glob("cells/*")).write_bytes(as_npz(Cell({"n": 4}), {"value": np.asarray(20)}))
    assert sweep(lambda n: 5 * n, {"n": [3]}, out=tmp_path)["value"].item() == 15


def test_only_abandoned_partial_files_are_cleared(tmp_path, monkeypatch):
    cells = tmp_path / "cells"
    killed = (
        "import os, pathlib, sys; from jaxnet.files.atomic import write_atomically\n"
        "os.fsync = lambda _: os._exit(0); write_atomically(pathlib.Path(sys.argv[1]), b'half')"
    )
    subprocess.run([sys.executable, "-c", killed, cells / "cell"], check=True)
    assert len(list(cells.iterdir())) == 1
    elsewhere, old, mine = (cells / f".{n}.partial" for n in ("a" * 32, "b" * 32, "notes"))
    for file in (elsewhere, old, mine):
        file.touch()
    for file in (old, mine):
        os.utime(file, (0, 0))
    # Another sweep tidies the folder in the middle of each write.
    monkeypatch.setattr(os, "fsync", lambda _: Folder(tmp_path).tidy())
    sweep(lambda n: n, {"n": [3]}, out=tmp_path)
    assert set(cells.glob(".*")) == {elsewhere, mine}


def test_any_setting_is_saved(tmp_path):
    names = ["seed", "device", "format_version", "coordinates", "NAME", "CLASS", "_FillValue"]
    settings = {name: index for index, name in enumerate(names, 10)}
    odd = {"huge": -(3**50), "nul": "a\0b", "byte": "\udcff", "a/b": 1.5, "": 4, "τ": ""}
    data = sweep(lambda n, **_: n, {"n": [3]}, seed=6, settings=settings | odd, out=tmp_path)
    saved = xr.load_dataset(tmp_path / "sweep.nc").attrs
    assert saved == data.attrs
    assert {name: saved[f"setting_{name}"] for name in names} == settings
    assert (saved["seed"], int(saved["huge"]), saved["nul"]) == (6, -(3**50), r"a\x00b")
    assert (saved["setting_a%2Fb"], saved["setting_"], saved["τ"]) == (1.5, 4, "")


def test_a_dataset_is_replaced_only_by_one_that_contains_it(tmp_path):
    with warnings.catch_warnings(action="error"):
        for values in ([3, 5], [3, 5], [8, 5, 3]):
            sweep(lambda n: 2 * n, {"n": values}, out=tmp_path)
    with pytest.warns(UserWarning, match=r"sweep\.1\.nc"):
        sweep(lambda n: 2 * n, {"n": [3, 9]}, out=tmp_path)
    assert xr.load_dataset(tmp_path / "sweep.1.nc")["value"].values.tolist() == [16, 10, 6]

    for file in [tmp_path / "sweep.json", *tmp_path.glob("cells/*")]:
        file.unlink()
    with pytest.warns(UserWarning, match=r"sweep\.2\.nc"):
        sweep(lambda n: 7 * n, {"n": [3, 9, 11]}, out=tmp_path)
    assert xr.load_dataset(tmp_path / "sweep.2.nc")["value"].values.tolist() == [6, 18]


def test_a_results_other_files_move_aside_with_it(tmp_path):
    model = tmp_path / "tuned.jaxnet"
    save_results(tmp_path, "tune", xr.Dataset({"speed": 1.0}), companions=[model])
    model.write_text("first")
    with pytest.warns(UserWarning, match=r"tune\.1\.nc"):
        save_results(tmp_path, "tune", xr.Dataset({"speed": 2.0}), companions=[model])
    assert (tmp_path / "tuned.1.jaxnet").read_text() == "first"


def test_the_analysis_of_an_edited_file_keeps_the_earlier_one(tmp_path):
    def analyze(weight):
        file.write_text(f"pre,post,weight\nE,I,{weight}\nI,E,-0.3\n")
        assert main(["analyze", str(file), "--out", str(out)]) == 0
        return {path.name: path.read_bytes() for path in out.iterdir()}

    file, out = tmp_path / "pair.csv", tmp_path / "out"
    analyze(0.4)
    first = analyze(0.4)
    assert first.keys() == {"analyze.nc", "analyze.png"}
    with pytest.warns(UserWarning, match="kept as"):
        second = analyze(1.7)
    assert second["analyze.1.nc"] == first["analyze.nc"]
    assert second["analyze.1.png"] == first["analyze.png"] != second["analyze.png"]
