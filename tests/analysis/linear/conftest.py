import pytest
import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be limited)
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """The references make thousands of small products, which spinning threads slow down."""
    with threadpool_limits(1, "blas"):
        yield
