"""For running a shared suite on the triton backend, whatever the card."""

import jax.numpy as jnp
import pytest

from moe_jax.device import device_of


def on_triton(*values):
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.triton])


def skip_without_fp8(backend, scheme):
    if (
        backend == "triton"
        and scheme.startswith("fp8")
        and device_of(jnp.zeros(())).capability < 89
    ):
        pytest.skip("fp8 needs sm_89")
