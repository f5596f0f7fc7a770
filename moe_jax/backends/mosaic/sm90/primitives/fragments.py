"""Values in wgmma's register layout: making them, and the vectors along their axes.

A warp holds 16 of a fragment's 64 rows. Of every 8 columns, a thread holds two neighbours in two
rows, 8 apart.
"""

from collections.abc import Callable
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Float, Float32, Shaped

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import SCALAR, WARPS, Ref, Scalar, rem
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.compat import fragmented_array, interpreting, mgpu_utils

Acc = Shaped[Array, "64 n"]  # An accumulator.

WARP_ROWS = SLAB // WARPS
# Adding this leaves the nearest integer in the low bits, eight times as fast as a conversion.
ROUNDER = 1.5 * 2**23


def as_fragment(pairs: np.ndarray, dtype: Any) -> Any:
    """Inside `inline_mgpu`: the [64, n] array of a thread's registers, by column, then by row."""
    shape = mgpu.WGMMA_LAYOUT.registers_shape((64, 4 * pairs.size))
    return fragmented_array(pairs.reshape(shape), mgpu.WGMMA_LAYOUT, dtype)


def as_pair(word: ir.Value, dtype: Any) -> ir.Value:
    """Inside `inline_mgpu`: the register whose two 16-bit floats have an integer's bits."""
    return mgpu_utils.bitcast(word, ir.VectorType.get((2,), mgpu_utils.dtype_to_ir_type(dtype)))


def values_of(fragment: Any) -> list[ir.Value]:
    """Inside `inline_mgpu`: all of a thread's values, register by register."""
    registers = fragment.registers.flat
    return [vector.extract(it, [], [i]) for it in registers for i in range(it.type.shape[0])]


def load_along(window: Ref, axis: int) -> Shaped[Array, " n"]:
    """A vector, with each thread holding the entries for its own places along a fragment's axis."""
    return plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def broadcast(values: Float[Array, " n"], shape: tuple[int, ...], axis: int) -> Array:
    """A vector along `axis` of a fragment, repeated along the other."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (axis,)), plgpu.Layout.WGMMA)


def load_by_warp(vector_of: Callable[[Scalar], Ref]) -> Float[Array, "64 n"]:
    """A fragment in which all 16 rows of a warp are `vector_of(its first row)`."""
    if interpreting():
        vectors = [vector_of(jnp.int32(row))[...] for row in range(0, SLAB, WARP_ROWS)]
        return jnp.stack(vectors).repeat(WARP_ROWS, axis=0)
    vector = load_along(vector_of(ptx.warp_index() * WARP_ROWS), 1)
    return broadcast(vector, (SLAB, len(vector)), 1)


def from_words(words: list[Scalar], dtype: Any) -> Float[Array, "64 n"]:
    """The 16-bit floats whose pairs have these bits, by column and then by row."""

    def emit(_: Any, words: list[Any]) -> Any:
        pairs = [as_pair(word, dtype) for word in ptx.registers_of(words)]
        return as_fragment(np.array(pairs, dtype=object), dtype)

    result = plgpu.ShapeDtypeStruct((SLAB, 4 * len(words)), dtype, plgpu.Layout.WGMMA)
    return plgpu.inline_mgpu(arg_types=([SCALAR] * len(words),), return_type=result)(emit)(words)


def store_warp_sums(values: Float[Array, "64 n"], out_smem: Ref, first: Scalar | int) -> None:
    """Sum the 16 rows that each warp holds, into `out_smem[warp, first:]`.

    Pallas's own sum would wait on barriers, in one scratch buffer for all warpgroups.
    """
    if interpreting():
        count = values.shape[1]
        out_smem[:, pl.ds(first, count)] = values.reshape(WARPS, -1, count).sum(1)
        return

    def emit(_: Any, values: Any, out: ir.Value, *position: Any) -> None:
        warp, column = (arith.index_cast(ir.IndexType.get(), i) for i in ptx.registers_of(position))
        for eighth, rows in enumerate(values.registers.reshape(-1, 2)):
            total = arith.addf(*rows)
            for distance in (4, 8, 16):  # Lanes 4 apart hold the other rows.
                total = arith.addf(total, mgpu_utils.shfl_bfly(total, distance))
            vector.store(total, out, [warp, arith.addi(column, mgpu.c(8 * eighth, column.type))])

    store = plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA, plgpu.RefType(), SCALAR, SCALAR))
    store(emit)(values, out_smem, ptx.warp_index(), first + 2 * rem(ptx.thread_index(), 4))


def reciprocal(values: Float32[Array, "64 *n"]) -> Float32[Array, "64 *n"]:
    """Of normal numbers. A division would spend four more instructions on denormals."""
    if interpreting():
        return 1 / values

    def emit(_: Any, values: Any) -> Any:
        i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()

        def invert(value: ir.Value) -> ir.Value:
            text, bits = "rcp.approx.ftz.f32 $0, $1;", arith.bitcast(i32, value)
            return arith.bitcast(f32, mgpu_utils.inline_ptx(text, bits, result_types=i32))

        registers = values.registers.copy()
        for place, old in np.ndenumerate(values.registers):
            new = [invert(vector.extract(old, [], [i])) for i in range(old.type.shape[0])]
            registers[place] = vector.from_elements(old.type, new)
        return fragmented_array(registers, values.layout, jnp.float32)

    layout = plgpu.Layout.WGMMA if values.ndim == 2 else plgpu.Layout.WGMMA.reduce(1)
    result = plgpu.ShapeDtypeStruct(values.shape, jnp.float32, layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(emit)(values)


def smallest_float() -> float:
    """The smallest denormal on a GPU. A CPU may flush those, so there it is the smallest normal."""
    return 2.0**-126 if interpreting() else 2.0**-149


def times_smallest_float(integers: Array) -> Array:
    """Free on a GPU: from 0 to 2²³, an integer has the bits of that many smallest denormals."""
    if interpreting():
        return integers.astype(jnp.float32) * smallest_float()
    return lax.bitcast_convert_type(integers, jnp.float32)
