"""A sweep resumes only if all that its function reads is as it was."""

import functools
import importlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.stats

import jaxnet as jn
from jaxnet.sweeps.input_files import package_digest

sweep = functools.partial(jn.sweep, grid={"x": [1.0, 4.0]}, progress=False)

IMPORTS = """
import collections, dataclasses, enum, functools, logging, re, threading, typing
import equinox as eqx, jax, numpy as np, pandas as pd, scipy.interpolate, scipy.stats, xarray as xr
import jaxnet as jn
"""
# Each script's function gives x times the number that stands for @@.
SCRIPTS = {
    "class attribute": "class C:\n gain = @@\ndef f(x): return C.gain * x",
    "base class": "class B:\n def g(s): return @@\nclass C(B): pass\ndef f(x): return C().g() * x",
    "property": "class C:\n @property\n def g(s): return @@\ndef f(x): return C().g * x",
    "static method": "class C:\n @staticmethod\n def g(): return @@\ndef f(x): return C.g() * x",
    "slots": "class C:\n __slots__ = ['g']\nc = C(); c.g = @@\ndef f(x): return c.g * x",
    "enum": "class E(enum.Enum):\n G = @@\ndef f(x): return E.G.value * x",
    "named tuple": "class T(typing.NamedTuple):\n g: int = @@\nt = T()\ndef f(x): return t.g * x",
    "function attribute": "def g(): pass\ng.gain = @@\ndef f(x): return g.gain * x",
    "default factory": "d = collections.defaultdict(lambda: @@)\ndef f(x): return d['g'] * x",
    "distribution": "d = scipy.stats.uniform(0, 2 * @@)\ndef f(x): return d.mean() * x",
    "spline": "s = scipy.interpolate.CubicSpline([0, 1], [0, @@])\ndef f(x): return s(x)",
    "column names": "t = pd.DataFrame({@@: [1]})\ndef f(x): return t.columns[0] * x",
    "coordinates": "d = xr.Dataset(coords={'g': [@@]})\ndef f(x): return d['g'].item() * x",
    "pattern": "p = re.compile('@@')\ndef f(x): return int(p.pattern) * x",
    "generator": "r = np.random.default_rng(@@)\n"
    "def f(x): return 0 * r.random() + r.bit_generator.seed_seq.entropy * x",
    "beside a log": "s = {'g': @@, 'log': []}\ndef f(x): s['log'].append(x); return s['g'] * x",
    "beside a count": "s = {'g': @@, 'n': 0}\ndef f(x): s['n'] += 1; return s['g'] * x",
    "derivative rule": "g = jax.custom_jvp(lambda x: x)\ng.defjvp(lambda p, t: (p[0], @@ * t[0]))\n"
    "def f(x): return jax.grad(g)(1.0) * x",
    "module": "class M(eqx.Module):\n g: int\n def __call__(s, x): return s.g * x\n"
    "m = eqx.filter_jit(M(@@))\ndef f(x): return m(x)",
    "transformed": "g = jax.jit(jax.grad(lambda x: @@ * x))\ndef f(x): return g(1.0) * x",
    "cached": "@functools.cache\ndef g(): return @@\ndef f(x): return g() * x",
    "by name": "G = @@\ndef h(): return globals()['G']\ndef f(x): return h() * x",
    "network": "n = jn.linear_network(np.eye(2), @@)\ndef f(x): return np.mean(n.tau) * x",
    "with a lock": "G, lock, log = @@, threading.Lock(), logging.getLogger('f')\n"
    "def f(x):\n with lock: log.debug('cell')\n return G * x",
}


def function_of(name, gain):
    scope = {"__name__": "__main__"}
    exec(IMPORTS + SCRIPTS[name].replace("@@", str(gain)), scope)
    return scope["f"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_edit_is_refused_and_the_same_script_resumes(name, tmp_path):
    function = function_of(name, 3)
    sweep(function, out=tmp_path)
    with pytest.raises(jn.InputError, match="differs in"):
        sweep(function_of(name, 7), out=tmp_path)
    sweep(function, out=tmp_path)
    data = sweep(function_of(name, 3), grid={"x": [1.0, 4.0, 6.0]}, out=tmp_path)
    np.testing.assert_allclose(data["value"], [3, 12, 18])


def test_another_process_resumes_every_script(tmp_path):
    for name in SCRIPTS:
        sweep(function_of(name, 3), out=tmp_path / name)
    script = (
        "import test_sweep_inputs as t\n"
        "for name in t.SCRIPTS: t.sweep(t.function_of(name, 3), out=name)"
    )
    paths = os.pathsep.join(map(str, [Path(__file__).parent, Path(jn.__file__).parents[1]]))
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("source", scipy.stats.expon(0, 3), scipy.stats.expon(0, 7)),
        ("source", {1: 3}, {"1": 3}),
        ("precision", 3, 7),
        ("axes", 3, 7),
    ],
)
def test_no_setting_changes_unseen(name, first, second, tmp_path):
    def run(value):
        sweep(lambda x, **_: x, settings={name: value}, out=tmp_path, check_code=False)

    run(first)
    run(first)
    with pytest.raises(jn.InputError, match=f"other settings.*{name}"):
        run(second)


def test_swapped_parameters_are_an_edit(tmp_path):
    grid = {"a": [5], "b": [2]}
    sweep(lambda a, b: a - b, grid=grid, out=tmp_path)
    with pytest.raises(jn.InputError, match="its code"):
        sweep(lambda b, a: b - a, grid=grid, out=tmp_path)


def test_a_module_imported_inside_is_followed(tmp_path, monkeypatch):
    (tmp_path / "my_constants.py").write_text("GAIN = 3")
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        from my_constants import GAIN

        return GAIN * x

    sweep(function, out=tmp_path / "out")
    sweep(function, out=tmp_path / "out")
    sys.modules["my_constants"].GAIN = 7
    with pytest.raises(jn.InputError, match="GAIN"):
        sweep(function, out=tmp_path / "out")
    del sys.modules["my_constants"]


def test_an_installed_package_is_followed(tmp_path, monkeypatch):
    def installed(gain):
        (packages / "my_lab.py").write_text(f"def cell(x): return {gain} * x")
        sys.modules.pop("my_lab", None)
        package_digest.cache_clear()
        return importlib.import_module("my_lab").cell

    (packages := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(packages)
    for _ in range(2):
        sweep(installed(3), out=tmp_path / "out")
    with pytest.raises(jn.InputError, match="its package"):
        sweep(installed(70), out=tmp_path / "out")


def test_only_the_environment_variables_that_it_names_count(tmp_path, monkeypatch):
    def function(x):
        return float(os.environ.get("MY_GAIN", 3)) * x

    sweep(function, out=tmp_path)
    monkeypatch.setenv("MY_JOB", "12")
    sweep(function, out=tmp_path)
    monkeypatch.setenv("MY_GAIN", "7")
    with pytest.raises(jn.InputError, match="environment"):
        sweep(function, out=tmp_path)


def test_a_file_that_it_reads_counts_and_one_that_it_writes_does_not(tmp_path):
    def function(x):
        with (tmp_path / "log").open("a") as log:
            log.write("cell\n")
        return np.loadtxt(tmp_path / f"gain{x:g}.txt") * len((tmp_path / "log").read_text()[:1])

    for x in (1, 4):
        (tmp_path / f"gain{x}.txt").write_text("3")
    sweep(function, out=tmp_path / "out")
    (tmp_path / "log").write_text("cleared")
    sweep(function, out=tmp_path / "out")
    (tmp_path / "gain4.txt").write_text("7")
    with pytest.raises(jn.InputError, match=r"gain4\.txt"):
        sweep(function, out=tmp_path / "out")


def test_a_file_that_a_c_library_reads_counts(tmp_path):
    def write(gain):
        with h5py.File(path, "w") as file:
            file["gain"] = gain

    def function(x):
        with h5py.File(tmp_path / f"{'gain'}.h{2 + 3}") as file:
            return file["gain"][()] * x

    path = tmp_path / "gain.h5"
    write(3)
    sweep(function, out=tmp_path / "out")
    sweep(function, out=tmp_path / "out")
    write(7)
    with pytest.raises(jn.InputError, match=r"gain\.h5"):
        sweep(function, out=tmp_path / "out")


def test_what_cannot_be_compared_is_not_taken_as_unchanged(tmp_path):
    def function(x):
        return database.execute("select 3").fetchone()[0] * x

    database = sqlite3.connect(":memory:")
    sweep(function, out=tmp_path)
    with pytest.raises(jn.InputError, match="database, whose content can't be compared"):
        sweep(function, out=tmp_path)
    database.close()
    assert sweep(function, out=tmp_path, check_code=False)["value"].values.tolist() == [3, 12]


def test_what_another_program_says_is_not_taken_as_unchanged(tmp_path):
    def function(x):
        return x * float(subprocess.check_output([sys.executable, "-c", "print(3)"]))

    sweep(function, out=tmp_path)
    with pytest.raises(jn.InputError, match="reads another program"):
        sweep(function, out=tmp_path)
    assert sweep(function, out=tmp_path, check_code=False)["value"].values.tolist() == [3, 12]


def test_a_list_that_it_both_reads_and_extends_counts(tmp_path):
    def starting_from(gains):
        return lambda x: gains.append(x) or gains[0] * x

    sweep(starting_from([3]), out=tmp_path)
    sweep(starting_from([3]), out=tmp_path)
    with pytest.raises(jn.InputError, match="gains"):
        sweep(starting_from([7]), out=tmp_path)


def test_a_reused_buffer_leaves_earlier_cells_alone():
    buffer = np.zeros(2)
    data = sweep(lambda x: {"square": np.multiply(x, [x, -x], out=buffer)})
    assert data["square"].values.tolist() == [[1, -1], [16, -16]]


@pytest.mark.skipif(sys.version_info[:2] not in ((3, 11), (3, 12)), reason="no such bytecode")
def test_a_folder_of_the_first_release_resumes_and_is_then_checked_in_full(tmp_path):
    python = "{}.{}".format(*sys.version_info)
    out = shutil.copytree(Path(__file__).parent / "format-1" / f"sweep-{python}", tmp_path / "out")
    released = {path: path.read_bytes() for path in out.glob("cells/*")}
    with pytest.raises(jn.InputError, match="differs in"):
        sweep(function_of("base class", 3), out=out)
    with pytest.warns(UserWarning, match="cells that jaxnet 0.1.0 computed"):
        data = sweep(function_of("class attribute", 3), grid={"x": [1, 4, 6]}, out=out)
    assert data["value"].values.tolist() == [3, 12, 18]
    assert len(released) == 2 and all(path.read_bytes() == old for path, old in released.items())
    assert json.loads((out / "sweep.json").read_text())["jaxnet_version"] == data.jaxnet_version
    with pytest.raises(jn.InputError, match="C/gain"):
        sweep(function_of("class attribute", 7), out=out)
