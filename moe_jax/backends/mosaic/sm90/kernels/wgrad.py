"""wgrad in 16 bits: `outer`'s GEMM, with a K step of 64 rows.

Both operands are MN-major, which wgmma accepts for 16-bit types. The rows past a group's end do
enter the sums, and zero times NaN is NaN. So a group's last, partial K step copies both operands
row by row and fills both with zeros.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from moe_jax.backends.mosaic.primitives import cp_async, ptx
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, ceil_div, div
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.schedule.config import TileConfig, wgrad_config
from moe_jax.backends.mosaic.schedule.work_tiles import WorkTile
from moe_jax.backends.mosaic.sm90.outer import Corner, Operands, run_outer, slab_offset
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc
from moe_jax.backends.mosaic.sm90.ring import Release
from moe_jax.backends.operands import Rows
from moe_jax.device import device_of


class _Refs(NamedTuple):
    rows_gmem: Ref  # [n, N]
    source_gmem: Ref  # [M, H]
    row_slots_gmem: Ref | None  # [n], if the source is gathered.


def wgrad(
    rows: Float[Array, "n N"],
    source: Rows,
    bounds: Int[Array, " E+1"],
    transpose: bool,
    outs: Sequence[Array | jax.ShapeDtypeStruct],
) -> tuple[Array, ...]:
    features, width = rows.shape[1], source.values.shape[1]
    config = wgrad_config(features // len(outs), width, device_of(rows).sms)
    operands = Operands(
        refs=_Refs(rows, source.values, source.row_slots),
        sides=(features, width),
        dtype=rows.dtype,
        bounds=bounds,
        config=config,
        arrivals=1 + config.features // SLAB,
        k_steps=_k_steps,
        load=functools.partial(_load, config, source.repeat),
        multiply=functools.partial(_multiply, config),
    )
    return run_outer("wgrad", operands, transpose, outs)


def _k_steps(tile: WorkTile) -> Scalar:
    return ceil_div(tile.rows, SLAB)


def _load(
    config: TileConfig, repeat: int, refs: _Refs, work: Work, corner: Corner, stage: Scalar
) -> None:
    """A stage holds 64 lines for each slab of the rows, and then for each slab of the source."""
    tile, ring, lines_smem = work.tile, work.pipe.ring, work.pipe.lines.operands_smem

    def row_of(row: Scalar) -> Scalar:
        if refs.row_slots_gmem is None:
            return row
        return div(refs.row_slots_gmem[row], repeat)

    def one_step(step: Scalar, stage: Scalar) -> Scalar:
        first, left = tile.first_row + step * SLAB, tile.rows - step * SLAB
        sources = cp_async.find_rows(row_of, first, left, SLAB)  # In flight during the wait.
        ring.await_empty(stage)
        barrier, offsets = ring.full.at[stage], range(0, config.features, SLAB)

        @ptx.when(left >= SLAB)
        def _whole() -> None:
            for offset in offsets:
                window = refs.rows_gmem.at[pl.ds(first, SLAB), pl.ds(corner.column + offset, SLAB)]
                plgpu.copy_gmem_to_smem(window, lines_smem.at[stage, pl.ds(offset, SLAB)], barrier)

        @ptx.when(left < SLAB)
        def _partial() -> None:
            own = cp_async.find_rows(lambda row: row, first, left, SLAB)
            for offset in offsets:
                column = corner.column + offset
                cp_async.copy_rows(refs.rows_gmem, own, column, lines_smem, stage, offset, pad=True)
                plgpu.barrier_arrive(barrier)  # In place of TMA's arrival.

        for offset in range(0, config.height, SLAB):
            column, top = corner.left + offset, config.features + offset
            cp_async.copy_rows(refs.source_gmem, sources, column, lines_smem, stage, top, pad=True)
        cp_async.arrive_when_copied(ring.full, stage)
        return ring.next(stage)

    lax.fori_loop(0, _k_steps(tile), one_step, stage)


def _multiply(
    config: TileConfig, refs: _Refs, work: Work, corner: Corner, stage: Scalar
) -> list[Acc]:
    offsets = [slab_offset(config, work, slab) for slab in range(config.slabs)]
    width = refs.source_gmem.shape[1]
    columns = jnp.minimum(config.height, width - corner.left)
    last = (width - 1) % config.height + 1  # Only the last tile across can have fewer columns.
    widths = sorted({pl.cdiv(last, SLAB) * SLAB, config.height})
    inside = [corner.column + offset < refs.rows_gmem.shape[1] for offset in offsets]
    extents = [wgmma.Extent(widths, jnp.where(flag, columns, 0)) for flag in inside]

    def issue(accs: list[Acc], step: Scalar, stage: Scalar, release: Release) -> list[Acc]:
        ptx.fence_proxies()
        lines_smem = work.pipe.lines.operands_smem
        source = wgmma.Operand(lines_smem, stage, config.features, transposed=True)
        for slab, offset in enumerate(offsets):
            rows = source._replace(first=offset)
            accs[slab] = wgmma.start(accs[slab], rows, source, step, extents[slab])
            if slab == 0:
                wgmma.wait(1)
                release()
        return accs

    def start(make: Callable[..., Acc]) -> Callable[[], list[Acc]]:
        return lambda: [make(config.height, jnp.float32) for _ in offsets]

    accs = ptx.cond(work.tile.rows > 0, start(wgmma.blank), start(wgmma.zeros))
    return work.pipe.ring.consume(_k_steps(work.tile), stage, issue, accs)
