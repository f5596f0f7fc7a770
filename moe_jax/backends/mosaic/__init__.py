"""The backend for Hopper GPUs: Pallas kernels on Mosaic GPU, in bfloat16 and float16."""

import jax
import jax.numpy as jnp

from moe_jax.backends.base import Backend, Problem
from moe_jax.backends.mosaic.router import MosaicRouter
from moe_jax.backends.mosaic.steps import MosaicSteps, matmul, weight_gradient
from moe_jax.backends.mosaic.tuner import MosaicTuner
from moe_jax.compat import HAS_MOSAIC
from moe_jax.quant.schemes import SCHEMES

MOST_EXPERTS = 4096  # The sort keeps two counters for each in shared memory.


def _obstacle(problem: Problem) -> str | None:
    if not HAS_MOSAIC:
        return f"it needs jax 0.11.2 or newer, not {jax.__version__}"
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {problem.dtype}"
    if problem.out_dtype != problem.dtype:
        return f"it gives {problem.dtype} for {problem.dtype} operands, not {problem.out_dtype}"
    if any(width % 8 for width in problem.widths):  # TMA moves 16 bytes at a time.
        return f"it needs matrices whose sides are multiples of 8, not {problem.widths}"
    if problem.num_experts > MOST_EXPERTS:
        return f"it takes at most {MOST_EXPERTS} experts, not {problem.num_experts}"
    return None


MOSAIC = Backend(
    "mosaic",
    matmul,
    weight_gradient=weight_gradient,
    steps=MosaicSteps(),
    tuner=MosaicTuner(),
    router=MosaicRouter(),
    schemes=tuple(SCHEMES),
    obstacle=_obstacle,
)
