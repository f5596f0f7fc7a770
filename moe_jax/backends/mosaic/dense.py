"""Products whose weights go from shared memory to the tensor cores as they are."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.backends.mosaic.lanes import Ref, Scalar
from moe_jax.backends.mosaic.pipeline import Job, Refs, slab_index
from moe_jax.backends.mosaic.product import Fill, Loads, Product, SumsOf
from moe_jax.backends.mosaic.smem import SLAB, by_rows, line_width, lines


@dataclasses.dataclass(frozen=True)
class DenseProduct(Product):
    """Matrices [E, parts, N, K] of the rows' own type."""

    @property
    def data(self) -> Array:
        return self.matrices

    @property
    def sum_dtype(self) -> Any:
        return jnp.int32 if self.data.dtype == jnp.int8 else jnp.float32

    def loads(self) -> Loads:
        stage = {"a_smem": lines(self.tiles.features, self.data.dtype)}
        return Loads({"matrices": self.data}, stage, self.parts, {})

    def steps(self, job: Job) -> Scalar | int:
        steps = super().steps(job)
        return jnp.where(job.expert < self.shape[0], steps, 0) if self.schedule.zeroes else steps

    def start_job(self, refs: Refs, job: Job) -> Fill:
        features, depth = pl.ds(job.column * self.width, self.width), line_width(self.data.dtype)

        def fill(step: Scalar, slot: Scalar) -> None:
            for part in range(self.parts):
                window = refs.matrices_gmem.at[
                    job.expert, part, features, pl.ds(step * depth, depth)
                ]
                place = by_rows(refs.a_smem).at[slot, pl.ds(part * self.width, self.width)]
                plgpu.copy_gmem_to_smem(window, place, refs.ring.full.at[slot])

        return fill

    def weights_operand(self, refs: Refs, slot: Scalar, slab: int) -> Ref:
        return refs.a_smem.at[slot, pl.ds(slab_index(refs, self.tiles, slab) * SLAB, SLAB)]

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> tuple[SumsOf, Scalar]:
        def issue(sums: Sequence[Ref], slot: Scalar, release: Callable[[], None]) -> None:
            self.await_gather()
            for slab, total in enumerate(sums):
                rows = self.rows_operand(refs, slot, total.shape[1])
                plgpu.wgmma(total, self.weights_operand(refs, slot, slab), rows)
            plgpu.wgmma_wait(len(sums))  # The step before has finished; this one goes on.
            release()

        return self.accumulate(refs, job, slot, issue, self.sum_dtype)


@dataclasses.dataclass(frozen=True)
class InputMajorProduct(DenseProduct):
    """Matrices [E, K, N], as the backward pass finds them. wgmma transposes 16-bit slabs."""

    @property
    def shape(self) -> tuple[int, ...]:
        count, inputs, outputs = self.matrices.shape
        return count, 1, outputs, inputs

    def loads(self) -> Loads:
        return super().loads()._replace(arrivals=self.width // SLAB)

    def start_job(self, refs: Refs, job: Job) -> Fill:
        def fill(step: Scalar, slot: Scalar) -> None:
            for offset in range(0, self.width, SLAB):
                features = pl.ds(job.column * self.width + offset, SLAB)
                window = refs.matrices_gmem.at[job.expert, pl.ds(step * SLAB, SLAB), features]
                place = by_rows(refs.a_smem).at[slot, pl.ds(offset, SLAB)]
                plgpu.copy_gmem_to_smem(window, place, refs.ring.full.at[slot])

        return fill

    def weights_operand(self, refs: Refs, slot: Scalar, slab: int) -> Ref:
        return super().weights_operand(refs, slot, slab).transpose((1, 0))
