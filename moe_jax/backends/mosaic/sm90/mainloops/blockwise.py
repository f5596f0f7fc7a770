"""The mainloop for fp8 and int8 whose scales change every 128 columns, as DeepSeek-V3's do.

The accumulators must be scaled at every line of K (`promotion.py`). That is why the operands are
not swapped here: with the rows as wgmma's A operand, a thread holds two rows and needs two scales,
and not one for every other value. Each consumer takes 64 of the tile's rows and all its features,
in blocks of 128.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import cp_async
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import WARP, Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs
from moe_jax.backends.mosaic.sm90.mainloops.dense import DenseMainloop
from moe_jax.backends.mosaic.sm90.mainloops.promotion import Fp8Acc, Int8Acc, Term, as_unit
from moe_jax.backends.mosaic.sm90.pipeline import PerStage, Work
from moe_jax.backends.mosaic.sm90.primitives import pingpong, wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import load_along
from moe_jax.backends.mosaic.sm90.primitives.wgmma import Operand
from moe_jax.backends.mosaic.sm90.ring import Fill, Release
from moe_jax.quant.schemes import BLOCK_SIDE

CONSUMER_ROWS = 64


class _Scales(NamedTuple):
    block_scales_gmem: Ref  # [E, parts, K/128, N/128]
    block_scales_smem: Ref  # [stages, K lines, the tile's blocks]
    row_scales_smem: Ref  # [stages, K lines, the tile's rows]
    ones_smem: Ref | None  # [32]: for int8, a line with all bits set.


@dataclasses.dataclass(frozen=True)
class BlockwiseMainloop(DenseMainloop):
    """One scale for each 128 columns of a row, and for each 128×128 block of a matrix."""

    row_multiple: ClassVar[int] = CONSUMER_ROWS
    feature_axis: ClassVar[int] = 1

    @property
    def is_integer(self) -> bool:
        return self.row_dtype == jnp.int8

    @property
    def slabs(self) -> int:
        return self.config.features // SLAB

    @property
    def block_width(self) -> int:
        return min(BLOCK_SIDE, self.width)

    @property
    def blocks(self) -> int:
        """Side by side in a tile, each with an accumulator of its own."""
        return self.config.features // self.block_width

    @property
    def weight_arrivals(self) -> int:
        """If rows are gathered, the scales land with them. Otherwise they arrive by themselves."""
        return super().weight_arrivals + (not self.is_gathered)

    def offset(self, work: Work, slab: int) -> int:
        return slab * SLAB % self.width

    def span(self, work: Work) -> tuple[Scalar, Scalar]:
        """The consumer's first sorted row, and its number of rows."""
        top = work.consumer * CONSUMER_ROWS
        return work.tile.first_row + top, jnp.clip(work.tile.rows - top, 0, CONSUMER_ROWS)

    def own_values(self, work: Work, values_smem: Ref) -> Float[Array, " 64"]:
        """Of a number for each of the tile's rows, those of the consumer's."""
        return load_along(values_smem.at[pl.ds(work.consumer * CONSUMER_ROWS, CONSUMER_ROWS)], 0)

    def format_refs(self) -> _Scales:
        rows = self.config.consumers * CONSUMER_ROWS
        return _Scales(
            block_scales_gmem=self.weights.quantized.scales,
            block_scales_smem=PerStage(Buffer((self.k_lines, self.blocks), jnp.float32)),
            row_scales_smem=PerStage(Buffer((self.k_lines, rows), jnp.float32)),
            ones_smem=Buffer((WARP,), jnp.int32) if self.is_integer else None,
        )

    def weight_loader(self, refs: GemmRefs[_Scales, Any], work: Work) -> Fill:
        """Each of the producer's threads also copies one row's scale and one block's."""
        load_weights, tile, scales = super().weight_loader(refs, work), work.tile, refs.format
        _, parts, groups, blocks = scales.block_scales_gmem.shape

        def of_row(row: Scalar) -> Scalar:
            return self.source_row(work, jnp.minimum(row, tile.rows - 1))

        def of_block(index: Scalar) -> Scalar:
            per_part = self.blocks // parts
            feature = (tile.column * per_part + rem(index, per_part)) * self.block_width
            block = jnp.minimum(div(feature, BLOCK_SIDE), blocks - 1)
            return (tile.expert * parts + div(index, per_part)) * groups * blocks + block

        by_row = cp_async.find_words(of_row, scales.row_scales_smem.shape[2])
        by_block = cp_async.find_words(of_block, self.blocks)
        copies = (
            (refs.row_scales_gmem, by_row, scales.row_scales_smem),
            (scales.block_scales_gmem, by_block, scales.block_scales_smem),
        )

        def fill(step: Scalar, stage: Scalar) -> None:
            load_weights(step, stage)
            for line in range(self.k_lines):
                group = jnp.minimum(step * self.k_lines + line, groups - 1)
                for source, words, target in copies:
                    offset = group * source.shape[-1]
                    cp_async.copy_words(source, words, offset, target, stage, line)
            if not self.is_gathered:
                cp_async.arrive_when_copied(work.pipe.ring.full, stage)

        return fill

    def multiply(self, refs: GemmRefs[_Scales, Any], work: Work, stage: Scalar) -> AccOf:
        """The accumulators are [64 rows, 64 features], and come all at once."""
        ring, tile, steps = work.pipe.ring, work.tile, self.k_steps(work.tile)
        working = jnp.where(self.span(work)[1] > 0, steps, 0)
        rank = jnp.where((tile.rows > CONSUMER_ROWS) & (steps > 0), work.consumer, -1)

        # Of the last step's lines, those that lie inside the matrix.
        last_lines = (self.weights.quantized.scales.shape[2] - 1) % self.k_lines + 1
        ones_smem = refs.format.ones_smem
        if ones_smem is not None:
            wgmma.set_all_bits(ones_smem)

        def idle(_: Scalar, stage: Scalar) -> Scalar:
            ring.await_full(stage)
            ring.release(stage)
            return ring.next(stage)

        def issue(acc: Any, step: Scalar, stage: Scalar, release: Release) -> Any:
            self.await_gather()
            for line in range(self.k_lines):
                term = Term(
                    *self._operands(work, stage, line),
                    scales=functools.partial(self._scales, refs.format, work, stage, line),
                    zero=jnp.minimum(tile.rows, 0),
                    step=step + line,
                    exists=line < last_lines or step < steps - 1,
                    rank=rank,
                    ones_smem=ones_smem,
                    release=release if line == 0 else lambda: None,
                )
                acc = acc.add(term)
            return acc

        lax.fori_loop(working, steps, idle, stage)  # A consumer with no rows only frees the stages.
        kind = Int8Acc if self.is_integer else Fp8Acc
        empty = kind.empty(self.blocks, self.block_width, self.blank)
        acc = ring.consume(working, stage, issue, empty)
        pingpong.end_turns(rank)
        offsets = range(0, self.block_width, SLAB)
        return lambda _: [block[:, i : i + SLAB] for block in acc.result() for i in offsets]

    def _operands(self, work: Work, stage: Scalar, line: int) -> tuple[Operand, list[Operand]]:
        first = line * self.config.height + work.consumer * CONSUMER_ROWS
        rows = Operand(work.pipe.lines.operands_smem, stage, first)
        features = range(0, self.config.features, self.block_width)
        return rows, [rows._replace(first=self.weights_line(line, first)) for first in features]

    def _scales(
        self, refs: _Scales, work: Work, stage: Scalar, line: int, block: int
    ) -> Float[Array, " 64"]:
        by_row = self.own_values(work, refs.row_scales_smem.at[stage, line])
        return by_row * as_unit(refs.block_scales_smem[stage, line, block])
