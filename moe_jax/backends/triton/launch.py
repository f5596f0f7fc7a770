"""Calling a Triton kernel from JAX."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax_triton
import triton
from jaxtyping import Array

from moe_jax.device import device_of

# Unless told, Triton refuses Ampere even a pointer to NVFP4's scales, which are read as bytes.
_FP8 = ("fp8e4nv",)


def launch(
    kernel: triton.JITFunction,
    inputs: Sequence[Array | int | None],
    outputs: Sequence[jax.ShapeDtypeStruct | Array | None],
    spec: Any,
    *,
    grid: tuple[int, ...],
    warps: int,
    stages: int = 1,
    registers: int | None = None,
) -> list[Any]:
    """Run `kernel(*inputs, *outputs, spec)`. An output that is None stays None.

    The outputs are all types, or all arrays, which the kernel then changes in place.

    jax-triton needs that order: it hands over the buffers of inputs before those of outputs,
    and numbers its alignment hints as if constants came last. It gives integers no such hints,
    so every size that a stride is made of belongs in `spec`, a hashable constant.
    """
    names = kernel.arg_names[len(inputs) : -1]
    given = {
        name: output
        for name, output in zip(names, outputs, strict=True)
        if not isinstance(output, jax.ShapeDtypeStruct)
    }
    first, in_place = len(jax.tree.leaves(inputs)), len(jax.tree.leaves(given))
    with warnings.catch_warnings():
        # Refs, which are to replace the aliases, cannot be used inside a custom derivative.
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        return jax_triton.triton_call(
            *inputs,
            **given,
            spec=spec,
            kernel=kernel,
            out_type=list(outputs),
            input_output_aliases={first + index: index for index in range(in_place)},
            backend_options={"maxnreg": registers, "supported_fp8_dtypes": _FP8},
            grid=grid,
            name=kernel.__name__,
            num_warps=warps,
            num_stages=stages,
            compute_capability=device_of(jax.tree.leaves(inputs)[0]).capability,
        )
