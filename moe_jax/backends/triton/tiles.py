"""How the GEMMs are cut into tiles: by the mean group's size, then to fit the card."""

import dataclasses
from typing import NamedTuple

from moe_jax.device import Device
from moe_jax.plan import most_blocks
from moe_jax.quant.packing import TILE

HEIGHTS = (16, 32, 64, 128)
WIDTHS = (32, 64, 128, 256)
_ROOMY_CARDS = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # KiB for one program, or else 99.
_MULTIPLY_IN_SHARED_MEMORY = (90, 100, 103)
_FEWEST_STAGES = 3


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A program sums `rows` by `columns`, `depth` terms a step, and loads `stages` steps ahead."""

    rows: int
    columns: int
    depth: int
    stages: int
    registers: int | None = None  # The most that a thread may have.

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.columns >= 128 * 128 else 4


class Operands(NamedTuple):
    """What a GEMM's tiles depend on, besides its sizes."""

    row_bits: int
    weight_bits: int
    dequantizes: bool = False
    is_read_backwards: bool = False  # It sums over the rows of quantised matrices.
    is_crowded: bool = False  # It keeps a second tile in registers, beside its accumulator.

    @property
    def narrowest(self) -> int:
        return TILE[1] if self.is_read_backwards else WIDTHS[0]


# Up to a mean of so many rows in a group, these tiles, for 16-bit operands. Short tiles only
# stream weights, so they are deep, and small enough for several to share a multiprocessor.
_BY_MEAN_ROWS = (
    (12, Tiles(16, 64, 128, 4)),
    (48, Tiles(64, 128, 64, 4)),
    (96, Tiles(64, 128, 64, 3)),
    (float("inf"), Tiles(128, 256, 64, 4)),
)
_WGRAD = Tiles(128, 256, 64, 4)


def shared_memory(device: Device) -> int:
    """The most bytes that one program may use."""
    return _ROOMY_CARDS.get(device.capability or 0, 99) * 1024


def gemm_tiles(rows: int, groups: int, features: int, operands: Operands, device: Device) -> Tiles:
    """For `rows` rows in `groups` groups, times matrices with `features` outputs."""
    tiles = next(tiles for most, tiles in _BY_MEAN_ROWS if rows <= most * groups)
    tiles = _for_operands(tiles, operands, device)
    row_tiles = most_blocks(rows, groups, tiles.rows)
    columns = _covering(features, tiles.columns, operands.narrowest)
    while columns > operands.narrowest and row_tiles * -(-features // columns) < device.sms:
        columns //= 2
    return resized(tiles, None, columns, operands, device)


def wgrad_tiles(height: int, width: int, operands: Operands, device: Device) -> Tiles:
    """For a weight gradient of [height, width]. The depth runs along a group's rows."""
    tiles = _for_operands(_WGRAD, operands, device)
    rows, columns = _covering(height, tiles.rows, 64), _covering(width, tiles.columns, WIDTHS[0])
    return resized(tiles, rows, columns, operands, device)


def resized(
    tiles: Tiles, rows: int | None, columns: int | None, operands: Operands, device: Device
) -> Tiles:
    """With the sizes that are given, and as many of the stages as shared memory then holds."""
    if rows not in (None, *HEIGHTS) or columns not in (None, *WIDTHS):
        raise ValueError(
            f"The triton backend's tiles have rows in {HEIGHTS} and features in {WIDTHS}, "
            f"not {rows} and {columns}."
        )
    tiles = dataclasses.replace(tiles, rows=rows or tiles.rows, columns=columns or tiles.columns)
    stages = min(tiles.stages, _room_for_stages(tiles, operands, device))
    if stages < 2:
        raise ValueError(
            f"Tiles of {tiles.rows} rows by {tiles.columns} features do not fit the "
            f"{shared_memory(device) // 1024} KiB of shared memory of {device.kind}."
        )
    return dataclasses.replace(tiles, stages=stages)


def _for_operands(tiles: Tiles, operands: Operands, device: Device) -> Tiles:
    """The same bytes in a step, and no larger a tile than registers and shared memory hold."""
    rows, columns, depth = tiles.rows, tiles.columns, tiles.depth * 16 // operands.row_bits
    if operands.dequantizes and not operands.is_read_backwards:
        depth = max(depth, TILE[1])
    if operands.is_crowded or operands.dequantizes or operands.row_bits == 8:
        columns, depth = min(columns, 128), min(depth, 128)
    if operands.row_bits == 32:  # Both operands are split in two, in registers.
        rows, columns = min(rows, 64), min(columns, 64)
    if columns == WIDTHS[-1] and device.capability not in _MULTIPLY_IN_SHARED_MEMORY:
        depth //= 2  # Operands pass through registers, of which the accumulator leaves few.
    # With 128 registers two programs fit, and one multiplies while the other dequantises.
    in_pairs = operands.is_read_backwards and operands.row_bits == 16 and device.capability == 90
    tiles = Tiles(rows, columns, depth, tiles.stages, 128 if in_pairs and rows == 128 else None)
    while _room_for_stages(tiles, operands, device) < _FEWEST_STAGES:
        tiles = dataclasses.replace(tiles, columns=tiles.columns // 2)
    return tiles


def _room_for_stages(tiles: Tiles, operands: Operands, device: Device) -> int:
    stage = (tiles.rows * operands.row_bits + tiles.columns * operands.weight_bits) * tiles.depth
    # Weights that are dequantised or split pass through shared memory once more.
    passes = operands.dequantizes + 2 * (operands.row_bits == 32)
    extra = passes * tiles.columns * tiles.depth * operands.row_bits
    return (8 * shared_memory(device) - extra) // stage


def _covering(size: int, most: int, least: int) -> int:
    """The first power of two that holds `size`, within the limits."""
    return max(least, min(most, 1 << (size - 1).bit_length()))
