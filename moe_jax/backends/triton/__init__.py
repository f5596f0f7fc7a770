"""The backend for NVIDIA GPUs from Ampere on: Triton kernels, called through jax-triton."""

import functools
from typing import Any, NoReturn

import jax.numpy as jnp

from moe_jax.backends.base import Backend, Problem
from moe_jax.backends.triton.extra import trouble
from moe_jax.device import Device
from moe_jax.quant.schemes import SCHEMES

MOST_EXPERTS = 4096  # Every program reads the bounds of all groups.
_SCHEMES = tuple(SCHEMES)
_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def device_obstacle(device: Device) -> str | None:
    """Why the kernels cannot run on this device, or None."""
    if device.is_gpu and (device.capability or 0) >= 80:
        return None
    return f"needs an NVIDIA GPU from sm_80 (Ampere) on, not {device.kind}"


@functools.cache
def load() -> Backend:
    """The backend. Where its extra cannot be used, it refuses every call and says why."""
    if trouble():
        return Backend("triton", _unusable, schemes=_SCHEMES, obstacle=lambda _: trouble())
    from moe_jax.backends.triton.steps import TritonSteps, TritonTuner, matmul, weight_gradient

    return Backend(
        "triton",
        matmul,
        weight_gradient=weight_gradient,
        steps=TritonSteps(),
        tuner=TritonTuner(),
        schemes=_SCHEMES,
        dgrad_schemes=_SCHEMES,
        obstacle=_obstacle,
    )


def _obstacle(problem: Problem) -> str | None:
    device = problem.device
    for scheme in problem.schemes:
        if scheme.startswith("fp8") and (device.capability or 0) < 89:
            return f"{scheme} needs sm_89 or newer, and {device.kind} is sm_{device.capability}"
    for dtype in (problem.dtype, problem.out_dtype):
        if dtype not in _DTYPES:
            return f"it needs bfloat16, float16 or float32, not {dtype}"
    if problem.num_experts > MOST_EXPERTS:
        return f"it takes at most {MOST_EXPERTS} experts, not {problem.num_experts}"
    return None


def _unusable(*_: Any, **__: Any) -> NoReturn:
    raise ImportError(f"The triton backend cannot run: {trouble()}.")
