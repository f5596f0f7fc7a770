import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir

from moe_jax.compat import varying_axes
from moe_jax.parallel import rows
from moe_jax.runner.varying import vary_over
from tests.parallel.ragged import emulated_ragged_all_to_all

# Only the lowering is replaced, so JAX's own type checks and derivative rules still apply.
mlir.register_lowering(
    jax.lax.ragged_all_to_all_p,
    mlir.lower_fun(emulated_ragged_all_to_all, multiple_results=False),
    platform="cpu",
)


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fresh memory is often zero, which would hide a read of an unwritten row."""

    def all_ones_bits(like, size):  # NaN in every float type, and -1 in every signed one.
        bits = jnp.dtype(f"uint{8 * like.dtype.itemsize}")
        buffer = jnp.full((size, like.shape[1]), jnp.iinfo(bits).max, bits).view(like.dtype)
        return vary_over(buffer, varying_axes(like))

    monkeypatch.setattr(rows, "unwritten", all_ones_bits)
