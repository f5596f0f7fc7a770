"""Fragments in which a warp's 16 rows hold its even features, and then its odd ones.

A thread's two rows are then neighbouring features, and share a word of a line. Putting them in
order in the mainloop takes an eighth of its time, and on the way to shared memory none.
"""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import SCALAR, Scalar
from moe_jax.backends.mosaic.primitives.smem import LINE, LineViews, line_address
from moe_jax.backends.mosaic.sm90.primitives.fragments import WARP_ROWS, from_words
from moe_jax.compat import interpreting, mgpu_utils

_HALVES = (0x5410, 0x7632)  # For `prmt`: the low halves of two words, and the high ones.


def of(values: Float[Array, "... features n"]) -> Array:
    """From features in order."""
    return _swapped(values, WARP_ROWS // 2, 2)


def in_order(values: Float[Array, "... features n"]) -> Array:
    return _swapped(values, 2, WARP_ROWS // 2)


def store(
    values: Float[Array, "64 n"], lines: LineViews, stage: Scalar, first: Scalar | int
) -> None:
    """Write each column of 16-bit floats, in order, to a line of the stage from the `first` on."""
    if interpreting():
        lines.results_smem[stage, pl.ds(first, values.shape[1])] = in_order(values).T
        return

    def emit(_: Any, values: Any, *places: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        for eighth, rows in enumerate(values.registers.reshape(-1, 2)):
            words = [mgpu_utils.bitcast(pair, i32) for pair in rows]
            for place, half in zip(ptx.registers_of(places), _HALVES, strict=True):
                put = f"st.shared.b32 [$0 + {8 * eighth * LINE}], word;"
                text = f"{{ .reg .b32 word; prmt.b32 word, $1, $2, {half}; {put} }}"
                mgpu_utils.inline_ptx(text, place, *words, has_side_effects=True)

    run = plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA, SCALAR, SCALAR))(emit)
    run(values, *_places(lines, stage, first))


def load(lines: LineViews, stage: Scalar, first: Scalar | int, count: int) -> Float[Array, "64 n"]:
    """The reverse of `store`, for `count` lines."""
    if interpreting():
        return of(lines.results_smem[stage, pl.ds(first, count)].T)
    places, words = _places(lines, stage, first), []
    for top in range(0, count * LINE, 8 * LINE):
        text = f"""{{
            .reg .b32 a, b;
            ld.shared.b32 a, [$2 + {top}]; ld.shared.b32 b, [$3 + {top}];
            prmt.b32 $0, a, b, {_HALVES[0]}; prmt.b32 $1, a, b, {_HALVES[1]};
        }}"""
        words += ptx.asm(text, *places, results=2)
    return from_words(words, lines.results_smem.dtype)


def _places(lines: LineViews, stage: Scalar, first: Scalar | int) -> list[Scalar]:
    """The thread's word in each of its first two lines. A warp's 32 lie in 32 banks."""
    thread = ptx.thread_index()
    line, piece = 2 * (thread & 3), (thread >> 4) & 7
    address = line_address(lines.stores_smem, stage, first + line) + (thread & 12)
    return [address + i * LINE + (piece ^ (line + i)) * 16 for i in (0, 1)]


def _swapped(values: Array, outer: int, inner: int) -> Array:
    *stack, _, columns = values.shape
    split = jnp.reshape(values, (*stack, -1, outer, inner, columns))
    return split.swapaxes(-2, -3).reshape(values.shape)
