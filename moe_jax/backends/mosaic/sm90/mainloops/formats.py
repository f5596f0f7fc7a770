"""Which mainloop and which tiles each format of weights gets."""

import jax.numpy as jnp
from jax.experimental import pallas as pl

from moe_jax.backends.abilities import LowRank
from moe_jax.backends.mosaic.primitives.smem import SLAB, line_width
from moe_jax.backends.mosaic.schedule.config import (
    HEIGHTS,
    ROW_MULTIPLE,
    TALLEST_UNPACKED,
    WIDEST,
    TileConfig,
    row_height,
    stage_k_lines,
    tile_features,
)
from moe_jax.backends.mosaic.schedule.work_tiles import Schedule, SlotSchedule
from moe_jax.backends.mosaic.sm90.mainloop import Mainloop, operand_dtype, shrink_lines
from moe_jax.backends.mosaic.sm90.mainloops.backwards import BackwardsMainloop
from moe_jax.backends.mosaic.sm90.mainloops.blockwise import CONSUMER_ROWS, BlockwiseMainloop
from moe_jax.backends.mosaic.sm90.mainloops.dense import (
    AdapterMainloop,
    DenseMainloop,
    TransposedMainloop,
)
from moe_jax.backends.mosaic.sm90.mainloops.mixed_input import MixedInputMainloop
from moe_jax.backends.mosaic.sm90.mainloops.packed import PackedMainloop
from moe_jax.backends.mosaic.sm90.mainloops.packed_fp8 import PackedFp8Mainloop
from moe_jax.backends.mosaic.sm90.mainloops.row_scaled import RowScaledMainloop
from moe_jax.backends.operands import AdapterWeights, Rows, Weights
from moe_jax.device import device_of
from moe_jax.experts import Layout
from moe_jax.quant.schemes import SCHEMES


def heights_of(scheme: str | None) -> tuple[int, ...]:
    """The tallest tiles leave no registers and no shared memory for scales."""
    if _kind_of(scheme) is BlockwiseMainloop:
        return (16, 32, CONSUMER_ROWS, 2 * CONSUMER_ROWS)
    # int4_w4a8 needs more registers for its units.
    if issubclass(_kind_of(scheme), PackedMainloop) and scheme != "int4_w4a8":
        return (*HEIGHTS[:-1], TALLEST_UNPACKED)
    return HEIGHTS if scheme is None else HEIGHTS[:-1]


def widths_of(scheme: str | None, parts: int, activates: bool) -> tuple[int, ...]:
    """The features that a tile can have."""
    return _widths(_kind_of(scheme), parts, activates)


def height_for(rows: int, experts: int, scheme: str | None) -> int:
    return row_height(rows, experts, heights_of(scheme))


def make_mainloop(
    rows: Rows,
    weights: Weights,
    schedule: Schedule | SlotSchedule,
    dtype: jnp.dtype,
    features: int | None = None,
    *,
    activates: bool = False,
    low_rank: LowRank | None = None,
) -> Mainloop:
    """With tiles of so many `features`, or by the rule. It `activates` if it is the first GEMM."""
    experts, parts, outputs, inputs = weights.shape
    height, sms = schedule.height, device_of(rows.values).sms
    kind = _kind_of(weights.scheme, weights.layout)
    widths = _widths(kind, parts, activates)
    if isinstance(weights, AdapterWeights):  # It has few outputs.
        kind = AdapterMainloop
        widths = tuple(width for width in widths if width < 2 * max(outputs, SLAB))
    effective = _effective_height(kind, height, rows.size / experts)
    if features is None:
        row_tiles = max(min(rows.size, experts), rows.size // height)
        features = tile_features(effective, row_tiles, parts * outputs, sms)
        if issubclass(kind, PackedMainloop):
            # Unpacking bounds an SM. So two consumers share one, unless each can have its own.
            has_room = row_tiles * pl.cdiv(outputs, SLAB) <= sms and height <= 32
            features = parts * SLAB if has_room else max(features, 2 * parts * SLAB)
        features = min(max(widths[0], features), widths[-1])
    elif features not in widths:
        raise ValueError(
            f"The mosaic backend's tiles cannot have {features} features here. "
            f"Choose from {widths}."
        )
    if kind is BlockwiseMainloop:
        consumers = pl.cdiv(height, CONSUMER_ROWS)
    elif issubclass(kind, MixedInputMainloop):
        consumers = min(2, features // (parts * SLAB))
    else:
        consumers = 2 if features == WIDEST else 1
    all_k_lines = pl.cdiv(inputs // weights.k_spans, line_width(operand_dtype(rows, weights)))
    k_lines = stage_k_lines(height + shrink_lines(low_rank), features, all_k_lines)
    k_lines = k_lines if effective <= SLAB else 1
    is_crowded = kind is PackedFp8Mainloop and height == TALLEST_UNPACKED
    config = TileConfig(height, features, sms, consumers, k_lines, is_crowded)
    copies_results = low_rank is not None and weights.scheme is not None
    return kind(rows, weights, schedule, config, dtype, low_rank, copies_results)


def _widths(kind: type[Mainloop], parts: int, activates: bool) -> tuple[int, ...]:
    # A line of codes that are read backwards, or a block of activations, is not cut.
    is_paired = kind is BackwardsMainloop or (kind is BlockwiseMainloop and activates)
    fewest = 2 * SLAB if is_paired else SLAB
    return tuple(width for width in (SLAB, 2 * SLAB, WIDEST) if width >= parts * fewest)


def _kind_of(scheme: str | None, layout: Layout = "out_in") -> type[Mainloop]:
    if layout == "in_out":
        return TransposedMainloop if scheme is None else BackwardsMainloop
    if scheme is None:
        return DenseMainloop
    if SCHEMES[scheme].operand is None:
        return PackedMainloop
    if SCHEMES[scheme].is_packed:
        return PackedFp8Mainloop
    return BlockwiseMainloop if SCHEMES[scheme].span == "block" else RowScaledMainloop


def _effective_height(kind: type[Mainloop], height: int, mean_rows: float) -> int:
    """The height by which to tell whether tiles wait for memory or for arithmetic."""
    if issubclass(kind, MixedInputMainloop) and height > ROW_MULTIPLE:
        return 2 * SLAB  # Unpacking takes longer than reading.
    if kind in (DenseMainloop, TransposedMainloop) and mean_rows <= 96:
        return min(height, SLAB)  # Most tiles are far from full.
    return height
