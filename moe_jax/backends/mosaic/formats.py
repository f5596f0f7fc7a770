"""For each format of weights: how its rows are prepared, and which product and tiles it gets."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool

from moe_jax.backends.mosaic.dense import DenseProduct, InputMajorProduct
from moe_jax.backends.mosaic.eight_bit import BlockScaledProduct, RowScaledProduct
from moe_jax.backends.mosaic.packed import PackedProduct
from moe_jax.backends.mosaic.product import Product, Rows, pad_last_axis
from moe_jax.backends.mosaic.round_rows import WIDEST, round_rows
from moe_jax.backends.mosaic.schedule import Schedule
from moe_jax.backends.mosaic.tiles import HEIGHTS, product_tiles, row_height
from moe_jax.compat import interpreting
from moe_jax.device import device_of
from moe_jax.experts import Matrices, scheme_of
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.schemes import SCHEMES

# The tallest tiles leave a consumer no registers but its sums, and some products need more.
_HEIGHTS = {BlockScaledProduct: (32, 64, 96), PackedProduct: HEIGHTS[:-1]}


def kind_of(matrices: Matrices) -> type[Product]:
    if (scheme := scheme_of(matrices)) is None:
        return DenseProduct
    if SCHEMES[scheme].operand is None:
        return PackedProduct
    return BlockScaledProduct if SCHEMES[scheme].span == "block" else RowScaledProduct


def height_for(rows: int, matrices: Matrices) -> int:
    return row_height(rows, len(matrices), _HEIGHTS.get(kind_of(matrices), HEIGHTS))


def make_product(rows: Rows, matrices: Matrices, schedule: Schedule, dtype: jnp.dtype) -> Product:
    """`matrices` is [E, parts, N, K], or an array [E, K, N]."""
    kind = InputMajorProduct if matrices.ndim == 3 else kind_of(matrices)
    parts = 1 if matrices.ndim == 3 else matrices.shape[1]
    count = len(rows.source if rows.row_slots is None else rows.row_slots)
    sms = device_of(rows.source).sms
    tiles = product_tiles(count, len(matrices), matrices.shape[2], parts, schedule.height, sms)
    if kind in _HEIGHTS and tiles.consumers == 1:  # One works while the other multiplies.
        tiles = dataclasses.replace(tiles, consumers=2, slabs=parts)
    if kind is PackedProduct and schedule.height <= 32:  # More warps hide unpacking's latency.
        tiles = dataclasses.replace(tiles, slabs=parts, residents=2, blocks=2 * sms)
    return kind(rows, matrices, schedule, tiles, dtype)


def rows_for(source: Array, matrices: Matrices, is_used: Bool[Array, " M"]) -> Rows:
    """The source as the product reads it: rounded to 8 bits if the scheme says so."""
    if not isinstance(matrices, QuantizedArray) or not matrices.rounds_activations:
        return Rows(source)
    span, data = SCHEMES[matrices.scheme].span, matrices.data
    if span != "tensor" and data.shape[-1] <= WIDEST and not interpreting():
        codes, scales = round_rows(source, data.dtype, data.shape[-1], in_blocks=span == "block")
        return Rows(codes, scales=scales)
    # Unused rows must not sway a scale that all rows share.
    codes, scales = quantize_rows(jnp.where(is_used[:, None], source, 0), matrices)
    scales = jnp.broadcast_to(scales, (len(source), scales.shape[1])).T
    return Rows(pad_last_axis(codes, data.shape[-1]), scales=scales)
