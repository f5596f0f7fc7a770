"""Cutting groups of rows into tiles, and the order in which a kernel takes them.

No row tile spans two groups, an empty group has none, and a group's tiles are about equally
tall. Group sizes are known only at run time, so the table has room for the worst case.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.lanes import Scalar, ceil_div, div, rem
from moe_jax.backends.mosaic.pipeline import Job, Refs
from moe_jax.backends.mosaic.tiles import GRANULE
from moe_jax.plan import group_bounds, group_of, most_blocks

FIELDS = 4
# Jobs that run together take this many row tiles across few columns, so both operands hit L2.
_BAND = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """The row tiles of a call.

    Attributes:
        table: for each row tile, its group's expert, first tile, first row and row count.
            The expert is E for a group that is only to be filled with zeros.
        used: how many tiles there are.
        zeroes: whether there may be such groups.
    """

    table: Int[Array, "tiles 4"]
    used: Int[Array, " 1"]
    height: int = dataclasses.field(metadata={"static": True})
    zeroes: bool = dataclasses.field(default=False, metadata={"static": True})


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
    return Schedule(
        groups.at[group_of(tiles, tile_bounds)].get(mode="clip"), tile_bounds[-1:], height, zeroes
    )


def locate(refs: Refs, number: Scalar, columns: int, height: int) -> Job:
    """The job with this number, when each row tile has `columns` jobs."""
    entry = div(number, columns)
    expert, first_tile, first_row, rows = (refs.table_gmem[entry, i] for i in range(FIELDS))
    tiles = ceil_div(rows, height)

    within_group = number - first_tile * columns
    band_start = div(within_group, _BAND * columns) * _BAND
    within_band = within_group - band_start * columns
    band_tiles = jnp.minimum(_BAND, tiles - band_start)
    tile = band_start + rem(within_band, band_tiles)

    granules = ceil_div(rows, GRANULE)
    share, extra = div(granules, tiles), rem(granules, tiles)
    start = (tile * share + jnp.minimum(tile, extra)) * GRANULE
    size = jnp.where(tile < extra, share + 1, share) * GRANULE
    return Job(
        expert, first_row + start, jnp.minimum(size, rows - start), div(within_band, band_tiles)
    )
