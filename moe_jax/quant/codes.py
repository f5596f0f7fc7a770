"""Rounding real numbers to codes, to the nearest and to the even one on a tie, and back."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, UInt8

from moe_jax.quant.blocks import cut, repeat_blocks

SMALLEST_AMAX = 1e-10  # Keeps the scale of an all-zero block positive.
E2M1_LIMIT = 6.0
_E2M1_SIGN = 8
_EXPONENT_BIAS = 127
_NAN_EXPONENT = 255
_MAGNITUDE_BITS = 0x7FFFFFFF


def limit_of(dtype: DTypeLike) -> float:
    """The largest magnitude of an 8-bit operand."""
    return 127.0 if jnp.dtype(dtype) == jnp.int8 else 448.0


def amax(values: Float32[Array, "..."], axis: int | tuple[int, ...] | None = None) -> Array:
    """The largest magnitude, but never zero. It is NaN if any value is NaN or infinite.

    A CPU's float `max` drops NaNs in long rows. Magnitudes have the same order as their bits,
    with NaN above infinity, so it is the bits that are compared.
    """
    bits = jax.lax.bitcast_convert_type(values, jnp.int32) & _MAGNITUDE_BITS
    largest = jax.lax.bitcast_convert_type(bits.max(axis, initial=0), jnp.float32)
    return jnp.where(jnp.isfinite(largest), jnp.maximum(largest, SMALLEST_AMAX), jnp.nan)


def finite_part(values: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """What may set a scale that several rows share, so that one row's NaN spoils no other."""
    return jnp.where(jnp.isfinite(values), values, 0)


def finite_amax(values: Float32[Array, "..."]) -> Float32[Array, ""]:
    """The `amax` of the finite values. With no NaN to keep, the float `max` fuses better."""
    return jnp.abs(finite_part(values)).max(initial=SMALLEST_AMAX)


def block_amax(
    matrix: Float32[Array, "N K"], block: tuple[int, int]
) -> Float32[Array, "down across"]:
    """The `amax` of each block."""
    return amax(cut(matrix, block), axis=(1, 3))


def narrow(values: Array, dtype: DTypeLike) -> Array:
    """A cast that XLA cannot drop, as it may when the result is widened again."""
    return jax.lax.optimization_barrier(values.astype(dtype))


def to_operand(values: Float32[Array, "..."], dtype: DTypeLike) -> Array:
    """Round to fp8 or int8. A bare cast would overflow to NaN, or truncate.

    In fp8, what is not finite becomes NaN. int8 has no NaN, so there the scale must carry it.
    """
    clipped = jnp.clip(values, -limit_of(dtype), limit_of(dtype))
    if jnp.dtype(dtype) == jnp.int8:
        return narrow(jnp.round(clipped), dtype)
    return narrow(jnp.where(jnp.isfinite(values), clipped, jnp.nan), dtype)


def to_scaled_operand(
    matrix: Float32[Array, "N K"], block: tuple[int, int], dtype: DTypeLike
) -> tuple[Array, Float32[Array, "down across"]]:
    """8-bit codes [N, K], and for each block the scale that takes its amax to the limit."""
    codes_carry_nan = block[0] > 1 and jnp.dtype(dtype) != jnp.int8
    scales = block_amax(finite_part(matrix) if codes_carry_nan else matrix, block) / limit_of(dtype)
    return to_operand(matrix / repeat_blocks(scales, block, matrix.shape), dtype), scales


def to_e2m1(values: Float32[Array, "..."]) -> UInt8[Array, "..."]:
    """Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign."""
    size = jnp.minimum(jnp.abs(values), E2M1_LIMIT)
    code = jnp.where(size < 2, 2 * size, jnp.where(size < 4, size + 2, size / 2 + 4))
    return (jnp.round(code) + jnp.where(values < 0, float(_E2M1_SIGN), 0)).astype(jnp.uint8)


def from_e2m1(codes: UInt8[Array, "..."]) -> Float32[Array, "..."]:
    code = (codes % _E2M1_SIGN).astype(jnp.float32)
    size = jnp.where(code < 4, code / 2, jnp.where(code < 6, code - 2, 2 * code - 8))
    return jnp.where(codes < _E2M1_SIGN, size, -size)


def to_e8m0(scales: Float32[Array, "..."]) -> UInt8[Array, "..."]:
    """The biased exponent of the first power of two at or above each scale; 255 if not finite."""
    fraction, exponent = jnp.frexp(scales)
    biased = jnp.where(fraction == 0.5, exponent - 1, exponent) + _EXPONENT_BIAS
    return jnp.where(jnp.isfinite(scales), biased, _NAN_EXPONENT).astype(jnp.uint8)


def from_e8m0(exponents: UInt8[Array, "..."]) -> Float32[Array, "..."]:
    powers = jax.lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)
    return jnp.where(exponents == _NAN_EXPONENT, jnp.nan, powers)
