"""Taking in weights that were quantised elsewhere, in the layouts that SGLang and vLLM use."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, UInt8

from moe_jax.quant.array import QuantizedArray, from_codes, sides_of, with_input_scale
from moe_jax.quant.blocks import grid_shape
from moe_jax.quant.loop import map_stack
from moe_jax.quant.plain import plain_sides
from moe_jax.quant.schemes import SCHEMES, check_extras, scale_block, scheme_named
from moe_jax.quant.sharding import keeping_splits, splits_of

_SCALE_DTYPES: dict[str | None, tuple[DTypeLike, ...]] = {  # By the kind of codes.
    None: (jnp.float32, jnp.bfloat16, jnp.float16),
    "integer": (jnp.float32, jnp.bfloat16, jnp.float16),
    "mxfp4": (jnp.uint8,),
    "nvfp4": (jnp.float8_e4m3fn,),
}


def quantized_array(
    data: ArrayLike,
    scales: ArrayLike,
    scheme: str,
    *,
    group_size: int | None = None,
    zero_points: ArrayLike | None = None,
    input_scale: ArrayLike | None = None,
    matrix_scale: ArrayLike | None = None,
    group_ids: ArrayLike | None = None,
) -> QuantizedArray:
    """Check and repack quantised matrices [..., N, K], where `...` is [E] or [E, 2].

    Scales multiply. With G groups in a row, and in 4-bit data the even index in the low nibble:

        scheme        data                          scales
        fp8_tensor    float8_e4m3fn [..., N, K]     [...]
        *_channel     fp8 or int8 [..., N, K]       [..., N] or [..., N, 1]
        *_block       fp8 or int8 [..., N, K]       [..., ⌈N/128⌉, ⌈K/128⌉]
        int8_w8a16    int8 or uint8 [..., N, K]     [..., N, G]; [..., N] for whole rows
        int4_*        uint8 [..., N, K/2]           the same
        mxfp4*        uint8 [..., N, K/32, 16]      uint8 exponents [..., N, K/32]
        nvfp4         uint8 [..., N, K/2]           float8_e4m3fn [..., N, ⌈K/16⌉]

    The result's own `data` and `scales` are laid out otherwise. Its `unpacked()` gives these.

    Args:
        group_size: as for `quantize`, with the same defaults.
        zero_points: uint8, for unsigned data: shaped as the scales for int8, and two rows to a
            byte, [..., ⌈N/2⌉, G], for int4. None means 128 or 8.
        input_scale: fp8_tensor's static activation scale. Of several, the largest is kept.
        matrix_scale: for nvfp4, the float [...] that multiplies all of a matrix's scales.
        group_ids: for integers in activation order, each column's group, [..., K].
    """
    rule = scheme_named(scheme)
    optional = {"zero_points": zero_points, "matrix_scale": matrix_scale, "group_ids": group_ids}
    arrays = {"data": jnp.asarray(data), "scales": jnp.asarray(scales)}
    arrays |= {name: jnp.asarray(value) for name, value in optional.items() if value is not None}
    stack, matrix_shape = _logical_shape(arrays["data"], scheme)
    block = scale_block(scheme, matrix_shape, group_size)
    check_extras(scheme, zero_points=zero_points is not None, input_scale=input_scale is not None)
    if (matrix_scale is None) == (rule.codes == "nvfp4"):
        raise ValueError(f"nvfp4 needs a matrix_scale, and no other scheme has one; got {scheme}.")
    if group_ids is not None and rule.codes != "integer":
        raise ValueError(f"Only integers in groups have group_ids, not {scheme}.")

    down, across = grid_shape(matrix_shape, block)
    forms: dict[str, tuple[tuple[int, ...], tuple[DTypeLike, ...]]] = {
        "data": (arrays["data"].shape[len(stack) :], _data_dtypes(scheme, zero_points is not None)),
        "scales": ((down, across), _SCALE_DTYPES[rule.codes]),
        "zero_points": ((-(-down * rule.bits // 8), across), (jnp.uint8,)),
        "matrix_scale": ((), _SCALE_DTYPES[None]),
        "group_ids": (matrix_shape[1:], (jnp.int32,)),
    }
    for name, values in arrays.items():
        each, dtypes = forms[name]
        _check_dtype(name, values, scheme, dtypes)
        shape = (*stack, *each)  # Trailing axes of length one may be left out.
        if shape not in (values.shape, (*values.shape, 1), (*values.shape, 1, 1)):
            raise ValueError(
                f"{name} has shape {values.shape}, but {scheme} matrices {(*stack, *matrix_shape)} "
                f"with a scale for every {block[0]}×{block[1]} values need {shape}."
            )
        arrays[name] = values.reshape(shape)
    if group_ids is not None:
        _check_group_ids(arrays["group_ids"], across)
    array = _repack(arrays, scheme, block)
    return array if input_scale is None else with_input_scale(array, input_scale)


@functools.partial(jax.jit, static_argnames=("scheme", "block"))
def _repack(arrays: dict[str, Array], scheme: str, block: tuple[int, int]) -> QuantizedArray:
    rule = SCHEMES[scheme]

    def one_expert(arrays: dict[str, Array]) -> QuantizedArray:
        codes, scales, zero_points = arrays["data"], arrays["scales"], arrays.get("zero_points")
        if not rule.is_packed:
            scales = scales.astype(jnp.float32)
        elif rule.bits == 4:
            codes = _nibbles(codes.reshape(*scales.shape[:-1], -1))
            if zero_points is not None:
                zero_points = _nibbles(zero_points.mT).mT[..., : scales.shape[-2], :]
        elif codes.dtype == jnp.int8:
            codes = (codes.astype(jnp.int16) + 128).astype(jnp.uint8)
        matrix_scale = jax.tree.map(lambda a: a.astype(jnp.float32), arrays.get("matrix_scale"))
        return from_codes(
            codes, scales, zero_points, scheme, block, matrix_scale, arrays.get("group_ids")
        )

    splits = splits_of(arrays["data"], arrays["scales"].ndim - 2, plain_sides(scheme))
    return keeping_splits(functools.partial(map_stack, one_expert), arrays, splits, sides_of)


def _nibbles(pairs: UInt8[Array, "... n"]) -> UInt8[Array, "... 2*n"]:
    return jnp.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


def _logical_shape(data: Array, scheme: str) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The leading axes, and (N, K)."""
    shape = data.shape
    if SCHEMES[scheme].codes == "mxfp4":
        if data.ndim < 4 or shape[-1] != 16:
            raise ValueError(f"data has shape {shape}, but {scheme} needs [E, N, K/32, 16].")
        shape = (*shape[:-2], shape[-2] * 16)
    if len(shape) not in (3, 4) or 0 in shape:
        raise ValueError(
            f"data has shape {data.shape}; it must hold non-empty matrices [E, N, K] "
            "or [E, 2, N, K]."
        )
    return shape[:-2], (shape[-2], shape[-1] * 8 // SCHEMES[scheme].bits)


def _check_group_ids(group_ids: Array, groups: int) -> None:
    low, high = group_ids.min(), group_ids.max()
    if not isinstance(low, jax.core.Tracer) and not 0 <= low <= high < groups:
        raise ValueError(f"group_ids run from {low} to {high}; the groups are 0 to {groups - 1}.")


def _data_dtypes(scheme: str, has_zero_points: bool) -> tuple[DTypeLike, ...]:
    if scheme == "int8_w8a16" and not has_zero_points:
        return jnp.int8, jnp.uint8
    rule = SCHEMES[scheme]
    return (jnp.uint8 if rule.is_packed or rule.operand is None else rule.operand,)


def _check_dtype(name: str, array: Array, scheme: str, allowed: tuple[DTypeLike, ...]) -> None:
    if array.dtype not in allowed:
        names = " or ".join(jnp.dtype(dtype).name for dtype in allowed)
        raise TypeError(f"{name} is {array.dtype}, but here {scheme} needs {names}.")
