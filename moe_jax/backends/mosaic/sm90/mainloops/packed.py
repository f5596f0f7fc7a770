"""The forward pass on packed int8, int4 or fp4 weights, which lie as wgmma's A operand does."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import tma
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div
from moe_jax.backends.mosaic.primitives.smem import LINE, SLAB, line_width
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs
from moe_jax.backends.mosaic.sm90.mainloops.mixed_input import TMA_ALIGNMENT, MixedInputMainloop
from moe_jax.backends.mosaic.sm90.pipeline import PerStage, Work
from moe_jax.backends.mosaic.sm90.primitives.fragments import broadcast, load_along
from moe_jax.backends.mosaic.sm90.primitives.unpack import is_fp4, unpack_e4m3_scales, unpack_slab
from moe_jax.backends.mosaic.sm90.primitives.wgmma import WIDTH_STEP
from moe_jax.backends.mosaic.sm90.ring import Fill
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.packing import TILE

_PACKED_ROWS = TILE[0]  # The features whose codes are packed together.
_WORTH_A_BRANCH = 20  # The rows that the usual tile need not multiply.
LONG_K = 4096  # With a shorter one, the deepest steps leave too few to overlap their loads.


class PackedRefs(NamedTuple):
    words_smem: Ref  # [stages, parts, depth/64, features/16, 32·bits]
    scales_gmem: Ref  # [E, parts, groups, N]
    scales_smem: Ref  # [stages, parts, a step's groups, features]
    zero_points_gmem: Ref  # As the scales, or None.
    zero_points_smem: Ref
    matrix_scales_gmem: Ref  # [E, parts], for NVFP4.
    row_scales_smem: Ref = None  # [mailboxes, rows], for w4a8.


@dataclasses.dataclass(frozen=True)
class PackedMainloop(MixedInputMainloop):
    @property
    def k_lines(self) -> int:
        """As many as divide K and leave room for the ring."""
        height, inputs = self.config.height, self.weights.shape[3]
        if self.weights.quantized.bits == 8:
            return 1 if height > 64 else 2
        counts = (2,) if height > 64 else (4, 3) if height > 32 else (5, 4, 3)
        return self.deepest((8, *counts) if height == 16 and inputs >= LONG_K else counts)

    def deepest(self, counts: Sequence[int]) -> int:
        """The first of these numbers of lines that divides K and cuts no group, or else 2."""
        width, inputs = line_width(self.row_dtype), self.weights.shape[3]
        group = self.weights.quantized.block[1]
        unit = group // width if width < group < inputs else 1
        return next((n for n in counts if pl.cdiv(inputs, width) % n == 0 == n % unit), 2)

    def compiled_heights(self) -> Sequence[int]:
        """Short 16-bit tiles save power by following their rows closely, if they have room."""
        height, step = self.config.height, WIDTH_STEP
        spare = height - self.rows.size / self.weights.experts
        if height <= SLAB and spare >= _WORTH_A_BRANCH and self.row_dtype.itemsize == 2:
            return range(max(step, height - 5 * step), height + 1, step)
        return super().compiled_heights()

    @property
    def depth(self) -> int:
        """The columns of a K step."""
        return self.k_lines * line_width(self.row_dtype)

    @property
    def group_size(self) -> int:
        """The columns of a stage that share a scale."""
        matrices = self.weights.quantized
        has_one = matrices.scales.shape[2] == 1 and not is_fp4(matrices.scheme)
        return self.depth if has_one else min(matrices.block[1], self.depth)

    @property
    def weight_arrivals(self) -> int:
        return 2 + (self.weights.quantized.zero_points is not None)

    def format_refs(self) -> PackedRefs:
        def by_group(grid: Array | None) -> tuple[Any, Any]:
            if grid is None:
                return None, None
            groups = self.depth // self.group_size
            # TMA writes from the start of a line, so a stage's may take a group that it leaves.
            groups += self.parts * groups * self.width * grid.dtype.itemsize % LINE != 0
            shape = (self.parts, groups, self.width)
            padded = pad_to_blocks(grid, (1, TMA_ALIGNMENT // grid.dtype.itemsize))
            return padded, PerStage(Buffer(shape, grid.dtype))

        matrices, across = self.weights.quantized, self.depth // TILE[1]
        shape = (self.parts, across, self.width // _PACKED_ROWS, matrices.data.shape[-1])
        words = PerStage(Buffer(shape, matrices.data.dtype))
        scales = matrices.scales.view(jnp.uint8) if is_fp4(matrices.scheme) else matrices.scales
        grids = *by_group(scales), *by_group(matrices.zero_points)
        return PackedRefs(words, *grids, getattr(matrices, "matrix_scale", None))

    def weight_loader(self, refs: GemmRefs[PackedRefs, Any], work: Work) -> Fill:
        tile, full, packed = work.tile, work.pipe.ring.full, refs.format
        first, count = tile.column * self.width, self.depth // TILE[1]
        down = pl.ds(div(first, _PACKED_ROWS), self.width // _PACKED_ROWS)
        parts, words = pl.ds(0, self.parts), pl.ds(0, refs.weights_gmem[0].shape[-1])
        grids = [(packed.scales_gmem, packed.scales_smem)]
        if packed.zero_points_gmem is not None:
            grids.append((packed.zero_points_gmem, packed.zero_points_smem))

        def fill(step: Scalar, stage: Scalar) -> None:
            index = tile.expert, parts, pl.ds(step * count, count), down, words
            target, once = packed.words_smem.at[stage], self.reads_weights_once
            tma.load(refs.weights_gmem[0], index, target, full, stage, swizzled=False, once=once)
            group = div(step * self.depth, self.weights.quantized.block[1])
            for grid_gmem, grid_smem in grids:
                groups = pl.ds(group, grid_smem.shape[2])
                window = grid_gmem.at[tile.expert, :, groups, pl.ds(first, self.width)]
                plgpu.copy_gmem_to_smem(window, grid_smem.at[stage], full.at[stage])

        return fill

    def multiply(self, refs: GemmRefs[PackedRefs, Any], work: Work, stage: Scalar) -> AccOf:
        if (scales_gmem := refs.format.matrix_scales_gmem) is None:
            return super().multiply(refs, work, stage)
        expert = jnp.clip(work.tile.expert, 0, self.weights.experts - 1)
        scales = [scales_gmem[expert, self.part(slab)] for slab in range(self.slabs)]
        scales = [jnp.where(expert == work.tile.expert, scale, 0) for scale in scales]
        acc_of = super().multiply(refs, work, stage)
        return lambda rows: [acc * scale for acc, scale in zip(acc_of(rows), scales, strict=True)]

    def dequantize(
        self, refs: GemmRefs[PackedRefs, Any], work: Work, stage: Scalar, line: int, slab: int
    ) -> Float[Array, "64 64"]:
        matrices, packed, rule = self.weights.quantized, refs.format, self.recipe
        scheme = matrices.scheme
        (on_codes, on_scales, _), columns = rule.gains(self.dtype), min(self.group_size, SLAB)
        values = unpack_slab(self.words_of(packed, work, stage, line, slab), scheme, self.dtype)
        values = values if on_codes == 1 else values * on_codes
        if scheme == "nvfp4":
            groups = pl.ds(line * SLAB // columns, SLAB // columns)
            scales_smem = packed.scales_smem.at[stage, self.part(slab), groups]
            first = self.offset(work, slab)
            return values * unpack_e4m3_scales(scales_smem, first, on_scales, self.dtype)

        def one_group(start: int) -> Array:
            def read(grid_smem: Ref) -> Array:
                return self.read_group(grid_smem, work, stage, line * SLAB + start, slab)

            def across(vector: Array) -> Array:
                return broadcast(vector.astype(self.dtype), (SLAB, columns), 0)

            codes, scales = values[:, start : start + columns], read(packed.scales_smem)
            if is_fp4(scheme):
                scales = float_with(scales) * on_scales
            elif packed.zero_points_gmem is not None:
                zero_points = read(packed.zero_points_smem).astype(jnp.int32).astype(jnp.float32)
                codes -= across(zero_points + rule.bias)
            elif middle := rule.bias + 2 ** (matrices.bits - 1):
                codes -= middle
            return codes * across(scales)

        return jnp.concatenate([one_group(start) for start in range(0, SLAB, columns)], axis=1)

    def words_of(self, refs: PackedRefs, work: Work, stage: Scalar, across: int, slab: int) -> Ref:
        """A slab's codes in the step's `across`-th 64 columns."""
        first = div(jnp.int32(self.offset(work, slab)), _PACKED_ROWS)
        return refs.words_smem.at[
            stage, self.part(slab), across, pl.ds(first, SLAB // _PACKED_ROWS)
        ]

    def read_group(
        self, grid_smem: Ref, work: Work, stage: Scalar, column: int, slab: int
    ) -> Array:
        """A slab's scales or zero points, for that column of the step."""
        features = pl.ds(self.offset(work, slab), SLAB)
        return load_along(
            grid_smem.at[stage, self.part(slab), column // self.group_size, features], 0
        )


def float_with(exponents: Array) -> Float[Array, " 64"]:
    """The powers of two that have these biased exponents."""
    return lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)
