"""Making a kernel of a grouped product and an epilogue."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from moe_jax.backends.mosaic import lanes, prefetching, round_rows
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar, ceil_div
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.loading import load_job, row_arrivals
from moe_jax.backends.mosaic.pipeline import Memory, Program, run_pipeline
from moe_jax.backends.mosaic.product import Product, mailed_values
from moe_jax.backends.mosaic.smem import Buffer, Lines
from moe_jax.backends.mosaic.staging import Staging, Target, lent_stage
from moe_jax.backends.mosaic.tiles import GRANULE

SLICE = 32  # The rows that are finished at a time. With more, the registers would not suffice.


class Epilogue(NamedTuple):
    """What becomes of a product's sums. The functions are those of a `Program`.

    Attributes:
        outputs: the first has the dtype of everything that is staged.
        stage: what a stage needs for results, besides its lines.
    """

    inputs: dict[str, Array | None]
    outputs: Mapping[str, jax.ShapeDtypeStruct | None]
    staging: Staging
    turns: Callable[[Job], Scalar | int]
    compute: Callable[[Refs, Job, Scalar, Scalar], None]
    send: Callable[[Refs, Job, Scalar, Scalar], None]
    prepare: Callable[[Refs, Job, Scalar, Scalar], None] | None = None
    stage: dict[str, Buffer] | None = None


class Chunks(NamedTuple):
    """Results that leave a chunk of rows in each turn, with a piece for each slab of each."""

    product: Product
    staging: Staging

    def turns(self, job: Job) -> Scalar:
        return ceil_div(job.rows, self.staging.height)

    def write(
        self, refs: Refs, job: Job, slot: Scalar, pieces: Callable[[slice, Scalar], Iterable[Array]]
    ) -> None:
        """Stage `pieces(rows, slot)` for each slice of the chunks that hold the job's rows."""
        chunk, height = self.staging.height, self.product.tiles.height

        def one_turn(turn: int) -> None:
            with lent_stage(refs, slot, self.product.steps(job) + turn) as lent:
                start, stop = turn * chunk, min((turn + 1) * chunk, height)
                for row in range(start, stop, SLICE):
                    values = pieces(slice(row, min(row + SLICE, stop)), lent)
                    self.staging.write(refs, lent, values, row - start, transpose=True)

        for turn in range(pl.cdiv(height, chunk)):
            lanes.when(turn * chunk < job.rows)(functools.partial(one_turn, turn))

    def span(self, job: Job, turn: Scalar) -> tuple[Scalar, Scalar]:
        """A chunk's first sorted row, and its number of rows."""
        top = turn * self.staging.height
        return job.first_row + top, jnp.minimum(job.rows - top, self.staging.height)

    def send(
        self, refs: Refs, job: Job, turn: Scalar, slot: Scalar, targets: Sequence[Target]
    ) -> None:
        self.staging.send_rows(refs, slot, targets, *self.span(job, turn))


def in_chunks(product: Product, pieces: int) -> Chunks:
    """As few chunks as the lines of a stage allow."""
    granules, room = product.tiles.height // GRANULE, product.row_lines + product.loads().lines
    turns = pl.cdiv(granules, max(1, room // (product.tiles.consumers * pieces * GRANULE)))
    return Chunks(product, Staging(pieces, pl.cdiv(granules, turns) * GRANULE))


def run_product(
    name: str, product: Product, epilogue: Epilogue, *, follows: bool = False
) -> dict[str, Any]:
    """A kernel that `follows` another starts with the rows that it wrote last, and left in L2."""
    schedule = product.schedule

    def job_count(refs: Refs) -> Scalar:
        return schedule.tile_count(refs) * product.columns

    def locate(refs: Refs, number: Scalar) -> Job:
        number = job_count(refs) - 1 - number if follows else number
        return schedule.locate(refs, number, product.columns, product.granule)

    program = Program(
        job_count=job_count,
        locate=locate,
        steps=product.steps,
        turns=epilogue.turns,
        load=functools.partial(load_job, product),
        compute=epilogue.compute,
        send=epilogue.send,
        annotate=product.annotate,
        prepare=epilogue.prepare,
        begin=functools.partial(_begin, product),
        end=functools.partial(_end, product),
        rows=schedule.rows_of_every_job,
    )
    memory, counter = _memory(product, epilogue), schedule.counters[follows]
    return run_pipeline(name, program, memory, product.tiles, product.most_jobs, counter)


def _begin(product: Product, refs: Refs) -> None:
    if product.starts_cold:  # Its roles are slow to start.
        block, blocks = lax.axis_index("block"), product.tiles.blocks_for(product.most_jobs)
        share = refs.matrices_gmem, refs.ids_gmem, block, blocks, prefetching.BEFORE_PRODUCT
        prefetching.prefetch_chosen(*share)
    if product.rows.exact is not None:
        round_rows.round_token(refs)


def _end(product: Product, refs: Refs, job: Job) -> None:
    if product.upcoming is not None:
        size = prefetching.AFTER_PRODUCT // product.working_blocks
        prefetching.prefetch(refs.upcoming_gmem, job.expert, job.column, size)


def _memory(product: Product, epilogue: Epilogue) -> Memory:
    tiles, rows, loads = product.tiles, product.rows, product.loads()
    lines = max(product.row_lines + loads.lines, tiles.consumers * epilogue.staging.lines)
    result = next(iter(epilogue.outputs.values()))
    assert result is not None
    mailed = {} if rows.slot_weights is None else {"weights_smem": mailed_values(tiles)}
    rounding = {} if rows.exact is None else round_rows.SCRATCH
    inputs = epilogue.inputs | loads.inputs | rows.inputs | product.schedule.inputs
    return Memory(
        inputs=inputs | {"upcoming": product.upcoming},
        outputs={**epilogue.outputs, **rows.outputs},
        lines=Lines(lines, rows.source.dtype, result.dtype),
        stage=loads.stage | (epilogue.stage or {}),
        arrivals=loads.arrivals + row_arrivals(product),
        notes=0 if rows.row_slots is None else tiles.height,
        scratch=loads.scratch | mailed | rounding,
    )
