"""Sweeps over several CPU devices, and over two real processes on the loopback address."""

import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
import xarray as xr

import jaxnet as jn

SCRIPT = """
import os, sys, time
import jax
import jaxnet as jn

def draw(index, key):
    if index == 5 and os.path.exists("hold"):
        time.sleep(100)
    value = jax.random.normal(key)
    return {"draw": value, "device": value.device.id, "pid": os.getpid()}

jn.join_processes(sys.argv[1], 2, int(sys.argv[2]))
data = jn.sweep(draw, {"index": range(12)}, out="out", progress=False)
assert data["draw"].notnull().all()
"""


@pytest.fixture
def start_pair(tmp_path):
    """Starts two processes of two devices each, and makes sure that none is left running."""
    (tmp_path / "script.py").write_text(SCRIPT)
    environment, started = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}, []

    def start():
        with socket.create_server(("127.0.0.1", 0)) as free:
            command = [sys.executable, "script.py", f"127.0.0.1:{free.getsockname()[1]}"]
        started.extend(subprocess.Popen([*command, i], cwd=tmp_path, env=environment) for i in "01")
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_two_processes_resume_after_a_kill_with_the_numbers_of_one(tmp_path, start_pair):
    (tmp_path / "hold").touch()
    first, deadline = start_pair(), time.monotonic() + 90
    while len(list(tmp_path.glob("out/cells/*.npz"))) < 11:
        assert time.monotonic() < deadline and all(process.poll() is None for process in first)
        time.sleep(0.1)
    for process in reversed(first):
        process.kill()
    (tmp_path / "hold").unlink()
    second = start_pair()
    assert [process.wait(120) for process in second] == [0, 0]

    data = xr.load_dataset(tmp_path / "out" / "sweep.nc")
    alone = jn.sweep(
        lambda index, key: jax.random.normal(key), {"index": range(12)}, progress=False
    )
    np.testing.assert_allclose(data["draw"], alone["value"], rtol=1e-6)
    pids = [process.pid for process in first] * 6
    pids[5] = second[1].pid
    assert data["pid"].values.tolist() == pids
    assert len(np.unique(data["device"])) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("127.0.0.1", 2, 0), "HOST:PORT"), (("127.0.0.1:1", 2, 2), "below 2")],
)
def test_a_bad_address_or_id_is_refused(arguments, message):
    with pytest.raises(jn.InputError, match=message):
        jn.join_processes(*arguments)
