"""wgrad in fp8: `outer`'s GEMM, with a K step of 128 rows, as `transpose_blocks` lays them out.

In a step, each of the rows' features has its own scale, and each block of the source has one.
A group may have any number of rows, and the tensor cores' fp8 sums drift over long ones. So
every step is promoted to a float32 total, while the other consumer's wgmmas run.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.permute.transpose_blocks import Transposed
from moe_jax.backends.mosaic.primitives import tma
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import LINE, SLAB
from moe_jax.backends.mosaic.schedule.config import WIDEST, TileConfig
from moe_jax.backends.mosaic.sm90.outer import Corner, Operands, run_outer, slab_offset
from moe_jax.backends.mosaic.sm90.pipeline import PerStage, Work
from moe_jax.backends.mosaic.sm90.primitives import pingpong, wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc, broadcast, load_along
from moe_jax.backends.mosaic.sm90.ring import Release
from moe_jax.device import device_of
from moe_jax.quant.schemes import BLOCK_SIDE

_Sums = tuple[list[Acc], Acc]  # Each slab's total, and the one partial sum that there is room for.


class _Side(NamedTuple):
    codes_gmem: Ref  # [B, columns, 128]
    scales_gmem: Ref  # [B, columns]
    scales_smem: Ref  # [stages, a tile's columns]


class _Refs(NamedTuple):
    rows: _Side
    source: _Side


def wgrad(
    rows: Transposed,
    source: Transposed,
    bounds: Int[Array, " E+1"],
    transpose: bool,
    outs: Sequence[Array | jax.ShapeDtypeStruct],
) -> tuple[Array, ...]:
    """`bounds` count blocks of rows."""
    config = TileConfig(BLOCK_SIDE, WIDEST, device_of(bounds).sms, consumers=2)

    def side(blocks: Transposed, columns: int) -> _Side:
        return _Side(blocks.codes, blocks.scales, PerStage(Buffer((columns,), jnp.float32)))

    operands = Operands(
        refs=_Refs(side(rows, config.features), side(source, config.height)),
        sides=(rows.codes.shape[1], source.codes.shape[1]),
        dtype=rows.codes.dtype,
        bounds=bounds,
        config=config,
        arrivals=4,
        k_steps=lambda tile: tile.rows,
        load=_load,
        multiply=functools.partial(_multiply, config),
    )
    return run_outer("wgrad_blockwise", operands, transpose, outs)


def _load(refs: _Refs, work: Work, corner: Corner, stage: Scalar) -> None:
    """A stage holds a line for each of the rows' features, and then for each of the source's."""
    ring = work.pipe.ring

    def fill(step: Scalar, stage: Scalar) -> None:
        block, top = work.tile.first_row + step, 0
        for side, first in zip(refs, (corner.column, corner.left), strict=True):
            count = side.scales_smem.shape[1]
            index = block, pl.ds(first, count)
            lines_smem = work.pipe.lines.operands_smem.at[stage, pl.ds(top, count)]
            tma.load(side.codes_gmem, (*index, pl.ds(0, LINE)), lines_smem, ring.full, stage)
            scales_smem = side.scales_smem.at[stage]
            tma.load(side.scales_gmem, index, scales_smem, ring.full, stage, swizzled=False)
            top += count

    ring.produce(work.tile.rows, stage, fill)


def _multiply(config: TileConfig, refs: _Refs, work: Work, _: Corner, stage: Scalar) -> list[Acc]:
    steps, offsets = work.tile.rows, [slab_offset(config, work, i) for i in range(config.slabs)]
    rank, zero = jnp.where(steps > 0, work.consumer, -1), jnp.minimum(steps, 0)

    def issue(sums: _Sums, step: Scalar, stage: Scalar, release: Release) -> _Sums:
        release()
        (totals, partial), of_block = sums, refs.source.scales_smem[stage, 0]
        windows = [refs.rows.scales_smem.at[stage, pl.ds(offset, SLAB)] for offset in offsets]
        scales = lax.optimization_barrier([load_along(it, 0) * of_block for it in windows])
        source = wgmma.Operand(work.pipe.lines.operands_smem, stage, config.features)
        for slab, offset in enumerate(offsets):
            with pingpong.in_turn(rank, step + slab == 0):
                partial = wgmma.start(partial, source._replace(first=offset), source, zero)
            partial = wgmma.finish(partial)
            scaled = partial * broadcast(scales[slab], partial.shape, 0)
            totals[slab] = lax.optimization_barrier(totals[slab] + scaled)
        return totals, partial

    empty = [wgmma.zeros(config.height) for _ in offsets], wgmma.blank(config.height, jnp.float32)
    totals, _partial = work.pipe.ring.consume(steps, stage, issue, empty, fence=True)
    pingpong.end_turns(rank)
    return totals
