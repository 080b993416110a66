import dataclasses
import importlib
import json
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet as jn
from jaxnet.files.model_names import BUILT_IN
from jaxnet.tuning.cell_gains import Cells

FORMAT_1 = Path(__file__).with_name("format-1.jaxnet")


def every_model():
    """One small instance of everything that jaxnet builds."""
    key = jax.random.key(0)
    patterns = np.array([[1, 1, -1, -1, 1, -1], [1, -1, 1, -1, -1, 1]])
    wiring = np.array([[0, 2.0], [-1, 0]])
    return {
        "ring": jn.ring(8),
        "cosine ring": jn.cosine_ring(8).perturbed(weights=jn.Diagonal(np.arange(8))),
        "gaussian ring": jn.gaussian_ring(8),
        "small ring": jn.small_ring(6),
        "ei ring": jn.ei_ring(4),
        "torus": jn.torus(3),
        "maps": jn.multi_ring(key, 8, 2),
        "integrator": jn.integrator(6),
        "linear integrator": jn.integrator(6, linear=True),
        "sparse": jn.RateNetwork(jn.Sparse(wiring), gain=jnp.tanh, tau=[1, 2]),
        "cell gains": Cells(jn.ring(8), jn.ring(8).weights.slopes()).network(),
        "chain": jn.feedforward_chain(3),
        "cascade": jn.Cascade([wiring, wiring]),
        "ei memory": jn.ei_memory(patterns > 0),
        "reduced ei memory": jn.ei_memory(patterns > 0, reduced=True),
        "conductances": jn.ConductanceNetwork(abs(wiring), reversal=[0, -80]),
        "hebb": jn.Hopfield(patterns),
        "storkey": jn.Hopfield(patterns, "storkey"),
        "regenerated": jn.Hopfield(jn.RandomPatterns(key, 2, 6)),
        "graded": jn.Hopfield(patterns).graded(2.0),
        "polynomial": jn.PolynomialMemory(patterns),
        "sparse memory": jn.SparseMemory(patterns > 0, threshold=0.25),
    }


def round_trip(folder, model, **options):
    jn.save(folder / "model.jaxnet", model, **options)
    return jn.load(folder / "model.jaxnet", **options)


def rewritten(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["model.json"] = json.dumps(json.loads(members["model.json"]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.fixture
def saved(tmp_path):
    jn.save(tmp_path / "ring.jaxnet", jn.cosine_ring(8))
    return tmp_path / "ring.jaxnet"


def test_every_built_in_model_comes_back_the_same(tmp_path, float64):
    models = every_model()
    assert eqx.tree_equal(round_trip(tmp_path, models), models)


def test_every_class_of_weights_and_networks_has_a_name():
    for package in ("jaxnet.weights", "jaxnet.networks"):
        for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
            module = importlib.import_module(f"{package}.{found.name}")
            for name, kind in vars(module).items():
                is_model = dataclasses.is_dataclass(kind) and kind.__module__ == module.__name__
                if is_model and not name.startswith(("_", "Abstract", "StateShapes")):
                    assert kind in BUILT_IN.values(), f"Add {name} to model_names.py."


def response(model, probe):
    if hasattr(model, "vector_field"):
        return model.vector_field(probe, 0.0)
    return (
        model(probe)
        if callable(model)
        else jn.recall(model, probe, "parallel", max_sweeps=1).overlaps
    )


def test_a_file_from_the_first_release_opens_and_its_models_behave_as_they_did():
    """The file holds (model, probe, response) by name. Never write it again: add a newer one."""
    cases = jn.load(FORMAT_1)
    assert len(cases) == 22
    for name, (model, probe, recorded) in cases.items():
        now, then = (np.array(jax.tree.leaves(x)) for x in (response(model, probe), recorded))
        np.testing.assert_allclose(now, then, atol=1e-4 * abs(then).max(), err_msg=name)


def test_a_model_is_loaded_in_the_working_precision(saved, dtype):
    assert {leaf.dtype for leaf in jax.tree.leaves(jn.load(saved))} == {np.dtype(dtype)}


ARRAYS = st.builds(
    lambda seed, shape, scale: np.random.default_rng(seed).normal(0, scale, shape),
    st.integers(0, 2**32),
    st.shared(st.integers(1, 3)).map(lambda size: (size, size)),
    st.sampled_from([1e-30, 1.0, 1e30]),
)
WEIGHTS = st.one_of(
    st.builds(jn.Dense, ARRAYS),
    st.builds(lambda matrix: jn.Sparse(matrix * (matrix > 0)), ARRAYS),
    st.builds(jn.LowRank, ARRAYS, ARRAYS),
    st.builds(jn.Circulant, ARRAYS),
    st.builds(lambda a, b: jn.Diagonal(a[0]) + jn.Circulant(b[0]) + b, ARRAYS, ARRAYS),
    st.builds(lambda a, b: jn.Blocks([[a, None], [jn.Sparse(b), b]]), ARRAYS, ARRAYS),
)
NETWORKS = st.builds(
    jn.RateNetwork,
    WEIGHTS,
    gain=st.sampled_from([gain for gain in BUILT_IN.values() if not isinstance(gain, type)]),
    bias=st.floats(-1e6, 1e6),
    form=st.sampled_from(["rate", "voltage"]),
)
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
TREES = st.recursive(
    NETWORKS | ARRAYS | PLAIN,
    lambda part: st.lists(part) | st.tuples(part, part) | st.dictionaries(st.text(), part),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.tuples(NETWORKS, TREES))
def test_saving_then_loading_changes_nothing(tmp_path, model):
    assert eqx.tree_equal(round_trip(tmp_path, model), model, typematch=True)


def test_a_new_process_gets_the_same_bytes_back(saved):
    script = "import sys, jaxnet as jn; jn.save(sys.argv[1] + '2', jn.load(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, saved], check=True, timeout=120)
    assert Path(f"{saved}2").read_bytes() == saved.read_bytes()


class Pair(NamedTuple):
    fast: float
    slow: float


class Adapting(eqx.Module):
    net: jn.RateNetwork
    taus: Pair


def cube(drive):
    return drive**3


def test_own_code_is_saved_by_name_and_only_when_named(saved):
    model = Adapting(jn.RateNetwork(np.eye(2), gain=cube), Pair(1.0, 10.0))
    custom, before = {"Adapting": Adapting, "Pair": Pair}, saved.read_bytes()
    with pytest.raises(jn.InputError, match=r'model\.net\.gain.*custom={"cube": cube}'):
        jn.save(saved, model, custom=custom)
    assert saved.read_bytes() == before
    assert eqx.tree_equal(round_trip(saved.parent, model, custom=custom | {"cube": cube}), model)
    with pytest.raises(jn.InputError, match="saved as 'cube'"):
        jn.load(saved.with_name("model.jaxnet"), custom=custom)
    with pytest.raises(jn.InputError, match="the fields"):
        jn.load(saved.with_name("model.jaxnet"), custom={**custom, "cube": cube, "Pair": Adapting})


@pytest.mark.parametrize("value", [{1, 2}, {1: 2}, np.array([None]), jnp.ones(2, jnp.bfloat16)])
def test_what_a_file_cannot_hold_is_refused(tmp_path, value):
    with pytest.raises(jn.InputError, match=r"Can't save `model\[0\]`"):
        jn.save(tmp_path / "model", [value])
    assert not list(tmp_path.iterdir())


def test_a_damaged_file_never_gives_a_different_model(saved):
    content, model = saved.read_bytes(), jn.load(saved)
    for place in range(0, len(content), 7):
        flipped = content[:place] + bytes([content[place] ^ 0x10]) + content[place + 1 :]
        saved.write_bytes(content[:place])
        with pytest.raises(jn.InputError, match="damaged"):
            jn.load(saved)
        saved.write_bytes(flipped)
        try:
            loaded = jn.load(saved)
        except jn.JaxnetError:
            continue
        assert eqx.tree_equal(loaded, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "newer release"),
        ({"format": "other"}, "not written by"),
        ({"model": {"name": "os.getcwd"}}, "doesn't have"),
        ({"model": {"name": "relu", "fields": {}}}, "the fields"),
    ],
)
def test_a_newer_or_foreign_file_is_refused(saved, changes, message):
    with pytest.raises(jn.InputError, match=message):
        jn.load(rewritten(saved, **changes))


def test_a_number_that_float32_cannot_hold_is_refused(tmp_path):
    with jax.enable_x64(True):
        jn.save(tmp_path / "large", jn.Diagonal([1e100]))
    with jax.enable_x64(False), pytest.raises(jn.InputError, match="too large for float32"):
        jn.load(tmp_path / "large")
