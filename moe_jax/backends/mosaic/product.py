"""Sorted rows times their expert's matrix: what all weight formats and epilogues share.

The weights are the wgmma's A operand and the rows its B operand, so a tile comes out as
features by rows. That way its height can follow the group's in steps of 16 rows, where the
other way round it would be padded to 64 or 128, and a single token wastes next to nothing.
It is also the only way round in which packed weights can be unpacked in registers.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from moe_jax.backends.mosaic import gather, lanes, schedule
from moe_jax.backends.mosaic.lanes import Ref, Scalar, div
from moe_jax.backends.mosaic.pipeline import (
    MAILBOXES,
    Job,
    Memory,
    Program,
    Refs,
    feed,
    multiply,
    run_pipeline,
    slab_index,
)
from moe_jax.backends.mosaic.schedule import Schedule
from moe_jax.backends.mosaic.smem import SLAB, Buffer, by_rows, line_width, lines
from moe_jax.backends.mosaic.tiles import GRANULE, Tiles

# Given a chunk's number, the finished float32 sums [64, chunk] of each of a consumer's slabs.
SumsOf = Callable[[int], list[Array]]
Fill = Callable[[Scalar, Scalar], None]  # Starts the loads of a step into a slot of the ring.


class Rows(NamedTuple):
    """The B operand.

    Attributes:
        source: the sorted rows or, given `row_slots`, what they are gathered from.
        scales: for 8-bit rows, the scale of each group of columns of each row of the source.
        slot_weights: the routing weight of each slot, if the epilogue needs them.
    """

    source: Shaped[Array, "M K"]
    row_slots: Int[Array, " n"] | None = None
    scales: Float[Array, "G M"] | None = None
    slot_weights: Float[Array, " n"] | None = None


class Loads(NamedTuple):
    """What a weight format adds to a kernel's `Memory`."""

    inputs: dict[str, Array | None]
    stage: dict[str, Buffer]
    arrivals: int
    scratch: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Product(abc.ABC):
    """A grouped product. Each weight format says how it is loaded and multiplied.

    Attributes:
        matrices: of logical shape [E, parts, N, K]. A consumer gets the same features of
            every part, so that gate and up meet in its registers.
        dtype: of the results.
    """

    rows: Rows
    matrices: Any
    schedule: Schedule
    tiles: Tiles
    dtype: jnp.dtype

    @abc.abstractmethod
    def loads(self) -> Loads: ...

    @abc.abstractmethod
    def start_job(self, refs: Refs, job: Job) -> Fill:
        """The producer's preparations for loading a job's weights."""

    @abc.abstractmethod
    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> tuple[SumsOf, Scalar]:
        """A consumer's products. Gives their sums, and the next slot of the ring."""

    def annotate(self, refs: Refs, job: Job, box: Scalar) -> None:
        """Put what the epilogue needs of each row in the job's mailbox."""
        if self.rows.slot_weights is not None:
            slot_of = refs.row_slots_gmem
            post(refs.weights_smem, job, box, lambda row: refs.slot_weights_gmem[slot_of[row]])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrices.shape

    @property
    def lines_per_step(self) -> int:
        """How far along K a stage reaches, in 128-byte lines of the rows."""
        return 1

    @property
    def shortest(self) -> int:
        """The height below which loading the weights takes longer than multiplying them."""
        return 64

    @property
    def parts(self) -> int:
        return self.shape[1]

    @property
    def width(self) -> int:
        """The features of one part that a tile covers."""
        return self.tiles.features // self.parts

    @property
    def columns(self) -> int:
        return pl.cdiv(self.shape[2], self.width)

    def steps(self, job: Job) -> Scalar | int:
        return pl.cdiv(self.shape[3], self.lines_per_step * line_width(self.rows.source.dtype))

    def part(self, slab: int) -> int:
        return slab * self.parts // self.tiles.slabs

    def offset(self, refs: Refs, slab: int) -> Scalar:
        """Where in the tile's share of its part this consumer's `slab`-th slab begins."""
        return slab_index(refs, self.tiles, slab % (self.tiles.slabs // self.parts)) * SLAB

    def feature(self, refs: Refs, job: Job, slab: int) -> Scalar:
        return job.column * self.width + self.offset(refs, slab)

    def rows_operand(self, refs: Refs, slot: Scalar, height: int, line: int = 0) -> Ref:
        """The first `height` rows of a stage as wgmma's B operand, [line, height]."""
        return refs.b_smem.at[slot, pl.ds(line * self.tiles.height, height)].transpose((1, 0))

    def await_gather(self) -> None:
        if self.rows.row_slots is not None:
            gather.show_to_tensor_cores()

    def accumulate(
        self, refs: Refs, job: Job, slot: Scalar, issue: Callable[..., None], dtype: Any
    ) -> tuple[SumsOf, Scalar]:
        """`pipeline.multiply` over the job's steps."""

        def at_height(height: int) -> tuple[list[Array], Scalar]:
            accumulators = [plgpu.ACC((SLAB, height), dtype)] * self.tiles.slabs
            return multiply(refs, self.steps(job), slot, issue, accumulators)

        return self.at_least_height(refs, job, at_height)

    def at_least_height(
        self, refs: Refs, job: Job, loop: Callable[[int], tuple[list[Array], Scalar]]
    ) -> tuple[SumsOf, Scalar]:
        """Run `loop(height)` for the least height that covers the job's rows.

        A wgmma's shape is part of its instruction, so each height is compiled by itself.
        """
        chunk, tallest = self.tiles.chunk, self.tiles.height

        def padded(height: int) -> tuple[list[Array], Scalar]:
            sums, slot = loop(height)
            if height < tallest:
                rest = zeros(tallest - height, sums[0].dtype)
                sums = [jnp.concatenate([total, rest], axis=1) for total in sums]
            return sums, slot

        shortest = min(self.shortest, tallest)
        loops = [
            functools.partial(padded, height) for height in range(shortest, tallest + 1, GRANULE)
        ]
        # Past the matrix's last feature there are only zeros to multiply.
        rows = jnp.where(self.feature(refs, job, 0) < self.shape[2], job.rows, 0)
        sums, slot = lax.switch(div(rows - shortest + GRANULE - 1, GRANULE), loops)
        return lambda turn: [total[:, turn * chunk : (turn + 1) * chunk] for total in sums], slot

    def load_by_feature(self, refs: Refs, job: Job, vectors_gmem: Ref) -> list[Float[Array, " 64"]]:
        """Each slab's share of `vectors_gmem` [E, parts, N], which `in_whole_slabs` has padded."""

        def one_slab(slab: int) -> Array:
            first, last = self.feature(refs, job, slab), vectors_gmem.shape[2] - SLAB
            window = vectors_gmem.at[
                job.expert, self.part(slab), pl.ds(jnp.minimum(first, last), SLAB)
            ]
            values = plgpu.load(window, layout=BY_FEATURE, optimized=False).astype(jnp.float32)
            return values * (first <= last).astype(jnp.float32)

        return [one_slab(slab) for slab in range(self.tiles.slabs)]


BY_FEATURE = plgpu.Layout.WGMMA.reduce(1)
BY_ROW = plgpu.Layout.WGMMA.reduce(0)


def run_product(
    name: str,
    product: Product,
    compute: Callable[[Refs, Job, Scalar, Scalar], Scalar],
    *,
    inputs: dict[str, Array | None],
    outputs: dict[str, jax.ShapeDtypeStruct | None],
    staged: Buffer,
    scratch: dict[str, Any] | None = None,
    load_more: Callable[[Refs, Job, Scalar], Scalar] = lambda refs, job, slot: slot,
) -> dict[str, Any]:
    """Launch a kernel whose consumers `compute`, which begins with `product.multiply`."""
    tiles, rows, table, loads = product.tiles, product.rows, product.schedule.table, product.loads()
    program = Program(
        job_count=lambda refs: refs.used_gmem[0] * product.columns,
        locate=functools.partial(schedule.locate, columns=product.columns, height=tiles.height),
        load=lambda refs, job, slot: load_more(refs, job, _load(product, refs, job, slot)),
        compute=compute,
        annotate=product.annotate,
    )
    scratch = loads.scratch | (scratch or {})
    if rows.slot_weights is not None:
        scratch["weights_smem"] = mailed_values(tiles)
    memory = Memory(
        inputs=inputs
        | loads.inputs
        | rows._asdict()
        | {"table": table, "used": product.schedule.used},
        outputs=outputs,
        stage=loads.stage
        | {"b_smem": lines(product.lines_per_step * tiles.height, rows.source.dtype)},
        arrivals=loads.arrivals + (product.lines_per_step if rows.row_slots is None else 1),
        staged=staged,
        scratch=scratch,
    )
    return run_pipeline(name, program, memory, tiles, len(table) * product.columns)


def zeros(height: int, dtype: Any = jnp.float32) -> Float[Array, "64 height"]:
    return plgpu.layout_cast(jnp.zeros((SLAB, height), dtype), plgpu.Layout.WGMMA)


def for_each_chunk(tiles: Tiles, job: Job, finish: Callable[[int], None]) -> None:
    """Call `finish(turn)` for each chunk that holds any of the job's rows."""
    for turn in range(tiles.height // tiles.chunk):
        pl.when(turn * tiles.chunk < job.rows)(functools.partial(finish, turn))


def mailed_values(tiles: Tiles) -> Buffer:
    """Room in each mailbox for a number for each row."""
    return Buffer((MAILBOXES, tiles.height), jnp.float32)


def post(values_smem: Ref, job: Job, box: Scalar, value_of: Callable[[Scalar], Array]) -> None:
    def one_row(row: Scalar) -> None:
        values_smem[box, row] = value_of(job.first_row + row)

    lanes.for_each(job.rows, values_smem.shape[1], one_row)


def row_values(values_smem: Ref, tiles: Tiles, box: Scalar, turn: int) -> Float[Array, "64 chunk"]:
    """What was posted for a chunk's rows, repeated for every feature."""
    window = values_smem.at[box, pl.ds(turn * tiles.chunk, tiles.chunk)]
    return spread(plgpu.load(window, layout=BY_ROW, optimized=False), (SLAB, tiles.chunk), 1)


def spread(vector: Float[Array, " n"], shape: tuple[int, ...], axis: int) -> Array:
    """A vector along `axis` of an accumulator, repeated along the other."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), plgpu.Layout.WGMMA)


def in_whole_slabs(vectors: Float[Array, "E parts N"]) -> Array:
    """Plain loads, unlike TMA, do not stop at an array's edge."""
    return pad_last_axis(vectors, SLAB)


def pad_last_axis(array: Array, multiple: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def _load(product: Product, refs: Refs, job: Job, slot: Scalar) -> Scalar:
    height, count = product.tiles.height, product.lines_per_step
    width, is_gathered = line_width(refs.source_gmem.dtype), refs.row_slots_gmem is not None
    load_weights = product.start_job(refs, job)
    if is_gathered:
        row_of = gather.source_row(refs.row_slots_gmem, refs.source_gmem)
        sources = gather.find_rows(row_of, job.first_row, job.rows, height)

    def fill(step: Scalar, slot: Scalar) -> None:
        load_weights(step, slot)
        for line in range(count):
            column, top = (step * count + line) * width, line * height
            if is_gathered:
                gather.copy_rows(refs.source_gmem, sources, column, refs.b_smem, slot, top)
            else:  # Rows past the tile's last come along, but reach only sums that are not stored.
                window = refs.source_gmem.at[pl.ds(job.first_row, height), pl.ds(column, width)]
                place = by_rows(refs.b_smem).at[slot, pl.ds(top, height)]
                plgpu.copy_gmem_to_smem(window, place, refs.ring.full.at[slot])
        if is_gathered:
            gather.arrive_when_copied(refs.ring.full, slot)

    return feed(refs, product.steps(job), slot, fill)
