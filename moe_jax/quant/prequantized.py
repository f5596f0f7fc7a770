"""Taking in weights that were quantised elsewhere, in the layouts that SGLang and vLLM use."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, UInt8

from moe_jax.quant.array import QuantizedArray, from_codes, with_input_scale
from moe_jax.quant.blocks import grid_shape
from moe_jax.quant.loop import map_stack
from moe_jax.quant.schemes import SCHEMES, check_extras, scale_block

_SCALE_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def quantized_array(
    data: ArrayLike,
    scales: ArrayLike,
    scheme: str,
    *,
    group_size: int | None = None,
    zero_points: ArrayLike | None = None,
    input_scale: ArrayLike | None = None,
) -> QuantizedArray:
    """Check and repack quantised matrices [..., N, K], where `...` is [E] or [E, 2].

    Scales multiply. With G groups in a row, and in 4-bit data the even index in the low nibble:

        scheme        data                          scales
        fp8_tensor    float8_e4m3fn [..., N, K]     [...]
        *_channel     fp8 or int8 [..., N, K]       [..., N] or [..., N, 1]
        *_block       fp8 or int8 [..., N, K]       [..., ⌈N/128⌉, ⌈K/128⌉]
        int8_w8a16    int8 or uint8 [..., N, K]     [..., N, G]; [..., N] for whole rows
        int4_w4a16    uint8 [..., N, K/2]           the same
        mxfp4         uint8 [..., N, K/32, 16]      uint8 exponents [..., N, K/32]

    Args:
        group_size: as for `quantize`, with the same defaults.
        zero_points: uint8, for unsigned data: shaped as the scales for int8, and two rows to a
            byte, [..., ⌈N/2⌉, G], for int4. None means 128 or 8.
        input_scale: fp8_tensor's static activation scale. Of several, the largest is kept.
    """
    data, scales = jnp.asarray(data), jnp.asarray(scales)
    stack, matrix_shape = _logical_shape(data, scheme)
    block = scale_block(scheme, matrix_shape, group_size)
    check_extras(scheme, zero_points=zero_points is not None, input_scale=input_scale is not None)
    _check_dtype("data", data, scheme, _data_dtypes(scheme, zero_points is not None))
    _check_dtype("scales", scales, scheme, (jnp.uint8,) if scheme == "mxfp4" else _SCALE_DTYPES)

    def as_grid(name: str, values: Array, grid: tuple[int, int]) -> Array:
        """Trailing axes of length one may be left out."""
        shape = (*stack, *grid)
        if shape not in (values.shape, (*values.shape, 1), (*values.shape, 1, 1)):
            raise ValueError(
                f"{name} has shape {values.shape}, but {scheme} matrices {(*stack, *matrix_shape)} "
                f"with a scale for every {block[0]}×{block[1]} values need {shape}."
            )
        return values.reshape(shape)

    down, across = grid_shape(matrix_shape, block)
    scales = as_grid("scales", scales, (down, across))
    offsets = None if zero_points is None else jnp.asarray(zero_points)
    if offsets is not None:
        _check_dtype("zero_points", offsets, scheme, (jnp.uint8,))
        if scheme == "int4_w4a16":
            paired = as_grid("zero_points", offsets, (-(-down // 2), across))
            offsets = _nibbles(paired.mT).mT[..., :down, :]
        offsets = as_grid("zero_points", offsets, (down, across))
    array = _repack(data, scales, offsets, scheme, block)
    return array if input_scale is None else with_input_scale(array, input_scale)


@functools.partial(jax.jit, static_argnames=("scheme", "block"))
def _repack(
    data: Array, scales: Array, zero_points: Array | None, scheme: str, block: tuple[int, int]
) -> QuantizedArray:
    def one_expert(arrays: tuple[Array, Array, Array | None]) -> QuantizedArray:
        codes, scales, zero_points = arrays
        if SCHEMES[scheme].operand is not None:
            scales = scales.astype(jnp.float32)
        elif SCHEMES[scheme].bits == 4:
            codes = _nibbles(codes.reshape(*scales.shape[:-1], -1))
        elif codes.dtype == jnp.int8:
            codes = (codes.astype(jnp.int16) + 128).astype(jnp.uint8)
        return from_codes(codes, scales, zero_points, scheme, block)

    return map_stack(one_expert, (data, scales, zero_points))


def _nibbles(pairs: UInt8[Array, "... n"]) -> UInt8[Array, "... 2*n"]:
    return jnp.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


def _logical_shape(data: Array, scheme: str) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The leading axes, and (N, K)."""
    shape = data.shape
    if scheme == "mxfp4":
        if data.ndim < 4 or shape[-1] != 16:
            raise ValueError(f"data has shape {shape}, but mxfp4 needs [E, N, K/32, 16].")
        shape = (*shape[:-2], shape[-2] * 16)
    if len(shape) not in (3, 4) or 0 in shape:
        raise ValueError(
            f"data has shape {data.shape}; it must hold non-empty matrices [E, N, K] "
            "or [E, 2, N, K]."
        )
    codes_per_byte = 2 if scheme in ("int4_w4a16", "mxfp4") else 1
    return shape[:-2], (shape[-2], shape[-1] * codes_per_byte)


def _data_dtypes(scheme: str, has_zero_points: bool) -> tuple[DTypeLike, ...]:
    if scheme == "int8_w8a16" and not has_zero_points:
        return jnp.int8, jnp.uint8
    return (SCHEMES[scheme].operand or jnp.uint8,)


def _check_dtype(name: str, array: Array, scheme: str, allowed: tuple[DTypeLike, ...]) -> None:
    if array.dtype not in allowed:
        names = " or ".join(jnp.dtype(dtype).name for dtype in allowed)
        raise TypeError(f"{name} is {array.dtype}, but here {scheme} needs {names}.")
