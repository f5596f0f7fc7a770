"""wgrad: a grouped GEMM whose K axis is each expert's rows.

    out[e] = Σ rows[r]ᵀ · source[token of r]        over the rows r of expert e

A work tile is one tile of one expert's result, and walks down that expert's rows 64 at a time. So
each entry is written, or added to, exactly once, and the bits are the same on every run. Both
operands are MN-major, which wgmma accepts for 16-bit types.

Here the rows past a group's end do enter the sums, and zero times NaN is NaN. So a group's last,
partial K step copies both operands row by row and fills both with zeros.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from moe_jax.backends.mosaic.primitives import cp_async, ptx, tma
from moe_jax.backends.mosaic.primitives.launch import InOut
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, ceil_div, div, rem
from moe_jax.backends.mosaic.primitives.smem import SLAB, Lines, line_width
from moe_jax.backends.mosaic.schedule.config import TileConfig, wgrad_config
from moe_jax.backends.mosaic.schedule.work_tiles import WorkTile, in_bands
from moe_jax.backends.mosaic.sm90.epilogue import Pieces, store_stage
from moe_jax.backends.mosaic.sm90.pipeline import Program, Work, run_pipeline
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc
from moe_jax.backends.mosaic.sm90.ring import Release
from moe_jax.backends.operands import Rows
from moe_jax.device import device_of

_BAND = 8  # Tiles that run together are this many along N and many along H, to hit L2.


class _Refs(NamedTuple):
    rows_gmem: Ref  # [n, N]
    source_gmem: Ref  # [M, H]
    row_slots_gmem: Ref | None  # [n], if the source is gathered.
    bounds_gmem: Ref  # [E + 1]
    outs_gmem: tuple[Ref, ...]  # Each [E, N/parts, H], or transposed.


class _Corner(NamedTuple):
    """Where a work tile begins."""

    part: Scalar | int
    top: Scalar  # Along N, within the part.
    left: Scalar  # Along H.
    column: Scalar  # Among the rows' N columns.


def wgrad(
    rows: Float[Array, "n N"],
    source: Rows,
    bounds: Int[Array, " E+1"],
    transpose: bool,
    outs: Sequence[Array | jax.ShapeDtypeStruct],
) -> tuple[Array, ...]:
    """Each expert's sum or its transpose, cut along N into as many parts as there are `outs`.

    Those give the shape and dtype. If they are arrays, TMA adds the sums to them in place.
    """
    experts, sides = len(bounds) - 1, (rows.shape[1] // len(outs), source.values.shape[1])
    config, dtype = wgrad_config(*sides, device_of(rows).sms), outs[0].dtype
    per_part = pl.cdiv(sides[0], config.features)
    grid = len(outs) * per_part, pl.cdiv(sides[1], config.height)
    per_expert, adds = grid[0] * grid[1], not isinstance(outs[0], jax.ShapeDtypeStruct)

    # A slab leaves in strips of 64 lines. A store stage takes all of them, or half if float32.
    width, per_slab = line_width(dtype), dtype.itemsize // 2
    strips = config.height // SLAB
    pieces = Pieces(strips, width, per_slab) if transpose else Pieces(strips, SLAB)

    def locate(refs: _Refs, number: Scalar) -> WorkTile:
        expert = div(number, per_expert)
        start, end = refs.bounds_gmem[expert], refs.bounds_gmem[expert + 1]
        down, across = in_bands(rem(number, per_expert), *grid, _BAND)
        return WorkTile(expert, start, end - start, down * grid[1] + across)

    def corner_of(work: Work) -> _Corner:
        down, left = div(work.tile.column, grid[1]), rem(work.tile.column, grid[1]) * config.height
        part, down = (0, down) if len(outs) == 1 else (div(down, per_part), rem(down, per_part))
        top = down * config.features
        return _Corner(part, top, left, column=part * sides[0] + top)

    def index_of(work: Work, window: tuple[pl.Slice, pl.Slice]) -> tma.Index:
        return work.tile.expert, *(window[::-1] if transpose else window)

    def load(refs: _Refs, work: Work, stage: Scalar) -> None:
        corner = corner_of(work)

        def prefetch_from(out_gmem: Ref) -> None:
            for top in range(0, config.features, SLAB):
                window = pl.ds(corner.top + top, SLAB), pl.ds(corner.left, config.height)
                tma.prefetch_window(out_gmem, index_of(work, window))

        _load(refs, config, work, corner, stage, source.repeat)
        if adds:  # The additions then find the sums in L2. Asked for sooner, they leave it again.
            prefetches = [functools.partial(prefetch_from, it) for it in refs.outs_gmem]
            ptx.when(work.tile.rows > 0)(lambda: lax.switch(corner.part, prefetches))

    def compute(refs: _Refs, work: Work, stage: Scalar) -> None:
        accs = _multiply(refs, config, work, corner_of(work), stage)
        for index, (acc, half) in enumerate(itertools.product(accs, range(per_slab))):
            with store_stage(work, stage, _k_steps(work.tile) + index) as ours:
                starts = [(half * strips + strip) * width for strip in range(strips)]
                pieces.write(
                    work, ours, [acc[:, i : i + width] for i in starts], transpose=transpose
                )

    def store(refs: _Refs, work: Work, index: Scalar, stage: Scalar) -> None:
        corner, slab, half = corner_of(work), div(index, per_slab), rem(index, per_slab)

        def store_in(out_gmem: Ref) -> None:
            for strip in range(strips):
                top = corner.top + _offset(config, work, slab)
                window = (
                    pl.ds(top, SLAB),
                    pl.ds(corner.left + (half * strips + strip) * width, width),
                )
                pieces.store(work, stage, strip, out_gmem, index_of(work, window), add=adds)

        stores = [functools.partial(store_in, out_gmem) for out_gmem in refs.outs_gmem]
        if adds:  # An idle expert's zeros need not be added.
            ptx.when(work.tile.rows > 0)(lambda: lax.switch(corner.part, stores))
        else:
            lax.switch(corner.part, stores)

    outs_gmem = tuple(map(InOut, outs) if adds else outs)  # type: ignore[arg-type]
    program = Program(
        refs=_Refs(rows, source.values, source.row_slots, bounds, outs_gmem),
        lines=Lines(config.features + config.height, rows.dtype, dtype),
        arrivals=1 + config.features // SLAB,
        tile_count=lambda refs: jnp.int32(experts * per_expert),
        locate=locate,
        k_steps=_k_steps,
        store_stages=lambda tile: config.slabs * per_slab,
        load=load,
        compute=compute,
        store=store,
    )
    counter = jnp.zeros(1, jnp.int32)
    return run_pipeline("wgrad", program, config, experts * per_expert, counter).outs_gmem


def _k_steps(tile: WorkTile) -> Scalar:
    return ceil_div(tile.rows, SLAB)


def _offset(config: TileConfig, work: Work, slab: Scalar | int) -> Scalar | int:
    """Where in the tile the consumer's `slab`-th slab begins."""
    return (slab * config.consumers + work.consumer) * SLAB


def _load(
    refs: _Refs, config: TileConfig, work: Work, corner: _Corner, stage: Scalar, repeat: int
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
    refs: _Refs, config: TileConfig, work: Work, corner: _Corner, stage: Scalar
) -> list[Acc]:
    offsets = [_offset(config, work, slab) for slab in range(config.slabs)]
    columns = jnp.minimum(config.height, refs.source_gmem.shape[1] - corner.left)
    widths = range(SLAB, config.height + 1, SLAB)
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
