import gc
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from jaxnet.core.hardware import Card

# Most of the tests' time is tracing, which makes many objects and notes where each came from.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=10,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run the test in each working precision."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def h100():
    return Card(free_bytes=60 * 2**30, compute_capability=9.0)


@pytest.fixture
def published():
    """The folder of published data files, which are not part of this project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the published data files are absent")
    return folder
