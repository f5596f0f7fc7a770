"""Products with weight-only formats: int8, int4 and MXFP4 weights, and 16-bit rows.

A stage holds the packed words, and the scales and zero points of the columns that it covers.
A consumer turns one slab into floats in its registers while the wgmma of the one before runs, so
the weights never exist unpacked in any memory.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic import tma, wgmma
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Ref, Scalar, div
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.product import (
    Loads,
    Product,
    SumsOf,
    load_along,
    pad_last_axis,
    spread,
)
from moe_jax.backends.mosaic.ring import Fill
from moe_jax.backends.mosaic.smem import SLAB, Buffer
from moe_jax.backends.mosaic.tiles import GRANULE, HEIGHTS
from moe_jax.backends.mosaic.unpack import recipe, unpack_slab
from moe_jax.backends.mosaic.wgmma import Sums
from moe_jax.quant.packing import TILE

_TILE_ROWS = TILE[0]
_TMA_ALIGNMENT = 16  # bytes
# MXFP4 unpacks 2^126 too small in bfloat16. Making up half of that in the scales and half in the
# sums saves a multiplication for each pair, and leaves room for weights between 2^-60 and 2^60.
_SCALE_GAIN = 2.0**64


@dataclasses.dataclass(frozen=True)
class PackedProduct(Product):
    granule: ClassVar[int] = GRANULE
    heights: ClassVar[Sequence[int]] = range(32, HEIGHTS[-1] + 1, granule)

    @property
    def lines_per_step(self) -> int:
        """Short tiles go further at each step, since nothing overlaps its first unpacking."""
        depth, group = pl.cdiv(self.shape[3], SLAB), self.matrices.block[1]
        if self.tiles.height > 64:
            return 1
        if self.tiles.height > 32 or self.matrices.bits == 8:
            return 2
        groups_span_lines = SLAB < group < self.shape[3]  # A step must not cut those.
        counts = (4,) if groups_span_lines else (5, 4, 3)
        return next((count for count in counts if depth % count == 0), 2)

    @property
    def group_size(self) -> int:
        """The columns of a stage that share a scale."""
        whole = self.lines_per_step * SLAB
        return whole if self.matrices.scales.shape[2] == 1 else min(self.matrices.block[1], whole)

    def loads(self) -> Loads:
        data = self.matrices.data
        words = (self.parts, self.lines_per_step, self.width // _TILE_ROWS, data.shape[-1])
        inputs, stage = {"matrices": data, "zeros": None}, {"words_smem": Buffer(words, data.dtype)}
        for name, grid in {
            "steps": self.matrices.scales,
            "zeros": self.matrices.zero_points,
        }.items():
            if grid is not None:
                groups = self.lines_per_step * SLAB // self.group_size
                inputs[name] = pad_last_axis(grid, _TMA_ALIGNMENT // grid.dtype.itemsize)
                stage[f"{name}_smem"] = Buffer((self.parts, groups, self.width), grid.dtype)
        return Loads(inputs, 0, stage, len(stage), {})

    def start_job(self, refs: Refs, job: Job, box: Scalar) -> Fill:
        first, count = job.column * self.width, self.lines_per_step
        down = pl.ds(div(first, _TILE_ROWS), self.width // _TILE_ROWS)
        parts, words = pl.ds(0, self.parts), pl.ds(0, refs.matrices_gmem.shape[-1])
        grids = [(refs.steps_gmem, refs.steps_smem)]
        if refs.zeros_gmem is not None:
            grids.append((refs.zeros_gmem, refs.zeros_smem))

        def fill(step: Scalar, slot: Scalar) -> None:
            barrier = refs.ring.full.at[slot]
            index = job.expert, parts, pl.ds(step * count, count), down, words
            place, once = refs.words_smem.at[slot], self.reads_weights_once
            tma.load(
                refs.matrices_gmem, index, place, refs.ring.full, slot, swizzled=False, once=once
            )
            group = div(step * count * SLAB, self.matrices.block[1])
            for grid_gmem, grid_smem in grids:
                groups = pl.ds(group, grid_smem.shape[2])
                window = grid_gmem.at[job.expert, :, groups, pl.ds(first, self.width)]
                plgpu.copy_gmem_to_smem(window, grid_smem.at[slot], barrier)

        return fill

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> SumsOf:
        extents = self.extents(refs, job)

        def issue(
            sums: list[Sums], step: Scalar, slot: Scalar, release: Callable[[], None]
        ) -> list[Sums]:
            release()
            self.await_gather()
            for line, slab in itertools.product(range(self.lines_per_step), range(self.slabs)):
                a = lax.optimization_barrier(self._weights(refs, slot, line, slab))
                if line or slab:
                    wgmma.wait()  # With two slabs in flight, ptxas runs out of registers.
                b = self.rows_operand(refs, slot, line)
                sums[slab] = wgmma.start(sums[slab], a, b, step + line, extents[slab])
            wgmma.wait()
            return sums

        sums_of = self.accumulate(refs, job, slot, issue)
        if self.matrices.scheme != "mxfp4" or self.dtype != jnp.bfloat16:
            return sums_of
        rest = recipe("mxfp4", self.dtype).gain / _SCALE_GAIN
        return lambda rows: [total * rest for total in sums_of(rows)]

    def _weights(self, refs: Refs, slot: Scalar, line: int, slab: int) -> Float[Array, "64 64"]:
        part, offset, scheme = self.part(slab), self.offset(refs, slab), self.matrices.scheme
        rule, columns = recipe(scheme, self.dtype), min(self.group_size, SLAB)
        down = pl.ds(div(jnp.int32(offset), _TILE_ROWS), SLAB // _TILE_ROWS)
        values = unpack_slab(refs.words_smem.at[slot, part, line, down], scheme, self.dtype)

        def one_group(start: int) -> Array:
            def read(grid_smem: Ref) -> Array:
                group = (line * SLAB + start) // self.group_size
                window = grid_smem.at[slot, part, group, pl.ds(offset, SLAB)]
                return load_along(window, 0)

            def across(vector: Array) -> Array:
                return spread(vector.astype(self.dtype), (SLAB, columns), 0)

            codes, steps = values[:, start : start + columns], read(refs.steps_smem)
            if scheme == "mxfp4":
                steps = lax.bitcast_convert_type(steps.astype(jnp.uint32) << 23, jnp.float32)
                if self.dtype == jnp.bfloat16:
                    steps *= _SCALE_GAIN
                else:
                    codes *= rule.gain
            elif refs.zeros_gmem is not None:
                codes -= across(
                    read(refs.zeros_smem).astype(jnp.int32).astype(jnp.float32) + rule.bias
                )
            elif middle := rule.bias + 2 ** (self.matrices.bits - 1):
                codes -= middle
            return codes * across(steps)

        return jnp.concatenate([one_group(start) for start in range(0, SLAB, columns)], axis=1)
