"""Products whose weights go from shared memory to the tensor cores as they are."""

import dataclasses
import itertools
from collections.abc import Callable

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.backends.mosaic import tma, wgmma
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.product import Loads, Product, SumsOf
from moe_jax.backends.mosaic.ring import Fill
from moe_jax.backends.mosaic.smem import SLAB, line_width
from moe_jax.backends.mosaic.wgmma import Operand, Sums


@dataclasses.dataclass(frozen=True)
class DenseProduct(Product):
    """Matrices [E, parts, N, K] of the rows' own type."""

    @property
    def data(self) -> Array:
        return self.matrices

    def loads(self) -> Loads:
        count = self.lines_per_step
        lines, arrivals = count * self.tiles.features, count * self.parts
        return Loads({"matrices": self.data}, lines, {}, arrivals, {})

    def weights_line(self, line: int, feature: Scalar | int) -> Scalar | int:
        """Where a stage holds the `line`-th line of the tile's `feature`-th feature."""
        return self.row_lines + line * self.tiles.features + feature

    def start_job(self, refs: Refs, job: Job, box: Scalar) -> Fill:
        features, depth = pl.ds(job.column * self.width, self.width), line_width(self.data.dtype)
        once = self.reads_weights_once

        def fill(step: Scalar, slot: Scalar) -> None:
            for part, line in itertools.product(range(self.parts), range(self.lines_per_step)):
                inputs = pl.ds((step * self.lines_per_step + line) * depth, depth)
                lines = pl.ds(self.weights_line(line, part * self.width), self.width)
                index, place = (job.expert, part, features, inputs), refs.lines_smem.at[slot, lines]
                tma.load(refs.matrices_gmem, index, place, refs.ring.full, slot, once=once)

        return fill

    def weights_operand(self, refs: Refs, slot: Scalar, line: int, slab: int) -> Operand:
        feature = self.part(slab) * self.width + self.offset(refs, slab)
        return Operand(refs.lines_smem, slot, self.weights_line(line, feature))

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> SumsOf:
        extents = self.extents(refs, job)

        def issue(
            sums: list[Sums], step: Scalar, slot: Scalar, release: Callable[[], None]
        ) -> list[Sums]:
            self.await_gather()
            for line, slab in itertools.product(range(self.lines_per_step), range(self.slabs)):
                a = self.weights_operand(refs, slot, line, slab)
                b = self.rows_operand(refs, slot, line)
                sums[slab] = wgmma.start(sums[slab], a, b, step + line, extents[slab])
                if line == slab == 0:
                    wgmma.wait(1)  # The step before has finished; this one goes on.
                    release()
            return sums

        return self.accumulate(refs, job, slot, issue)


@dataclasses.dataclass(frozen=True)
class InputMajorProduct(DenseProduct):
    """Matrices [E, K, N], as the backward pass finds them. wgmma transposes 16-bit slabs."""

    @property
    def shape(self) -> tuple[int, ...]:
        count, inputs, outputs = self.matrices.shape
        return count, 1, outputs, inputs

    @property
    def lines_per_step(self) -> int:
        return 1

    def loads(self) -> Loads:
        return super().loads()._replace(arrivals=self.width // SLAB)

    def start_job(self, refs: Refs, job: Job, box: Scalar) -> Fill:
        def fill(step: Scalar, slot: Scalar) -> None:
            for offset in range(0, self.width, SLAB):
                features = pl.ds(job.column * self.width + offset, SLAB)
                window = refs.matrices_gmem.at[job.expert, pl.ds(step * SLAB, SLAB), features]
                place = refs.lines_smem.at[slot, pl.ds(self.weights_line(0, offset), SLAB)]
                plgpu.copy_gmem_to_smem(window, place, refs.ring.full.at[slot])

        return fill

    def weights_operand(self, refs: Refs, slot: Scalar, line: int, slab: int) -> Operand:
        return super().weights_operand(refs, slot, line, slab)._replace(transposed=True)
