"""The size of a kernel's tiles, chosen by rules on the shape of the call."""

import dataclasses
import math

from moe_jax.backends.mosaic.smem import SLAB

GRANULE = 16  # A tile's height is a multiple of this, and the last of a group is rounded up to it.
HEIGHTS = (16, 32, 64, 96, 128, 160, 192)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A tile is `consumers · slabs` slabs of 64 features by up to `height` rows.

    Attributes:
        height: the wgmma's N side: tokens, or in a weight gradient the hidden features.
        chunk: how many of the rows leave through shared memory at a time.
        blocks: the most thread blocks to launch.
        consumers: the warpgroups that multiply.
        slabs: how many slabs each of them holds accumulators for.
        staged_chunks: the fewest chunks on their way out. The ring of loads gets the rest.
        residents: how many blocks share a multiprocessor.
    """

    height: int
    chunk: int
    blocks: int
    consumers: int = 2
    slabs: int = 2
    staged_chunks: int = 1
    residents: int = 1

    @property
    def shares_jobs(self) -> bool:
        """Short tiles read each weight once whatever their order, and cannot spare a launch."""
        return self.height > 64

    @property
    def features(self) -> int:
        return self.consumers * self.slabs * SLAB


def row_height(rows: int, groups: int, heights: tuple[int, ...]) -> int:
    """Tall enough for all but the unluckiest groups to fit one tile, if any of `heights` is."""
    mean = rows / groups
    likely = min(rows, 1.25 * mean + 3 * math.sqrt(mean))
    return next((height for height in heights if height >= likely), heights[-1])


def product_tiles(
    rows: int, groups: int, features: int, parts: int, height: int, sms: int
) -> Tiles:
    """Tiles for `rows` rows in `groups` groups times matrices of `parts` · `features` outputs."""
    tiles = Tiles(height, min(height, 32), sms, staged_chunks=2)
    # With few tiles, narrower ones spread the weights over more multiprocessors.
    slabs = max(min(rows, groups), rows // height) * parts * features / SLAB
    if slabs < 4 * sms:
        return dataclasses.replace(tiles, consumers=1, slabs=2 if slabs >= sms else parts)
    return tiles


def outer_tiles(rows: int, groups: int, features: int, width: int, sms: int) -> Tiles:
    """Tiles for weight gradients [features, width], each summed over a group's rows."""
    if features <= SLAB or width <= SLAB:
        side = 1 if features <= SLAB else 2
        return Tiles(SLAB if width <= SLAB else 128, SLAB, sms, consumers=side, slabs=side)
    if rows <= 128 * groups:  # Bound by its stores: a whole tile leaves while the next is summed.
        return Tiles(128, SLAB, sms, staged_chunks=2)
    return Tiles(192, SLAB, sms)
