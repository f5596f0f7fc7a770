"""From packed 4-bit codes to fp8 in registers, four at a time, by looking them up with `prmt`.

Its two source words are a table of eight bytes, and each half of a packed word is four indices. A
word's codes share a row and 32 columns, and so they make one wgmma's operand for that row, with
the columns `in_packed_order`.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.primitives.ptx import Ref
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.primitives.fragments import as_fragment, as_pair, values_of
from moe_jax.backends.mosaic.sm90.primitives.unpack import codes_by_indexing
from moe_jax.compat import interpreting, mgpu_utils
from moe_jax.quant.codes import from_e2m1
from moe_jax.quant.packing import in_packed_order

# An e2m1 code comes out times 2^(binade − UNSCALED). Above the top, 6 would overflow e4m3.
# In binade 0 a half becomes zero, and below it every code does.
UNSCALED, TOP_BINADE = 6, 12

# $0 and $1 from the word $2. `signs` has each code's top bit at the top of a byte, if $2 does not.
_INDICES = "and.b32 low, {word}, 0x77777777; shr.u32 high, low, 16; shl.b32 signs, $2, 4;"
_E2M1 = f"""{{
    .reg .b32 low, high, signs, small, large, a, b;
    shr.s32 a, $3, 31; not.b32 a, a; and.b32 a, a, $2;
    {_INDICES.format(word="a")}
    mad.lo.u32 small, $3, 0x08080800, 0x0C080000;
    mad.lo.u32 large, $3, 0x08080808, 0x1C181410;
    prmt.b32 a, small, large, low; prmt.b32 b, signs, $2, 0x5140;
    lop3.b32 $0, b, 0x80808080, a, 0xEA;
    prmt.b32 a, small, large, high; prmt.b32 b, signs, $2, 0x7362;
    lop3.b32 $1, b, 0x80808080, a, 0xEA;
}}"""
# One table has −8 to −1 and the other 0 to 7. The top bit, spread over its byte, chooses.
_INT4_HALF = """
    prmt.b32 a, 0xCACCCED0, 0xB8C0C4C8, {indices}; prmt.b32 b, 0x44403800, 0x4E4C4A48, {indices};
    prmt.b32 top, signs, $2, {spread}; lop3.b32 {out}, top, b, a, 0xCA;"""
_INT4 = f"""{{
    .reg .b32 low, high, signs, top, a, b;
    {_INDICES.format(word="$2")}
    {_INT4_HALF.format(indices="low", spread=0xD9C8, out="$0")}
    {_INT4_HALF.format(indices="high", spread=0xFBEA, out="$1")}
}}"""


def unpack_to_fp8(words_smem: Ref, binades: Sequence[Int[Array, " 64"]]) -> list[Array]:
    """The slab in `words_smem` [4, 128], as the `a` of two wgmmas.

    The codes are e2m1 if there are `binades`, for each wgmma's rows, and otherwise int4 less 8.
    """
    if interpreting():
        return _by_indexing(words_smem[...], binades)

    def emit(_: Any, loaded: Any, binades: list[Any]) -> list[Any]:
        i32 = ir.IntegerType.get_signless(32)
        words, operands = values_of(loaded), []
        for across in (0, 1):
            extras = [[it] for it in values_of(binades[across])] if binades else [[], []]
            text = _E2M1 if binades else _INT4
            by_row = [
                mgpu_utils.inline_ptx(text, word, *extra, result_types=[i32] * 2)
                for word, extra in zip(words[across::2], extras, strict=True)
            ]
            pairs = [as_pair(row[half], jnp.bfloat16) for half in (0, 1) for row in by_row]
            operands.append(as_fragment(np.array(pairs, dtype=object), jnp.bfloat16))
        return operands

    layout = plgpu.Layout.WG_STRIDED(words_smem.shape, vec_size=4)
    arg_types = layout, [plgpu.Layout.WGMMA.reduce(1)] * len(binades)
    result = [plgpu.ShapeDtypeStruct((SLAB, 16), jnp.bfloat16, plgpu.Layout.WGMMA)] * 2
    convert = plgpu.inline_mgpu(arg_types=arg_types, return_type=result)(emit)
    return convert(plgpu.load(words_smem, layout=layout), list(binades))


def _by_indexing(words: Array, binades: Sequence[Array]) -> list[Array]:
    halves = jnp.split(in_packed_order(codes_by_indexing(words, 4)), 2, axis=1)
    if not binades:
        return [codes.astype(jnp.float32) - 8 for codes in halves]
    pairs = zip(halves, (it[:, None] for it in binades), strict=True)
    return [jnp.ldexp(from_e2m1(codes), it - UNSCALED) * (it >= 0) for codes, it in pairs]
