"""Buffers in shared memory, and the swizzled lines from which the tensor cores read."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from moe_jax.backends.mosaic.lanes import Ref, Scalar, shared_address
from moe_jax.compat import interpreting

LINE = 128  # The bytes of a swizzled row.
SLAB = 64  # The features of one wgmma, and the 16-bit elements of a line.

SWIZZLE = plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def repeated(self, *counts: int) -> "Buffer":
        return self._replace(shape=(*counts, *self.shape))


class Lines(NamedTuple):
    """The `height` lines of a stage, which hold now operands and now results."""

    height: int
    operands: DTypeLike
    results: DTypeLike

    def allocation(self, stages: int) -> Any:
        """The same bytes as operands for TMA, as results for TMA, and as results for registers.

        Registers need a tiled view. Copies through that one would have to start on a multiple of
        8 rows, and would need arrays that are whole lines wide.
        """

        def view(dtype: DTypeLike, tiled: bool) -> Any:
            tiling = [plgpu.TilingTransform((8, line_width(dtype)))] * tiled  # type: ignore[abstract]
            shape = (stages, self.height, line_width(dtype))
            return plgpu.SMEM(shape, dtype, transforms=(*tiling, SWIZZLE))

        if interpreting():  # The interpreter cannot alias buffers.
            return [view(dtype, True) for dtype in dict.fromkeys([self.operands, self.results])]
        views = (self.operands, False), (self.results, False), (self.results, True)
        return plgpu.RefUnion(*(view(*settings) for settings in views))


def three_views(refs: Any) -> tuple[Ref, Ref, Ref]:
    """The refs of a `Lines.allocation`."""
    return (refs[0], refs[-1], refs[-1]) if interpreting() else tuple(refs)


def line_width(dtype: DTypeLike) -> int:
    return LINE // jnp.dtype(dtype).itemsize


def line_address(lines_smem: Ref, slot: Scalar, line: Scalar | int) -> Scalar:
    return shared_address(lines_smem, (SWIZZLE,)) + (slot * lines_smem.shape[1] + line) * LINE
