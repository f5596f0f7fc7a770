"""The grouped GEMM, with SwiGLU or another activation fused if it is the layer's first.

    h[r] = source[row of slot r] · w[e]ᵀ + b[e]      out[r] = act(h[r])       e = the expert of r

The gather, LoRA's term, the bias and the activation are each optional. A tile's columns hold
the gate of some features and then the up of the same ones, so one mainloop serves both, and h
need not reach global memory.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from moe_jax.backends.abilities import LowRank
from moe_jax.backends.operands import Rows, Weights
from moe_jax.backends.triton.activation import curve, gated
from moe_jax.backends.triton.launch import launch
from moe_jax.backends.triton.low_rank import add_low_rank
from moe_jax.backends.triton.mainloop import Stored, halves, mainloop, stored_arrays
from moe_jax.backends.triton.schedule import (
    find_group,
    find_tile,
    source_rows,
    tile_columns,
    tile_places,
)
from moe_jax.backends.triton.spec import Spec


def gemm(
    rows: Rows,
    bounds: Int[Array, " E+1"],
    weights: Weights,
    bias: Float[Array, "E *parts N"] | None,
    spec: Spec,
    dtype: jnp.dtype,
    keep_hidden: bool = False,
    low_rank: LowRank | None = None,
) -> tuple[Float[Array, "n N"], Float[Array, "parts n N"] | None]:
    """The result, with its parts side by side if there is no activation; and h, if it is kept."""
    source = rows.values, rows.scales, rows.row_slots, rows.slot_weights
    width = spec.features * (spec.parts if spec.activation is None else 1)
    hidden = jax.ShapeDtypeStruct((spec.parts, rows.size, spec.features), dtype)
    factors: Any = low_rank or (None, None)
    out, kept = launch(
        moe_gemm,
        [*source, rows.size, bounds, *stored_arrays(weights), *factors, bias],
        [jax.ShapeDtypeStruct((rows.size, width), dtype), hidden if keep_hidden else None],
        dataclasses.replace(spec.with_low_rank(low_rank), repeat=rows.repeat),
        grid=(spec.programs(rows.size),),
        warps=spec.tiles.warps,
        stages=spec.tiles.stages,
        registers=spec.tiles.registers,
    )
    return out, kept


@triton.jit
def moe_gemm(
    source: tl.tensor,
    row_scales: tl.tensor,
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
    bias: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    spec: tl.constexpr,
) -> None:
    group, number = find_group(bounds, spec)
    if group >= spec.groups:
        return
    rows, is_live, across = find_tile(bounds, group, number, spec)
    picks = source_rows(row_slots, rows, is_live, spec.repeat)
    stored = Stored(data, second, scales, zero_points, matrix_scales)
    h = mainloop(source, row_scales, stored, picks, is_live, group, across, spec)
    if factor is not None:
        h = add_low_rank(h, shrunk, factor, rows, is_live, group, across, spec)
    if spec.scale != 1:
        h *= spec.scale

    matrices, features, exists = tile_columns(group, across, spec)
    if bias is not None:
        shifts = tl.load(bias + matrices * spec.features + features, mask=exists, other=0.0)
        h += shifts.to(tl.float32)[None, :]
    if spec.activation is None:
        parts = tl.arange(0, spec.tiles.columns) // spec.width
        lines = rows.to(tl.int64)[:, None] * spec.parts + parts[None, :]
        is_real = is_live[:, None] & exists[None, :]
        tl.store(out + lines * spec.features + features[None, :], h, mask=is_real)
    else:
        outputs = across * spec.width + tl.arange(0, spec.width)
        places, is_real = tile_places(rows, is_live, outputs, spec)
        weight = (
            1.0 if slot_weights is None else row_weights(slot_weights, row_slots, rows, is_live)
        )
        value = _activated(h, weight, hidden, size, places, is_real, spec)
        tl.store(out + places, value, mask=is_real)


@triton.jit
def row_weights(
    slot_weights: tl.tensor, row_slots: tl.tensor, rows: tl.tensor, is_live: tl.tensor
) -> tl.tensor:
    """[rows, 1]: the routing weight of each row."""
    slots = source_rows(row_slots, rows, is_live, 1)
    return tl.load(slot_weights + slots, mask=is_live, other=0.0)[:, None]


@triton.jit
def _activated(
    h: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    size: tl.tensor,
    places: tl.tensor,
    is_real: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """act(weight·h), after h has gone to `hidden` if there is one."""
    if spec.activation.gated:
        gate, up = halves(h)
        if hidden is not None:
            tl.store(hidden + places, gate, mask=is_real)
            tl.store(hidden + tl.cast(size, tl.int64) * spec.features + places, up, mask=is_real)
        value = gated(gate * weight, up * weight, spec)[0]
    else:
        if hidden is not None:
            tl.store(hidden + places, h, mask=is_real)
        value = curve(h * weight, spec)[0]
    return value
