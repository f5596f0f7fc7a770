"""The weight gradient: for each expert, the sum over its rows of outer products.

    out[e] = Σ rows[r]ᵀ · source[token of r]        over the rows r of expert e

A job owns one tile of one expert's result and walks down that expert's rows 64 at a time, so
there are no atomics, and an expert with no rows stores zeros. Both operands are stored with the
summed axis outermost, which wgmma accepts for 16-bit types.

Here the rows past a group's end do enter the sums, and zero times NaN is NaN. So a group's last,
partial step copies both operands row by row and fills both with zeros.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from moe_jax.backends.mosaic import gather, lanes, ring, wgmma
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar, ceil_div, div, fence_proxies, rem
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.pipeline import Memory, Program, run_pipeline
from moe_jax.backends.mosaic.schedule import in_bands
from moe_jax.backends.mosaic.smem import SLAB, Lines
from moe_jax.backends.mosaic.staging import Staging, lent_stage
from moe_jax.backends.mosaic.tiles import Tiles
from moe_jax.backends.mosaic.wgmma import Operand, Sums

Corner = tuple[Scalar, Scalar]  # A tile's first place along N and along H.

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
        down, across = in_bands(rem(number, per_expert), *grid, _BAND)
        return Job(expert, start, end - start, down * grid[1] + across)

    def corner(job: Job) -> Corner:
        return div(job.column, grid[1]) * tiles.features, rem(job.column, grid[1]) * tiles.height

    staging = Staging(tiles.height // SLAB, SLAB)  # A slab in each turn, in squares.

    def compute(refs: Refs, job: Job, _: Scalar, slot: Scalar) -> None:
        for slab, total in enumerate(_sum(refs, tiles, job, corner(job), slot)):
            with lent_stage(refs, slot, _steps(job) + slab) as lent:
                squares = [total[:, i : i + SLAB] for i in range(0, tiles.height, SLAB)]
                staging.write(refs, lent, squares, transpose=transpose)

    def send(refs: Refs, job: Job, slab: Scalar, slot: Scalar) -> None:
        top, left = corner(job)
        for piece in range(staging.pieces):
            window = pl.ds(top + _offset(refs, tiles, slab), SLAB), pl.ds(left + piece * SLAB, SLAB)
            target = refs.out_gmem.at[(job.expert, *(window[::-1] if transpose else window))]
            staging.send(refs, slot, piece, target)

    program = Program(
        job_count=lambda refs: jnp.int32(experts * per_expert),
        locate=locate,
        steps=_steps,
        turns=lambda job: tiles.slabs,
        load=lambda refs, job, _, slot: _load(refs, tiles, job, corner(job), slot),
        compute=compute,
        send=send,
    )
    shape = (experts, *(sides[::-1] if transpose else sides))
    memory = Memory(
        inputs={"rows": rows, "source": source, "row_slots": row_slots, "bounds": bounds},
        outputs={"out": jax.ShapeDtypeStruct(shape, rows.dtype)},
        lines=Lines(tiles.features + tiles.height, rows.dtype, rows.dtype),
        stage={},
        arrivals=1 + tiles.features // SLAB,
        notes=0,
        scratch={},
    )
    counter = jnp.zeros(1, jnp.int32)
    return run_pipeline("outer", program, memory, tiles, experts * per_expert, counter)["out"]


def _steps(job: Job) -> Scalar:
    return ceil_div(job.rows, SLAB)


def _offset(refs: Refs, tiles: Tiles, slab: Scalar | int) -> Scalar:
    """Where in the tile this consumer's `slab`-th slab begins."""
    return (slab * tiles.consumers + refs.consumer) * SLAB


def _load(refs: Refs, tiles: Tiles, job: Job, corner: Corner, slot: Scalar) -> None:
    """A stage holds 64 lines for each slab of the rows, and then for each slab of the source."""

    def row_of(row: Scalar) -> Scalar:
        if refs.row_slots_gmem is None:
            return row
        slots_per_row = refs.row_slots_gmem.shape[0] // refs.source_gmem.shape[0]
        return div(refs.row_slots_gmem[row], slots_per_row)

    def one_step(step: Scalar, slot: Scalar) -> Scalar:
        first, left = job.first_row + step * SLAB, job.rows - step * SLAB
        sources = gather.find_rows(row_of, first, left, SLAB)  # In flight during the wait.
        refs.ring.await_empty(slot)
        barrier, offsets = refs.ring.full.at[slot], range(0, tiles.features, SLAB)

        @lanes.when(left >= SLAB)
        def _whole() -> None:
            for offset in offsets:
                window = refs.rows_gmem.at[pl.ds(first, SLAB), pl.ds(corner[0] + offset, SLAB)]
                place = refs.lines_smem.at[slot, pl.ds(offset, SLAB)]
                plgpu.copy_gmem_to_smem(window, place, barrier)

        @lanes.when(left < SLAB)
        def _partial() -> None:
            own = gather.find_rows(lambda row: row, first, left, SLAB)
            for offset in offsets:
                gather.copy_rows(
                    refs.rows_gmem, own, corner[0] + offset, refs.lines_smem, slot, offset, pad=True
                )
                plgpu.barrier_arrive(barrier)  # In place of TMA's arrival.

        for offset in range(0, tiles.height, SLAB):
            column, top = corner[1] + offset, tiles.features + offset
            gather.copy_rows(
                refs.source_gmem, sources, column, refs.lines_smem, slot, top, pad=True
            )
        gather.arrive_when_copied(refs.ring.full, slot)
        return refs.ring.next(slot)

    lax.fori_loop(0, _steps(job), one_step, slot)


def _sum(refs: Refs, tiles: Tiles, job: Job, corner: Corner, slot: Scalar) -> list[Sums]:
    offsets = [_offset(refs, tiles, slab) for slab in range(tiles.slabs)]
    columns = jnp.minimum(tiles.height, refs.source_gmem.shape[1] - corner[1])
    widths = range(SLAB, tiles.height + 1, SLAB)
    inside = [corner[0] + offset < refs.rows_gmem.shape[1] for offset in offsets]
    extents = [wgmma.Extent(widths, jnp.where(flag, columns, 0)) for flag in inside]

    def issue(
        sums: list[Sums], step: Scalar, slot: Scalar, release: Callable[[], None]
    ) -> list[Sums]:
        fence_proxies()
        source = Operand(refs.lines_smem, slot, tiles.features, transposed=True)
        for slab, offset in enumerate(offsets):
            rows = source._replace(first=offset)
            sums[slab] = wgmma.start(sums[slab], rows, source, step, extents[slab])
            if slab == 0:
                wgmma.wait(1)
                release()
        return sums

    def start(make: Callable[..., Sums]) -> Callable[[], list[Sums]]:
        return lambda: [make(tiles.height, jnp.float32) for _ in offsets]

    sums = lanes.cond(job.rows > 0, start(wgmma.blank), start(wgmma.zeros))
    return ring.multiply(refs.ring, _steps(job), slot, issue, sums)
