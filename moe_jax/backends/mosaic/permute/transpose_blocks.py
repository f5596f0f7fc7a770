"""Rounding a matrix to fp8 and transposing it, in one pass: an 8-bit wgmma sums only along rows.

A CTA takes one block of 128×128 values. Each thread holds a patch of 16 rows by 8 columns, which
it loads by rows and stores by columns, so no value passes through shared memory. Eight neighbouring
lanes have the same columns, and write a whole line together.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from moe_jax.backends.mosaic.permute.quantize_rows import largest_among, largest_in_team
from moe_jax.backends.mosaic.primitives import ptx, vectors
from moe_jax.backends.mosaic.primitives.launch import Buffer, launch
from moe_jax.backends.mosaic.primitives.ptx import WARP, WARPGROUP, Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.warp import from_bits, to_bits
from moe_jax.backends.mosaic.schedule.work_tiles import in_bands
from moe_jax.quant.rows import scale_for
from moe_jax.quant.schemes import BLOCK_SIDE

FP8 = jnp.float8_e4m3fn
_ROWS, _COLUMNS = 16, 8  # Of a patch.
_LANES = BLOCK_SIDE // _ROWS
_BAND = 8  # The blocks side by side that run together. Gathered rows then stay in L2.

Patch = Sequence[Sequence[Scalar]]  # The bits of float32 values, row by row.


class Layout(NamedTuple):
    """What becomes of the blocks.

    Attributes:
        span: the values that share a scale: a block's, or each of its columns'.
        floor: the least that an amax counts as.
        run: how many blocks, one below the other, make up a transposed matrix.
        width: if not zero, the codes are also written as the source lies, padded to this.
    """

    span: Literal["block", "column"]
    floor: float
    run: int = 1
    width: int = 0


class Transposed(NamedTuple):
    codes: Float[Array, "B/run N run*128"]
    scales: Float32[Array, "B N"]  # A block's own is repeated for its columns.
    straight: Float[Array, "M width"] | None = None


class _Refs(NamedTuple):
    source_gmem: Ref  # [M, N]
    row_scales_gmem: Ref | None  # [M], if the source is fp8.
    places_gmem: Ref  # [B, 128]
    codes_gmem: Ref  # [B/run·N, run·128]
    scales_gmem: Ref  # [B, N]
    straight_gmem: Ref  # [M, width], or None.
    partial_amax_smem: Ref


def transpose_blocks(
    source: Float[Array, "M K"],
    places: Int[Array, "B 128"],
    columns: int,
    layout: Layout,
    row_scales: Float32[Array, " M"] | None = None,
) -> Transposed:
    """Of the source's first `columns`, in the rows that `places` names. -1 is a row of zeros.

    What is not finite becomes NaN, and sways no scale. If a block's first place is -1, its results
    are not written.
    """
    down, across = len(places), pl.cdiv(columns, BLOCK_SIDE)

    def kernel(refs: _Refs) -> None:
        left, block = in_bands(ptx.cta_index(), across, down, _BAND)
        thread = ptx.thread_index()
        top = rem(thread, _LANES) * _ROWS
        column = left * BLOCK_SIDE + div(thread, _LANES) * _COLUMNS
        rows = vectors.load_run(refs.places_gmem, block, top, True, _ROWS)

        @ptx.when(refs.places_gmem[block, 0] >= 0)
        def _in_use() -> None:
            patch = _load(refs, rows, column, column < columns)
            scales = _scales(refs, patch, layout)
            factors = [ptx.pure_asm("rcp.approx.ftz.f32 $0, $1;", scale) for scale in scales]
            _store_transposed(refs, patch, factors, layout.run, block, top, column)
            wanted = (column < columns) & (top == 0)
            for first in range(0, _COLUMNS, vectors.WORDS):
                words = scales[first : first + vectors.WORDS]
                vectors.store(refs.scales_gmem, block, column + first, wanted, words)
            if layout.width:
                _store_straight(refs, patch, factors, rows, column)

    shape = (down // layout.run, columns, layout.run * BLOCK_SIDE)
    refs = _Refs(
        source,
        row_scales,
        places,
        codes_gmem=jax.ShapeDtypeStruct((shape[0] * columns, shape[2]), FP8),
        scales_gmem=jax.ShapeDtypeStruct((down, columns), jnp.float32),
        straight_gmem=jax.ShapeDtypeStruct((len(source), layout.width), FP8)
        if layout.width
        else None,
        partial_amax_smem=Buffer((WARP,), jnp.int32),
    )
    out = launch("transpose_blocks", kernel, down * across, 1, refs)
    return Transposed(out.codes_gmem.reshape(shape), out.scales_gmem, out.straight_gmem)


def _load(refs: _Refs, rows: Sequence[Scalar], column: Scalar, is_inside: Array) -> Patch:
    source = refs.source_gmem

    def words_of(row: Scalar) -> list[Scalar]:
        return vectors.load_run(source, row, column, is_inside & (row >= 0), _COLUMNS)

    def scale_of(row: Scalar) -> list[Scalar]:
        if refs.row_scales_gmem is None:
            return []
        return [to_bits(jnp.where(row >= 0, refs.row_scales_gmem[jnp.maximum(row, 0)], 0))]

    loaded = [[*words_of(row), *scale_of(row)] for row in rows]  # All are in flight at once.
    return [ptx.asm(_widener(source.dtype), *words, results=_COLUMNS) for words in loaded]


def _widener(dtype: jnp.dtype) -> str:
    """PTX for a row's 8 floats, from its words and any scale. v + 0·v makes NaN of an infinity."""
    text = ["{ .reg .b16 h<8>; .reg .b32 v<8>;"]
    if dtype == FP8:
        text += [f"mov.b32 {{h{4 * i}, h{4 * i + 2}}}, ${8 + i};" for i in range(2)]
        for i in range(0, _COLUMNS, 2):
            text += [f"cvt.rn.f16x2.e4m3x2 v0, h{i}; mov.b32 {{h{i}, h{i + 1}}}, v0;"]
        text += [f"cvt.f32.f16 v{i}, h{i}; mul.f32 v{i}, v{i}, $10;" for i in range(_COLUMNS)]
    elif dtype == jnp.float32:
        text += [f"mov.b32 v{i}, ${8 + i};" for i in range(_COLUMNS)]
    else:
        text += [f"mov.b32 {{h{2 * i}, h{2 * i + 1}}}, ${8 + i};" for i in range(4)]
        text += [f"cvt.f32.{ptx.TYPES[dtype.name]} v{i}, h{i};" for i in range(_COLUMNS)]
    text += [f"fma.rn.f32 ${i}, v{i}, 0f00000000, v{i};" for i in range(_COLUMNS)]
    return "\n".join([*text, "}"])


def _scales(refs: _Refs, patch: Patch, layout: Layout) -> list[Scalar]:
    """The bits of each column's. PTX's `max` passes over a NaN."""
    steps = [f"abs.f32 size, ${1 + row}; max.f32 most, most, size;" for row in range(_ROWS)]
    text = f"{{ .reg .b32 size, most; mov.b32 most, 0; {' '.join(steps)} mov.b32 $0, most; }}"
    maxima = [ptx.pure_asm(text, *values) for values in zip(*patch, strict=True)]

    def scale(amax: Scalar) -> Scalar:
        return to_bits(scale_for(from_bits(amax), FP8, layout.floor))

    if layout.span == "column":
        return [scale(largest_among(amax, _LANES)) for amax in maxima]
    own = functools.reduce(jnp.maximum, maxima)
    return [scale(largest_in_team(refs.partial_amax_smem, own, WARPGROUP))] * _COLUMNS


def _store_transposed(
    refs: _Refs,
    patch: Patch,
    factors: Sequence[Scalar],
    run: int,
    block: Scalar,
    top: Scalar,
    column: Scalar,
) -> None:
    columns = refs.scales_gmem.shape[1]
    row, left = div(block, run) * columns + column, rem(block, run) * BLOCK_SIDE + top
    for i, (values, factor) in enumerate(zip(zip(*patch, strict=True), factors, strict=True)):
        vectors.store(refs.codes_gmem, row + i, left, column < columns, _encode(values, factor))


def _store_straight(
    refs: _Refs, patch: Patch, factors: Sequence[Scalar], rows: Sequence[Scalar], column: Scalar
) -> None:
    for row, values in zip(rows, patch, strict=True):
        wanted = (row >= 0) & (column < refs.straight_gmem.shape[1])
        vectors.store(refs.straight_gmem, row, column, wanted, _encode(values, factors[0]))


def _encode(values: Sequence[Scalar], factor: Scalar) -> list[Scalar]:
    """Four codes to a word. XLA too divides by multiplying with `rcp.approx`, so the bits agree."""
    text = """{
        .reg .b16 low, high;
        .reg .b32 a, b, c, d;
        mul.f32 a, $1, $5; mul.f32 b, $2, $5; mul.f32 c, $3, $5; mul.f32 d, $4, $5;
        cvt.rn.satfinite.e4m3x2.f32 low, b, a;
        cvt.rn.satfinite.e4m3x2.f32 high, d, c;
        mov.b32 $0, {low, high};
    }"""
    return [ptx.pure_asm(text, *values[i : i + 4], factor) for i in range(0, len(values), 4)]
