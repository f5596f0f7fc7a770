import os

import jax
import pytest

# Several test processes share one GPU, so each gives back its memory at once.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
jax.config.update("jax_num_cpu_devices", 8)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        device = jax.devices()[0]
        if device.platform != "gpu" or device.compute_capability != "9.0":
            pytest.skip(f"needs a Hopper GPU, and the device is {device.device_kind}")
