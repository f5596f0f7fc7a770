"""Mainloops whose weights go from shared memory to the tensor cores as they are."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax
from jax.experimental import pallas as pl

from moe_jax.backends.mosaic.primitives import tma
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import SLAB, line_width
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs, Mainloop
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc
from moe_jax.backends.mosaic.sm90.primitives.wgmma import Operand
from moe_jax.backends.mosaic.sm90.ring import Fill, Issue, Release

Copy = tuple[tuple[Any, ...], pl.Slice]  # A window of an expert's weights, and its stage lines.


@dataclasses.dataclass(frozen=True)
class DenseMainloop(Mainloop):
    """K-major weights [E, parts, N, K] of the rows' own type."""

    @property
    def weight_lines(self) -> int:
        return self.k_lines * self.config.features

    @property
    def weight_arrivals(self) -> int:
        return self.k_lines * self.parts

    def weights_line(self, line: int, feature: Scalar | int) -> Scalar | int:
        """Where a stage holds the step's `line`-th line of the tile's `feature`-th feature."""
        return self.row_lines + line * self.config.features + feature

    def weight_loader(self, refs: GemmRefs, work: Work) -> Fill:
        arrays, first = refs.weights_gmem, work.tile.column * self.width

        def fill_from(arrays: Sequence[Ref], step: Scalar, stage: Scalar) -> None:
            for part in range(self.parts):
                source, within = (arrays[part], 0) if len(arrays) > 1 else (arrays[0], part)
                for index, lines in self.copies(part, within, first, step):
                    target = work.pipe.lines.operands_smem.at[stage, lines]
                    window, full = (work.tile.expert, *index), work.pipe.ring.full
                    tma.load(source, window, target, full, stage, once=self.reads_weights_once)

        def fill(step: Scalar, stage: Scalar) -> None:
            span, step = self.k_span(step)
            if isinstance(span, int):
                fill_from(arrays, step, stage)
            else:
                lax.switch(span, [functools.partial(fill_from, [it], step, stage) for it in arrays])

        return fill

    def copies(self, part: int, within: int, feature: Scalar, step: Scalar) -> Iterator[Copy]:
        """Those of a K step for one part, which is the `within`-th of its array."""
        depth = line_width(self.row_dtype)
        for line in range(self.k_lines):
            inputs = pl.ds((step * self.k_lines + line) * depth, depth)
            lines = pl.ds(self.weights_line(line, part * self.width), self.width)
            yield (within, pl.ds(feature, self.width), inputs), lines

    def weights_operand(self, work: Work, stage: Scalar, line: int, slab: int) -> Operand:
        feature = self.part(slab) * self.width + self.offset(work, slab)
        return Operand(work.pipe.lines.operands_smem, stage, self.weights_line(line, feature))

    def multiply(self, refs: GemmRefs, work: Work, stage: Scalar) -> AccOf:
        return self.accumulate(work, stage, self.issuer(work))

    def issuer(self, work: Work) -> Issue[list[Acc]]:
        extents = self.extents(work)

        def issue(accs: list[Acc], step: Scalar, stage: Scalar, release: Release) -> list[Acc]:
            self.await_gather()
            for line, slab in itertools.product(range(self.k_lines), range(self.slabs)):
                a = self.weights_operand(work, stage, line, slab)
                b = self.rows_operand(work, stage, line)
                accs[slab] = wgmma.start(accs[slab], a, b, step + line, extents[slab])
                if line == slab == 0:
                    wgmma.wait(wgmma.groups_of(extents[0]))  # For the step before, and no more.
                    release()
            return accs

        return issue


@dataclasses.dataclass(frozen=True)
class TransposedMainloop(DenseMainloop):
    """N-major weights [E, K, parts, N]. wgmma transposes 16-bit slabs itself.

    A line is one input's 64 features, so a slab takes 64 lines for each line of the rows.
    """

    @property
    def weight_arrivals(self) -> int:
        return self.config.features // SLAB

    def weights_line(self, line: int, feature: Scalar | int) -> Scalar | int:
        return self.row_lines + feature * self.k_lines + line * SLAB

    def copies(self, part: int, within: int, feature: Scalar, step: Scalar) -> Iterator[Copy]:
        depth = self.k_lines * SLAB
        for offset in range(0, self.width, SLAB):
            lines = pl.ds(self.weights_line(0, part * self.width + offset), depth)
            yield (pl.ds(step * depth, depth), within, pl.ds(feature + offset, SLAB)), lines

    def weights_operand(self, work: Work, stage: Scalar, line: int, slab: int) -> Operand:
        return super().weights_operand(work, stage, line, slab)._replace(transposed=True)


@dataclasses.dataclass(frozen=True)
class AdapterMainloop(DenseMainloop):
    """LoRA's factors [A, E, r, K]. A tile has whole adapters' ranks, or some of one's."""

    def weight_loader(self, refs: GemmRefs, work: Work) -> Fill:
        (factor_gmem,), first = refs.weights_gmem, work.tile.column * self.width
        count, _, rank, _ = factor_gmem.shape
        adapters = 1 if count == 1 else max(1, self.width // rank)
        ranks = pl.ds(rem(first, rank), self.width // adapters)
        outputs = pl.ds(div(first, rank), adapters), work.tile.expert, ranks

        def fill(step: Scalar, stage: Scalar) -> None:
            for (*_, inputs), lines in self.copies(0, 0, first, step):
                target = work.pipe.lines.operands_smem.at[stage, lines]
                tma.load(factor_gmem, (*outputs, inputs), target, work.pipe.ring.full, stage)

        return fill
