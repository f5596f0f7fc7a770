"""The mainloop of a grouped GEMM: one work tile's float32 accumulator."""

import triton
import triton.language as tl

from moe_jax.backends.triton.schedule import inside, tile_columns
from moe_jax.backends.triton.unpack import unpacked_weights


@triton.jit
def mainloop(
    source: tl.tensor,
    row_scales: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    rows: tl.tensor,  # Of the source.
    is_live: tl.tensor,
    group: tl.tensor,
    across: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[rows, columns]. The scales and zero points are None where the format has none."""
    step: tl.constexpr = spec.tiles.depth
    inputs = tl.arange(0, step)
    matrices, features, exists = tile_columns(group, across, spec)
    row_pointers = source + rows[:, None] * spec.depth + inputs[None, :]
    if spec.layout == "in_out":
        stride: tl.constexpr = spec.features
        starts = matrices * spec.depth * spec.features + features
    else:
        stride: tl.constexpr = 1  # type: ignore[no-redef]
        starts = (matrices * spec.features + features) * spec.depth
    weight_pointers = data + starts[None, :] + inputs[:, None] * stride

    kind: tl.constexpr = tl.int32 if source.dtype.element_ty == tl.int8 else tl.float32
    in_blocks: tl.constexpr = spec.is_eight_bit and spec.quantization.grid[0] > 1
    acc = tl.zeros([rows.shape[0], features.shape[0]], tl.float32 if in_blocks else kind)
    for start in range(0, spec.depth, step):
        is_input = inside(start + inputs, spec.depth, step)
        left = tl.load(row_pointers, mask=is_live[:, None] & is_input[None, :], other=0.0)
        if spec.is_packed:
            weights = unpacked_weights(data, scales, zero_points, group, across, start, spec)
            right = tl.trans(weights.to(left.dtype))
        else:
            right = tl.load(weight_pointers, mask=is_input[:, None] & exists[None, :], other=0.0)
        if in_blocks:
            block = start // spec.quantization.block[1]
            partial = tl.dot(left, right, out_dtype=kind)
            acc += _scaled(partial, row_scales, scales, rows, is_live, group, across, block, spec)
        else:
            acc = tl.dot(left, right, acc, input_precision=spec.precision, out_dtype=kind)
        row_pointers += step
        weight_pointers += step * stride
    if spec.is_eight_bit and not in_blocks:
        acc = _scaled(acc, row_scales, scales, rows, is_live, group, across, 0, spec)
    return acc


@triton.jit
def halves(acc: tl.tensor) -> tuple:
    """The left and the right half of a tile's columns."""
    return tl.split(tl.permute(tl.reshape(acc, [acc.shape[0], 2, acc.shape[1] // 2]), [0, 2, 1]))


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
