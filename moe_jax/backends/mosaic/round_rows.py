"""Rounding 16-bit rows to 8 bits, with a scale for each row or each 128 columns, in one pass.

A team of warps holds a whole row in its registers, 8 columns to a lane at a time, so the row is
read once. XLA takes three or four launches for this, and six times as long.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Shaped

from moe_jax.backends.mosaic import lanes, vectors
from moe_jax.backends.mosaic.lanes import WARP, WARPGROUP, Ref, Scalar, div, ptx, ptx_value, rem
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.backends.mosaic.smem import Buffer
from moe_jax.quant.codes import SMALLEST_AMAX, limit_of
from moe_jax.quant.schemes import BLOCK_SIDE

_VECTOR = 8  # The columns of one 16-byte load.
_LOADS = 4  # For each lane.
_LARGEST_TEAM = 1024
_TEAM_IN_PRODUCT = 2 * WARPGROUP
WIDEST = _LARGEST_TEAM * _LOADS * _VECTOR
WIDEST_TOKEN = _TEAM_IN_PRODUCT * _LOADS * _VECTOR

SCRATCH = {"peaks_smem": Buffer((WARP,), jnp.int32)}


class _Vector(NamedTuple):
    column: Scalar
    words: list[Scalar]  # Four pairs of 16-bit floats, or zeros past the array's edge.


class _Refs(NamedTuple):
    exact_gmem: Ref
    codes_gmem: Ref
    scales_gmem: Ref
    peaks_smem: Ref


def rounded_shapes(rows: int, dtype: jnp.dtype, width: int, *, in_blocks: bool) -> dict[str, Any]:
    """Of the codes, which are padded with zeros to `width`, and of their scales."""
    groups = pl.cdiv(width, BLOCK_SIDE) if in_blocks else 1
    return {
        "codes": jax.ShapeDtypeStruct((rows, width), dtype),
        "scales": jax.ShapeDtypeStruct((groups, rows), jnp.float32),
    }


def round_rows(
    exact: Float[Array, "M K"], shapes: dict[str, Any]
) -> tuple[Shaped[Array, "M width"], Float[Array, "G M"]]:
    """The codes and scales that `rounded_shapes` describes."""
    team = max(WARP, pl.next_power_of_2(pl.cdiv(shapes["codes"].shape[1], _LOADS * _VECTOR)))
    threads = max(team, WARPGROUP)

    def kernel(refs: Refs) -> None:
        own = _Refs(refs.exact_gmem, refs.codes_gmem, refs.scales_gmem, refs.peaks_smem)
        _round(own, lax.axis_index("block") * (threads // team), team)

    scratch = {name: plgpu.SMEM(*buffer) for name, buffer in SCRATCH.items()}
    blocks, warpgroups = pl.cdiv(len(exact), threads // team), threads // WARPGROUP
    arrays = launch("round_rows", kernel, blocks, warpgroups, {"exact": exact}, shapes, scratch)
    return arrays["codes"], arrays["scales"]


def round_token(refs: Refs) -> None:
    """Make a product's one row. Each block writes the same bytes, and so waits for no other."""
    own = _Refs(refs.exact_gmem, refs.source_gmem, refs.scales_gmem, refs.peaks_smem)
    _round(own, 0, _TEAM_IN_PRODUCT)
    lanes.sync_block()


def _round(refs: _Refs, first_row: Scalar | int, team: int) -> None:
    """Each `team` of the block's threads takes a row."""
    (rows, width), thread = refs.codes_gmem.shape, lanes.thread_index()
    row, rank = first_row + div(thread, team), rem(thread, team)
    columns = [start + rank * _VECTOR for start in range(0, width, team * _VECTOR)]
    pieces = [_load(refs, row, column) for column in columns]
    peaks = [_peak(vector) for vector in pieces]
    if refs.scales_gmem.shape[0] > 1:
        span, peaks = BLOCK_SIDE, [_largest_among(peak, BLOCK_SIDE // _VECTOR) for peak in peaks]
    else:
        peak = _largest_in_team(refs, functools.reduce(jnp.maximum, peaks), team)
        span, peaks = width, [peak] * len(peaks)
    for vector, peak in zip(pieces, peaks, strict=True):
        store = functools.partial(_store, refs, row, vector, peak, span)
        lanes.when((row < rows) & (vector.column < width))(store)


def _load(refs: _Refs, row: Scalar, column: Scalar) -> _Vector:
    rows, columns = refs.exact_gmem.shape
    is_inside = (row < rows) & (column < columns)
    return _Vector(column, vectors.load(refs.exact_gmem, row, column, is_inside))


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


def _largest_in_team(refs: _Refs, peak: Scalar, team: int) -> Scalar:
    peak, warps = _largest_among(peak, WARP), team // WARP
    if warps == 1:
        return peak
    warp = div(lanes.thread_index(), WARP)
    refs.peaks_smem[warp] = peak
    lanes.sync_block()
    teammate = warp - rem(warp, warps) + rem(lanes.thread_index(), warps)
    return _largest_among(refs.peaks_smem[teammate], warps)


def _store(refs: _Refs, row: Scalar, vector: _Vector, peak: Scalar, span: int) -> None:
    source_dtype = refs.exact_gmem.dtype
    largest = lax.bitcast_convert_type(peak.astype(jnp.int16), source_dtype).astype(jnp.float32)
    scale = jnp.maximum(largest, SMALLEST_AMAX) * (1 / limit_of(refs.codes_gmem.dtype))

    @lanes.when(rem(vector.column, span) == 0)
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
