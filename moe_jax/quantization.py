"""Quantising and dequantising a layer's experts."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from moe_jax.experts import (
    Experts,
    Matrices,
    check_experts,
    check_fit,
    in_standard_form,
    is_pair,
    is_plain_float,
    map_matrices,
    masters_of,
)
from moe_jax.quant.array import (
    QuantizedArray,
    splits_of_codes,
    values_of,
    with_gradient,
    with_input_scale,
    with_source,
)
from moe_jax.quant.loop import map_stack
from moe_jax.quant.schemes import check_extras, scale_block, scheme_named
from moe_jax.quant.sharding import BIAS, keeping_splits, reshape_rows
from moe_jax.quant.trained import with_master
from moe_jax.quant.weights import quantize_matrices


def quantize(
    experts: Experts,
    scheme: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    input_scales: tuple[ArrayLike, ArrayLike] | None = None,
) -> Experts:
    """Round w13 and w2 to the nearest values of a scheme. Biases stay as they are.

    Whatever the layout, gated w13 comes back as [E, 2, I, H] and w2 as [E, H, I]. Gate and up never
    share a scale. Experts that are split over a mesh stay split. MXFP4 and int4 experts keep their
    codes, and may only pass to or from w4a8.

    Args:
        scheme: "fp8_tensor", "fp8_channel", "fp8_block", "int8_channel", "int8_block", "int4_w4a8"
            or "mxfp4_w4a8", which round activations too, or the weight-only "int8_w8a16",
            "int4_w4a16", "mxfp4" or "nvfp4".
        group_size: how many inputs share a scale in the integer schemes with groups: 32, 64, 128,
            256, or -1 for a whole row. None means a whole row for int8 and 128 for int4.
        zero_points: give each group of a weight-only integer scheme its own offset.
        input_scales: for fp8_tensor, static scales of the inputs of w13 and of w2, each the
            largest magnitude expected divided by 448. None scales every call by its own.
    """
    check_experts(experts)
    if experts.scheme is not None:
        has_options = group_size is not None or zero_points or input_scales is not None
        return map_matrices(functools.partial(_with_same_codes, scheme, has_options), experts)
    experts = in_stored_form(experts)

    def rounded(matrices: Matrices) -> QuantizedArray:
        rows, columns = matrices.shape[-2:]
        block = scale_block(scheme, (rows, columns), group_size)
        check_extras(scheme, zero_points=zero_points, input_scale=input_scales is not None)
        return quantize_matrices(matrices, scheme, block, zero_points)

    pair = [rounded(experts.w13), rounded(experts.w2)]
    if input_scales is not None:
        if not isinstance(input_scales, tuple | list) or len(input_scales) != 2:
            raise ValueError(f"input_scales must be a pair, for w13 and w2, not {input_scales!r}.")
        pair = list(map(with_input_scale, pair, input_scales))
    w13, w2 = map(with_source, pair, [experts.w13, experts.w2])
    return Experts(w13, w2, experts.b13, experts.b2)


def _with_same_codes(scheme: str, has_options: bool, matrices: Matrices) -> QuantizedArray:
    """w4a8 for weight-only 4-bit matrices, or the reverse."""
    if isinstance(matrices, QuantizedArray) and matrices.zero_points is None and not has_options:
        old, new = scheme_named(matrices.scheme), scheme_named(scheme)
        if old.is_packed and old != new and old == dataclasses.replace(new, operand=old.operand):
            return dataclasses.replace(matrices, scheme=scheme)
    raise TypeError(
        "The experts are quantised already. To change scheme, first call dequantize(experts) or "
        "layer.dequantized(). Only mxfp4, and int4 without zero points, pass to and from w4a8 as "
        "they are, with no options."
    )


def rounded_for_training(experts: Experts, scheme: str | None) -> Experts:
    """What a call's `scheme=` stands for: `quantize`, with gradients that reach the floats."""
    if scheme is None:
        return experts
    if experts.scheme is not None:
        raise ValueError(
            f"scheme={scheme!r} rounds float experts as they are trained, but these are "
            f"{experts.scheme} already. Leave it out to keep them frozen, or dequantise them first."
        )
    floats = in_stored_form(experts)
    codes = quantize(jax.lax.stop_gradient(floats), scheme)
    w13, w2 = with_master(codes.w13, floats.w13), with_master(codes.w2, floats.w2)
    return dataclasses.replace(floats, w13=w13, w2=w2)


def dequantize(experts: Experts, dtype: DTypeLike = jnp.float32) -> Experts:
    """The experts with w13 and w2 as plain arrays of `dtype`, and gated w13 as [E, 2, I, H].

    The gradient of `dequantize(quantize(experts, ...))` passes straight through to the experts.
    """
    if not is_plain_float(dtype):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}; it must be a float of 16 bits or more.")
    check_experts(experts)
    to_dense = functools.partial(_to_dense, dtype=jnp.dtype(dtype))
    return in_stored_form(map_matrices(to_dense, masters_of(experts)))


def _to_dense(matrices: Matrices, dtype: jnp.dtype) -> Array:
    if isinstance(matrices, QuantizedArray):
        return with_gradient(_expanded(matrices, dtype), matrices)
    return jnp.asarray(matrices).astype(dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _expanded(matrices: QuantizedArray, dtype: jnp.dtype) -> Array:
    every = functools.partial(map_stack, functools.partial(values_of, dtype=dtype))
    return keeping_splits(every, matrices, splits_of_codes(matrices))


def in_stored_form(experts: Experts) -> Experts:
    """Checked float experts, with w13 as [E, 2, I, H] if its size says gated, or else [E, I, H]."""
    gated = is_pair(experts.w13) or math.prod(experts.w13.shape) != math.prod(experts.w2.shape)
    width = experts.w2.shape[1:2] if experts.layout == "out_in" else experts.w2.shape[-1:]
    check_fit(jnp.empty((0, *width)), experts, gated=gated)
    experts = in_standard_form(masters_of(experts), gated=gated)
    count, hidden, inner = experts.w2.shape
    form = (count, 2, inner) if gated else (count, inner)
    b13 = None if experts.b13 is None else reshape_rows(experts.b13, form, BIAS)
    w13 = reshape_rows(experts.w13, (*form, hidden))
    return dataclasses.replace(experts, w13=w13, b13=b13)
