"""Calling a Triton kernel from JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax_triton
import triton
from jaxtyping import Array

from moe_jax.device import device_of


def launch(
    kernel: triton.JITFunction,
    inputs: Sequence[Array | int | None],
    outputs: Sequence[jax.ShapeDtypeStruct | None],
    spec: Any,
    *,
    grid: tuple[int, ...],
    warps: int,
    stages: int = 1,
) -> list[Any]:
    """Run `kernel(*inputs, *outputs, spec)`. An output that is None stays None.

    jax-triton needs that order: it hands over the buffers of inputs before those of outputs,
    and numbers its alignment hints as if constants came last. It gives integers no such hints,
    so every size that a stride is made of belongs in `spec`, a hashable constant.
    """
    names = kernel.arg_names[len(inputs) : -1]
    absent = {name: None for name, output in zip(names, outputs, strict=True) if output is None}
    return jax_triton.triton_call(
        *inputs,
        **absent,
        spec=spec,
        kernel=kernel,
        out_type=list(outputs),
        grid=grid,
        name=kernel.__name__,
        num_warps=warps,
        num_stages=stages,
        compute_capability=device_of(jax.tree.leaves(inputs)[0]).capability,
    )
