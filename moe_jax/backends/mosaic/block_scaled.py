"""Products on the 8-bit tensor cores whose scales change every 128 columns.

The sums must be scaled at every step. That is why the operands change places here: with the rows
as wgmma's A operand, a lane holds two rows and needs two scales, and not one for every other sum.
Each consumer takes 64 of the tile's rows and all its features, in blocks of 128.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.backends.mosaic import gather, lanes
from moe_jax.backends.mosaic.block_sums import InPlace, Line, Totals, end_turns
from moe_jax.backends.mosaic.dense import DenseProduct
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import WARP, Ref, Scalar, div, rem
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.product import Loads, SumsOf, load_along
from moe_jax.backends.mosaic.ring import Fill, multiply
from moe_jax.backends.mosaic.smem import SLAB, Buffer
from moe_jax.backends.mosaic.wgmma import Operand
from moe_jax.compat import interpreting
from moe_jax.quant.schemes import BLOCK_SIDE

SHARE = 64  # A consumer's rows.
# Sums are divided by scales, so a smaller one, or zero, counts as this. `quantize` gives none.
_SMALLEST_SCALE = 2.0**-44


@dataclasses.dataclass(frozen=True)
class BlockScaledProduct(DenseProduct):
    """One scale for each 128 columns of a row, and for each 128×128 block of a matrix."""

    granule: ClassVar[int] = SHARE
    feature_axis: ClassVar[int] = 1

    @property
    def data(self) -> Array:
        return self.matrices.data

    @property
    def is_integer(self) -> bool:
        return self.data.dtype == jnp.int8

    @property
    def slabs(self) -> int:
        return self.tiles.features // SLAB

    @property
    def block_width(self) -> int:
        return min(BLOCK_SIDE, self.width)

    @property
    def blocks(self) -> int:
        return self.tiles.features // self.block_width

    def offset(self, refs: Refs, slab: int) -> int:
        return slab * SLAB % self.width

    def span(self, refs: Refs, job: Job) -> tuple[Scalar, Scalar]:
        """This consumer's first sorted row, and its number of rows."""
        top = refs.consumer * SHARE
        return job.first_row + top, jnp.clip(job.rows - top, 0, SHARE)

    def own_values(self, refs: Refs, values_smem: Ref) -> Float[Array, " 64"]:
        """This consumer's share of a number for each row."""
        return load_along(values_smem.at[pl.ds(refs.consumer * SHARE, SHARE)], 0)

    def loads(self) -> Loads:
        loads, lines = super().loads(), self.lines_per_step
        return loads._replace(
            inputs=loads.inputs | {"matrix_scales": self.matrices.scales},
            stage={
                "scales_smem": Buffer((lines, self.tiles.consumers * SHARE), jnp.float32),
                "block_scales_smem": Buffer((lines, self.blocks), jnp.float32),
            },
            scratch={"ones_smem": Buffer((WARP,), jnp.int32)} if self.is_integer else {},
            # If rows are gathered, the scales land with them.
            arrivals=loads.arrivals + (self.rows.row_slots is None),
        )

    def start_job(self, refs: Refs, job: Job, box: Scalar) -> Fill:
        load_weights = super().start_job(refs, job, box)
        _, parts, groups, blocks = refs.matrix_scales_gmem.shape

        def of_row(row: Scalar) -> Scalar:
            return self.source_row(refs, job, box, jnp.minimum(row, job.rows - 1))

        def of_block(index: Scalar) -> Scalar:
            per_part = self.blocks // parts
            feature = (job.column * per_part + rem(index, per_part)) * self.block_width
            block = jnp.minimum(div(feature, BLOCK_SIDE), blocks - 1)
            return (job.expert * parts + div(index, per_part)) * groups * blocks + block

        by_row = gather.find_words(of_row, refs.scales_smem.shape[2])
        by_block = gather.find_words(of_block, self.blocks)

        def fill(step: Scalar, slot: Scalar) -> None:
            load_weights(step, slot)
            for line in range(self.lines_per_step):
                group = jnp.minimum(step * self.lines_per_step + line, groups - 1)
                for source, words, stride, buffer in (
                    (refs.scales_gmem, by_row, refs.scales_gmem.shape[1], refs.scales_smem),
                    (refs.matrix_scales_gmem, by_block, blocks, refs.block_scales_smem),
                ):
                    gather.copy_words(source, words, group * stride, buffer, slot, line)
            if self.rows.row_slots is None:
                gather.arrive_when_copied(refs.ring.full, slot)

        return fill

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> SumsOf:
        """The sums are [64 rows, 64 features], and come all at once."""
        ring, steps = refs.ring, self.steps(job)
        working = jnp.where(self.span(refs, job)[1] > 0, steps, 0)
        place = jnp.where((job.rows > SHARE) & (steps > 0), refs.consumer, -1)

        # Of the last step's lines, those that lie inside the matrix.
        last_lines = (self.matrices.scales.shape[2] - 1) % self.lines_per_step + 1
        ones_smem = _set_all_bits(refs.ones_smem) if self.is_integer else None

        def idle(_: Scalar, slot: Scalar) -> Scalar:
            ring.await_full(slot)
            ring.release(slot)
            return ring.next(slot)

        def issue(sums: Any, step: Scalar, slot: Scalar, release: Callable[[], None]) -> Any:
            self.await_gather()
            for line in range(self.lines_per_step):
                scales = functools.partial(self._scales, refs, slot, line)
                operands = self._operands(refs, slot, line)
                done = release if line == 0 else lambda: None
                zero = jnp.minimum(job.rows, 0)
                term = *operands, scales, step + line, line < last_lines or step < steps - 1
                sums = sums.add(Line(*term, zero, place, ones_smem, done))
            return sums

        lax.fori_loop(working, steps, idle, slot)
        kind = Totals if self.is_integer else InPlace
        sums = multiply(ring, working, slot, issue, kind.empty(self.blocks, self.block_width))
        end_turns(place)
        offsets = range(0, self.block_width, SLAB)
        return lambda _: [block[:, i : i + SLAB] for block in sums.result() for i in offsets]

    def _operands(self, refs: Refs, slot: Scalar, line: int) -> tuple[Operand, list[Operand]]:
        rows = Operand(refs.lines_smem, slot, line * self.tiles.height + refs.consumer * SHARE)
        features = range(0, self.tiles.features, self.block_width)
        return rows, [rows._replace(first=self.weights_line(line, first)) for first in features]

    def _scales(self, refs: Refs, slot: Scalar, line: int, block: int) -> Float[Array, " 64"]:
        by_row = self.own_values(refs, refs.scales_smem.at[slot, line])
        scale = refs.block_scales_smem[slot, line, block]
        return by_row * jnp.where(jnp.abs(scale) < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)


def _set_all_bits(words_smem: Ref) -> Ref:
    """Each warp writes every word, so none waits for another."""
    if not interpreting():
        words_smem[rem(lanes.thread_index(), WARP)] = jnp.int32(-1)
        lanes.fence_proxies()
    return words_smem
