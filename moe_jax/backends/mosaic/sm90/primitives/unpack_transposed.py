"""From stored codes to the transposed slab in registers, as the backward pass multiplies it.

A warp needs 16 of a tile's 64 stored columns, from all 64 rows, with two neighbouring rows in the
halves of each word. The codes change lanes while they are still packed, when a few instructions
move them all. `unpack.py`'s recipes then make floats of them.
"""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import WARP, Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import LINE, SLAB, SWIZZLE
from moe_jax.backends.mosaic.sm90.primitives import interleaved
from moe_jax.backends.mosaic.sm90.primitives.fragments import as_fragment
from moe_jax.backends.mosaic.sm90.primitives.unpack import (
    as_recipe_would,
    codes_by_indexing,
    recipe,
    unpack_words,
)
from moe_jax.compat import interpreting

_TRANSPOSE = "movmatrix.sync.aligned.m8n8.trans.b16"  # Of the 8×8 halves of a warp's words.


def from_packed(words_smem: Ref, scheme: str, dtype: jnp.dtype) -> Float[Array, "64 64"]:
    """The transpose of `unpack_slab`."""
    tiles, bits = words_smem.shape[0], words_smem.shape[1] // WARP
    if interpreting():
        return as_recipe_would(codes_by_indexing(words_smem[...], bits).T, scheme, dtype)
    (warp, lane), tile_bytes = _place(), 4 * words_smem.shape[1]
    address = ptx.shared_address(words_smem) + lane * 4 * bits
    if bits == 8:  # The warp's columns are one word of the upper eight rows, and one of the lower.
        load = "{{ .reg .b32 w; ld.shared.b32 w, [$1 + {}]; {} $0, w; }}"
        texts = [load.format(t * tile_bytes + o, _TRANSPOSE) for t in range(tiles) for o in (0, 16)]
        operands = [address + 4 * warp]
    else:  # They are one byte of each half of such words, and those four bytes make one word.
        texts = [
            f"""{{
                .reg .b32 w<4>;
                ld.shared.v4.b32 {{w0, w1, w2, w3}}, [$1 + {tile * tile_bytes}];
                prmt.b32 w0, w0, w1, $2;
                prmt.b32 w2, w2, w3, $2;
                prmt.b32 w0, w0, w2, 0x5140;
                {_TRANSPOSE} $0, w0;
            }}"""
            for tile in range(tiles)
        ]
        operands = [address, 0x20 + 0x11 * (4 * div(warp, 2) + rem(warp, 2))]
    words = [ptx.asm(text, *operands, results=1)[0] for text in texts]
    return _unpack(words, bits, scheme, dtype)


def from_bytes(
    codes_smem: Ref, column: Scalar, scheme: str, dtype: jnp.dtype
) -> Float[Array, "64 64"]:
    """The transpose of 64 columns of 64 swizzled lines: fp8, or int8, to which it adds 128.

    It is interleaved, since `ldmatrix` moves pairs of bytes.
    """
    is_integer = codes_smem.dtype == jnp.int8
    if interpreting():
        codes = codes_smem[:, pl.ds(column, SLAB)].astype(jnp.float32)
        return as_recipe_would(interleaved.of(codes.T) + 128 * is_integer, scheme, dtype)
    warp, lane = _place()
    piece = (div(column, 16) + warp) ^ rem(lane, 8)
    address = ptx.shared_address(codes_smem, (SWIZZLE,)) + lane * LINE + piece * 16
    load = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{$0, $1, $2, $3}}, [$4 + {}];"
    words = [
        word for top in (0, WARP) for word in ptx.asm(load.format(top * LINE), address, results=4)
    ]
    flip = jnp.uint32(0x80808080).astype(jnp.int32)
    return _unpack([word ^ flip for word in words] if is_integer else words, 8, scheme, dtype)


def _unpack(words: list[Scalar], bits: int, scheme: str, dtype: jnp.dtype) -> Array:
    """The words' pairs are in the order of a fragment's registers."""

    def emit(_: Any, words: list[Any]) -> Any:
        pairs = unpack_words(ptx.registers_of(words), bits, recipe(scheme, dtype), dtype)
        return as_fragment(pairs, dtype)

    result = plgpu.ShapeDtypeStruct((SLAB, SLAB), dtype, plgpu.Layout.WGMMA)
    run = plgpu.inline_mgpu(arg_types=([ptx.SCALAR] * len(words),), return_type=result)(emit)
    return run(words)


def _place() -> tuple[Scalar, Scalar]:
    """The thread's warp in its warpgroup, and its lane."""
    return ptx.warp_index(), rem(ptx.thread_index(), WARP)
