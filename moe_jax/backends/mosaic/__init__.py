"""The backend for Hopper GPUs: Pallas kernels on Mosaic GPU, in bfloat16 and float16.

docs/kernels.md has a map of this package, and its glossary.
"""

import functools

import jax
import jax.numpy as jnp

from moe_jax.backends.base import Backend, Problem
from moe_jax.compat import HAS_MOSAIC
from moe_jax.device import Device

MOST_EXPERTS = 4096  # The sort keeps two counters for each in shared memory.
_SCHEMES = (
    *("fp8_tensor", "fp8_channel", "fp8_block", "int8_channel", "int8_block"),
    *("int8_w8a16", "int4_w4a16", "mxfp4", "nvfp4", "int4_w4a8", "mxfp4_w4a8"),
)


def device_obstacle(device: Device) -> str | None:
    """Why the kernels cannot run on this device, or None."""
    if device.is_gpu and device.capability == 90:
        return None
    return f"needs a Hopper GPU, and the device is {device.kind}"


@functools.cache
def load() -> Backend:
    # Pallas is slow to import.
    from moe_jax.backends.mosaic import steps

    return Backend(
        "mosaic",
        steps.matmul,
        weight_gradient=steps.weight_gradient,
        steps=steps.MosaicSteps(),
        tuner=steps.MosaicTuner(),
        router=steps.MosaicRouter(),
        schemes=_SCHEMES,
        dgrad_schemes=_SCHEMES,
        obstacle=_obstacle,
    )


def _obstacle(problem: Problem) -> str | None:
    if not HAS_MOSAIC:
        return f"it needs jax 0.11.2 or newer, not {jax.__version__}"
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {problem.dtype}"
    if problem.out_dtype not in (problem.dtype, jnp.float32):
        return f"it gives {problem.dtype} or float32 for these operands, not {problem.out_dtype}"
    if any(width % 8 for width in problem.widths):  # TMA moves 16 bytes at a time.
        return f"it needs matrices whose sides are multiples of 8, not {problem.widths}"
    if problem.num_experts > MOST_EXPERTS:
        return f"it takes at most {MOST_EXPERTS} experts, not {problem.num_experts}"
    return None
