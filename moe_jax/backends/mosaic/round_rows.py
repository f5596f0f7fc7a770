"""Rounding 16-bit rows to 8 bits, with a scale for each row or each 128 columns, in one pass.

A team of warps holds a whole row in its registers, 8 columns to a lane at a time, so the row is
read once. XLA takes three or four launches for this, and six times as long.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Shaped

from moe_jax.backends.mosaic import lanes, vectors
from moe_jax.backends.mosaic.lanes import WARP, WARPGROUP, Scalar, div, ptx, ptx_value, rem
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.quant.codes import SMALLEST_AMAX, limit_of
from moe_jax.quant.schemes import BLOCK_SIDE

_VECTOR = 8  # The columns of one 16-byte load.
_LOADS = 4  # For each lane.
_LARGEST_TEAM = 1024
WIDEST = _LARGEST_TEAM * _LOADS * _VECTOR


class _Vector(NamedTuple):
    column: Scalar
    words: list[Scalar]  # Four pairs of 16-bit floats, or zeros past the array's edge.


def round_rows(
    source: Float[Array, "M K"], dtype: jnp.dtype, width: int, *, in_blocks: bool
) -> tuple[Shaped[Array, "M width"], Float[Array, "G M"]]:
    """Codes of `dtype`, padded with zeros to `width`, and their scales."""
    rows = len(source)
    team = max(WARP, pl.next_power_of_2(pl.cdiv(width, _LOADS * _VECTOR)))
    threads = max(team, WARPGROUP)

    def kernel(refs: Refs) -> None:
        thread = lanes.thread_index()
        row, rank = (
            lax.axis_index("block") * (threads // team) + div(thread, team),
            rem(thread, team),
        )
        columns = [start + rank * _VECTOR for start in range(0, width, team * _VECTOR)]
        pieces = [_load(refs, row, column) for column in columns]
        peaks = [_peak(vector) for vector in pieces]
        if in_blocks:
            peaks = [_largest_among(peak, BLOCK_SIDE // _VECTOR) for peak in peaks]
        else:
            peaks = [_largest_in_team(refs, functools.reduce(jnp.maximum, peaks), team)] * len(
                peaks
            )
        for vector, peak in zip(pieces, peaks, strict=True):
            store = functools.partial(
                _store, refs, row, vector, peak, BLOCK_SIDE if in_blocks else width
            )
            pl.when((row < rows) & (vector.column < width))(store)

    groups = pl.cdiv(width, BLOCK_SIDE) if in_blocks else 1
    outputs = {
        "codes": jax.ShapeDtypeStruct((rows, width), dtype),
        "scales": jax.ShapeDtypeStruct((groups, rows), jnp.float32),
    }
    scratch = {"peaks_smem": plgpu.SMEM((WARP,), jnp.int32)}
    blocks, warpgroups = pl.cdiv(rows, threads // team), threads // WARPGROUP
    arrays = launch("round_rows", kernel, blocks, warpgroups, {"source": source}, outputs, scratch)
    return arrays["codes"], arrays["scales"]


def _load(refs: Refs, row: Scalar, column: Scalar) -> _Vector:
    rows, columns = refs.source_gmem.shape
    is_inside = (row < rows) & (column < columns)
    return _Vector(column, vectors.load(refs.source_gmem, row, column, is_inside))


def _peak(vector: _Vector) -> Scalar:
    """The bits of the largest magnitude. Without their signs, floats order as integers do."""
    sizes = [word & 0x7FFF7FFF for word in vector.words]
    pair = functools.reduce(functools.partial(ptx_value, "max.u16x2 $0, $1, $2;"), sizes)
    return jnp.maximum(pair & 0xFFFF, pair >> 16)


def _largest_among(peak: Scalar, neighbours: int) -> Scalar:
    for bit in range(neighbours.bit_length() - 1):
        (other,) = ptx(f"shfl.sync.bfly.b32 $0, $1, {2**bit}, 31, -1;", peak, results=1)
        peak = jnp.maximum(peak, other)
    return peak


def _largest_in_team(refs: Refs, peak: Scalar, team: int) -> Scalar:
    peak, warps = _largest_among(peak, WARP), team // WARP
    if warps == 1:
        return peak
    warp = div(lanes.thread_index(), WARP)
    refs.peaks_smem[warp] = peak
    lanes.sync_block()
    teammate = warp - rem(warp, warps) + rem(lanes.thread_index(), warps)
    return _largest_among(refs.peaks_smem[teammate], warps)


def _store(refs: Refs, row: Scalar, vector: _Vector, peak: Scalar, span: int) -> None:
    source_dtype = refs.source_gmem.dtype
    largest = lax.bitcast_convert_type(peak.astype(jnp.int16), source_dtype).astype(jnp.float32)
    scale = jnp.maximum(largest, SMALLEST_AMAX) * (1 / limit_of(refs.codes_gmem.dtype))

    @pl.when(rem(vector.column, span) == 0)
    def _store_scale() -> None:
        refs.scales_gmem[div(vector.column, span), row] = scale

    factor = lax.bitcast_convert_type(1 / scale, jnp.int32)
    encode = _encoder(source_dtype, refs.codes_gmem.dtype)
    pairs = [ptx_value(encode, word, factor) for word in vector.words]
    words = [pairs[i] | (pairs[i + 1] << 16) for i in (0, 2)]
    vectors.store(refs.codes_gmem, row, vector.column, True, words)


def _encoder(source_dtype: jnp.dtype, code_dtype: jnp.dtype) -> str:
    """PTX for the two codes, in the low half of $0, of the pair $1 times the float $2."""
    kind = "bf16" if source_dtype == jnp.bfloat16 else "f16"
    narrow = "cvt.rn.satfinite.e4m3x2.f32 x, b, a; cvt.u32.u16 $0, x;"
    if code_dtype == jnp.int8:
        narrow = "cvt.rni.s32.f32 a, a; cvt.rni.s32.f32 b, b; cvt.pack.sat.s8.s32.b32 $0, b, a, 0;"
    return f"""{{
        .reg .b16 x, y;
        .reg .b32 a, b;
        mov.b32 {{x, y}}, $1;
        cvt.f32.{kind} a, x; cvt.f32.{kind} b, y;
        mul.f32 a, a, $2; mul.f32 b, b, $2;
        {narrow}
    }}"""
