"""Cutting groups of rows into tiles, and the order in which a kernel takes them.

No row tile spans two groups, an empty group has none, and a group's tiles are about equally
tall. Group sizes are known only at run time, so the table has room for the worst case.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar, ceil_div, div, rem
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.tiles import GRANULE
from moe_jax.plan import group_bounds, group_of, most_blocks

FIELDS = 4
# Jobs that run together take about this many row tiles by few columns, so both operands hit L2.
_BAND = 12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """The row tiles of a call.

    Attributes:
        table: for each row tile, its group's expert, first tile, first row and row count.
            The expert is E for a group that is only to be filled with zeros.
        used: how many tiles there are.
        counters: zeros from which two kernels draw their jobs. The sort writes them in passing,
            where XLA would spend a launch on each.
        has_gaps: whether there may be groups to fill with zeros.
    """

    table: Int[Array, "tiles 4"]
    used: Int[Array, " 1"]
    counters: tuple[Int[Array, " 1"], Int[Array, " 1"]]
    height: int = dataclasses.field(metadata={"static": True})
    has_gaps: bool = dataclasses.field(default=False, metadata={"static": True})

    rows_of_every_job: ClassVar[None] = None

    @property
    def inputs(self) -> dict[str, Array | None]:
        return {"table": self.table, "used": self.used}

    @property
    def most_tiles(self) -> int:
        return len(self.table)

    def tile_count(self, refs: Refs) -> Scalar:
        return refs.used_gmem[0]

    def slot(self, refs: Refs, row: Scalar) -> Scalar:
        return refs.row_slots_gmem[row]

    def locate(self, refs: Refs, number: Scalar, columns: int, granule: int) -> Job:
        """The job with this number, when each row tile has `columns` jobs."""
        entry = div(number, columns)
        expert, first_tile, first_row, rows = (refs.table_gmem[entry, i] for i in range(FIELDS))
        tiles = ceil_div(rows, self.height)
        band = ceil_div(tiles, jnp.maximum(div(tiles + _BAND // 2, _BAND), 1))  # Even bands.
        tile, column = in_bands(number - first_tile * columns, tiles, columns, band)

        granule = min(granule, self.height)
        granules = ceil_div(rows, granule)
        share, extra = div(granules, tiles), rem(granules, tiles)
        start = (tile * share + jnp.minimum(tile, extra)) * granule
        size = jnp.where(tile < extra, share + 1, share) * granule
        return Job(expert, first_row + start, jnp.minimum(size, rows - start), column)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SlotSchedule:
    """A tile for each slot, in the slots' own order. It takes no launch to make."""

    ids: Int[Array, " n"]

    height: ClassVar[int] = GRANULE
    counters: ClassVar[tuple[None, None]] = (None, None)
    has_gaps: ClassVar[bool] = True  # Where a slot is skipped.
    rows_of_every_job: ClassVar[int] = 1

    @property
    def inputs(self) -> dict[str, Array | None]:
        return {"ids": self.ids, "row_slots": None}  # XLA would spend a launch on counting to n.

    @property
    def most_tiles(self) -> int:
        return len(self.ids)

    def tile_count(self, refs: Refs) -> Scalar:
        return jnp.int32(len(self.ids))

    def slot(self, refs: Refs, row: Scalar) -> Scalar:
        return row

    def locate(self, refs: Refs, number: Scalar, columns: int, granule: int) -> Job:
        slot = div(number, columns)
        return Job(refs.ids_gmem[slot], slot, jnp.int32(1), rem(number, columns))


def make_schedule(
    bounds: Int[Array, " E+1"], rows: int, height: int, *, zeroes: bool = False
) -> Schedule:
    """The tiles of each expert's rows and, with `zeroes`, of the rows before and after."""
    count = len(bounds) - 1
    experts = jnp.arange(count, dtype=jnp.int32)
    if zeroes:
        bounds = jnp.pad(bounds, 1, constant_values=(0, rows))
        experts = jnp.pad(experts, 1, constant_values=count)
    sizes = jnp.diff(bounds)
    tile_bounds = group_bounds(ceil_div(sizes, height))
    groups = jnp.stack([experts, tile_bounds[:-1], bounds[:-1], sizes], axis=1)
    tiles = jnp.arange(most_blocks(rows, len(experts), height))
    zero = jnp.zeros(1, jnp.int32)
    table = groups.at[group_of(tiles, tile_bounds)].get(mode="clip")
    return Schedule(table, tile_bounds[-1:], (zero, zero), height, zeroes)


def in_bands(
    number: Scalar, down: Scalar | int, across: int, band: Scalar | int
) -> tuple[Scalar, Scalar]:
    """The `number`-th place of a grid that is walked by columns, `band` rows at a time."""
    top = div(number, band * across) * band
    within, rows = number - top * across, jnp.minimum(band, down - top)
    return top + rem(within, rows), div(within, rows)
