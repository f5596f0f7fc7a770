"""For each format of weights: how its rows are prepared, and which product and tiles it gets."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from moe_jax.backends.mosaic import round_rows
from moe_jax.backends.mosaic.block_scaled import SHARE, BlockScaledProduct
from moe_jax.backends.mosaic.dense import DenseProduct, InputMajorProduct
from moe_jax.backends.mosaic.packed import PackedProduct
from moe_jax.backends.mosaic.product import Product, Rows, pad_last_axis
from moe_jax.backends.mosaic.row_scaled import RowScaledProduct
from moe_jax.backends.mosaic.schedule import Schedule, SlotSchedule
from moe_jax.backends.mosaic.smem import SLAB, line_width
from moe_jax.backends.mosaic.tiles import (
    GRANULE,
    HEIGHTS,
    WIDEST,
    Tiles,
    row_height,
    stage_lines,
    tile_features,
)
from moe_jax.compat import interpreting
from moe_jax.device import device_of
from moe_jax.experts import Matrices, scheme_of
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.schemes import SCHEMES


def kind_of(scheme: str | None) -> type[Product]:
    if scheme is None:
        return DenseProduct
    if SCHEMES[scheme].operand is None:
        return PackedProduct
    return BlockScaledProduct if SCHEMES[scheme].span == "block" else RowScaledProduct


def heights_of(scheme: str | None) -> tuple[int, ...]:
    """The tallest tiles leave no registers and no shared memory for scales."""
    if kind_of(scheme) is BlockScaledProduct:
        return (16, 32, SHARE, 2 * SHARE)
    return HEIGHTS if scheme is None else HEIGHTS[:-1]


def widths_of(scheme: str | None, parts: int, activates: bool) -> tuple[int, ...]:
    """The features that a tile can have."""
    kind = kind_of(scheme)
    # Two consumers share packed weights, and a block of activations is quantised as a whole.
    is_paired = kind is PackedProduct or (kind is BlockScaledProduct and activates)
    fewest = 2 * SLAB if is_paired else SLAB
    return tuple(width for width in (SLAB, 2 * SLAB, WIDEST) if width >= parts * fewest)


def height_for(rows: int, matrices: Matrices) -> int:
    return row_height(rows, len(matrices), heights_of(scheme_of(matrices)))


def make_product(
    rows: Rows,
    matrices: Matrices,
    schedule: Schedule | SlotSchedule,
    dtype: jnp.dtype,
    features: int | None = None,
    *,
    activates: bool = False,
) -> Product:
    """`matrices` is [E, parts, N, K], or an array [E, K, N]."""
    scheme, height = scheme_of(matrices), schedule.height
    sms = device_of(rows.source if rows.exact is None else rows.exact).sms
    kind = InputMajorProduct if matrices.ndim == 3 else kind_of(scheme)
    parts = 1 if matrices.ndim == 3 else matrices.shape[1]
    widths = widths_of(scheme, parts, activates)
    pace = _pace_height(kind, height, rows.size / len(matrices))
    if features is None:
        row_tiles = max(min(rows.size, len(matrices)), rows.size // height)
        features = max(widths[0], tile_features(pace, row_tiles, parts * matrices.shape[2], sms))
    elif features not in widths:
        raise ValueError(
            f"The mosaic backend's tiles cannot have {features} features here. "
            f"Choose from {widths}."
        )
    if kind is BlockScaledProduct:
        consumers = pl.cdiv(height, SHARE)
    else:  # A second consumer doubles the rate at which packed weights are unpacked.
        consumers = 2 if features == WIDEST or kind is PackedProduct else 1
    depth = pl.cdiv(rows.source.shape[1], line_width(rows.source.dtype))
    lines = stage_lines(height, features, depth) if pace <= SLAB else 1
    return kind(rows, matrices, schedule, Tiles(height, features, sms, consumers, lines), dtype)


def _pace_height(kind: type[Product], height: int, mean_rows: float) -> int:
    """The height by which to tell whether tiles wait for memory or for arithmetic."""
    if kind is PackedProduct and height > GRANULE:  # Unpacking takes longer than reading.
        return 2 * SLAB
    if kind is DenseProduct and mean_rows <= 96:  # Most tiles are far from full.
        return min(height, SLAB)
    return height


def rows_for(
    source: Array, matrices: Matrices, is_used: Bool[Array, " M"], *, is_gathered: bool = False
) -> Rows:
    """The source as the product reads it: rounded to 8 bits if the scheme says so."""
    if not isinstance(matrices, QuantizedArray) or not matrices.rounds_activations:
        return Rows(source)
    span, dtype, width = SCHEMES[matrices.scheme].span, matrices.data.dtype, matrices.data.shape[-1]
    if span != "tensor" and width <= round_rows.WIDEST and not interpreting():
        shapes = round_rows.rounded_shapes(len(source), dtype, width, in_blocks=span == "block")
        if is_gathered and len(source) == 1 and width <= round_rows.WIDEST_TOKEN:
            return Rows(shapes["codes"], scales=shapes["scales"], exact=source)
        codes, scales = round_rows.round_rows(source, shapes)
        return Rows(codes, scales=scales)
    # Unused rows must not sway a scale that all rows share.
    codes, scales = quantize_rows(jnp.where(is_used[:, None], source, 0), matrices)
    scales = jnp.broadcast_to(scales, (len(source), scales.shape[1])).T
    return Rows(pad_last_axis(codes, width), scales=scales)
