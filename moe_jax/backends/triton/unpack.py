"""Weight-only codes to real numbers. `quant/packing.py` describes their order."""

import triton
import triton.language as tl

from moe_jax.backends.triton.schedule import inside, tile_columns
from moe_jax.quant.packing import TILE

_TALL, _WIDE = map(tl.constexpr, TILE)


@triton.jit
def unpacked_weights(
    words: tl.tensor,  # [E·parts, K/64, N/16, 32·bits]
    scales: tl.tensor,  # [E·parts, G, N]
    zero_points: tl.tensor,
    group: tl.tensor,
    across: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """One step's weights from input `start` on, as float32 [columns, depth]."""
    form: tl.constexpr = spec.quantization
    columns: tl.constexpr = spec.tiles.columns
    depth: tl.constexpr = spec.tiles.depth
    span: tl.constexpr = depth if form.grid[0] == 1 or form.block[1] > depth else form.block[1]
    codes = _codes(_words(words, group, across, start, spec), spec)
    codes = tl.reshape(codes, [columns, depth // span, span])

    matrices, features, exists = tile_columns(group, across, spec)
    blocks = start // form.block[1] + tl.arange(0, depth // span)
    lines = matrices[:, None] * form.grid[0] + blocks[None, :]
    places = lines * spec.features + features[:, None]
    has_scale = exists[:, None] & (blocks < form.grid[0])[None, :]
    factors = tl.load(scales + places, mask=has_scale, other=0)
    if form.is_mxfp4:
        values = _from_e2m1(codes)
        factors = (factors.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif zero_points is None:
        values = _plus_2_23(codes) - (2.0**23 + 2 ** (form.bits - 1))
    else:
        zeros = tl.load(zero_points + places, mask=has_scale, other=0).to(tl.uint32)
        values = _plus_2_23(codes) - _plus_2_23(zeros)[:, :, None]
    return tl.reshape(values * factors.to(tl.float32)[:, :, None], [columns, depth])


@triton.jit
def _words(
    words: tl.tensor, group: tl.tensor, across: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[columns/16, depth/64, 32·bits]: the step's packed tiles."""
    size: tl.constexpr = 32 * spec.quantization.bits
    height: tl.constexpr = (spec.features + _TALL - 1) // _TALL
    length: tl.constexpr = (spec.depth + _WIDE - 1) // _WIDE
    per_part: tl.constexpr = spec.width // _TALL
    index = tl.arange(0, spec.tiles.columns // _TALL)[:, None, None]
    matrices = group.to(tl.int64) * spec.parts + index // per_part
    down = across * per_part + index % per_part
    along = start // _WIDE + tl.arange(0, spec.tiles.depth // _WIDE)[None, :, None]
    exists = inside(down, height, per_part) & inside(along, length, spec.tiles.depth // _WIDE)
    tiles = (matrices * length + along) * height + down
    return tl.load(words + tiles * size + tl.arange(0, size)[None, None, :], mask=exists, other=0)


@triton.jit
def _codes(words: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """[columns, depth]. Joining keeps the fields of a word in the thread that holds it."""
    bits: tl.constexpr = spec.quantization.bits
    fields = tl.join(words, words >> 8)
    if bits == 4:
        fields = tl.join(fields, fields >> 4)
    fields = tl.join(fields, fields >> 16) & (2**bits - 1)
    # From the axes (down, along, r, c, h, j, p) to (down, h, r) by (along, j, c, p).
    fields = tl.reshape(fields, [words.shape[0], words.shape[1], 8, 4, 2, 8, 2])
    fields = tl.permute(fields, [0, 4, 2, 1, 5, 3, 6])
    return tl.reshape(fields, [words.shape[0] * _TALL, words.shape[1] * _WIDE])


@triton.jit
def _plus_2_23(codes: tl.tensor) -> tl.tensor:
    """2²³ + code as a float, which takes one fast instruction where a conversion is slow."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _from_e2m1(codes: tl.tensor) -> tl.tensor:
    """As the sign and the lowest exponents of a float16, a code is its value over 2¹⁴."""
    half = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 2.0**14
