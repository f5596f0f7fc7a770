"""The size of a kernel's tiles, chosen by rules on the shape of the call."""

import dataclasses
import math

from moe_jax.backends.mosaic.smem import SLAB

GRANULE = 16  # The heights of tiles, and of the chunks in which results leave, are multiples of it.
HEIGHTS = (16, 32, 64, 96, 128, 160, 192)
WIDEST = 4 * SLAB
_LARGEST_STAGE = 576  # lines. Three such fit in shared memory.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A tile is `features` outputs, in slabs of 64, by up to `height` rows.

    Attributes:
        height: the wgmma's N side: tokens, or in a weight gradient the hidden features.
        blocks: the most thread blocks to launch.
        consumers: the warpgroups that multiply.
        lines: how far along the summed axis a stage reaches, in 128-byte lines.
    """

    height: int
    features: int
    blocks: int
    consumers: int
    lines: int = 1

    def blocks_for(self, most_jobs: int) -> int:
        """How many to launch. Idle blocks keep the others apart, which pays if over half work."""
        return self.blocks if 2 * most_jobs > self.blocks else most_jobs

    @property
    def shares_jobs(self) -> bool:
        """Short tiles read each weight once whatever their order, and cannot spare a launch."""
        return self.height > 64

    @property
    def mailboxes(self) -> int:
        """How many jobs a block knows of. Shared ones should start soon after they are drawn."""
        return 2 if self.shares_jobs else 4

    @property
    def slabs(self) -> int:
        """How many slabs each consumer holds sums for."""
        return self.features // (self.consumers * SLAB)

    @property
    def is_large(self) -> bool:
        """Whether the consumers need the other warpgroups' registers."""
        has_many_sums = self.slabs > 2 or self.slabs * self.height > 192
        return has_many_sums or (self.consumers > 1 and self.height > 32)


def row_height(rows: int, groups: int, heights: tuple[int, ...]) -> int:
    """Tall enough for all but the unluckiest groups to fit one tile, if any of `heights` is."""
    mean = rows / groups
    likely = min(rows, 1.25 * mean + 3 * math.sqrt(mean))
    return next((height for height in heights if height >= likely), heights[-1])


def reads_weights_once(rows: int, groups: int, height: int) -> bool:
    """Whether the usual group is a single tile."""
    return rows < groups * height


def tile_features(height: int, row_tiles: int, outputs: int, sms: int) -> int:
    """Narrow tiles share out the weights more evenly, and wide ones read the rows less often."""
    slabs = row_tiles * outputs / SLAB
    if height <= 32 or slabs < sms:
        return SLAB
    return 2 * SLAB if height <= 64 or slabs < 4 * sms else WIDEST


def stage_lines(height: int, features: int, depth: int) -> int:
    """For tiles that wait for the weights: memory is faster if it reads more of a row at once."""
    fitting = [lines for lines in (2, 4) if lines * (height + features) <= _LARGEST_STAGE]
    return max((lines for lines in fitting if -depth % lines <= depth / 8), default=1)


def outer_tiles(features: int, width: int, sms: int) -> Tiles:
    """Tiles for weight gradients [features, width]."""
    if features <= SLAB:
        return Tiles(SLAB if width <= SLAB else 128, SLAB, sms, consumers=1)
    return Tiles(SLAB if width <= SLAB else 192, WIDEST, sms, consumers=2)
