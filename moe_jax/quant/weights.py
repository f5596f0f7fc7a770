"""Rounding float matrices to a scheme."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, UInt8

from moe_jax.quant import codes
from moe_jax.quant.array import QuantizedArray, from_codes
from moe_jax.quant.blocks import cut, repeat_blocks
from moe_jax.quant.loop import map_stack
from moe_jax.quant.schemes import SCHEMES


@functools.partial(jax.jit, static_argnames=("scheme", "block", "zero_points"))
def quantize_matrices(
    matrices: Float[Array, "E *parts N K"], scheme: str, block: tuple[int, int], zero_points: bool
) -> QuantizedArray:
    """Round each matrix on its own, so that only one at a time is ever held in float32."""
    rule = SCHEMES[scheme]
    scale_dtype = matrices.dtype if matrices.dtype.itemsize == 2 else jnp.float32

    def one(matrix: Float[Array, "N K"]) -> QuantizedArray:
        matrix = matrix.astype(jnp.float32)
        if rule.operand is not None:
            operand, scales = codes.to_scaled_operand(matrix, block, rule.operand)
            return from_codes(operand, scales, None, scheme, block)
        if scheme == "mxfp4":
            return from_codes(*_to_mxfp4(matrix, block), scheme, block)
        arguments = matrix, block, rule.bits, scale_dtype
        if zero_points:
            return from_codes(*_to_offset_integers(*arguments), scheme, block)
        return from_codes(*_to_centred_integers(*arguments), scheme, block)

    flat = map_stack(one, matrices.reshape(-1, *matrices.shape[-2:]))
    return jax.tree.map(lambda leaf: leaf.reshape(*matrices.shape[:-2], *leaf.shape[1:]), flat)


def _to_mxfp4(
    matrix: Float32[Array, "N K"], block: tuple[int, int]
) -> tuple[UInt8[Array, "N K"], UInt8[Array, "N G"], None]:
    exponents = codes.to_e8m0(codes.block_amax(matrix, block) / codes.E2M1_LIMIT)
    scales = repeat_blocks(codes.from_e8m0(exponents), block, matrix.shape)
    return codes.to_e2m1(matrix / scales), exponents, None


def _to_centred_integers(
    matrix: Float32[Array, "N K"], block: tuple[int, int], bits: int, scale_dtype: DTypeLike
) -> tuple[UInt8[Array, "N K"], Float[Array, "N G"], None]:
    middle = 2 ** (bits - 1)
    scales = _stored(codes.block_amax(matrix, block) / (middle - 1), scale_dtype)
    steps = jnp.round(matrix / repeat_blocks(scales, block, matrix.shape))
    return _unsigned(steps + middle, bits), scales, None


def _to_offset_integers(
    matrix: Float32[Array, "N K"], block: tuple[int, int], bits: int, scale_dtype: DTypeLike
) -> tuple[UInt8[Array, "N K"], Float[Array, "N G"], UInt8[Array, "N G"]]:
    """The codes span each group's range, widened to take in zero, which must have a code."""
    groups = cut(matrix, block)
    low = groups.min(axis=(1, 3), initial=0)
    high = groups.max(axis=(1, 3), initial=codes.SMALLEST_AMAX)
    scales = _stored((high - low) / (2**bits - 1), scale_dtype)
    zero_points = _unsigned(jnp.round(-low / scales), bits)
    steps = jnp.round(matrix / repeat_blocks(scales, block, matrix.shape))
    return (
        _unsigned(steps + repeat_blocks(zero_points, block, matrix.shape), bits),
        scales,
        zero_points,
    )


def _stored(scales: Float32[Array, "N G"], dtype: DTypeLike) -> Float[Array, "N G"]:
    """The scales as they will be kept. In float16 a tiny one would otherwise round to zero."""
    return codes.narrow(jnp.maximum(scales, float(jnp.finfo(dtype).smallest_subnormal)), dtype)


def _unsigned(whole_numbers: Float32[Array, "..."], bits: int) -> UInt8[Array, "..."]:
    return jnp.clip(whole_numbers, 0, 2**bits - 1).astype(jnp.uint8)
