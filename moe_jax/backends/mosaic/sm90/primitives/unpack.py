"""From packed codes to 16-bit floats in registers, two at a time and with no conversions.

`quant.packing` gives each thread the codes of its own places in a wgmma's A operand, a pair to the
two halves of a word. Masked and joined with the right exponent bits, a code is a float already:
it is the mantissa of 128 + code in bfloat16, or of 1024 + code in float16.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.primitives.fragments import as_fragment, as_pair, from_words
from moe_jax.compat import interpreting, mgpu_utils
from moe_jax.quant.codes import from_e2m1
from moe_jax.quant.schemes import SCHEMES

# lop3's truth tables for (a & b) | c, (a & b) ^ c, and a where c has a 1 and b elsewhere.
_AND_OR, _AND_XOR, _CHOOSE = "0xEA", "0x6A", "0xE4"


class Recipe(NamedTuple):
    """How a field becomes a float that is (code + bias) / gain. A float's code is its value.

    Attributes:
        ptx: given a field's lowest bit, what puts that field of each half of $1 in $0.
    """

    ptx: Callable[[int], str]
    bias: int = 0
    gain: float = 1

    def gains(self, dtype: jnp.dtype) -> tuple[float, float, float]:
        """What of the gain to make up in the codes, in the scales, and in the accumulators.

        Only the first costs instructions in the mainloop, but float16 has little room for others.
        In bfloat16 an even split leaves room for weights from 2^-60 to 2^60.
        """
        if dtype != jnp.bfloat16:
            return (self.gain, 1, 1) if self.gain > 2**8 else (1, self.gain, 1)
        on_scales = min(self.gain, 2.0**64)
        return 1, on_scales, self.gain / on_scales


def recipe(scheme: str, dtype: jnp.dtype) -> Recipe:
    rule, is_bfloat = SCHEMES[scheme], dtype == jnp.bfloat16
    if rule.bits == 8 and rule.operand == jnp.float8_e4m3fn:
        if not is_bfloat:
            return Recipe(functools.partial(_e4m3_as_float, 7, 0xBF80BF80), gain=2.0**8)
        gain = 2.0 ** (112 if interpreting() else 120)
        return Recipe(functools.partial(_e4m3_as_float, 4, 0x87F087F0), gain=gain)
    if is_fp4(scheme):
        if not is_bfloat:
            return Recipe(_e2m1_as_half, gain=2.0**14)
        # A half becomes a denormal, which a GPU keeps and a CPU may flush.
        return Recipe(_e2m1_as_bfloat, gain=2.0 ** (125 if interpreting() else 126))
    mask = 0x000F000F if rule.bits == 4 else 0x00FF00FF
    if not is_bfloat:
        return Recipe(functools.partial(_as_mantissa, mask, 0x64006400), bias=1024)
    if rule.bits == 4:
        return Recipe(functools.partial(_as_mantissa, mask, 0x43004300), bias=128)
    return Recipe(_byte_as_bfloat, bias=-128)


def is_fp4(scheme: str) -> bool:
    return SCHEMES[scheme].codes in ("mxfp4", "nvfp4")


def _as_mantissa(mask: int, exponents: int, bit: int) -> str:
    return f"shr.u32 a, $1, {bit}; lop3.b32 $0, a, {mask}, {exponents}, {_AND_OR};"


def _byte_as_bfloat(bit: int) -> str:
    """The mantissa has room for seven bits. The eighth chooses between taking off 256 and 128."""
    top = f"lop3.b32 b, a, 0x00800080, 0x43804380, {_AND_XOR};"
    return f"{_as_mantissa(0x007F007F, 0x43004300, bit)} {top} sub.bf16x2 $0, $0, b;"


def _e4m3_as_float(shift: int, mask: int, bit: int) -> str:
    """`prmt` puts copies of a byte's sign above it, so that one shift brings both into place."""
    signed = f"prmt.b32 a, $1, 0, {0xB391 if bit else 0xA280};"
    return f"{signed} shl.b32 a, a, {shift}; and.b32 $0, a, {mask};"


def _e2m1_as_bfloat(bit: int) -> str:
    """Exponent and mantissa go where the float's meet, and so six bits further from the sign.

    A byte's two codes are spread at once, in instructions that ptxas shares between them.
    """
    magnitudes, signs = ("shr.u32 a, $1, 6;", 0) if bit >= 8 else ("shl.b32 a, $1, 2;", 8)
    both = f"{magnitudes} shl.b32 b, $1, {signs}; lop3.b32 a, a, b, 0x01DC01DC, {_CHOOSE};"
    return f"{both} shl.b32 a, a, {4 - bit % 8}; and.b32 $0, a, 0x81C081C0;"


def _e2m1_as_half(bit: int) -> str:
    sign = f"shr.u32 a, $1, {bit}; shl.b32 b, a, 12; and.b32 b, b, 0x80008000;"
    return f"{sign} shl.b32 a, a, 9; lop3.b32 $0, a, 0x0E000E00, b, {_AND_OR};"


def unpack_slab(words_smem: Ref, scheme: str, dtype: jnp.dtype) -> Float[Array, "64 64"]:
    """The slab in `words_smem` [4, 32·bits], as `recipe(scheme, dtype)` leaves it."""
    bits, rule = words_smem.shape[1] // 32, recipe(scheme, dtype)
    if interpreting():
        return as_recipe_would(codes_by_indexing(words_smem[...], bits), scheme, dtype)

    def emit(_: Any, loaded: Any) -> Any:
        words = [vector.extract(loaded.registers.item(), [], [index]) for index in range(bits)]
        # Pairs come by row and then column; registers go by column and then row.
        return as_fragment(unpack_words(words, bits, rule, dtype).reshape(2, 8).T, dtype)

    layout = plgpu.Layout.WG_STRIDED(words_smem.shape, vec_size=bits)
    result = plgpu.ShapeDtypeStruct((SLAB, SLAB), dtype, plgpu.Layout.WGMMA)
    convert = plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(emit)
    return convert(plgpu.load(words_smem, layout=layout))


def unpack_e4m3_scales(
    scales_smem: Ref, first: Scalar | int, gain: float, dtype: jnp.dtype
) -> Float[Array, "64 64"]:
    """Each weight's scale times `gain`, from the bytes [4, features], for the slab from `first`.

    A quad's four lanes need the same eight. So each converts one group's two, and they trade.
    """
    groups, features = scales_smem.shape
    if interpreting():
        codes = lax.bitcast_convert_type(scales_smem[:, pl.ds(first, SLAB)], jnp.float8_e4m3fn)
        return (codes.astype(jnp.float32).T * gain).astype(dtype).repeat(SLAB // groups, axis=1)
    factor = f"0f{np.float32(gain).view(np.uint32):08X}"
    trades = "".join(
        f"shfl.sync.idx.b32 a, own, {group}, 0x1C1F, -1; mov.b32 {{x, y}}, a;"
        f"mov.b32 ${2 * group}, {{x, x}}; mov.b32 ${2 * group + 1}, {{y, y}};"
        for group in range(groups)
    )
    text = f"""{{
        .reg .b16 x, y;
        .reg .b32 a, b, own;
        ld.shared.u8 a, [$8]; ld.shared.u8 b, [$8 + 8];
        mad.lo.u32 a, b, 256, a; cvt.u16.u32 x, a;
        cvt.rn.f16x2.e4m3x2 a, x; mov.b32 {{x, y}}, a;
        cvt.f32.f16 a, x; cvt.f32.f16 b, y;
        mul.f32 a, a, {factor}; mul.f32 b, b, {factor};
        cvt.rn.{ptx.TYPES[dtype.name]}x2.f32 own, b, a;
        {trades}
    }}"""
    thread = ptx.thread_index()
    row = ((thread >> 1) & 48) | ((thread >> 2) & 7)
    address = ptx.shared_address(scales_smem) + (thread & 3) * features + first + row
    words = ptx.asm(text, address, results=2 * groups)
    # A group's 16 columns are two registers of each of the thread's two rows.
    return from_words([it for i in range(0, len(words), 2) for it in words[i : i + 2] * 2], dtype)


def unpack_words(
    words: Sequence[ir.Value], bits: int, rule: Recipe, dtype: jnp.dtype
) -> np.ndarray:
    """Inside `inline_mgpu`: a register for each pair of codes, from the lowest bits up."""
    i32 = ir.IntegerType.get_signless(32)
    texts = [f"{{ .reg .b32 a, b; {rule.ptx(shift)} }}" for shift in range(0, 16, bits)]
    pairs = [
        as_pair(mgpu_utils.inline_ptx(text, word, result_types=i32), dtype)
        for word in words
        for text in texts
    ]
    return np.array(pairs, dtype=object)


def as_recipe_would(codes: Array, scheme: str, dtype: jnp.dtype) -> Array:
    """The interpreter's way from codes to floats."""
    rule = recipe(scheme, dtype)
    values = from_e2m1(codes) if is_fp4(scheme) else codes.astype(jnp.float32)
    return ((values + rule.bias) / rule.gain).astype(dtype)


def codes_by_indexing(words: Array, bits: int) -> Array:
    """The interpreter's way to a slab's codes."""
    row, column = (lax.broadcasted_iota(jnp.int32, (SLAB, SLAB), axis) for axis in (0, 1))
    lane, pair = row % 8 * 4 + column % 8 // 2, row % 16 // 8 * 8 + column // 8
    word = words[row // 16, lane * bits + pair * bits // 16]
    shift = column % 2 * 16 + pair * bits % 16
    return ((word >> shift.astype(jnp.uint32)) & (2**bits - 1)).astype(jnp.uint8)
