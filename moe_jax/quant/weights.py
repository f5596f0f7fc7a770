"""Rounding float matrices to a scheme."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, UInt8

from moe_jax.quant import codes
from moe_jax.quant.array import QuantizedArray, from_codes, sides_of
from moe_jax.quant.blocks import cut, repeat_blocks
from moe_jax.quant.gradients import refuse_gradient
from moe_jax.quant.loop import map_stack
from moe_jax.quant.schemes import SCHEMES
from moe_jax.quant.sharding import keeping_splits, splits_of


@functools.partial(jax.jit, static_argnames=("scheme", "block", "zero_points"))
def quantize_matrices(
    matrices: Float[Array, "E *parts N K"], scheme: str, block: tuple[int, int], zero_points: bool
) -> QuantizedArray:
    """Round each matrix on its own, so that only one at a time is ever held in float32."""

    def one(matrix: Float[Array, "N K"]) -> QuantizedArray:
        array = _rounded(jax.lax.stop_gradient(matrix), scheme, block, zero_points)
        return jax.tree.map(functools.partial(_guarded, matrix[0, 0]), array)

    def every(matrices: Array) -> QuantizedArray:
        flat = map_stack(one, matrices.reshape(-1, *matrices.shape[-2:]))
        return jax.tree.map(lambda leaf: leaf.reshape(*matrices.shape[:-2], *leaf.shape[1:]), flat)

    return keeping_splits(every, matrices, splits_of(matrices), sides_of)


def _guarded(source: Float[Array, ""], leaf: Array) -> Array:
    """Only floats of 16 bits or more carry a gradient out of the loop."""
    if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > 1:
        return refuse_gradient(leaf, source.astype(leaf.dtype))
    return leaf


def _rounded(
    matrix: Float[Array, "N K"], scheme: str, block: tuple[int, int], zero_points: bool
) -> QuantizedArray:
    rule = SCHEMES[scheme]
    scale_dtype = matrix.dtype if matrix.dtype.itemsize == 2 else jnp.float32
    matrix = matrix.astype(jnp.float32)
    if rule.codes == "integer":
        arguments = matrix, block, rule.bits, scale_dtype
        if zero_points:
            return from_codes(*_to_offset_integers(*arguments), scheme, block)
        return from_codes(*_to_centred_integers(*arguments), scheme, block)
    if rule.codes == "mxfp4":
        return from_codes(*_to_mxfp4(matrix, block), scheme, block)
    if rule.codes == "nvfp4":
        fp4, scales, matrix_scale = _to_nvfp4(matrix, block)
        return from_codes(fp4, scales, None, scheme, block, matrix_scale=matrix_scale)
    assert rule.operand is not None
    operand, scales = codes.to_scaled_operand(matrix, block, rule.operand)
    return from_codes(operand, scales, None, scheme, block)


def _to_nvfp4(
    matrix: Float32[Array, "N K"], block: tuple[int, int]
) -> tuple[UInt8[Array, "N K"], Float[Array, "N G"], Float32[Array, ""]]:
    """The matrix's own scale takes the largest of the groups' scales to e4m3's limit."""
    fp8 = jnp.float8_e4m3fn
    wanted = codes.block_amax(matrix, block) / codes.E2M1_LIMIT
    matrix_scale = codes.finite_amax(wanted) / codes.limit_of(fp8)
    scales = _stored(wanted / matrix_scale, fp8)
    steps = _in_steps(matrix, scales.astype(jnp.float32) * matrix_scale, block)
    return codes.to_e2m1(steps), scales, matrix_scale


def _to_mxfp4(
    matrix: Float32[Array, "N K"], block: tuple[int, int]
) -> tuple[UInt8[Array, "N K"], UInt8[Array, "N G"], None]:
    exponents = codes.to_e8m0(codes.block_amax(matrix, block) / codes.E2M1_LIMIT)
    return codes.to_e2m1(_in_steps(matrix, codes.from_e8m0(exponents), block)), exponents, None


def _to_centred_integers(
    matrix: Float32[Array, "N K"], block: tuple[int, int], bits: int, scale_dtype: DTypeLike
) -> tuple[UInt8[Array, "N K"], Float[Array, "N G"], None]:
    middle = 2 ** (bits - 1)
    scales = _stored(codes.block_amax(matrix, block) / (middle - 1), scale_dtype)
    return _unsigned(jnp.round(_in_steps(matrix, scales, block)) + middle, bits), scales, None


def _to_offset_integers(
    matrix: Float32[Array, "N K"], block: tuple[int, int], bits: int, scale_dtype: DTypeLike
) -> tuple[UInt8[Array, "N K"], Float[Array, "N G"], UInt8[Array, "N G"]]:
    """The codes span each group's range, widened to take in zero, which must have a code."""
    groups = cut(matrix, block)
    low = groups.min(axis=(1, 3), initial=0)
    high = groups.max(axis=(1, 3), initial=codes.SMALLEST_AMAX)
    span = jnp.where(jnp.isnan(codes.block_amax(matrix, block)), jnp.nan, high - low)
    scales = _stored(span / (2**bits - 1), scale_dtype)
    zero_points = _unsigned(jnp.round(-low / scales.astype(jnp.float32)), bits)
    offsets = repeat_blocks(zero_points.astype(jnp.float32), block, matrix.shape)
    steps = jnp.round(_in_steps(matrix, scales, block))
    return _unsigned(steps + offsets, bits), scales, zero_points


def _in_steps(
    matrix: Float32[Array, "N K"], scales: Float[Array, "N G"], block: tuple[int, int]
) -> Float32[Array, "N K"]:
    return matrix / repeat_blocks(scales.astype(jnp.float32), block, matrix.shape)


def _stored(scales: Float32[Array, "N G"], dtype: DTypeLike) -> Float[Array, "N G"]:
    """The scales as they will be kept. In float16 or fp8 a tiny one would round to zero."""
    return codes.narrow(jnp.maximum(scales, float(jnp.finfo(dtype).smallest_subnormal)), dtype)


def _unsigned(whole_numbers: Float32[Array, "..."], bits: int) -> UInt8[Array, "..."]:
    return jnp.clip(whole_numbers, 0, 2**bits - 1).astype(jnp.uint8)
