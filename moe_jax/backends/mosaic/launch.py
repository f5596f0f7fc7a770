"""Launching a kernel whose refs go by name."""

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.compat import interpreting, varying_axes, without_state

Refs = SimpleNamespace  # A kernel's refs by name: `*_gmem` for arrays and `*_smem` for scratch.

_COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


def launch(
    name: str,
    kernel: Callable[[Refs], None],
    blocks: int,
    warpgroups: int,
    inputs: Mapping[str, Array | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct | None],
    scratch: dict[str, Any],
    counter: Array | None = None,
) -> dict[str, Any]:
    """Run `kernel(refs)`, where the array `x` is `refs.x_gmem`. An absent array stays None.

    `counter` holds zeros, which the kernel may overwrite. XLA copies it if it has other uses.
    """
    if counter is not None and varying_axes(counter):  # Pallas takes no such refs.
        counter = jnp.zeros(counter.shape, counter.dtype)
    given = {key: array for key, array in inputs.items() if array is not None}
    wanted = {key: shape for key, shape in outputs.items() if shape is not None}

    def body(counter_gmem: Any, *arrays: Any, **scratch_refs: Any) -> None:
        found = dict(zip([*given, *wanted], arrays, strict=True))
        gmem = {f"{key}_gmem": found.get(key) for key in [*inputs, *outputs]}
        if not interpreting():
            # The launch overlaps the kernel before, whose results are ready after the wait.
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        with jax.enable_x64(False):  # Indices are 32 bits wide, whatever the caller has set.
            kernel(Refs(counter_gmem=counter_gmem, **gmem, **scratch_refs))

    def run() -> tuple[Array, ...]:
        return plgpu.kernel(
            functools.partial(body, None if counter is None else jax.new_ref(counter)),
            out_type=tuple(wanted.values()),
            scratch_types=scratch,
            grid=(blocks,),
            grid_names=("block",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            kernel_name=f"moe_{name}",
            compiler_params=_COMPILER_PARAMS,
        )(*given.values())

    results = run() if counter is None else without_state(run)
    return dict.fromkeys(outputs) | dict(zip(wanted, results, strict=True))
