import jax
import pytest


@pytest.fixture(autouse=True)
def on_the_cpu(request):
    """The entries name the CPU as their device. There, LLVM's optimisations would take longest."""
    if request.node.get_closest_marker("gpu"):
        yield
        return
    jax.config.update("jax_disable_most_optimizations", True)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.config.update("jax_disable_most_optimizations", False)
