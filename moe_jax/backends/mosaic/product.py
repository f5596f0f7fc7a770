"""Sorted rows times their expert's matrix: what the kernels that differ only in epilogue share.

The weights are the wgmma's A operand and the rows its B operand, so a tile comes out as
features by rows. That way its height can follow the group's in steps of 16 rows, where the
other way round it would be padded to 64 or 128, and a single token wastes next to nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from moe_jax.backends.mosaic import gather, lanes, schedule
from moe_jax.backends.mosaic.lanes import Ref, Scalar, div
from moe_jax.backends.mosaic.pipeline import (
    MAILBOXES,
    Job,
    Program,
    Refs,
    feed,
    multiply,
    run_pipeline,
    slab_index,
)
from moe_jax.backends.mosaic.schedule import Schedule
from moe_jax.backends.mosaic.smem import SLAB, by_rows
from moe_jax.backends.mosaic.tiles import GRANULE, Tiles

Sums = list[Float[Array, "64 height"]]


@dataclasses.dataclass(frozen=True)
class Product:
    """The operands of a grouped product.

    Attributes:
        source: the sorted rows or, given `row_slots`, what they are gathered from.
        matrices: [E, parts, N, K], where a consumer gets the same features of every part; or
            [E, K, N].
        row_weights: the routing weight of each slot, if the epilogue needs them.
        zero_rest: whether the schedule has tiles that are only to be zeroed.
    """

    source: Float[Array, "_ K"]
    matrices: Float[Array, "E ..."]
    schedule: Schedule
    tiles: Tiles
    row_slots: Int[Array, " n"] | None = None
    slot_weights: Float[Array, " n"] | None = None
    zero_rest: bool = False

    @property
    def is_input_major(self) -> bool:
        return self.matrices.ndim == 3

    @property
    def parts(self) -> int:
        return 1 if self.is_input_major else self.matrices.shape[1]

    @property
    def width(self) -> int:
        """The features of one part that a tile covers."""
        return self.tiles.features // self.parts

    @property
    def columns(self) -> int:
        return pl.cdiv(self.matrices.shape[2], self.width)

    def feature(self, refs: Refs, job: Job, slab: int) -> Scalar:
        """The first feature of this consumer's `slab`-th slab, within its part."""
        own = slab % (self.tiles.slabs // self.parts)
        return job.column * self.width + slab_index(refs, self.tiles, own) * SLAB

    def steps(self, job: Job) -> Scalar | int:
        steps = pl.cdiv(self.source.shape[1], SLAB)
        return jnp.where(job.expert < len(self.matrices), steps, 0) if self.zero_rest else steps


def run_product(
    name: str,
    product: Product,
    compute: Callable[[Refs, Job, Scalar, Scalar], Scalar],
    *,
    inputs: dict[str, Array | None],
    outputs: dict[str, jax.ShapeDtypeStruct | None],
    scratch: dict[str, Any],
    load_more: Callable[[Refs, Job, Scalar], Scalar] = lambda refs, job, slot: slot,
) -> dict[str, Any]:
    """Launch a kernel whose consumers `compute`, which begins by calling `sum_products`."""
    tiles, table = product.tiles, product.schedule.table
    program = Program(
        count=lambda refs: refs.used_gmem[0] * product.columns,
        locate=functools.partial(schedule.locate, columns=product.columns, height=tiles.height),
        load=lambda refs, job, slot: load_more(refs, job, _load(product, refs, job, slot)),
        compute=compute,
    )
    if product.slot_weights is not None:
        program = program._replace(annotate=_post_row_weights)
        scratch = scratch | {"weights_smem": plgpu.SMEM((MAILBOXES, tiles.height), jnp.float32)}
    operands = ("source", "matrices", "row_slots", "slot_weights")
    inputs = inputs | {key: getattr(product, key) for key in operands}
    return run_pipeline(
        name,
        program,
        tiles,
        most_jobs=len(table) * product.columns,
        arrivals=1 + (tiles.features // SLAB if product.is_input_major else product.parts),
        b_shape=(tiles.height, SLAB),
        dtype=product.source.dtype,
        inputs=inputs | {"table": table, "used": product.schedule.used},
        outputs=outputs,
        scratch=scratch,
    )


def sum_products(product: Product, refs: Refs, job: Job, slot: Scalar) -> tuple[Sums, Scalar]:
    def operands(slab: Ref, rows: Ref, height: int) -> tuple[Ref, Ref]:
        weights = slab.transpose((1, 0)) if product.is_input_major else slab
        return weights, rows.at[:height].transpose((1, 0))

    return multiply(
        refs,
        product.tiles,
        product.steps(job),
        slot,
        operands,
        gathered=product.row_slots is not None,
        heights=range(GRANULE, product.tiles.height + 1, GRANULE),
        choice=div(job.rows - 1, GRANULE),
    )


def for_each_chunk(tiles: Tiles, job: Job, sums: Sums, finish: Callable[[int, Sums], None]) -> None:
    """Call `finish(turn, sums of that chunk)` for each chunk that holds any of the job's rows."""

    def one_chunk(turn: int) -> None:
        columns = slice(turn * tiles.chunk, (turn + 1) * tiles.chunk)
        finish(turn, [total[:, columns] for total in sums])

    for turn in range(tiles.height // tiles.chunk):
        pl.when(turn * tiles.chunk < job.rows)(functools.partial(one_chunk, turn))


def row_weights(refs: Refs, tiles: Tiles, box: Scalar, turn: int) -> Float[Array, "64 chunk"]:
    """The routing weights of a chunk's rows, spread over its features."""
    window = refs.weights_smem.at[box, pl.ds(turn * tiles.chunk, tiles.chunk)]
    weights = plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return spread(weights, (SLAB, tiles.chunk), 1)


def spread(vector: Float[Array, " n"], shape: tuple[int, int], axis: int) -> Array:
    """A vector along `axis` of an accumulator, repeated along the other."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), plgpu.Layout.WGMMA)


def _load(product: Product, refs: Refs, job: Job, slot: Scalar) -> Scalar:
    height = product.tiles.height
    if product.row_slots is not None:
        row_of = gather.by_slot(refs.row_slots_gmem, refs.source_gmem)
        rows = gather.find_rows(row_of, job.first_row, job.rows, height)

    def fill(step: Scalar, slot: Scalar) -> None:
        _load_weights(product, refs, job, pl.ds(step * SLAB, SLAB), slot)
        if product.row_slots is not None:
            gather.copy_rows(refs.source_gmem, rows, step * SLAB, refs.b_smem, slot)
            gather.arrive_when_copied(refs.ring.full, slot)
        else:  # Rows past the tile's last come along, but reach only sums that are not stored.
            window = refs.source_gmem.at[pl.ds(job.first_row, height), pl.ds(step * SLAB, SLAB)]
            plgpu.copy_gmem_to_smem(window, by_rows(refs.b_smem).at[slot], refs.ring.full.at[slot])

    return feed(refs, product.steps(job), slot, fill)


def _load_weights(product: Product, refs: Refs, job: Job, depth: Any, slot: Scalar) -> None:
    stage, barrier = by_rows(refs.a_smem).at[slot], refs.ring.full.at[slot]
    first, width = job.column * product.width, product.width
    if product.is_input_major:
        for offset in range(0, width, SLAB):
            window = refs.matrices_gmem.at[job.expert, depth, pl.ds(first + offset, SLAB)]
            plgpu.copy_gmem_to_smem(window, stage.at[pl.ds(offset, SLAB)], barrier)
    else:
        for part in range(product.parts):
            window = refs.matrices_gmem.at[job.expert, part, pl.ds(first, width), depth]
            plgpu.copy_gmem_to_smem(window, stage.at[pl.ds(part * width, width)], barrier)


def _post_row_weights(refs: Refs, job: Job, box: Scalar) -> None:
    def one_row(row: Scalar) -> None:
        slot = refs.row_slots_gmem[job.first_row + row]
        refs.weights_smem[box, row] = refs.slot_weights_gmem[slot]

    lanes.for_each(job.rows, refs.weights_smem.shape[1], one_row)
