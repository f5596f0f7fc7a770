"""The swizzled 128-byte lines of shared memory from which the tensor cores read."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from moe_jax.backends.mosaic.primitives.launch import Allocation
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, shared_address
from moe_jax.compat import interpreting

LINE = 128  # The bytes of a swizzled row.
SLAB = 64  # The features of one MMA instruction, and the 16-bit elements of a line.

SWIZZLE = plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]


class LineViews(NamedTuple):
    """Three views of the same bytes, each [stages, lines, a line's elements].

    Registers need a tiled view. Copies through that one would have to start on a multiple of
    8 rows, and would need arrays that are whole lines wide.
    """

    operands_smem: Ref  # For loads, and the tensor cores.
    stores_smem: Ref  # Results, for TMA.
    results_smem: Ref  # Results, for registers.


class Lines(NamedTuple):
    """The `height` lines of a stage, which hold now operands and now results."""

    height: int
    operands: DTypeLike
    results: DTypeLike

    def allocate(self, stages: int) -> Any:
        """What becomes `LineViews` in a kernel."""

        def view(dtype: DTypeLike, tiled: bool) -> Any:
            tiling = [plgpu.TilingTransform((8, line_width(dtype)))] * tiled  # type: ignore[abstract]
            shape = (stages, self.height, line_width(dtype))
            return plgpu.SMEM(shape, dtype, transforms=(*tiling, SWIZZLE))

        if interpreting():  # The interpreter cannot alias buffers.
            apart = [view(dtype, True) for dtype in dict.fromkeys([self.operands, self.results])]
            return Allocation(apart, lambda refs: LineViews(refs[0], refs[-1], refs[-1]))
        views = (self.operands, False), (self.results, False), (self.results, True)
        return Allocation(plgpu.RefUnion(*(view(*settings) for settings in views)), LineViews._make)


def line_width(dtype: DTypeLike) -> int:
    return LINE // jnp.dtype(dtype).itemsize


def line_address(lines_smem: Ref, stage: Scalar, line: Scalar | int) -> Scalar:
    return shared_address(lines_smem, (SWIZZLE,)) + (stage * lines_smem.shape[1] + line) * LINE
