"""The producer's work in a grouped product: filling each stage with rows and weights."""

import functools

from jax.experimental import pallas as pl

from moe_jax.backends.mosaic import gather, tma
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.pipeline import NOTES
from moe_jax.backends.mosaic.product import Product
from moe_jax.backends.mosaic.ring import Fill, feed
from moe_jax.backends.mosaic.smem import line_width
from moe_jax.compat import interpreting

_MOST_BY_TMA = 128  # rows. With more, the weights queue behind them.


def load_job(product: Product, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> None:
    load_weights = product.start_job(refs, job, box)
    is_sorted = product.rows.row_slots is None
    load_rows = _sorted(product, refs, job) if is_sorted else _gathered(product, refs, job, box)

    def fill(step: Scalar, slot: Scalar) -> None:
        load_weights(step, slot)
        load_rows(step, slot)

    feed(refs.ring, product.steps(job), slot, fill)


def row_arrivals(product: Product) -> int:
    """How often loading the rows arrives on a stage's barrier."""
    return product.lines_per_step if product.rows.row_slots is None else 1


def _sorted(product: Product, refs: Refs, job: Job) -> Fill:
    """Rows past the tile's last come along, but reach only sums that are not stored."""
    height, width = product.tiles.height, line_width(refs.source_gmem.dtype)

    def fill(step: Scalar, slot: Scalar) -> None:
        for column, top in _lines(product, step):
            index = pl.ds(job.first_row, height), pl.ds(column, width)
            place = refs.lines_smem.at[slot, pl.ds(top, height)]
            tma.load(refs.source_gmem, index, place, refs.ring.full, slot)

    return fill


def _gathered(product: Product, refs: Refs, job: Job, box: Scalar) -> Fill:
    """TMA brings the first rows one by one, and the lanes copy the rest."""
    source, height, by_tma = refs.source_gmem, product.tiles.height, _rows_by_tma(product)
    row_of = functools.partial(product.source_row, refs, job, box)
    rest = gather.find_rows(row_of, by_tma, job.rows - by_tma, height - by_tma)

    def fill(step: Scalar, slot: Scalar) -> None:
        for column, top in _lines(product, step):
            gather.copy_rows(source, rest, column, refs.lines_smem, slot, top + by_tma, pad=False)
            if by_tma:
                numbers = refs.mail_smem.at[box, pl.ds(NOTES, by_tma)]
                place = refs.lines_smem.at[slot, pl.ds(top, by_tma)]
                tma.load_rows(source, numbers, job.rows, column, place, refs.ring.full, slot)
        gather.arrive_when_copied(refs.ring.full, slot)

    return fill


def _rows_by_tma(product: Product) -> int:
    """Tall tiles keep shared memory busy, and a lane's copy takes twice as long there as TMA's."""
    is_worth_it = product.tiles.height > 64 and product.rows.suit_tma
    return min(product.tiles.height, _MOST_BY_TMA) if is_worth_it and not interpreting() else 0


def _lines(product: Product, step: Scalar) -> list[tuple[Scalar, int]]:
    """For each line of a step: its first column in the source, and its first row in the stage."""
    count, width = product.lines_per_step, line_width(product.rows.source.dtype)
    return [((step * count + line) * width, line * product.tiles.height) for line in range(count)]
