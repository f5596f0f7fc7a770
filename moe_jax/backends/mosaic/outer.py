"""The weight gradient: for each expert, the sum over its rows of outer products.

    out[e] = Σ rows[r]ᵀ · source[token of r]        over the rows r of expert e

A job owns one tile of one expert's result and walks down that expert's rows 64 at a time, so
there are no atomics, and an expert with no rows stores zeros. Both operands are stored with the
summed axis outermost, which wgmma accepts for 16-bit types.

Here the rows past a group's end do enter the sums, and zero times NaN is NaN. So a group's last,
partial step copies both operands row by row and fills both with zeros.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from moe_jax.backends.mosaic import gather
from moe_jax.backends.mosaic.lanes import Ref, Scalar, ceil_div, div, rem
from moe_jax.backends.mosaic.pipeline import (
    Job,
    Memory,
    Program,
    Refs,
    multiply,
    run_pipeline,
    slab_index,
)
from moe_jax.backends.mosaic.smem import SLAB, Buffer, by_rows, lines
from moe_jax.backends.mosaic.staging import stage, staged_chunk
from moe_jax.backends.mosaic.tiles import Tiles

_BAND = 8  # Jobs that run together take this many tiles along N and many along H, to hit L2.


def outer(
    rows: Float[Array, "n N"],
    source: Float[Array, "_ H"],
    row_slots: Int[Array, " n"] | None,
    bounds: Int[Array, " E+1"],
    tiles: Tiles,
    transpose: bool,
) -> Float[Array, "E N H"]:
    """The sums, or their transposes. Without `row_slots`, the source is sorted like the rows."""
    experts, sides = len(bounds) - 1, (rows.shape[1], source.shape[1])
    grid = pl.cdiv(sides[0], tiles.features), pl.cdiv(sides[1], tiles.height)
    per_expert = grid[0] * grid[1]

    def locate(refs: Refs, number: Scalar) -> Job:
        expert = div(number, per_expert)
        start, end = refs.bounds_gmem[expert], refs.bounds_gmem[expert + 1]
        return Job(expert, start, end - start, _in_bands(rem(number, per_expert), grid))

    def corner(job: Job) -> tuple[Scalar, Scalar]:
        return div(job.column, grid[1]) * tiles.features, rem(job.column, grid[1]) * tiles.height

    program = Program(
        job_count=lambda refs: jnp.int32(experts * per_expert),
        locate=locate,
        load=lambda refs, job, slot: _load(refs, tiles, job, corner(job), slot),
        compute=lambda refs, job, _, slot: _compute(refs, tiles, job, corner(job), slot, transpose),
    )
    shape = (experts, *(sides[::-1] if transpose else sides))
    memory = Memory(
        inputs={"rows": rows, "source": source, "row_slots": row_slots, "bounds": bounds},
        outputs={"out": jax.ShapeDtypeStruct(shape, rows.dtype)},
        stage={
            "a_smem": lines(tiles.features, rows.dtype),
            "b_smem": Buffer((SLAB, tiles.height), rows.dtype, swizzled=True),
        },
        arrivals=1 + tiles.features // SLAB,
        staged=staged_chunk(tiles, tiles.slabs, rows.dtype),
        scratch={},
    )
    return run_pipeline("outer", program, memory, tiles, experts * per_expert)["out"]


def _in_bands(number: Scalar, grid: tuple[int, int]) -> Scalar:
    """The row-major index of the tile that comes `number`-th."""
    top = div(number, _BAND * grid[1]) * _BAND
    within, band = number - top * grid[1], jnp.minimum(_BAND, grid[0] - top)
    return (top + rem(within, band)) * grid[1] + div(within, band)


def _load(
    refs: Refs, tiles: Tiles, job: Job, corner: tuple[Scalar, Scalar], slot: Scalar
) -> Scalar:
    row_of = gather.source_row(refs.row_slots_gmem, refs.source_gmem)

    def one_step(step: Scalar, slot: Scalar) -> Scalar:
        first, left = job.first_row + step * SLAB, job.rows - step * SLAB
        sources = gather.find_rows(row_of, first, left, SLAB)  # In flight during the wait.
        refs.ring.await_empty(slot)
        barrier, offsets = refs.ring.full.at[slot], range(0, tiles.features, SLAB)

        @pl.when(left >= SLAB)
        def _whole() -> None:
            for offset in offsets:
                window = refs.rows_gmem.at[pl.ds(first, SLAB), pl.ds(corner[0] + offset, SLAB)]
                place = by_rows(refs.a_smem).at[slot, pl.ds(offset, SLAB)]
                plgpu.copy_gmem_to_smem(window, place, barrier)

        @pl.when(left < SLAB)
        def _partial() -> None:
            own = gather.find_rows(lambda row: row, first, left, SLAB)
            for offset in offsets:
                gather.copy_rows(refs.rows_gmem, own, corner[0] + offset, refs.a_smem, slot, offset)
                plgpu.barrier_arrive(barrier)  # In place of TMA's arrival.

        gather.copy_rows(refs.source_gmem, sources, corner[1], refs.b_smem, slot)
        gather.arrive_when_copied(refs.ring.full, slot)
        return refs.ring.next(slot)

    return lax.fori_loop(0, ceil_div(job.rows, SLAB), one_step, slot)


def _compute(
    refs: Refs, tiles: Tiles, job: Job, corner: tuple[Scalar, Scalar], slot: Scalar, transpose: bool
) -> Scalar:
    def issue(sums: Sequence[Ref], slot: Scalar, release: Callable[[], None]) -> None:
        gather.show_to_tensor_cores()
        for slab, total in enumerate(sums):
            rows = refs.a_smem.at[slot, pl.ds(slab_index(refs, tiles, slab) * SLAB, SLAB)]
            plgpu.wgmma(total, rows.transpose((1, 0)), refs.b_smem.at[slot])
        plgpu.wgmma_wait(len(sums))
        release()

    accumulators = [plgpu.ACC((SLAB, tiles.height), jnp.float32)] * tiles.slabs
    sums, slot = multiply(refs, ceil_div(job.rows, SLAB), slot, issue, accumulators)
    for turn, offset in enumerate(range(0, tiles.height, SLAB)):
        values = [total[:, offset : offset + SLAB] for total in sums]
        for slab, buffer in enumerate(stage(refs, turn, values, transpose=transpose)):
            feature = corner[0] + slab_index(refs, tiles, slab) * SLAB
            window = pl.ds(feature, SLAB), pl.ds(corner[1] + offset, SLAB)
            target = refs.out_gmem.at[(job.expert, *(window[::-1] if transpose else window))]
            plgpu.copy_smem_to_gmem(buffer, target, commit_group=False)
        plgpu.commit_smem_to_gmem_group()
    return slot
