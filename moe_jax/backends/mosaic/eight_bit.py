"""Products on the 8-bit tensor cores, with fp8 or int8 on both sides.

Scales that hold for a whole row are applied once, to the finished sums. Scales that change every
128 columns are applied at each step: a consumer waits for one slab's product and adds it, scaled,
to a float32 total, while the other consumer has the tensor cores.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.backends.mosaic import gather, lanes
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
from moe_jax.backends.mosaic.tiles import OVERRIDES
from moe_jax.compat import interpreting
from moe_jax.quant.schemes import BLOCK_SIDE

# The rows whose scales are read while the wgmma runs. There are no registers for the rest.
_EARLY_SCALES = 96
_TURN_BARRIER = 8  # The first of two named barriers. Pallas uses one for each warpgroup, from 1.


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
            gather.copy_words(refs.matrix_scales_gmem, slabs, step * blocks, refs.slab_scales_smem, slot)
            if refs.row_slots_gmem is None:
                gather.arrive_when_copied(refs.ring.full, slot)

        return fill

    def prepare(self, refs: Refs) -> None:
        pl.when(refs.consumer == 1)(lambda: _pass_turn(refs))

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> tuple[SumsOf, Scalar]:
        def one_step(_: Scalar, state: tuple[list[Array], Scalar]) -> tuple[list[Array], Scalar]:
            totals, slot = state
            refs.ring.await_full(slot)
            self.await_gather()
            totals = [self._add_step(refs, slot, slab, total) for slab, total in enumerate(totals)]
            refs.ring.release(slot)
            return totals, refs.ring.next(slot)

        def at_height(height: int) -> tuple[list[Array], Scalar]:
            start = [zeros(height)] * self.tiles.slabs, slot
            return lax.fori_loop(0, self.steps(job), one_step, start)

        return self.at_least_height(job, at_height)

    def _add_step(self, refs: Refs, slot: Scalar, slab: int, total: Array) -> Array:
        height, index = total.shape[1], slab_index(refs, self.tiles, slab)
        early = min(height, OVERRIDES.get("early", _EARLY_SCALES))

        def scales(start: int, stop: int) -> list[Array]:
            if start == stop:
                return []
            by_row = plgpu.load(refs.scales_smem.at[slot, start:stop], layout=BY_ROW, optimized=False)
            return [spread(by_row * slab_scale, (SLAB, stop - start), 1)]

        _await_turn(refs)
        started = start_product(refs.a_smem, refs.b_smem, slot, index, height, self.sum_dtype)
        _pass_turn(refs)
        slab_scale = refs.slab_scales_smem[slot, index]
        factors = scales(0, early)
        partial = finish_product(started)
        total += partial.astype(jnp.float32) * jnp.concatenate(factors + scales(early, height), axis=1)
        lanes.end_basic_block(slot)  # Or ptxas would keep two partial products alive, and spill.
        return total


def _await_turn(refs: Refs) -> None:
    """Left alone, the consumers multiply at the same time and then both leave the cores idle."""
    if not interpreting() and OVERRIDES.get("turns", True):
        lanes.ptx(f"bar.sync $0, {2 * lanes.WARPGROUP};", _TURN_BARRIER + refs.consumer)


def _pass_turn(refs: Refs) -> None:
    if not interpreting() and OVERRIDES.get("turns", True):
        lanes.ptx(f"bar.arrive $0, {2 * lanes.WARPGROUP};", _TURN_BARRIER + 1 - refs.consumer)
