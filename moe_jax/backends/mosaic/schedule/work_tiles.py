"""Cutting groups of rows into work tiles, and numbering those in an order that suits L2.

No row tile spans two groups, an empty group has none, and a group's tiles are about equally
tall. Group sizes are known only at run time, so the table has room for the worst case.

A schedule holds arrays outside a kernel, and their refs inside one.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, ceil_div, div, rem
from moe_jax.backends.mosaic.schedule.config import ROW_MULTIPLE
from moe_jax.plan import group_bounds, group_of, most_blocks

FIELDS = 4
# Tiles that run together take about this many row tiles by few columns, so both operands hit L2.
_BAND = 12


class WorkTile(NamedTuple):
    """One tile of the output: `rows` sorted rows from `first_row`, all of one expert."""

    expert: Scalar
    first_row: Scalar
    rows: Scalar
    column: Scalar  # Which of the work tiles that have those rows.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """The row tiles of a call.

    Attributes:
        table: for each row tile, its group's expert, first tile, first row and row count.
            The expert is E for a group that is only to be filled with zeros.
        used: how many row tiles there are.
        counters: zeros from which two kernels draw their tiles. The sort writes them in passing,
            where XLA would spend a launch on each.
        has_gaps: whether there may be groups to fill with zeros.
    """

    table: Int[Array, "tiles 4"]
    used: Int[Array, " 1"]
    counters: tuple[Int[Array, " 1"] | None, Int[Array, " 1"] | None]
    height: int = dataclasses.field(metadata={"static": True})
    has_gaps: bool = dataclasses.field(default=False, metadata={"static": True})

    rows_of_every_tile: ClassVar[None] = None

    @property
    def most_row_tiles(self) -> int:
        return len(self.table)

    def as_inputs(self) -> Self:
        return dataclasses.replace(self, counters=(None, None))

    def row_tiles(self) -> Scalar:
        return self.used[0]

    def slot(self, row_slots_gmem: Ref, row: Scalar) -> Scalar:
        return row_slots_gmem[row]

    def locate(self, number: Scalar, columns: int, multiple: int) -> WorkTile:
        """The work tile with this number, when each row tile has `columns` of them.

        A group is cut at multiples of `multiple` rows, as evenly as that allows.
        """
        entry = div(number, columns)
        expert, first_tile, first_row, rows = (self.table[entry, i] for i in range(FIELDS))
        tiles = ceil_div(rows, self.height)
        band = ceil_div(tiles, jnp.maximum(div(tiles + _BAND // 2, _BAND), 1))  # Even bands.
        tile, column = in_bands(number - first_tile * columns, tiles, columns, band)

        multiple = min(multiple, self.height)
        units = ceil_div(rows, multiple)
        each, extra = div(units, tiles), rem(units, tiles)
        start = (tile * each + jnp.minimum(tile, extra)) * multiple
        size = jnp.where(tile < extra, each + 1, each) * multiple
        return WorkTile(expert, first_row + start, jnp.minimum(size, rows - start), column)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SlotSchedule:
    """A row tile for each slot, in the slots' own order. It takes no launch to make."""

    ids: Int[Array, " n"]

    height: ClassVar[int] = ROW_MULTIPLE
    counters: ClassVar[tuple[None, None]] = (None, None)
    has_gaps: ClassVar[bool] = True  # Where a slot is skipped.
    rows_of_every_tile: ClassVar[int] = 1

    @property
    def most_row_tiles(self) -> int:
        return len(self.ids)

    def as_inputs(self) -> Self:
        return self

    def row_tiles(self) -> Scalar:
        return jnp.int32(self.ids.shape[0])

    def slot(self, row_slots_gmem: Ref, row: Scalar) -> Scalar:
        return row

    def locate(self, number: Scalar, columns: int, multiple: int) -> WorkTile:
        slot = div(number, columns)
        return WorkTile(self.ids[slot], slot, jnp.int32(1), rem(number, columns))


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
    tiles = jnp.arange(most_blocks(rows, len(experts), height), dtype=jnp.int32)
    zero = jnp.zeros(1, jnp.int32)
    table = groups.at[group_of(tiles, tile_bounds)].get(mode="clip")
    return Schedule(table, tile_bounds[-1:], (zero, zero), height, zeroes)


def in_bands(
    number: Scalar, down: Scalar | int, across: int, band: Scalar | int
) -> tuple[Scalar, Scalar]:
    """The `number`-th place of a grid that is walked by columns, `band` rows at a time.

    This is the grouped rasterisation that CUTLASS calls a swizzle.
    """
    top = div(number, band * across) * band
    within, rows = number - top * across, jnp.minimum(band, down - top)
    return top + rem(within, rows), div(within, rows)
