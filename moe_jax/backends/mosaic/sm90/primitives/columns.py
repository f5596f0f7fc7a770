"""Transposing on the way to and from shared memory: a fragment's columns become lines.

Pallas finds the same `stmatrix` instructions, but takes a second for each kernel to do so.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import SCALAR, WARPS, Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import LINE, LineViews, line_address
from moe_jax.backends.mosaic.sm90.primitives import interleaved
from moe_jax.backends.mosaic.sm90.primitives.fragments import WARP_ROWS, from_words
from moe_jax.compat import interpreting, mgpu_utils

_HALVES = (0x5410, 0x7632)  # For `prmt`: the low halves of two words, and the high ones.


class Columns(NamedTuple):
    """A stage's lines from the `first` on, in which each thread has found its places.

    That takes longer to compile than to use them. So they serve many fragments, each of which
    lies a multiple of 8 lines `below`.

    Attributes:
        is_interleaved: whether the fragments are. The lines are always in order.
        gap: for float32, of which a line holds 32: how many lines further on the other 32 go.
            Otherwise 0.
        places: this thread's addresses.
    """

    lines: LineViews
    stage: Scalar
    first: Scalar | int
    is_interleaved: bool
    gap: int
    places: list[Scalar]

    def store(self, values: Float[Array, "64 n"], below: int) -> None:
        """Round the values to the results' dtype, and write each column to a line."""
        values = values.astype(self.lines.results_smem.dtype)
        if interpreting():
            values = interleaved.in_order(values) if self.is_interleaved else values
            for half, part in enumerate(jnp.split(values, 2 if self.gap else 1)):
                self._window(below + half * self.gap, values.shape[1])[...] = part.T
        elif self.gap:
            _store_each(_put_wide, values, self.places, below)
        elif self.is_interleaved:
            _store_each(_put_interleaved, values, self.places, below)
        else:
            _stmatrix(values, self.places[0], below)

    def load(self, count: int, below: int) -> Float[Array, "64 count"]:
        """The reverse of `store`, for so many lines of 16-bit floats."""
        if interpreting():
            values = self._window(below, count)[...].T
            return interleaved.of(values) if self.is_interleaved else values
        step, load = (8, _get_interleaved) if self.is_interleaved else (16, _ldmatrix)
        tops = range(below, below + count, step)
        words = [word for top in tops for word in load(self.places, top * LINE)]
        return from_words(words, self.lines.results_smem.dtype)

    def _window(self, below: int, count: int) -> Ref:
        return self.lines.results_smem.at[self.stage, pl.ds(self.first + below, count)]


def find_columns(
    lines: LineViews, stage: Scalar, first: Scalar | int, is_interleaved: bool, gap: int
) -> Columns:
    if interpreting():
        return Columns(lines, stage, first, is_interleaved, gap, [])
    start, thread = line_address(lines.stores_smem, stage, first), ptx.thread_index()
    if gap:
        offsets = _wide_places(thread, gap, is_interleaved)
    else:
        offsets = _interleaved_places(thread) if is_interleaved else [_row_of_square(thread)]
    return Columns(lines, stage, first, is_interleaved, gap, [start + it for it in offsets])


def store_in_quarters(values: Float[Array, "64 16"], quarters_smem: Ref, index: Scalar) -> None:
    """Write each warp's square, transposed, as 16 of the quarter lines `quarters_smem[index]`."""
    if interpreting():
        quarters_smem[index] = values.reshape(WARPS, WARP_ROWS, -1).mT.reshape(values.shape)
        return
    thread = ptx.thread_index()
    line, piece = (thread & 7) | ((thread >> 1) & 56), ((thread >> 3) ^ (thread >> 2)) & 1
    _stmatrix(values, line_address(quarters_smem, index, line) + piece * 16, 0)


# 16-bit floats in order: each instruction moves four squares of 8×8.


def _row_of_square(thread: Scalar) -> Scalar:
    """Each lane says where one row of the squares lies, among 16 lines."""
    line, piece = (thread & 7) | ((thread >> 1) & 8), ((thread >> 3) & 1) | ((thread >> 4) & 6)
    return line * LINE + (piece ^ (thread & 7)) * 16


def _stmatrix(values: Float[Array, "64 n"], place: Scalar, below: int) -> None:
    def emit(_: Any, values: Any, place: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        for index, squares in enumerate(values.registers.reshape(-1, 4)):
            store = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
            text = f"{store} [$0 + {(below + 16 * index) * LINE}], {{$1, $2, $3, $4}};"
            words = (mgpu_utils.bitcast(square, i32) for square in squares)
            mgpu_utils.inline_ptx(
                text, place.registers.item(), *words, has_side_effects=True, convergent=True
            )

    plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA, SCALAR))(emit)(values, place)


def _ldmatrix(places: list[Scalar], offset: int) -> list[Scalar]:
    load = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
    return ptx.asm(f"{load} {{$0, $1, $2, $3}}, [$4 + {offset}];", *places, results=4)


# The others go word by word, and the swizzle sends a warp's 32 words to 32 banks.


def _store_each(
    put: Callable[[Any, list[ir.Value], int], None],
    values: Float[Array, "64 n"],
    places: list[Scalar],
    below: int,
) -> None:
    """For every 8 columns, `put(the registers of the thread's two rows, places, offset)`."""

    def emit(_: Any, values: Any, places: list[Any]) -> None:
        for eighth, rows in enumerate(values.registers.reshape(-1, 2)):
            put(rows, ptx.registers_of(places), (below + 8 * eighth) * LINE)

    plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA, [SCALAR] * len(places)))(emit)(values, places)


def _interleaved_places(thread: Scalar) -> list[Scalar]:
    """For the thread's two columns. Its two rows share a word."""
    line, piece = 2 * (thread & 3), (thread >> 4) & 7
    return [(line + i) * LINE + (thread & 12) + (piece ^ (line + i)) * 16 for i in (0, 1)]


def _put_interleaved(rows: Any, places: list[ir.Value], offset: int) -> None:
    words = [mgpu_utils.bitcast(pair, ir.IntegerType.get_signless(32)) for pair in rows]
    for place, half in zip(places, _HALVES, strict=True):
        put = f"st.shared.b32 [$0 + {offset}], word;"
        text = f"{{ .reg .b32 word; prmt.b32 word, $1, $2, {half}; {put} }}"
        mgpu_utils.inline_ptx(text, place, *words, has_side_effects=True)


def _get_interleaved(places: list[Scalar], offset: int) -> list[Scalar]:
    text = f"""{{
        .reg .b32 a, b;
        ld.shared.b32 a, [$2 + {offset}]; ld.shared.b32 b, [$3 + {offset}];
        prmt.b32 $0, a, b, {_HALVES[0]}; prmt.b32 $1, a, b, {_HALVES[1]};
    }}"""
    return ptx.asm(text, *places, results=2)


def _wide_places(thread: Scalar, gap: int, is_interleaved: bool) -> list[Scalar]:
    """For the thread's two rows and its two columns."""
    quad, column = (thread >> 2) & 7, 2 * (thread & 3)
    row = ((thread >> 1) & 16) | (2 * quad if is_interleaved else quad)
    start = ((thread >> 6) & 1) * gap * LINE + column * LINE + (row & 3) * 4
    return [
        start + i * LINE + apart % 4 * 4 + (((row >> 2) + apart // 4) ^ (column + i)) * 16
        for apart in (0, 1 if is_interleaved else 8)
        for i in (0, 1)
    ]


def _put_wide(rows: Any, places: list[ir.Value], offset: int) -> None:
    values = [vector.extract(pair, [], [i]) for pair in rows for i in (0, 1)]
    for place, value in zip(places, values, strict=True):
        word, text = arith.bitcast(ir.IntegerType.get_signless(32), value), "st.shared.b32"
        mgpu_utils.inline_ptx(f"{text} [$0 + {offset}], $1;", place, word, has_side_effects=True)
