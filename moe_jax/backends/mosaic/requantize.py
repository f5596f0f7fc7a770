"""Quantising the activations in the first kernel's epilogue, for schemes with 128-wide blocks.

A block's 128 features lie across the lanes, warps and both consumers, which is the worst way
round for finding a row's largest. So the consumers exchange a chunk through shared memory, and
each reads back half of its rows with all 128 features, eight lanes to a row.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Scalar
from moe_jax.backends.mosaic.pipeline import Job, Refs
from moe_jax.backends.mosaic.smem import SLAB, Buffer, lines
from moe_jax.backends.mosaic.staging import columns_of, copy_out
from moe_jax.backends.mosaic.tiles import Tiles
from moe_jax.compat import store_despite_conflicts
from moe_jax.quant.codes import SMALLEST_AMAX, limit_of
from moe_jax.quant.schemes import BLOCK_SIDE

CONSUMERS = BLOCK_SIDE // SLAB

# Sixteen rows at a time: four to a warp, and eight neighbouring features to a lane.
_ALONG_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, SLAB), (4, SLAB), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def outputs(rows: int, features: int, dtype: jnp.dtype) -> dict[str, Any]:
    """Codes and scales, in whole blocks: Pallas does not clip an unswizzled copy of one row."""
    blocks = pl.cdiv(features, BLOCK_SIDE)
    return {
        "out": jax.ShapeDtypeStruct((rows, blocks * BLOCK_SIDE), dtype),
        "out_scales": jax.ShapeDtypeStruct((blocks, rows), jnp.float32),
    }


def staged_codes(tiles: Tiles, dtype: jnp.dtype) -> Buffer:
    return Buffer((tiles.chunk // CONSUMERS, BLOCK_SIDE), dtype)


def scratch(tiles: Tiles, dtype: jnp.dtype) -> dict[str, Any]:
    return {
        "exchange_smem": lines(tiles.chunk, dtype).repeated(CONSUMERS),
        "out_scales_smem": Buffer((CONSUMERS, tiles.chunk // CONSUMERS), jnp.float32),
        "exchange": plgpu.Barrier(num_arrivals=CONSUMERS),
    }


def store_block(
    refs: Refs, job: Job, turn: int, values: Float[Array, "64 chunk"], block: Scalar
) -> None:
    """Quantise and store the `turn`-th chunk of a block. `values` is this consumer's half."""
    share = values.shape[1] // CONSUMERS
    halves = _exchange(refs, values, pl.ds(refs.consumer * share, share))
    peaks = jnp.maximum(*map(jnp.abs, halves)).max(axis=1)
    scales = jnp.maximum(peaks, SMALLEST_AMAX) * (1 / limit_of(refs.out_gmem.dtype))
    factors = plgpu.layout_cast(
        lax.broadcast_in_dim(1 / scales, halves[0].shape, (0,)), _ALONG_ROWS
    )

    codes_smem = refs.out_smem.at[refs.consumer, 0]
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for index, half in enumerate(halves):
        codes = _round(half * factors, codes_smem.dtype)
        store_despite_conflicts(codes_smem.at[:, pl.ds(index * SLAB, SLAB)], codes)
    refs.out_scales_smem[refs.consumer] = scales
    plgpu.commit_smem()

    top = turn * values.shape[1] + refs.consumer * share
    first, exists = job.first_row + top, block < refs.out_scales_gmem.shape[0]
    rows = jnp.where(exists, jnp.clip(job.rows - top, 0, share), 0)
    target = columns_of(refs.out_gmem, pl.ds(block * BLOCK_SIDE, BLOCK_SIDE))
    copy_out([codes_smem], [target], first, rows)

    def store_scale(row: Scalar) -> None:
        refs.out_scales_gmem[block, first + row] = refs.out_scales_smem[refs.consumer, row]

    lanes.for_each(rows, share, store_scale)


def _exchange(refs: Refs, values: Array, rows: pl.Slice) -> list[Float[Array, "share 64"]]:
    def meet() -> None:
        plgpu.barrier_arrive(refs.exchange)
        plgpu.barrier_wait(refs.exchange)

    meet()  # The chunk before has been read.
    mine = refs.exchange_smem.at[refs.consumer].transpose((1, 0))
    mine[...] = values.astype(mine.dtype)
    meet()
    halves = [refs.exchange_smem.at[consumer, rows] for consumer in range(CONSUMERS)]
    return [plgpu.load(half, layout=_ALONG_ROWS).astype(jnp.float32) for half in halves]


def _round(values: Array, dtype: jnp.dtype) -> Array:
    if dtype == jnp.int8:
        return lax.round(values, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32).astype(dtype)
    return values.astype(dtype)
