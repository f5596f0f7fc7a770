"""Mainloops whose weights go from shared memory to the tensor cores as they are."""

import dataclasses
import itertools

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic.primitives import tma
from moe_jax.backends.mosaic.primitives.ptx import Scalar
from moe_jax.backends.mosaic.primitives.smem import SLAB, line_width
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs, Mainloop
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc
from moe_jax.backends.mosaic.sm90.primitives.wgmma import Operand
from moe_jax.backends.mosaic.sm90.ring import Fill, Release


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
        tile, pipe, once = work.tile, work.pipe, self.reads_weights_once
        features, depth = pl.ds(tile.column * self.width, self.width), line_width(self.row_dtype)

        def fill(step: Scalar, stage: Scalar) -> None:
            for part, line in itertools.product(range(self.parts), range(self.k_lines)):
                inputs = pl.ds((step * self.k_lines + line) * depth, depth)
                lines = pl.ds(self.weights_line(line, part * self.width), self.width)
                index = tile.expert, part, features, inputs
                target = pipe.lines.operands_smem.at[stage, lines]
                tma.load(refs.weights_gmem, index, target, pipe.ring.full, stage, once=once)

        return fill

    def weights_operand(self, work: Work, stage: Scalar, line: int, slab: int) -> Operand:
        feature = self.part(slab) * self.width + self.offset(work, slab)
        return Operand(work.pipe.lines.operands_smem, stage, self.weights_line(line, feature))

    def multiply(self, refs: GemmRefs, work: Work, stage: Scalar) -> AccOf:
        extents = self.extents(work)

        def issue(accs: list[Acc], step: Scalar, stage: Scalar, release: Release) -> list[Acc]:
            self.await_gather()
            for line, slab in itertools.product(range(self.k_lines), range(self.slabs)):
                a = self.weights_operand(work, stage, line, slab)
                b = self.rows_operand(work, stage, line)
                accs[slab] = wgmma.start(accs[slab], a, b, step + line, extents[slab])
                if line == slab == 0:
                    wgmma.wait(1)  # The step before has finished; this one goes on.
                    release()
            return accs

        return self.accumulate(work, stage, issue)


@dataclasses.dataclass(frozen=True)
class TransposedMainloop(DenseMainloop):
    """N-major weights [E, K, N], as dgrad finds them. wgmma transposes 16-bit slabs itself."""

    @property
    def k_lines(self) -> int:
        return 1

    @property
    def weight_arrivals(self) -> int:
        return self.width // SLAB

    def weight_loader(self, refs: GemmRefs, work: Work) -> Fill:
        tile, pipe = work.tile, work.pipe

        def fill(step: Scalar, stage: Scalar) -> None:
            for offset in range(0, self.width, SLAB):
                features = pl.ds(tile.column * self.width + offset, SLAB)
                window = refs.weights_gmem.at[tile.expert, pl.ds(step * SLAB, SLAB), features]
                lines = pl.ds(self.weights_line(0, offset), SLAB)
                target = pipe.lines.operands_smem.at[stage, lines]
                plgpu.copy_gmem_to_smem(window, target, pipe.ring.full.at[stage])

        return fill

    def weights_operand(self, work: Work, stage: Scalar, line: int, slab: int) -> Operand:
        return super().weights_operand(work, stage, line, slab)._replace(transposed=True)
