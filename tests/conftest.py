import os

import jax
import pytest

from moe_jax.backends import mosaic, triton
from moe_jax.backends.triton.extra import trouble
from moe_jax.device import device_of

# Several test processes share one GPU, so each gives back its memory at once.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
jax.config.update("jax_num_cpu_devices", 8)

# On a CPU the tests spend most of their time generating machine code that runs once. Set through
# the environment, the flags reach child processes too, and `XLA_FLAGS= make test` leaves them out.
# The price: a loop rewrites all of its stacked output in every step, so keep long loops narrow.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=1",
)
if os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILES))


@pytest.fixture(autouse=True, scope="module")
def few_executables():
    """Each holds memory maps, and XLA aborts at the 65,530 that Linux allows a process."""
    yield
    if len(jax.devices("cpu")[0].client.live_executables()) > 1000:
        jax.clear_caches()


def pytest_runtest_setup(item):
    is_for_triton = item.get_closest_marker("triton")
    if item.get_closest_marker("gpu"):
        backend = triton if is_for_triton else mosaic
        if obstacle := backend.device_obstacle(device_of(jax.numpy.zeros(()))):
            pytest.skip(obstacle)
    if is_for_triton and trouble():
        pytest.skip(f"needs the triton backend, but {trouble()}")
