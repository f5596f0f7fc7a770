"""The operands that fp8 training transposes: the weights for dgrad, and the rows for wgrad."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic import fallbacks
from moe_jax.backends.mosaic.permute.quantize_rows import (
    GRADIENT_FLOOR,
    WIDEST_ROW,
    quantize_channels,
)
from moe_jax.backends.mosaic.permute.transpose_blocks import FP8, Layout, transpose_blocks
from moe_jax.backends.mosaic.sm90.kernels import wgrad_blockwise
from moe_jax.plan import group_bounds, group_of, most_blocks
from moe_jax.quant.array import ROW_ALIGNMENT, QuantizedArray, from_codes
from moe_jax.quant.codes import SMALLEST_AMAX
from moe_jax.quant.schemes import BLOCK, BLOCK_SIDE, scale_block
from moe_jax.quant.trained import TwoWayArray, with_transposed

# For each expert. With fewer, wgrad waits for its results, and rounding costs more than it saves.
FEWEST_ROWS = 1024


def can_round(matrices: Float[Array, "E *parts N K"]) -> bool:
    columns = matrices.shape[-1]
    return matrices.dtype.itemsize <= 4 and columns % 8 == 0 and columns <= WIDEST_ROW


def two_way(matrices: Float[Array, "E *parts N K"], scheme: str) -> TwoWayArray:
    *stack, rows, columns = matrices.shape
    block, source = scale_block(scheme, (rows, columns), None), matrices.reshape(-1, columns)
    down = pl.cdiv(rows, BLOCK_SIDE)
    layout = Layout("block", SMALLEST_AMAX, run=math.prod(stack[1:]) * down)
    places = _places_of_matrices(math.prod(stack), rows)
    width = columns + -columns % ROW_ALIGNMENT
    if scheme == "fp8_block":
        turned, scales, codes = transpose_blocks(
            source, places, columns, layout._replace(width=width)
        )
        own = scales[:, ::BLOCK_SIDE].reshape(*stack, down, -1).mT
    else:  # A row's scale must be known first, and dgrad reads these codes rounded again.
        codes, by_row = quantize_channels(source, width, FP8)
        turned, scales, _ = transpose_blocks(codes, places, columns, layout, by_row.ravel())
        own = by_row.reshape(*stack, 1, rows)
    assert codes is not None
    codes = codes.reshape(*stack, rows, width)
    straight = QuantizedArray(codes, own, None, None, scheme, (rows, columns), block)
    grid = scales[:, ::BLOCK_SIDE].reshape(len(matrices), layout.run, -1).mT
    return with_transposed(straight, from_codes(turned, grid, None, "fp8_block", BLOCK))


def wgrad_pays(order: Order) -> bool:
    return len(order.row_slots) >= FEWEST_ROWS * (len(order.bounds) - 1)


def wgrad(
    rows: Float[Array, "n N"],
    source: Float[Array, "_ H"],
    order: Order,
    transpose: bool,
    outs: Sequence[Any],
) -> Sequence[Array]:
    """The rows are dh or the activations, whose features differ most in size."""
    places, bounds = _places_of_groups(order.bounds, len(rows))
    slots = order.row_slots[jnp.maximum(places, 0)]
    tokens = jnp.where(places < 0, -1, slots // (order.slot_rows.size // len(source)))
    left = fallbacks.transposed_blocks(rows, places, Layout("column", GRADIENT_FLOOR))
    right = fallbacks.transposed_blocks(source, tokens, Layout("block", GRADIENT_FLOOR))
    return wgrad_blockwise.wgrad(left, right, bounds, transpose, outs)


def _places_of_matrices(count: int, rows: int) -> Int[Array, "B 128"]:
    """Each matrix begins a block."""
    row = jnp.arange(rows + -rows % BLOCK_SIDE, dtype=jnp.int32)
    starts = rows * jnp.arange(count, dtype=jnp.int32)[:, None]
    return jnp.where(row < rows, starts + row, -1).reshape(-1, BLOCK_SIDE)


def _places_of_groups(
    bounds: Int[Array, " E+1"], rows: int
) -> tuple[Int[Array, "B 128"], Int[Array, " E+1"]]:
    """Each group begins a block. Also gives the groups' bounds in blocks."""
    in_blocks = group_bounds(pl.cdiv(jnp.diff(bounds), BLOCK_SIDE))
    blocks = jnp.arange(most_blocks(rows, len(bounds) - 1, BLOCK_SIDE), dtype=jnp.int32)
    group = jnp.minimum(group_of(blocks, in_blocks), len(bounds) - 2)
    first = bounds[group] + (blocks - in_blocks[group]) * BLOCK_SIDE
    places = first[:, None] + jnp.arange(BLOCK_SIDE, dtype=jnp.int32)
    return jnp.where(places < bounds[group + 1, None], places, -1), in_blocks
