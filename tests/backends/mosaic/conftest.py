import pytest

from moe_jax.compat import HAS_MOSAIC


def pytest_runtest_setup(item):
    if not HAS_MOSAIC:
        pytest.skip("the Mosaic kernels need jax 0.11.2")
