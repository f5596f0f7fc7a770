"""The backward pass on quantised weights of any scheme, read as the forward pass stores them.

    acc[f, r] = Σ (code[n, f] − zero point[n, f's group]) · scale[n, f's group] · rows[r, n]

The features f are the matrix's inputs, and K runs over its outputs n, one part after the other. So
the scales change along K, and the sum is in 16 bits even where the forward one is in 8.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import tma
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import LINE, SLAB, SWIZZLE
from moe_jax.backends.mosaic.sm90.mainloop import GemmRefs
from moe_jax.backends.mosaic.sm90.mainloops.mixed_input import TMA_ALIGNMENT, MixedInputMainloop
from moe_jax.backends.mosaic.sm90.pipeline import PerStage, Work
from moe_jax.backends.mosaic.sm90.primitives import unpack_transposed
from moe_jax.backends.mosaic.sm90.primitives.fragments import load_by_warp
from moe_jax.backends.mosaic.sm90.ring import Fill
from moe_jax.quant.array import NVFP4Array
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.codes import from_e8m0
from moe_jax.quant.packing import TILE
from moe_jax.quant.schemes import SCHEMES


class _Codes(NamedTuple):
    codes_smem: Ref  # Packed [stages, features/64, 4, 32·bits], or [stages, features/128, 64, 128].
    scales_gmem: Ref  # [E, parts, groups, outputs], in the rows' dtype.
    scales_smem: Ref  # [stages, a tile's groups, 64]
    zeros_gmem: Ref  # As the scales: the floats that the zero points unpack to. Or None.
    zeros_smem: Ref


@dataclasses.dataclass(frozen=True)
class BackwardsMainloop(MixedInputMainloop):
    @property
    def k_lines(self) -> int:
        return 1

    @property
    def is_interleaved(self) -> bool:
        return not self.weights.quantized.is_packed

    @property
    def group_size(self) -> int:
        """The features of a tile that share a scale."""
        matrices = self.weights.quantized
        return self.width if matrices.scales.shape[2] == 1 else min(matrices.block[1], self.width)

    @property
    def weight_arrivals(self) -> int:
        matrices = self.weights.quantized
        copies = 1 if matrices.is_packed else self.width // LINE
        return copies + 1 + (matrices.zero_points is not None)

    def format_refs(self) -> _Codes:
        matrices, dtype = self.weights.quantized, self.row_dtype

        def by_output(grid: Float[Array, "E parts groups down"]) -> tuple[Array, PerStage]:
            """Zeros follow the last output, and make the weights there zero."""
            values = grid.astype(dtype).repeat(matrices.block[0], -1)[..., : matrices.shape[2]]
            padded = pad_to_blocks(values, (1, TMA_ALIGNMENT // dtype.itemsize))
            return padded, PerStage(Buffer((self.width // self.group_size, SLAB), dtype))

        if matrices.is_packed:
            shape = (self.width // TILE[1], SLAB // TILE[0], matrices.data.shape[-1])
            codes = Buffer(shape, matrices.data.dtype)
        else:
            codes = Buffer((self.width // LINE, SLAB, LINE), matrices.data.dtype, (SWIZZLE,))
        is_exponent = SCHEMES[matrices.scheme].codes == "mxfp4"
        scales = from_e8m0(matrices.scales) if is_exponent else matrices.scales
        scales = scales.astype(jnp.float32) * self.recipe.gains(dtype)[1]
        if isinstance(matrices, NVFP4Array):
            scales *= matrices.matrix_scale[..., None, None]
        zeros: Any = None, None
        if matrices.zero_points is not None:
            zeros = by_output(matrices.zero_points.astype(jnp.float32) + self.recipe.bias)
        return _Codes(PerStage(codes), *by_output(scales), *zeros)  # type: ignore[call-arg]

    def weight_loader(self, refs: GemmRefs[_Codes, Any], work: Work) -> Fill:
        matrices, stored, expert = self.weights.quantized, refs.format, work.tile.expert
        first, full = work.tile.column * self.width, work.pipe.ring.full
        groups = pl.ds(div(first, matrices.block[1]), self.width // self.group_size)
        grids = [(stored.scales_gmem, stored.scales_smem)]
        if stored.zeros_gmem is not None:
            grids.append((stored.zeros_gmem, stored.zeros_smem))

        def copies(step: Scalar, codes_smem: Ref) -> list[tuple[tma.Index, Ref]]:
            """The windows of one matrix that a K step takes, and where each goes."""
            if not matrices.is_packed:
                return [
                    ((pl.ds(step * SLAB, SLAB), pl.ds(first + i * LINE, LINE)), codes_smem.at[i])
                    for i in range(codes_smem.shape[0])
                ]
            across, down, words = codes_smem.shape
            tiles = pl.ds(div(first, TILE[1]), across), pl.ds(step * down, down)
            return [((*tiles, pl.ds(0, words)), codes_smem)]

        def fill(step: Scalar, stage: Scalar) -> None:
            part, step = self.k_span(step)
            options = {"swizzled": not matrices.is_packed, "once": self.reads_weights_once}
            for index, target in copies(step, stored.codes_smem.at[stage]):
                window = expert, part, *index
                tma.load(refs.weights_gmem[0], window, target, full, stage, **options)
            for grid_gmem, grid_smem in grids:
                source = grid_gmem.at[expert, part, groups, pl.ds(step * SLAB, SLAB)]
                plgpu.copy_gmem_to_smem(source, grid_smem.at[stage], full.at[stage])

        return fill

    def dequantize(
        self, refs: GemmRefs[_Codes, Any], work: Work, stage: Scalar, line: int, slab: int
    ) -> Float[Array, "64 64"]:
        matrices, stored, dtype = self.weights.quantized, refs.format, self.row_dtype
        offset, scheme = jnp.int32(self.offset(work, slab)), matrices.scheme

        def read(grid_smem: Ref) -> Array:
            if matrices.block[0] % SLAB == 0:  # The whole slab lies in one block.
                return grid_smem[stage, div(offset, self.group_size), 0]
            return load_by_warp(lambda row: grid_smem.at[stage, div(offset + row, self.group_size)])

        if matrices.is_packed:
            words_smem = stored.codes_smem.at[stage, div(offset, TILE[1])]
            codes = unpack_transposed.from_packed(words_smem, scheme, dtype)
        else:
            lines_smem = stored.codes_smem.at[stage, div(offset, LINE)]
            codes = unpack_transposed.from_bytes(lines_smem, rem(offset, LINE), scheme, dtype)

        is_integer = scheme.startswith("int")
        if stored.zeros_gmem is not None:
            codes -= read(stored.zeros_smem)
        elif is_integer and (middle := self.recipe.bias + 2 ** (matrices.bits - 1)):
            codes -= middle
        if (gain := self.recipe.gains(dtype)[0]) != 1:
            codes *= gain
        return codes * read(stored.scales_smem)
