"""One stage's 8-bit product, as a value.

Pallas's wgmma can only add to an accumulator, and zeroing one at every step costs half as many
instructions as scaling it. The instruction itself can overwrite, so it is written out here.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector
from jaxtyping import Array, Shaped

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Ref, Scalar
from moe_jax.backends.mosaic.smem import LINE, SLAB, address
from moe_jax.compat import interpreting

_DEPTH = 32  # The columns of one instruction.
# A descriptor's upper half: 128-byte swizzle, and 1024 bytes from one 8 rows to the next.
_DESCRIPTOR = "0x40000040"


def start_product(
    a_smem: Ref, b_smem: Ref, slot: Scalar, slab: Scalar, height: int, dtype: Any
) -> Shaped[Array, "64 height"]:
    """The `slab`-th slab of `a_smem[slot]` times the first `height` rows of `b_smem[slot]`.

    The result may be used only by way of `finish_product`.
    """
    if interpreting():

        def multiply(sums: Ref) -> Array:
            rows = b_smem.at[slot, :height].transpose((1, 0))
            plgpu.wgmma(sums, a_smem.at[slot, pl.ds(slab * SLAB, SLAB)], rows)
            return sums[...]

        return pl.run_scoped(multiply, plgpu.ACC((SLAB, height), dtype))

    def emit(_: Any, *starts: Any) -> Any:
        element = utils.dtype_to_ir_type(dtype)
        sums = utils.inline_ptx(
            _instructions(height, is_int=dtype == jnp.int32),
            *(start.registers.item() for start in starts),
            result_types=[element] * (height // 2),
            has_side_effects=True,
            convergent=True,
        )
        pair = ir.VectorType.get((2,), element)
        pairs = [vector.from_elements(pair, sums[i : i + 2]) for i in range(0, len(sums), 2)]
        return lanes.as_accumulator(np.array(pairs, dtype=object), dtype)

    a = address(a_smem) + (slot * a_smem.shape[1] + slab * SLAB) * LINE
    b = address(b_smem) + slot * b_smem.shape[1] * LINE
    result = plgpu.ShapeDtypeStruct((SLAB, height), dtype, plgpu.Layout.WGMMA)
    return plgpu.inline_mgpu(arg_types=[lanes.SCALAR] * 2, return_type=result)(emit)(a, b)


def finish_product(started: Shaped[Array, "64 height"], later: int) -> Shaped[Array, "64 height"]:
    """Wait for a product, but not for the `later` ones that were started after it."""
    plgpu.wgmma_wait(later)
    return lax.optimization_barrier(started)  # Keeps every use after the wait.


def _instructions(height: int, *, is_int: bool) -> str:
    """PTX whose outputs are the sums and whose two inputs are the operands' addresses."""
    count = height // 2
    sums = ", ".join(f"${index}" for index in range(count))
    types, signs = ("s32.s8.s8", "") if is_int else ("f32.e4m3.e4m3", ", 1, 1")
    text = ["{ .reg .b32 low; .reg .b64 a, b;"]
    for name, operand in {"a": count, "b": count + 1}.items():
        text += [f"bfe.u32 low, ${operand}, 4, 14; mov.b64 {name}, {{low, {_DESCRIPTOR}}};"]
    text += ["wgmma.fence.sync.aligned;"]
    for column in range(0, LINE, _DEPTH):
        shape, adds = f"m64n{height}k{_DEPTH}", int(column > 0)
        text += [f"wgmma.mma_async.sync.aligned.{shape}.{types} {{{sums}}}, a, b, {adds}{signs};"]
        text += [f"add.s64 {name}, {name}, {_DEPTH // 16};" for name in "ab"]
    text += ["wgmma.commit_group.sync.aligned; }"]
    return "\n".join(text)
