"""Codes to real numbers. `quant/packing.py` describes the order of packed ones.

A K step reads the spec's `window` of the stored matrices [N, K]. Its `corner` is the first of its
matrices among all E·parts, and the row and the column at which it begins in each.
"""

import triton
import triton.language as tl

from moe_jax.backends.triton.schedule import inside
from moe_jax.quant.packing import TILE

_TALL, _WIDE = map(tl.constexpr, TILE)


@triton.jit
def dequantized(stored: tl.tuple, corner: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """The window as float32 [parts·height, length], with zeros below a matrix's last row."""
    if spec.quantization.codes is None:
        values = _from_rows(stored.data, stored.scales, corner, spec)
    else:
        values = _from_packed(stored, corner, spec)
    return values


@triton.jit
def _from_rows(
    data: tl.tensor,  # [E·parts, N, pitch]
    scales: tl.tensor,  # [E·parts, ⌈K/k⌉, ⌈N/n⌉]
    corner: tl.tuple,
    spec: tl.constexpr,
) -> tl.tensor:
    """For w8a8, whose blocks are so wide that each row of a window has one scale."""
    form: tl.constexpr = spec.quantization
    window: tl.constexpr = spec.window
    tl.static_assert(form.grid[0] == 1 or form.block[1] % window.length == 0)
    matrices, rows, exists = _rows_of(corner, spec)
    columns = corner[2] + tl.arange(0, window.length)
    starts = (matrices * form.shape[0] + rows) * form.pitch
    is_real = exists[:, None] & inside(columns, form.pitch, window.length)[None, :]
    codes = tl.load(data + starts[:, None] + columns[None, :], mask=is_real, other=0.0)
    if codes.dtype == tl.int8:
        values = _plus_2_23(codes.to(tl.uint8).to(tl.uint32) ^ 128) - (2.0**23 + 128)
    else:
        values = codes.to(tl.float32)
    lines = matrices * form.grid[0] + corner[2] // form.block[1]
    places = lines * form.grid[1] + rows // form.block[0]
    return values * tl.load(scales + places, mask=exists, other=0.0)[:, None]


@triton.jit
def _from_packed(stored: tl.tuple, corner: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """The words are [E·parts, K/64, N/16, 32·bits], and the scales [E·parts, G, N]."""
    form: tl.constexpr = spec.quantization
    length: tl.constexpr = spec.window.length
    shared: tl.constexpr = length if form.grid[0] == 1 or form.block[1] > length else form.block[1]
    codes = _codes(_words(stored.data, corner, spec), spec)
    codes = tl.reshape(codes, [codes.shape[0], length // shared, shared])

    matrices, rows, exists = _rows_of(corner, spec)
    blocks = corner[2] // form.block[1] + tl.arange(0, length // shared)
    lines = matrices[:, None] * form.grid[0] + blocks[None, :]
    places = lines * form.shape[0] + rows[:, None]
    has_scale = exists[:, None] & (blocks < form.grid[0])[None, :]
    scales = stored.scales.to(tl.pointer_type(tl.uint8)) if form.codes == "nvfp4" else stored.scales
    factors = tl.load(scales + places, mask=has_scale, other=0)
    if form.codes == "mxfp4":
        values = _from_e2m1(codes)
        factors = (factors.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif form.codes == "nvfp4":
        values = _from_e2m1(codes)
        factors = _from_e4m3(factors) * tl.load(stored.matrix_scales + matrices)[:, None]
    elif stored.zero_points is None:
        values = _plus_2_23(codes) - (2.0**23 + 2 ** (form.bits - 1))
    else:
        zeros = tl.load(stored.zero_points + places, mask=has_scale, other=0).to(tl.uint32)
        values = _plus_2_23(codes) - _plus_2_23(zeros)[:, :, None]
    return tl.reshape(values * factors.to(tl.float32)[:, :, None], [codes.shape[0], length])


@triton.jit
def _rows_of(corner: tl.tuple, spec: tl.constexpr) -> tuple:
    """For each row of the window: its matrix, its row there, and whether that exists."""
    height: tl.constexpr = spec.window.height
    index = tl.arange(0, spec.window.parts * height)
    rows = corner[1] + index % height
    return corner[0] + index // height, rows, inside(rows, spec.quantization.shape[0], height)


@triton.jit
def _words(words: tl.tensor, corner: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """[parts·height/16, length/64, 32·bits]: the window's packed tiles."""
    window: tl.constexpr = spec.window
    size: tl.constexpr = 32 * spec.quantization.bits
    height: tl.constexpr = (spec.quantization.shape[0] + _TALL - 1) // _TALL
    length: tl.constexpr = (spec.quantization.shape[1] + _WIDE - 1) // _WIDE
    per_part: tl.constexpr = window.height // _TALL
    index = tl.arange(0, window.parts * per_part)[:, None, None]
    matrices = corner[0] + index // per_part
    down = corner[1] // _TALL + index % per_part
    along = corner[2] // _WIDE + tl.arange(0, window.length // _WIDE)[None, :, None]
    exists = inside(down, height, per_part) & inside(along, length, window.length // _WIDE)
    tiles = (matrices * length + along) * height + down
    return tl.load(words + tiles * size + tl.arange(0, size)[None, None, :], mask=exists, other=0)


@triton.jit
def _codes(words: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """[parts·height, length]. Joining keeps the fields of a word in the thread that holds it."""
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


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Likewise, over 2⁸. It is done on the bits since Ampere has no fp8 instructions."""
    codes = codes.to(tl.uint16)
    half = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.float16, bitcast=True)
    return tl.where(codes & 127 == 127, float("nan"), half.to(tl.float32) * 2.0**8)
