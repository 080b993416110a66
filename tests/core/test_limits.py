import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

import jaxnet as jn
from jaxnet.core import limits
from jaxnet.core.hardware import assume

MIB = 2**20


@pytest.fixture
def process(tmp_path, monkeypatch):
    """A machine with 1 TiB free, and a /proc/self that is empty until a test fills it."""
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**40))
    for name in ("MEM_PER_NODE", "MEM_PER_CPU"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)
    return tmp_path


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def test_the_limit_of_an_enclosing_cgroup_counts_and_cached_files_do_not(process):
    files = {
        "cgroup": "0::/job/step",
        "mountinfo": f"30 25 0:26 / {process}/fs rw shared:4 - cgroup2 cgroup2 rw",
        "fs/job/step/memory.max": "max",
        "fs/job/memory.max": 900 * MIB,
        "fs/job/memory.current": 700 * MIB,
        "fs/job/memory.stat": f"anon 5\nactive_file {30 * MIB}\ninactive_file {100 * MIB}",
    }
    fill(process, files)
    assert limits.free_host_bytes() == 330 * MIB
    fill(process, {"fs/job/memory.current": 800 * MIB})
    assert limits.free_host_bytes() == 230 * MIB


def test_a_container_with_the_older_cgroups(process):
    files = {
        "cgroup": "5:cpu:/docker/f00\n4:memory:/docker/f00",
        "mountinfo": f"31 25 0:27 /docker/f00 {process}/fs ro - cgroup cgroup rw,memory",
        "fs/memory.limit_in_bytes": 600 * MIB,
        "fs/memory.usage_in_bytes": 250 * MIB,
        "fs/memory.stat": f"total_inactive_file {20 * MIB}",
    }
    fill(process, files)
    assert limits.free_host_bytes() == 370 * MIB


@pytest.mark.parametrize(
    ("variables", "free"),
    [
        ({"MEM_PER_NODE": "3000"}, 2900 * MIB),
        ({"MEM_PER_CPU": "500", "CPUS_ON_NODE": "3"}, 1400 * MIB),
        ({"MEM_PER_NODE": "0"}, 2**40),
    ],
)
def test_a_slurm_jobs_memory(process, monkeypatch, variables, free):
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=100 * MIB))
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert limits.free_host_bytes() == free


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_limit_on_the_process(kind, used):
    script = (
        "import psutil, resource; from jaxnet.core.limits import free_host_bytes\n"
        f"cap = psutil.Process().memory_info().{used} + 300 * 2**20\n"
        f"resource.setrlimit(resource.{kind}, (cap, cap)); print(free_host_bytes())"
    )
    free = int(subprocess.check_output([sys.executable, "-c", script]))
    assert 280 * MIB < free <= 300 * MIB


def test_a_thread_asks_its_own_device(monkeypatch):
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 90, "bytes_in_use": 20})
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_device", SimpleNamespace(value=card))
        assert limits.free_bytes() == 70
    with jax.default_device("cpu"):
        assert limits.free_bytes() > MIB


def test_work_on_the_host_is_held_to_the_hosts_memory(process, h100):
    with assume(h100):
        limits.require_memory(2**39, "Reading", "", host=True)
        with pytest.raises(jn.TooLargeError, match=r"60\.0 GiB is free"):
            limits.require_memory(2**39, "Reading", "")
        with pytest.raises(jn.TooLargeError, match=r"1,024\.0 GiB is free"):
            limits.require_memory(2**41, "Reading", "", host=True)
