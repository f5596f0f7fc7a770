"""Which work tile a program works on.

No tile spans two groups: a group's last tile is masked, and an empty group has none. Sizes are
known only at run time, so the grid is sized for the worst case and the spare programs exit.
Each program finds its tile from the groups' bounds, so every kernel may have its own height.
"""

import triton
import triton.language as tl

_TALLEST_BAND = tl.constexpr(24)


@triton.jit
def find_group(bounds: tl.tensor, spec: tl.constexpr) -> tuple:
    """This program's group, past the last for a spare one, and its tile's number there."""
    groups = tl.arange(0, spec.padded_groups)
    exists = groups < spec.groups
    starts = tl.load(bounds + groups, mask=exists, other=0)
    ends = tl.load(bounds + groups + 1, mask=exists, other=0)
    tiles = tl.cdiv(ends - starts, spec.tiles.rows) * spec.across
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    earlier_tiles = tl.sum(tl.where(is_earlier, tiles, 0), 0)
    return tl.sum(is_earlier.to(tl.int32), 0), tl.program_id(0) - earlier_tiles


@triton.jit
def find_tile(bounds: tl.tensor, group: tl.tensor, number: tl.tensor, spec: tl.constexpr) -> tuple:
    """The tile's rows, which of them belong to the group, and its place across the features."""
    start = tl.load(bounds + group)
    end = tl.load(bounds + group + 1)
    down, across = in_bands(number, tl.cdiv(end - start, spec.tiles.rows), spec.across)
    rows = start + down * spec.tiles.rows + tl.arange(0, spec.tiles.rows)
    return rows, rows < end, across


@triton.jit
def tile_columns(group: tl.tensor, across: tl.tensor, spec: tl.constexpr) -> tuple:
    """For each column: its matrix among all E·parts, its feature, and whether that exists."""
    columns = tl.arange(0, spec.tiles.columns)
    matrices = group.to(tl.int64) * spec.parts + columns // spec.width
    features = across * spec.width + columns % spec.width
    return matrices, features, inside(features, spec.features, spec.width)


@triton.jit
def tile_places(
    rows: tl.tensor, is_live: tl.tensor, features: tl.tensor, spec: tl.constexpr
) -> tuple:
    """The offsets of these rows and features in an array [n, N], and which of them are real."""
    is_real = is_live[:, None] & inside(features, spec.features, spec.width)[None, :]
    return rows.to(tl.int64)[:, None] * spec.features + features[None, :], is_real


@triton.jit
def in_bands(number: tl.tensor, height: tl.tensor, width: tl.constexpr) -> tuple:
    """The place of a numbered tile in a grid that is cut into even bands, each walked by columns.

    Programs that run together then share both of their operands in the L2 cache.
    """
    band = tl.cdiv(height, tl.cdiv(height, _TALLEST_BAND))
    top = number // (band * width) * band
    rest = number - top * width
    rows = tl.minimum(band, height - top)
    return top + rest % rows, rest // rows


@triton.jit
def inside(index: tl.tensor, size: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """`index < size`, in a form that compiles to nothing if tiles divide the size."""
    return (index < size) | (size % tile == 0)


@triton.jit
def source_rows(
    row_slots: tl.tensor, rows: tl.tensor, is_live: tl.tensor, repeat: tl.constexpr
) -> tl.tensor:
    """Where each row lies in a source that has one row for `repeat` slots, or is in order."""
    if row_slots is not None:
        rows = tl.load(row_slots + rows, mask=is_live, other=0) // repeat
    return rows.to(tl.int64)
