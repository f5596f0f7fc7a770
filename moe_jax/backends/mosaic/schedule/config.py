"""The size of a GEMM's work tiles, chosen by rules on the shape of the call.

A tile is `features` outputs wide and up to `height` rows tall. Short tiles, as in decoding, are
bound by reading the weights, and tall ones by the tensor cores. Most rules here tell those apart.
"""

import dataclasses
import math

from moe_jax.backends.mosaic.primitives.smem import SLAB

ROW_MULTIPLE = 16  # Of every tile's height, and of the chunks in which its results are stored.
HEIGHTS = (16, 32, 64, 96, 128, 160, 192)
TALLEST_UNPACKED = 176  # Beside two slabs of weights in registers.
WIDEST = 4 * SLAB
TALLEST_TILE = 256  # That TMA can load. It leaves registers for one slab.
_LARGEST_STAGE = 576  # lines. Three such fit in shared memory.


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """What a GEMM kernel is compiled for.

    Attributes:
        height: the MMA's N side: the most rows of a tile, or in wgrad its columns along H.
        features: the MMA's M side: the tile's outputs, a multiple of a slab's 64.
        sms: the GPU's multiprocessors. A persistent kernel has at most one CTA on each.
        consumers: the warpgroups that multiply.
        k_lines: how far along K a stage reaches, in 128-byte lines.
        is_crowded: whether the consumers need every register that the producer can do without.
    """

    height: int
    features: int
    sms: int
    consumers: int
    k_lines: int = 1
    is_crowded: bool = False

    def ctas_for(self, most_tiles: int) -> int:
        """How many to launch.

        Once over half the SMs have work, all get a CTA, so that `in_even_rounds` can place the
        working ones all over the chip, where they get more of the memory's bandwidth.
        """
        return self.sms if 2 * most_tiles > self.sms else most_tiles

    @property
    def schedules_dynamically(self) -> bool:
        """Whether CTAs draw their tiles from an atomic counter, so that neighbours run together.

        Short tiles read each weight once whatever their order, so they gain nothing by it.
        """
        return self.height > 64

    @property
    def mailboxes(self) -> int:
        """How many tiles a CTA knows of. A drawn tile should start soon, as its neighbours do."""
        return 2 if self.schedules_dynamically else 4

    @property
    def slabs(self) -> int:
        """How many accumulators each consumer holds."""
        return self.features // (self.consumers * SLAB)

    @property
    def reallocates_registers(self) -> bool:
        """Whether the consumers need the other warpgroups' registers."""
        has_large_accumulators = self.slabs > 2 or self.slabs * self.height > 192
        return has_large_accumulators or (self.consumers > 1 and self.height > 32)


def row_height(rows: int, groups: int, heights: tuple[int, ...]) -> int:
    """Tall enough for all but the unluckiest groups to fit one tile, if any of `heights` is.

    That allows for a quarter over the mean group, and three standard deviations of random routing.
    """
    mean = rows / groups
    likely = min(rows, 1.25 * mean + 3 * math.sqrt(mean))
    return next((height for height in heights if height >= likely), heights[-1])


def reads_weights_once(rows: int, groups: int, height: int) -> bool:
    """Whether the usual group is a single row tile."""
    return rows < groups * height


def tile_features(height: int, row_tiles: int, outputs: int, sms: int) -> int:
    """Narrow tiles load the SMs more evenly, and wide ones read the rows less often."""
    slabs = row_tiles * outputs / SLAB
    if height <= 32 or slabs < sms:
        return SLAB
    return 2 * SLAB if height <= 64 or slabs < 4 * sms else WIDEST


def stage_k_lines(height: int, features: int, k_lines: int) -> int:
    """For memory-bound tiles: DRAM is faster if it reads 256 or 512 bytes of a row at once.

    The deepest stage that fits, and whose last step runs past K's `k_lines` by at most an eighth.
    """
    fitting = [lines for lines in (2, 4) if lines * (height + features) <= _LARGEST_STAGE]
    return max((lines for lines in fitting if -k_lines % lines <= k_lines / 8), default=1)


def wgrad_config(features: int, width: int, sms: int) -> TileConfig:
    """For weight gradients [features, width]."""
    if features <= SLAB:
        return TileConfig(min(WIDEST, width + -width % SLAB), SLAB, sms, consumers=1)
    return TileConfig(SLAB if width <= SLAB else 192, WIDEST, sms, consumers=2)
