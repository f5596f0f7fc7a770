"""The mainloop of a grouped GEMM: one work tile's float32 accumulator."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_jax.backends.operands import Weights, data_of
from moe_jax.backends.triton.schedule import inside, tile_columns
from moe_jax.backends.triton.unpack import dequantized


class Stored(NamedTuple):
    """The arrays of a `Weights`, or a kernel's pointers to them. Those it lacks are None."""

    data: Any
    second: Any  # Of a pair.
    scales: Any
    zero_points: Any
    matrix_scales: Any


def stored_arrays(weights: Weights) -> Stored:
    first, *others = weights.arrays
    extras = (getattr(first, name, None) for name in ("scales", "zero_points", "matrix_scale"))
    return Stored(data_of(first), data_of(others) if others else None, *extras)


@triton.jit
def mainloop(
    source: tl.tensor,
    row_scales: tl.tensor,
    stored: tl.tuple,
    rows: tl.tensor,  # Of the source.
    is_live: tl.tensor,
    group: tl.tensor,
    across: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[rows, columns]. Only 8-bit rows have scales."""
    step: tl.constexpr = spec.tiles.depth
    inputs = tl.arange(0, step)
    _, features, exists = tile_columns(group, across, spec)
    row_pointers = source + rows[:, None] * (spec.spans * spec.depth) + inputs[None, :]
    held: tl.constexpr = spec.parts if stored.second is None else 1  # The parts in one array.
    stride: tl.constexpr = held * spec.features if spec.layout == "in_out" else 1
    starts = _column_starts(stored, group, across, spec)
    weight_pointers = stored.data + starts[None, :] + inputs[:, None] * stride

    kind: tl.constexpr = tl.int32 if source.dtype.element_ty == tl.int8 else tl.float32
    in_blocks: tl.constexpr = spec.is_eight_bit and spec.quantization.grid[0] > 1
    acc = tl.zeros([rows.shape[0], features.shape[0]], tl.float32 if in_blocks else kind)
    # One loop serves all the spans, so that the pipeline does not drain between them.
    for position in range(0, spec.spans * spec.padded_depth, step):
        span, start = 0, position
        if spec.spans > 1:
            span = position // spec.padded_depth
            start = tl.multiple_of(position % spec.padded_depth, step)
        is_input = inside(start + inputs, spec.depth, step)
        left = tl.load(row_pointers, mask=is_live[:, None] & is_input[None, :], other=0.0)
        if spec.dequantizes:
            right = _real_weights(stored, group, across, span, start, left.dtype, spec)
        else:
            right = tl.load(weight_pointers, mask=is_input[:, None] & exists[None, :], other=0.0)
        if in_blocks:
            block = start // spec.quantization.block[1]
            partial = tl.dot(left, right, out_dtype=kind)
            acc += _scaled(
                partial, row_scales, stored.scales, rows, is_live, group, across, block, spec
            )
        else:
            acc = tl.dot(left, right, acc, input_precision=spec.precision, out_dtype=kind)
        row_pointers += step
        weight_pointers += step * stride
        if spec.spans > 1:
            ends_span = start + step == spec.padded_depth
            row_pointers += tl.where(ends_span, spec.depth - spec.padded_depth, 0)
            if stored.second is not None:
                weight_pointers += tl.where(ends_span, _gap(stored) - spec.padded_depth * stride, 0)
    if spec.is_eight_bit and not in_blocks:
        acc = _scaled(acc, row_scales, stored.scales, rows, is_live, group, across, 0, spec)
    return acc


@triton.jit
def halves(acc: tl.tensor) -> tuple:
    """The left and the right half of a tile's columns."""
    return tl.split(tl.permute(tl.reshape(acc, [acc.shape[0], 2, acc.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _real_weights(
    stored: tl.tuple,
    group: tl.tensor,
    across: tl.tensor,
    span: tl.tensor,
    start: tl.tensor,
    dtype: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """[depth, columns]: the dequantised weights from input `start` of a span on."""
    if spec.layout == "out_in":
        corner = group.to(tl.int64) * spec.parts, across * spec.width, start
        weights = tl.trans(dequantized(stored, corner, spec).to(dtype))
    else:
        corner = group.to(tl.int64) * spec.spans + span, start, across * spec.width
        weights = dequantized(stored, corner, spec).to(dtype)
    return weights


@triton.jit
def _column_starts(
    stored: tl.tuple, group: tl.tensor, across: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """How far into the data each column of the tile has the weight of its first input."""
    is_pair: tl.constexpr = stored.second is not None
    matrices, features, _ = tile_columns(group, across, spec)
    parts = tl.arange(0, spec.tiles.columns) // spec.width
    if is_pair:
        matrices = group.to(tl.int64)
    if spec.adapters > 1:
        rank: tl.constexpr = spec.features // spec.adapters
        starts = ((features // rank * spec.groups + matrices) * rank + features % rank) * spec.depth
    elif spec.layout == "out_in":
        starts = (matrices * spec.features + features) * spec.depth
    elif is_pair or spec.parts == 1:
        starts = matrices * spec.depth * spec.features + features
    else:
        starts = (group.to(tl.int64) * spec.depth * spec.parts + parts) * spec.features + features
    if is_pair and spec.spans == 1:  # A choice of pointers would lose the wide loads.
        starts += parts * _gap(stored)
    return starts


@triton.jit
def _gap(stored: tl.tuple) -> tl.tensor:
    """How many elements lie between the starts of a pair's arrays. Both are aligned to 16 bytes."""
    size: tl.constexpr = stored.data.dtype.element_ty.primitive_bitwidth // 8
    return (stored.second.to(tl.int64) - stored.data.to(tl.int64)) // 16 * (16 // size)


@triton.jit
def _scaled(
    acc: tl.tensor,
    row_scales: tl.tensor,  # [_, blocks]
    scales: tl.tensor,  # [E·parts, blocks, ⌈N/n⌉]
    rows: tl.tensor,
    is_live: tl.tensor,
    group: tl.tensor,
    across: tl.tensor,
    block: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """An accumulator of 8-bit codes over one block of inputs, as real numbers."""
    grid: tl.constexpr = spec.quantization.grid
    height: tl.constexpr = spec.quantization.block[0]
    matrices, features, exists = tile_columns(group, across, spec)
    if height % spec.width == 0:  # One scale serves each part, so two loads serve the tile.
        first = group.to(tl.int64) * spec.parts
        scales += (first * grid[0] + block) * grid[1] + across * spec.width // height
        of_last = tl.load(scales + (spec.parts - 1) * grid[0] * grid[1])
        by_column = tl.where(matrices == first, tl.load(scales), of_last)
    else:
        places = (matrices * grid[0] + block) * grid[1] + features // height
        by_column = tl.load(scales + places, mask=exists, other=0.0)
    by_row = tl.load(row_scales + rows * grid[0] + block, mask=is_live, other=0.0)
    return acc.to(tl.float32) * by_row[:, None] * by_column[None, :]
