"""Sweeps over several CPU devices, and over two real processes on the loopback address."""

import os
import signal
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


LEAVING = """
import os, pathlib, sys, time
import jax
import jaxnet as jn
from jaxnet.sweeps.processes import _client

# A barrier that gives up after a second stands for JAX's five minutes.
initialize = jax.distributed.initialize
jax.distributed.initialize = lambda *a, **k: initialize(*a, **k, shutdown_timeout_seconds=1)
rank = int(sys.argv[2])
jn.join_processes(sys.argv[1], 2, rank)

def cell(index):
    pathlib.Path(f"started{index}").touch()
    while index == 0 and os.path.exists("hold"):
        time.sleep(0.1)
    return index

jax.devices()
if rank == 1 and os.path.exists("quit"):
    sys.exit(3)
jn.sweep(cell, {"index": range(2)}, progress=False)
if rank == 0:
    assert not _client().key_value_dir_get_bytes("jaxnet/0")
    time.sleep(4)
    pathlib.Path("analysed").touch()
"""


def test_process_0_works_on_after_the_others_have_finished(tmp_path, start_pair):
    (tmp_path / "script.py").write_text(LEAVING)
    assert [process.wait(120) for process in start_pair()] == [0, 0]
    assert (tmp_path / "analysed").exists()


def test_nobody_waits_for_a_process_that_has_left(tmp_path, start_pair):
    (tmp_path / "script.py").write_text(LEAVING)
    (tmp_path / "quit").touch()
    assert start_pair()[0].wait(120) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, -15), (signal.SIGINT, 130)])
def test_a_signal_stops_a_process_that_waits(tmp_path, start_pair, sent, status):
    # A shell's background job starts with Ctrl-C ignored.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (tmp_path / "script.py").write_text(listen + LEAVING)
    (tmp_path / "hold").touch()
    pair = start_pair()
    while not (tmp_path / "started1").exists():
        assert all(process.poll() is None for process in pair)
        time.sleep(0.1)
    time.sleep(0.5)
    pair[1].send_signal(sent)
    assert pair[1].wait(120) == status
