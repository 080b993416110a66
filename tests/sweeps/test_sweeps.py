import errno
import functools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxnet as jn
from jaxnet.sweeps.sweep import Sweep

GRID = {"scale": [1.0, 2.0], "sample": range(3)}
sweep = functools.partial(jn.sweep, progress=False)


class Draws:
    """A function to sweep, which logs its calls and can be made to raise at one of them."""

    def __init__(self):
        self.calls, self.raises = [], {}

    def __call__(self, scale, key, shift=0.0):
        self.calls.append(scale)
        if error := self.raises.get(len(self.calls)):
            raise error
        return {"draw": shift + scale * jax.random.normal(key, (2,)), "large": scale > 1}


@pytest.fixture
def draws():
    log = Draws()

    def function(scale, key, shift=0.0):
        return log(scale, key, shift)

    function.log = log
    return function


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_results_are_labelled_and_saved_with_their_origin(draws, tmp_path):
    data = sweep(draws, GRID, out=tmp_path, seed=7, settings={"shift": 100}, dims={"draw": ["i"]})
    assert data["draw"].dims == ("scale", "sample", "i")
    assert data["large"].values.tolist() == [[False] * 3, [True] * 3]
    assert np.unique(data["draw"]).size == 12 and (data["draw"] > 90).all()
    assert (data.seed, data.attrs["shift"], data.jax_version) == (7, 100, jax.__version__)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "sweep.nc"), data)


def test_a_cell_depends_on_the_seed_and_itself_alone(draws):
    whole = sweep(draws, {"scale": [1, 0.1 * 3, 2], "sample": range(3)})["draw"]
    part = sweep(draws, {"sample": [2, 0], "scale": jnp.array([0.3, 1.0])})["draw"]
    np.testing.assert_array_equal(part.values[0], whole.values[[1, 0], 2])
    assert not np.isin(sweep(draws, GRID, seed=1)["draw"], whole).any()


def test_batching_changes_no_number():
    def one(size, load, key):
        return load + jax.random.bits(key, dtype=jnp.uint8)

    def many(size, load, key):
        batches.append(len(load))
        return jax.vmap(one, (None, 0, 0))(size, load, key)

    grid, batches = {"size": [2, 4], "load": [0.5, 1.5, 2.5], "sample": range(2)}, []
    together = Sweep(many, out=None, seed=0, batch=lambda size: size, progress=False).run(grid)
    xr.testing.assert_equal(together, sweep(one, grid))
    assert batches == [2, 2, 2, 4, 2]


def test_a_larger_grid_computes_only_what_is_new(draws, tmp_path):
    sweep(draws, GRID, out=tmp_path)
    draws.log.calls.clear()
    larger = {"scale": [1, 1.5, 2], "sample": range(4)}
    data = sweep(draws, larger, out=tmp_path)
    assert draws.log.calls == [1, 1.5, 1.5, 1.5, 1.5, 2]
    xr.testing.assert_equal(data, sweep(draws, larger))


def test_it_resumes_after_an_interrupt(draws, tmp_path):
    draws.log.raises[4] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        sweep(draws, GRID, out=tmp_path)
    data = sweep(draws, GRID, out=tmp_path)
    assert len(draws.log.calls) == 7
    xr.testing.assert_equal(data, sweep(draws, GRID))


def test_it_resumes_after_a_full_disk(draws, tmp_path, monkeypatch):
    def fsync(descriptor):
        if len(draws.log.calls) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        sweep(draws, GRID, out=tmp_path)
    assert len(list((tmp_path / "cells").iterdir())) == 2
    data = sweep(draws, GRID, out=tmp_path)
    assert len(draws.log.calls) == 7
    xr.testing.assert_equal(data, sweep(draws, GRID))


def test_a_damaged_cell_is_computed_again(draws, tmp_path):
    first = sweep(draws, GRID, out=tmp_path)
    next((tmp_path / "cells").iterdir()).write_bytes(b"PK")
    xr.testing.assert_equal(sweep(draws, GRID, out=tmp_path), first)
    assert len(draws.log.calls) == 7


def test_a_failed_cell_is_reported_and_retried(draws, tmp_path):
    draws.log.raises[2] = ZeroDivisionError("unlucky")
    with pytest.warns(UserWarning, match="1 of 6 cells failed.*scale=1.0, sample=1.*unlucky"):
        data = sweep(draws, GRID, out=tmp_path)
    assert data["failure"][0].values.tolist() == ["", "ZeroDivisionError: unlucky", ""]
    assert data["draw"].isnull().sum() == 2
    assert "unlucky" in next((tmp_path / "failures").iterdir()).read_text()
    xr.testing.assert_equal(sweep(draws, GRID, out=tmp_path), sweep(draws, GRID))
    assert not any((tmp_path / "failures").iterdir())


def test_a_function_that_never_works_raises_and_leaves_the_folder_free(draws, tmp_path):
    with pytest.raises(ZeroDivisionError):
        sweep(lambda scale: scale / 0, GRID, out=tmp_path)
    assert sweep(draws, GRID, out=tmp_path)["draw"].notnull().all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed 0, not 1"),
        ({"settings": {"shift": np.ones(2)}}, "shift None"),
        ({"grid": {"scale": [1.0]}}, "axes"),
        ({"function": lambda scale: scale}, "its code"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(draws, tmp_path, change, named):
    sweep(draws, GRID, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jn.InputError, match=named):
        sweep(**{"function": draws, "grid": GRID, "out": tmp_path, **change})
    assert contents(tmp_path) == before


def test_another_precision_is_refused(draws, tmp_path):
    sweep(draws, GRID, out=tmp_path)
    with jax.enable_x64(True), pytest.raises(jn.InputError, match="precision"):
        sweep(draws, GRID, out=tmp_path)


SCRIPT = """
import dataclasses, jax, numpy as np
GAIN, OPTIONS, WEIGHTS, UNUSED = 2.0, {"tau": 10}, np.eye(2), 5
@dataclasses.dataclass
class Model:
    leak: float
    def rate(self): return 7 * self.leak
model = Model(0.25)
@jax.jit
def helper(x): return x + 3
def function(scale):  # a comment
    return [helper(scale) * GAIN * w + OPTIONS["tau"] + model.rate() for w in WEIGHTS]
"""


def function_of(script):
    scope = {"__name__": "__main__"}
    exec(script, scope)
    return scope["function"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("2.0", "2.5", "GAIN"),
        ("10", "20", "OPTIONS"),
        ("np.eye(2)", "-np.eye(2)", "WEIGHTS"),
        ("+ 3", "+ 4", "helper"),
        ("0.25", "0.5", "model"),
        ("7 *", "8 *", "model"),
    ],
)
def test_an_edited_script_is_refused_unless_the_user_vouches_for_it(tmp_path, old, new, named):
    first = sweep(function_of(SCRIPT), GRID, out=tmp_path)
    harmless = "\n" + SCRIPT.replace("a comment", "another").replace(", 5", ", 6")
    sweep(function_of(harmless), GRID, out=tmp_path)
    edited = function_of(SCRIPT.replace(old, new))
    with pytest.raises(jn.InputError, match=named):
        sweep(edited, GRID, out=tmp_path)
    xr.testing.assert_equal(sweep(edited, GRID, out=tmp_path, check_code=False), first)


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ("[]", "damaged"), ('{"format_version": 99}', "newer")]
)
def test_an_unreadable_folder_is_refused(draws, tmp_path, text, message):
    (tmp_path / "sweep.json").write_text(text)
    with pytest.raises(jn.InputError, match=message):
        sweep(draws, GRID, out=tmp_path)


def test_the_first_format_stays_readable(tmp_path):
    settings = {"sweep seed": 0, "axes": ["n"], "precision": "float32"}
    manifest = {"format_version": 1, "settings": settings, "code": {}}
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    (tmp_path / "cells").mkdir()
    np.savez(tmp_path / "cells" / "e5d5f7c1d225fd6b13623ebb1b5b9d07.npz", value=[4, 2])
    data = sweep(lambda n, key: jax.random.key_data(key), {"n": [1, 2]}, out=tmp_path)
    assert data["value"].values.tolist() == [[4, 2], [3767008782, 407957661]]


def test_wrong_dims_are_refused_after_one_cell(draws):
    with pytest.raises(jn.InputError, match="2 axes of 'draw'"):
        sweep(draws, GRID, dims={"draw": ["i", "j"]})
    assert len(draws.log.calls) == 1


def test_several_grids_and_uneven_results_are_padded():
    grids = [{"n": [1], "kind": ["a"]}, {"n": [1, 2], "kind": ["b"]}]
    data = sweep(lambda n, kind: {"file": np.arange(n)}, grids)
    expected = [[[0, np.nan], [0, np.nan]], [[np.nan, np.nan], [0, 1]]]
    np.testing.assert_array_equal(data["file"], expected)


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        ([1, 2], jn.InputError, "map names"),
        ({"scale": []}, jn.InputError, "must have values"),
        ({"scale": [1, 1.0]}, jn.InputError, "each once"),
        ({"scale": 3}, jn.InputError, "list of values"),
        ({"scale": [np.nan]}, jn.InputError, "numbers or text"),
        ({"scale": [(1, 2)]}, jn.InputError, "numbers or text"),
        ({"scale": [1], "shfit": [1]}, jn.InputError, "shfit"),
        ({"scale": range(10**12)}, jn.TooLargeError, "cells"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(draws, grid, error, message):
    with pytest.raises(error, match=message):
        sweep(draws, grid)
    assert not draws.log.calls
