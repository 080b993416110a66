"""The examples, the docstrings and the manual's code all run."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DATA_FILES = {"fly_compass": ["connectivity_matrix_drosophila_janelia.npy"]}
MODULES = [module.name for module in pkgutil.walk_packages(jn.__path__, "jaxnet.")]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def run(script, folder, *arguments):
    command = [sys.executable, script, *arguments]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_draws_its_figure(script, tmp_path, request):
    files = DATA_FILES.get(script.stem, [])
    run(script, tmp_path, *(request.getfixturevalue("published") / name for name in files))
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 5000


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda path: path.stem)
def test_the_code_of_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page), "utf-8")
    run("page.py", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODULES if not name.endswith("__main__")])
def test_docstrings_tell_the_truth(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jn": jn, "jax": jax, "jnp": jnp, "np": np}
    assert not doctest.testmod(importlib.import_module(name), globs=names).failed


@pytest.mark.parametrize("package", [jn, jn.theory, jn.plot], ids=lambda module: module.__name__)
def test_every_public_name_exists_and_is_documented(package):
    assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []
