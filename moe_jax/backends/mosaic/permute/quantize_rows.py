"""Quantising rows to 8 bits, with a scale for each row or each 128 columns, in one pass.

A team of warps holds a whole row in its registers, 8 columns to a thread at a time, so the row is
read once. XLA takes three or four launches for this, and six times as long.

Here and in the GEMMs, the scales of one group of columns lie together: [G, M].
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import ptx, vectors
from moe_jax.backends.mosaic.primitives.launch import Buffer, launch
from moe_jax.backends.mosaic.primitives.ptx import WARP, WARPGROUP, Ref, Scalar, div, rem
from moe_jax.backends.operands import Weights
from moe_jax.quant.codes import SMALLEST_AMAX, limit_of
from moe_jax.quant.rows import QuantizedRows, scale_for
from moe_jax.quant.schemes import BLOCK_SIDE, SCHEMES, is_per_tensor

_VECTOR = 8  # The columns that a thread loads together.
_LOADS = 4  # For each thread.
WIDEST_ROW = 1024 * _LOADS * _VECTOR  # That the largest team holds.
_TEAM_IN_GEMM = 2 * WARPGROUP
GRADIENT_FLOOR = 2.0**-110  # Its scale and the reciprocal of that are still normal floats.


class QuantizeRefs(NamedTuple):
    source_gmem: Ref  # [M, K]
    values_gmem: Ref  # [M, K], padded with zeros as the weights are.
    scales_gmem: Ref  # [G, M]
    partial_amax_smem: Ref  # [32]: one for each warp.


class _Rule(NamedTuple):
    floor: float = SMALLEST_AMAX  # The least that an amax counts as.
    is_packed: bool = False  # Whether the codes meet packed weights, and take their order.


class _Vector(NamedTuple):
    column: Scalar
    words: list[Scalar]  # Four pairs of 16-bit floats or eight float32. Zeros past the edge.


def fits(weights: Weights, *, in_gemm: bool = False) -> bool:
    """A team must hold a whole row, and a scale that all rows share would take two passes."""
    widest = _TEAM_IN_GEMM * _LOADS * _VECTOR if in_gemm else WIDEST_ROW
    return not is_per_tensor(weights.scheme) and weights.row_width <= widest


def refs_for(source: Float[Array, "M K"], weights: Weights) -> QuantizeRefs:
    width, in_blocks = weights.row_width, SCHEMES[weights.quantized.scheme].span == "block"
    return _refs(source, width, weights.row_dtype, pl.cdiv(width, BLOCK_SIDE) if in_blocks else 1)


def quantize_rows(
    source: Float[Array, "M K"], weights: Weights, floor: float = SMALLEST_AMAX
) -> QuantizedRows:
    """The rows as a GEMM with these weights takes them. No amax counts as less than `floor`."""
    return _launch(refs_for(source, weights), _Rule(floor, weights.quantized.is_packed))


def quantize_channels(matrix: Float[Array, "N K"], width: int, dtype: DTypeLike) -> QuantizedRows:
    """Weights with a scale for each row, padded to `width`."""
    return _launch(_refs(matrix, width, dtype, groups=1), _Rule())


def quantize_gradient(
    source: Float[Array, "M K"], weights: Weights
) -> tuple[QuantizedRows, Float[Array, " M"]]:
    """Each row over its size, and the sizes. Only the scales need dividing."""
    (values, scales), dtype = quantize_rows(source, weights, GRADIENT_FLOOR), weights.row_dtype
    largest = scales.max(1)
    rows = QuantizedRows(values, scale_for(scales / largest[:, None], dtype))
    return rows, largest * limit_of(dtype)


def quantize_token(refs: QuantizeRefs, weights: Weights) -> None:
    """In a GEMM, make its one row. Each CTA writes the same bytes, and so waits for no other."""
    _quantize(refs, 0, _TEAM_IN_GEMM, _Rule(is_packed=weights.quantized.is_packed))
    ptx.sync_cta()


def _refs(source: Float[Array, "M K"], width: int, dtype: DTypeLike, groups: int) -> QuantizeRefs:
    return QuantizeRefs(
        source,
        values_gmem=jax.ShapeDtypeStruct((len(source), width), dtype),
        scales_gmem=jax.ShapeDtypeStruct((groups, len(source)), jnp.float32),
        partial_amax_smem=Buffer((WARP,), jnp.int32),
    )


def _launch(refs: QuantizeRefs, rule: _Rule) -> QuantizedRows:
    rows, width = refs.values_gmem.shape
    team = max(WARP, pl.next_power_of_2(pl.cdiv(width, _LOADS * _VECTOR)))
    threads = max(team, WARPGROUP)

    def kernel(refs: QuantizeRefs) -> None:
        _quantize(refs, ptx.cta_index() * (threads // team), team, rule)

    out = launch(
        "quantize_rows", kernel, pl.cdiv(rows, threads // team), threads // WARPGROUP, refs
    )
    return QuantizedRows(out.values_gmem, out.scales_gmem.T)


def _quantize(refs: QuantizeRefs, first_row: Scalar | int, team: int, rule: _Rule) -> None:
    """Each `team` of the CTA's threads takes a row."""
    (rows, width), thread = refs.values_gmem.shape, ptx.thread_index()
    row, rank = first_row + div(thread, team), rem(thread, team)
    columns = [start + rank * _VECTOR for start in range(0, width, team * _VECTOR)]
    pieces = [_load(refs, row, column) for column in columns]
    maxima = [_amax(vector) for vector in pieces]
    if refs.scales_gmem.shape[0] > 1:
        span, maxima = BLOCK_SIDE, [largest_among(amax, BLOCK_SIDE // _VECTOR) for amax in maxima]
    else:
        amax = largest_in_team(refs.partial_amax_smem, functools.reduce(jnp.maximum, maxima), team)
        span, maxima = width, [amax] * len(maxima)
    for vector, amax in zip(pieces, maxima, strict=True):
        store = functools.partial(_store, refs, row, vector, amax, span, rule)
        ptx.when((row < rows) & (vector.column < width))(store)


def _load(refs: QuantizeRefs, row: Scalar, column: Scalar) -> _Vector:
    rows, columns = refs.source_gmem.shape
    is_inside = (row < rows) & (column < columns)
    return _Vector(column, vectors.load_run(refs.source_gmem, row, column, is_inside, _VECTOR))


def _amax(vector: _Vector) -> Scalar:
    """The bits of the largest magnitude. Without their signs, floats order as integers do."""
    if len(vector.words) == _VECTOR:
        return functools.reduce(jnp.maximum, (word & 0x7FFFFFFF for word in vector.words))
    sizes = [word & 0x7FFF7FFF for word in vector.words]
    pair = functools.reduce(functools.partial(ptx.pure_asm, "max.u16x2 $0, $1, $2;"), sizes)
    return jnp.maximum(pair & 0xFFFF, pair >> 16)


def largest_among(amax: Scalar, neighbours: int) -> Scalar:
    for bit in range(neighbours.bit_length() - 1):
        (other,) = ptx.asm(f"shfl.sync.bfly.b32 $0, $1, {2**bit}, 31, -1;", amax, results=1)
        amax = jnp.maximum(amax, other)
    return amax


def largest_in_team(partial_smem: Ref, amax: Scalar, team: int) -> Scalar:
    amax, warps = largest_among(amax, WARP), team // WARP
    if warps == 1:
        return amax
    warp = div(ptx.thread_index(), WARP)
    partial_smem[warp] = amax
    ptx.sync_cta()
    teammate = warp - rem(warp, warps) + rem(ptx.thread_index(), warps)
    return largest_among(partial_smem[teammate], warps)


def _store(
    refs: QuantizeRefs, row: Scalar, vector: _Vector, amax: Scalar, span: int, rule: _Rule
) -> None:
    source_dtype = refs.source_gmem.dtype
    bits = amax.astype(f"int{8 * source_dtype.itemsize}")
    largest = lax.bitcast_convert_type(bits, source_dtype).astype(jnp.float32)
    scale = scale_for(largest, refs.values_gmem.dtype, rule.floor)

    @ptx.when(rem(vector.column, span) == 0)
    def _store_scale() -> None:
        refs.scales_gmem[div(vector.column, span), row] = scale

    factor = lax.bitcast_convert_type(1 / scale, jnp.int32)
    encode = _encoder(source_dtype, refs.values_gmem.dtype)
    step = source_dtype.itemsize // 2
    starts = range(0, len(vector.words), step)
    pairs = [ptx.pure_asm(encode, factor, *vector.words[i : i + step]) for i in starts]
    words = [pairs[i] | (pairs[i + 1] << 16) for i in (0, 2)]
    words = _in_packed_order(*words) if rule.is_packed else words
    vectors.store(refs.values_gmem, row, vector.column, True, words)


def _in_packed_order(early: Scalar, late: Scalar) -> list[Scalar]:
    """`packing.in_packed_order` among four neighbouring lanes, which trade a word twice."""
    lane = rem(ptx.thread_index(), WARP)
    is_odd, is_upper = lane & 1, (lane >> 1) & 1
    trade = functools.partial(ptx.asm, "shfl.sync.bfly.b32 $0, $1, $2, 31, $3;", results=1)
    pick, quad = functools.partial(ptx.pure_asm, "prmt.b32 $0, $1, $2, $3;"), 15 << (lane & 28)
    (other,) = trade(jnp.where(is_odd == 1, early, late), 1, quad)
    pair = jnp.where(is_odd == 1, other, early), jnp.where(is_odd == 1, late, other)
    kept = pick(*pair, 0x6240 + 0x1111 * is_upper)
    (other,) = trade(pick(*pair, 0x7351 - 0x1111 * is_upper), 2, quad)
    return [pick(kept, other, order ^ (0x4444 * is_upper)) for order in (0x5410, 0x7632)]


def _encoder(source_dtype: jnp.dtype, code_dtype: jnp.dtype) -> str:
    """PTX for two codes, in the low half of $0: of the float $1 times the pair that follows it."""
    widen = "mov.b32 a, $2; mov.b32 b, $3;"
    if kind := ptx.TYPES.get(source_dtype.name):
        widen = f"mov.b32 {{x, y}}, $2; cvt.f32.{kind} a, x; cvt.f32.{kind} b, y;"
    narrow = "cvt.rn.satfinite.e4m3x2.f32 x, b, a; cvt.u32.u16 $0, x;"
    if code_dtype == jnp.int8:
        narrow = "cvt.rni.s32.f32 a, a; cvt.rni.s32.f32 b, b; cvt.pack.sat.s8.s32.b32 $0, b, a, 0;"
    return f"""{{
        .reg .b16 x, y;
        .reg .b32 a, b;
        {widen}
        mul.f32 a, a, $1; mul.f32 b, b, $1;
        {narrow}
    }}"""
