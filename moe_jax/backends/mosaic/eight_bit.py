"""Products on the 8-bit tensor cores, with fp8 or int8 on both sides.

Scales that hold for a whole row are applied once, to the finished sums. Scales that change every
128 columns are applied at each step: a consumer adds one slab's product, scaled, to a float32
total while its other slab's wgmma runs. Totals and products together fill its registers at 96 rows.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.backends.mosaic import gather
from moe_jax.backends.mosaic.dense import DenseProduct
from moe_jax.backends.mosaic.lanes import Scalar, div, rem
from moe_jax.backends.mosaic.pipeline import Job, Refs, slab_index
from moe_jax.backends.mosaic.product import (
    BY_ROW,
    Fill,
    Loads,
    SumsOf,
    in_whole_slabs,
    mailed_values,
    post,
    row_values,
    spread,
    zeros,
)
from moe_jax.backends.mosaic.smem import SLAB, Buffer
from moe_jax.backends.mosaic.step_product import finish_product, start_product
from moe_jax.quant.schemes import BLOCK_SIDE


@dataclasses.dataclass(frozen=True)
class RowScaledProduct(DenseProduct):
    """One scale for each row and one for each feature, or for each matrix."""

    @property
    def data(self) -> Array:
        return self.matrices.data

    def loads(self) -> Loads:
        loads, scales = super().loads(), self.matrices.scales[:, :, 0]
        by_feature = in_whole_slabs(jnp.broadcast_to(scales, self.shape[:3]))
        scratch = {"scales_smem": mailed_values(self.tiles)}
        return loads._replace(inputs=loads.inputs | {"matrix_scales": by_feature}, scratch=scratch)

    def annotate(self, refs: Refs, job: Job, box: Scalar) -> None:
        super().annotate(refs, job, box)
        row_of = gather.source_row(refs.row_slots_gmem, refs.source_gmem)
        post(refs.scales_smem, job, box, lambda row: refs.scales_gmem[0, row_of(row)])

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> tuple[SumsOf, Scalar]:
        by_feature = self.load_by_feature(refs, job, refs.matrix_scales_gmem)
        sums_of, slot = super().multiply(refs, job, box, slot)

        def scaled(turn: int) -> list[Array]:
            by_row = row_values(refs.scales_smem, self.tiles, box, turn)
            return [
                total.astype(jnp.float32) * by_row * spread(scales, total.shape, 0)
                for total, scales in zip(sums_of(turn), by_feature, strict=True)
            ]

        return scaled, slot


@dataclasses.dataclass(frozen=True)
class BlockScaledProduct(DenseProduct):
    """One scale for each 128 columns of a row, and for each 128×128 block of a matrix."""

    @property
    def data(self) -> Array:
        return self.matrices.data

    def loads(self) -> Loads:
        inputs, stage, arrivals, scratch = super().loads()
        stage["scales_smem"] = Buffer((self.tiles.height,), jnp.float32)
        stage["slab_scales_smem"] = Buffer((self.tiles.features // SLAB,), jnp.float32)
        arrivals += self.rows.row_slots is None  # Else the scales land with the gathered rows.
        return Loads(inputs | {"matrix_scales": self.matrices.scales}, stage, arrivals, scratch)

    def start_job(self, refs: Refs, job: Job) -> Fill:
        load_weights = super().start_job(refs, job)
        _, parts, steps, blocks = refs.matrix_scales_gmem.shape
        row_of = gather.source_row(refs.row_slots_gmem, refs.source_gmem)

        def of_row(row: Scalar) -> Scalar:
            return row_of(job.first_row + jnp.minimum(row, job.rows - 1))

        def of_slab(slab: Scalar) -> Scalar:
            part, offset = div(slab * SLAB, self.width), rem(slab * SLAB, self.width)
            block = jnp.minimum(div(job.column * self.width + offset, BLOCK_SIDE), blocks - 1)
            return (job.expert * parts + part) * steps * blocks + block

        rows = gather.find_words(of_row, self.tiles.height)
        slabs = gather.find_words(of_slab, self.tiles.features // SLAB)

        def fill(step: Scalar, slot: Scalar) -> None:
            load_weights(step, slot)
            stride = refs.scales_gmem.shape[1]
            gather.copy_words(refs.scales_gmem, rows, step * stride, refs.scales_smem, slot)
            gather.copy_words(
                refs.matrix_scales_gmem, slabs, step * blocks, refs.slab_scales_smem, slot
            )
            if refs.row_slots_gmem is None:
                gather.arrive_when_copied(refs.ring.full, slot)

        return fill

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> tuple[SumsOf, Scalar]:
        def one_step(_: Scalar, state: tuple[list[Array], Scalar]) -> tuple[list[Array], Scalar]:
            totals, slot = state
            refs.ring.await_full(slot)
            self.await_gather()
            totals = self._add_step(refs, slot, totals)
            refs.ring.release(slot)
            return totals, refs.ring.next(slot)

        def at_height(height: int) -> tuple[list[Array], Scalar]:
            start = [zeros(height)] * self.tiles.slabs, slot
            return lax.fori_loop(0, self.steps(job), one_step, start)

        return self.at_least_height(refs, job, at_height)

    def _add_step(self, refs: Refs, slot: Scalar, totals: list[Array]) -> list[Array]:
        height = totals[0].shape[1]
        slabs = [slab_index(refs, self.tiles, slab) for slab in range(len(totals))]
        started = [
            start_product(refs.a_smem, refs.b_smem, slot, slab, height, self.sum_dtype)
            for slab in slabs
        ]
        by_row = plgpu.load(refs.scales_smem.at[slot, :height], layout=BY_ROW, optimized=False)
        by_slab = [refs.slab_scales_smem[slot, slab] for slab in slabs]

        def add(index: int) -> Array:
            partial = finish_product(started[index], later=len(slabs) - 1 - index)
            scales = spread(by_row * by_slab[index], partial.shape, 1)
            return lax.optimization_barrier(totals[index] + partial.astype(jnp.float32) * scales)

        return [add(index) for index in range(len(slabs))]
