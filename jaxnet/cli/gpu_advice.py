"""What to install, on a machine whose NVIDIA card JAX is not using."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

# JAX's builds, the newest first: the oldest card and the oldest driver that each runs on.
_BUILDS = {"cuda13": (7.5, 580), "cuda12": (5.2, 525)}


def gpu_advice() -> str | None:
    """None if there is no card, or if the user has chosen the CPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or os.environ.get("JAX_PLATFORMS") == "cpu" or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout
        cards = [line.split(",") for line in answer.splitlines()]
        capability, driver = min((float(card[0]), int(card[1].split(".")[0])) for card in cards)
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return "nvidia-smi can't describe a GPU here. If there is one, update its driver."
    installed = [build for build in _BUILDS if find_spec(f"jax_{build}_plugin")]
    return f"JAX is not using this machine's GPU. {_remedy(capability, driver, installed)}"


def _remedy(capability: float, driver: int, installed: list[str]) -> str:
    oldest_card, oldest_driver = min(_BUILDS.values())
    if capability < oldest_card:
        return f"Its compute capability is {capability}, and JAX needs {oldest_card} or more."
    if sys.platform == "win32":
        return "JAX has no CUDA build for Windows; it has one for WSL 2."
    if driver < oldest_driver:
        return f"Update its driver from version {driver} to {oldest_driver} or later."
    suited = [
        name for name, (card, least) in _BUILDS.items() if capability >= card and driver >= least
    ]
    if len(installed) == 1 and installed[0] in suited:
        return f"Its {installed[0]} build is installed. JAX_PLATFORMS=cuda shows why that fails."
    removals = [
        f"pip uninstall jax-{b}-plugin jax-{b}-pjrt && " for b in installed if b != suited[0]
    ]
    return f'For this card and driver, run: {"".join(removals)}pip install "jax[{suited[0]}]"'
