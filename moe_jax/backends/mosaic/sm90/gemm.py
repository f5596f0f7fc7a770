"""A grouped GEMM: a mainloop and an epilogue on the pipeline, and the loading of their rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.backends.mosaic.permute import quantize_rows
from moe_jax.backends.mosaic.primitives import cp_async, ptx, tma
from moe_jax.backends.mosaic.primitives.ptx import Scalar
from moe_jax.backends.mosaic.primitives.smem import Lines, line_width
from moe_jax.backends.mosaic.schedule import prefetch
from moe_jax.backends.mosaic.schedule.config import ROW_MULTIPLE
from moe_jax.backends.mosaic.schedule.work_tiles import SlotSchedule, WorkTile
from moe_jax.backends.mosaic.sm90 import low_rank
from moe_jax.backends.mosaic.sm90.epilogue import Pieces
from moe_jax.backends.mosaic.sm90.mainloop import (
    EpilogueRefs,
    GemmRefs,
    Mainloop,
    RowRefs,
    by_row_buffer,
)
from moe_jax.backends.mosaic.sm90.pipeline import MAIL_HEADER, Program, Work, run_pipeline
from moe_jax.backends.mosaic.sm90.ring import Fill
from moe_jax.backends.operands import AdapterWeights, data_of

_MOST_BY_TMA = 128  # rows. With more, the weights queue behind them.


@dataclasses.dataclass(frozen=True)
class Epilogue(Generic[EpilogueRefs]):
    """What becomes of a mainloop's accumulators. The functions are those of a `Program`.

    Attributes:
        refs: what becomes `GemmRefs.epilogue`.
        dtype: of the results that go through the store stages' lines.
        preload_arrivals: how often `preload` arrives on a stage's barrier.
        kept: the dtype of results that go through `LineViews.for_kept`, if any do.
    """

    refs: EpilogueRefs
    dtype: DTypeLike
    pieces: Pieces
    store_stages: Callable[[WorkTile], Scalar | int]
    compute: Callable[[GemmRefs, Work, Scalar], None]
    store: Callable[[GemmRefs, Work, Scalar, Scalar], None]
    preload: Callable[[GemmRefs, Work, Scalar, Scalar], None] | None = None
    preload_arrivals: int = 0
    kept: DTypeLike | None = None
    annotate: Callable[[GemmRefs, Work], None] = lambda refs, work: None


def run_gemm(
    name: str,
    mainloop: Mainloop,
    epilogue: Epilogue[EpilogueRefs],
    *,
    follows: bool = False,
    next_weights: Array | None = None,
) -> EpilogueRefs:
    """Launch the kernel, and give the epilogue's refs with its outputs.

    Args:
        follows: whether to start with the rows that the GEMM before wrote last, and left in L2.
        next_weights: [E, ...], of which the kernel prefetches some as it ends.
    """
    config, schedule = mainloop.config, mainloop.schedule

    def tile_count(refs: GemmRefs) -> Scalar:
        return refs.schedule.row_tiles() * mainloop.columns

    def locate(refs: GemmRefs, number: Scalar) -> WorkTile:
        number = tile_count(refs) - 1 - number if follows else number
        return refs.schedule.locate(number, mainloop.columns, mainloop.row_multiple)

    arrivals = max(_load_arrivals(mainloop), epilogue.preload_arrivals)

    def preload(refs: GemmRefs, work: Work, index: Scalar, stage: Scalar) -> None:
        if epilogue.preload is not None:
            epilogue.preload(refs, work, index, stage)
        work.pipe.ring.arrive_idly(stage, arrivals - epilogue.preload_arrivals)

    def annotate(refs: GemmRefs, work: Work) -> None:
        mainloop.annotate(refs, work)
        epilogue.annotate(refs, work)

    operand_lines = mainloop.row_lines + mainloop.weight_lines
    lines = max(
        operand_lines, config.consumers * epilogue.pieces.lines, low_rank.fewest_lines(mainloop)
    )
    quarters = mainloop.low_rank and mainloop.low_rank.factor.dtype
    program = Program(
        refs=_refs(mainloop, epilogue, next_weights),
        lines=Lines(lines, mainloop.row_dtype, epilogue.dtype, epilogue.kept, quarters),
        arrivals=arrivals,
        mail_words=config.height if mainloop.is_gathered else 0,
        tile_count=tile_count,
        locate=locate,
        k_steps=functools.partial(low_rank.operand_stages, mainloop),
        store_stages=epilogue.store_stages,
        load=functools.partial(_load, mainloop, arrivals),
        compute=epilogue.compute,
        store=epilogue.store,
        annotate=annotate,
        preload=preload,
        begin=functools.partial(_begin, mainloop),
        end=functools.partial(_end, mainloop),
        rows=schedule.rows_of_every_tile,
    )
    counter = schedule.counters[follows]
    return run_pipeline(name, program, config, mainloop.most_tiles, counter).epilogue


def _refs(mainloop: Mainloop, epilogue: Epilogue, next_weights: Array | None) -> GemmRefs:
    rows, weights, schedule = mainloop.rows, mainloop.weights, mainloop.schedule
    quantizes = weights.needs_8_bit_rows and rows.scales is None
    row_refs = RowRefs(
        values_gmem=None if quantizes else rows.values,
        scales_gmem=None if rows.scales is None else rows.scales.T,
        # Unsorted slots are their own rows, and XLA would spend a launch on counting to n.
        row_slots_gmem=None if isinstance(schedule, SlotSchedule) else rows.row_slots,
        slot_weights_gmem=rows.slot_weights,
        slot_weights_smem=None if rows.slot_weights is None else by_row_buffer(mainloop.config),
    )
    return GemmRefs(
        weights_gmem=tuple(map(data_of, weights.arrays)),
        format=mainloop.format_refs(),
        rows=row_refs,
        token=quantize_rows.refs_for(rows.values, weights) if quantizes else None,
        low_rank=low_rank.refs_for(mainloop),
        schedule=schedule.as_inputs(),
        epilogue=epilogue.refs,
        next_weights_gmem=next_weights,
    )


def _begin(mainloop: Mainloop, refs: GemmRefs) -> None:
    if refs.next_weights_gmem is not None and isinstance(refs.schedule, SlotSchedule):
        # No sort has prefetched this kernel's own weights, and its roles are slow to start.
        source = refs.weights_gmem[0], refs.schedule.ids
        cta, ctas = ptx.cta_index(), mainloop.config.ctas_for(mainloop.most_tiles)
        prefetch.prefetch_chosen(*source, cta, ctas, prefetch.BEFORE_GEMM)
    if refs.token is not None:
        quantize_rows.quantize_token(refs.token, mainloop.weights)


def _end(mainloop: Mainloop, refs: GemmRefs, tile: WorkTile) -> None:
    if refs.next_weights_gmem is not None:
        likely_tiles = min(mainloop.rows.size, mainloop.weights.experts) * mainloop.columns
        size = prefetch.AFTER_GEMM // min(mainloop.config.sms, likely_tiles)
        tma.prefetch(refs.next_weights_gmem, tile.expert, tile.column, size)


def _load_arrivals(mainloop: Mainloop) -> int:
    rows = 1 if mainloop.is_gathered else mainloop.k_lines
    return mainloop.weight_arrivals + rows + mainloop.k_lines * bool(mainloop.shrink_lines)


def _load(mainloop: Mainloop, arrivals: int, refs: GemmRefs, work: Work, stage: Scalar) -> None:
    """The producer's work on a tile: a stage of weights and rows for each K step."""
    load_weights = mainloop.weight_loader(refs, work)
    load_rows = (_gathered_rows if mainloop.is_gathered else _sorted_rows)(mainloop, refs, work)

    def fill(step: Scalar, stage: Scalar) -> None:
        load_weights(step, stage)
        load_rows(step, stage)
        low_rank.load_shrinking(mainloop, refs, work, step, stage)
        work.pipe.ring.arrive_idly(stage, arrivals - _load_arrivals(mainloop))

    after = work.pipe.ring.produce(mainloop.k_steps(work.tile), stage, fill)
    low_rank.load(mainloop, arrivals, refs, work, after)


def _sorted_rows(mainloop: Mainloop, refs: GemmRefs, work: Work) -> Fill:
    """Rows past the tile's last come along, but reach only accumulators that are not stored.

    A group of one or two tiles leaves them far from full, and there it pays to load fewer.
    """
    height, width, pipe = mainloop.config.height, line_width(mainloop.row_dtype), work.pipe
    source, (_, first, count, _) = refs.row_values_gmem, work.tile
    is_sparse = height > ROW_MULTIPLE and mainloop.rows.size < 2 * mainloop.weights.experts * height

    def fill(step: Scalar, stage: Scalar) -> None:
        for column, top in _k_lines(mainloop, step):
            target, full = pipe.lines.operands_smem.at[stage, pl.ds(top, height)], pipe.ring.full
            if is_sparse:
                tma.load_run(source, first, count, column, target, full, stage)
            else:
                tma.load(source, (pl.ds(first, height), pl.ds(column, width)), target, full, stage)

    return fill


def _gathered_rows(mainloop: Mainloop, refs: GemmRefs, work: Work) -> Fill:
    """TMA brings the first rows one by one, and `cp.async` the rest."""
    source, pipe, count = refs.row_values_gmem, work.pipe, work.tile.rows
    lines_smem, by_tma = pipe.lines.operands_smem, _rows_by_tma(mainloop)
    row_of = functools.partial(mainloop.source_row, work)
    rest = cp_async.find_rows(row_of, by_tma, count - by_tma, mainloop.config.height - by_tma)

    def fill(step: Scalar, stage: Scalar) -> None:
        for column, top in _k_lines(mainloop, step):
            cp_async.copy_rows(source, rest, column, lines_smem, stage, top + by_tma, pad=False)
            if by_tma:
                numbers = pipe.mail_smem.at[work.mailbox, pl.ds(MAIL_HEADER, by_tma)]
                target = lines_smem.at[stage, pl.ds(top, by_tma)]
                tma.load_rows(source, numbers, count, column, target, pipe.ring.full, stage)
        cp_async.arrive_when_copied(pipe.ring.full, stage)

    return fill


def gathers_by_tma(dtype: DTypeLike) -> bool:
    """Whether TMA can fetch single rows of this type as fast as they are multiplied."""
    return jnp.dtype(dtype).itemsize == 2


def _rows_by_tma(mainloop: Mainloop) -> int:
    """Tall tiles keep shared memory busy, and `cp.async` takes twice as long there as TMA.

    LoRA's narrow GEMM leaves it idle, and would wait for TMA, which issues one row at a time.
    """
    height = mainloop.config.height
    is_busy = height > 64 and not isinstance(mainloop.weights, AdapterWeights)
    is_worth_it = is_busy and gathers_by_tma(mainloop.row_dtype)
    return min(height, _MOST_BY_TMA) if is_worth_it and tma.can_load_rows() else 0


def _k_lines(mainloop: Mainloop, step: Scalar) -> list[tuple[Scalar, int]]:
    """For each line of a K step: its first column in the source, and its place in the stage."""
    count, width, height = mainloop.k_lines, line_width(mainloop.row_dtype), mainloop.config.height
    span, step = mainloop.k_span(step)
    start = span * (mainloop.weights.shape[3] // mainloop.weights.k_spans)
    return [(start + (step * count + line) * width, line * height) for line in range(count)]
