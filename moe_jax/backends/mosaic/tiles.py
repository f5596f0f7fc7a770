"""The size of a kernel's tiles, chosen by a rule on the shape of the call."""

import dataclasses
import math

from moe_jax.backends.mosaic.smem import SLAB

GRANULE = 16  # A tile's height is a multiple of this, and the last of a group is rounded up to it.

_SHARED_BYTES = 224 * 1024  # A Hopper block has 227 KiB. The rest is for barriers and small buffers.
_LINE_BYTES = 2 * SLAB
_MOST_STAGES = 12


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A tile is `consumers · slabs` slabs of 64 features by up to `height` rows.

    Attributes:
        height: the wgmma's N side: tokens, or in a weight gradient the hidden features.
        consumers: the warpgroups that multiply.
        slabs: how many slabs each of them holds accumulators for.
        stages: the length of the ring of loads.
        chunk: how many of the rows leave through shared memory at a time.
        blocks: the most thread blocks to launch, one for each multiprocessor.
    """

    height: int
    consumers: int
    slabs: int
    stages: int
    chunk: int
    blocks: int

    @property
    def features(self) -> int:
        return self.consumers * self.slabs * SLAB

    def staging_depth(self, outputs: int) -> int:
        """How many chunks of `outputs` slabs fit beside the ring, for each consumer."""
        spare = _SHARED_BYTES - self.stages * (self.features + self.height) * _LINE_BYTES
        fit = spare // (self.consumers * outputs * self.chunk * _LINE_BYTES)
        return min(fit, self.height // self.chunk)


OVERRIDES = {}


def row_height(rows: int, groups: int) -> int:
    """Tall enough for all but the unluckiest groups to fit one tile, if any height is."""
    if "height" in OVERRIDES:
        return OVERRIDES["height"]
    mean = rows / groups
    likely = min(rows, 1.25 * mean + 3 * math.sqrt(mean))
    return next((height for height in (16, 32, 64, 96, 128, 160) if height >= likely), 192)


def product_tiles(
    rows: int, groups: int, features: int, sms: int, *, height: int, parts: int = 1, outputs: int = 2, kind=""
) -> Tiles:
    """Tiles for `rows` rows in `groups` groups times matrices with `features` outputs."""
    row_tiles = max(min(rows, groups), rows // height)
    consumers, slabs = 2, 2
    # With few tiles, narrower ones spread the weights over more multiprocessors.
    if row_tiles * features < 256 * sms:
        consumers = 1
    if row_tiles * features < 128 * sms // 2 and parts == 1:
        slabs = 1
    chunk = min(height, 32)
    o = OVERRIDES.get(kind, {})
    consumers, slabs, chunk = o.get("consumers", consumers), o.get("slabs", slabs), o.get("chunk", chunk)
    stage_bytes = (consumers * slabs * SLAB + height) * _LINE_BYTES
    staging_bytes = min(2, height // chunk) * consumers * outputs * chunk * _LINE_BYTES
    stages = o.get("stages", min(_MOST_STAGES, (_SHARED_BYTES - staging_bytes) // stage_bytes))
    return Tiles(height, consumers, slabs, stages, chunk, sms)


def outer_tiles(rows: int, groups: int, features: int, width: int, sms: int) -> Tiles:
    """Tiles for weight gradients [features, width], each summed over a group's rows."""
    o = OVERRIDES.get("outer", {})
    height = o.get("height", 64 if width <= 64 else 128)
    consumers, slabs = (1, 1) if features <= SLAB else (2, 2)
    return Tiles(height, consumers, slabs, o.get("stages", 3 if rows < 512 * groups else 4), SLAB, sms)
