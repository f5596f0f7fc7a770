"""dgrad with the activation: dY·w2, carried back through the routing weight and SwiGLU.

A program has the gradient of the activations for one tile, and recomputes them from h. The
gradient of a routing weight is a sum over all features, so each tile writes a partial sum.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from moe_jax.activation import Activation, activate
from moe_jax.backends.abilities import LowRank
from moe_jax.backends.base import HiddenGradient, Options, Order, layer_precision
from moe_jax.backends.operands import as_weights
from moe_jax.backends.triton.activation import curve, gated
from moe_jax.backends.triton.gemm import row_weights
from moe_jax.backends.triton.launch import launch
from moe_jax.backends.triton.low_rank import add_low_rank
from moe_jax.backends.triton.mainloop import Stored, halves, mainloop, stored_arrays
from moe_jax.backends.triton.schedule import find_group, find_tile, source_rows, tile_places
from moe_jax.backends.triton.spec import make_spec
from moe_jax.experts import Matrices
from moe_jax.plan import is_grouped
from moe_jax.quant.activations import round_rows
from moe_jax.quant.array import QuantizedArray

_STRIP = tl.constexpr(32)


def dgrad_act(
    source: Float[Array, "_ H"],
    order: Order,
    w2: Matrices,
    hidden: Float[Array, "parts n I"],
    weights: Float[Array, "T k"],
    options: Options,
    keep_scaled: bool,
    transpose: bool = False,
    low_rank: LowRank | None = None,
) -> HiddenGradient:
    (parts, size, inner), dtype = hidden.shape, source.dtype
    matrices = as_weights(w2, transpose=transpose)
    spec = make_spec(source, size, matrices, layer_precision(dtype), is_crowded=True)
    spec = dataclasses.replace(
        spec.with_activation(options.activation).with_low_rank(low_rank),
        repeat=size // len(source),
        weight_on_input=options.weight_on_input,
    )
    rounding = None
    if isinstance(w2, QuantizedArray) and w2.rounds_activations and not options.weight_on_input:
        rounding = _rounding_of_activations(hidden, order, w2, options.activation)
    factors: Any = low_rank or (None, None)
    rows = source, order.row_slots, weights, size, order.bounds
    dh, partial_dw, scaled = launch(
        moe_dgrad_act,
        [*rows, *stored_arrays(matrices), *factors, hidden, rounding],
        [
            jax.ShapeDtypeStruct((size, parts * inner), dtype),
            jax.ShapeDtypeStruct((spec.across, size), jnp.float32),
            jax.ShapeDtypeStruct((size, inner), dtype) if keep_scaled else None,
        ],
        spec,
        grid=(spec.programs(size),),
        warps=spec.tiles.warps,
        stages=spec.tiles.stages,
        registers=spec.tiles.registers,
    )
    return HiddenGradient(dh, partial_dw.sum(0), scaled)


def _rounding_of_activations(
    hidden: Float[Array, "parts n I"], order: Order, w2: QuantizedArray, activation: Activation
) -> Float[Array, "n I"]:
    """What the forward pass added to them before w2. Their scales depend on more than a tile."""
    a = activate(activation, jnp.unstack(hidden.astype(jnp.float32))).astype(hidden.dtype)
    a = jnp.where(is_grouped(len(a), order.bounds)[:, None], a, 0).astype(jnp.float32)
    return (round_rows(a, w2) - a).astype(hidden.dtype)


@triton.jit
def moe_dgrad_act(
    source: tl.tensor,
    row_slots: tl.tensor,
    slot_weights: tl.tensor,
    size: tl.tensor,
    bounds: tl.tensor,
    data: tl.tensor,
    second: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    matrix_scales: tl.tensor,
    shrunk: tl.tensor,
    factor: tl.tensor,
    hidden: tl.tensor,
    rounding: tl.tensor,
    dh: tl.tensor,
    partial_dw: tl.tensor,
    scaled: tl.tensor,
    spec: tl.constexpr,
) -> None:
    group, number = find_group(bounds, spec)
    if group >= spec.groups:
        return
    rows, is_live, across = find_tile(bounds, group, number, spec)
    picks = source_rows(row_slots, rows, is_live, spec.repeat)
    w2 = Stored(data, second, scales, zero_points, matrix_scales)
    da = mainloop(source, None, w2, picks, is_live, group, across, spec)
    if rounding is not None:  # Only w2 read the rounded activations, and LoRA did not.
        features = across * spec.width + tl.arange(0, spec.width)
        places, is_real = tile_places(rows, is_live, features, spec)
        added = tl.load(rounding + places, mask=is_real, other=0.0).to(tl.float32)
        dw_of_rounding = tl.sum(da * added, 1)
    if factor is not None:
        da = add_low_rank(da, shrunk, factor, rows, is_live, group, across, spec)

    weight = row_weights(slot_weights, row_slots, rows, is_live)
    arrays = hidden, hidden + tl.cast(size, tl.int64) * spec.features, dh, scaled
    dw = _in_strips(da, weight, rows, is_live, across * spec.width, arrays, spec)
    if rounding is not None:
        dw += dw_of_rounding
    tl.store(partial_dw + across.to(tl.int64) * size + rows, dw, mask=is_live)


@triton.jit
def _in_strips(
    da: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    first: tl.tensor,
    arrays: tl.tuple,
    spec: tl.constexpr,
) -> tl.tensor:
    """`_carry_back` on a few columns at a time, since a whole tile would spill registers."""
    if da.shape[1] > _STRIP:
        left, right = halves(da)
        dw = _in_strips(left, weight, rows, is_live, first, arrays, spec)
        first += left.shape[1]
        dw += _in_strips(right, weight, rows, is_live, first, arrays, spec)
    else:
        dw = _carry_back(da, weight, rows, is_live, first, arrays, spec)
    return dw


@triton.jit
def _carry_back(
    da: tl.tensor,  # For the features from `first` on.
    weight: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    first: tl.tensor,
    arrays: tl.tuple,
    spec: tl.constexpr,
) -> tl.tensor:
    """Store dh and the scaled activations. Returns each row's partial sum for dw."""
    gates, ups, dh, scaled = arrays
    places, is_real = tile_places(rows, is_live, first + tl.arange(0, da.shape[1]), spec)
    before = weight if spec.weight_on_input else 1.0
    gate = tl.load(gates + places, mask=is_real, other=0.0).to(tl.float32)
    if spec.activation.gated:
        up = tl.load(ups + places, mask=is_real, other=0.0).to(tl.float32)
        value, slope, up_slope = gated(gate * before, up * before, spec)
        along_weight = slope * gate + up_slope * up
        dh += rows.to(tl.int64)[:, None] * spec.features  # Its rows are twice as long.
        tl.store(dh + places + spec.features, weight * da * up_slope, mask=is_real)
    else:
        value, slope = curve(gate * before, spec)
        along_weight = slope * gate
    tl.store(dh + places, weight * da * slope, mask=is_real)

    if not spec.weight_on_input:
        along_weight = value
        value *= weight
    if scaled is not None:
        tl.store(scaled + places, value, mask=is_real)
    return tl.sum(tl.where(is_real, da * along_weight, 0.0), 1)
