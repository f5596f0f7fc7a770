"""Buffers in shared memory, and the layout in which the tensor cores read them."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from moe_jax.backends.mosaic.lanes import Ref, Scalar, shared_address
from moe_jax.compat import interpreting, swizzled_scratch, without_tiling

LINE = 128  # The bytes of a swizzled row.
SLAB = 64  # The features of one wgmma, and the 16-bit elements of a line.


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike
    swizzled: bool = False  # As wgmma, ldmatrix and stmatrix need it to avoid bank conflicts.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def repeated(self, *counts: int) -> "Buffer":
        return self._replace(shape=(*counts, *self.shape))

    def allocation(self) -> Any:
        if self.swizzled:
            return swizzled_scratch(self.shape, self.dtype, *_transforms(self.dtype))
        return plgpu.SMEM(self.shape, self.dtype)


def line_width(dtype: DTypeLike) -> int:
    return LINE // jnp.dtype(dtype).itemsize


def lines(count: int, dtype: DTypeLike) -> Buffer:
    return Buffer((count, line_width(dtype)), dtype, swizzled=True)


def address(buffer: Ref) -> Scalar:
    """The byte at which a whole swizzled buffer starts."""
    return shared_address(buffer, _transforms(buffer.dtype))


def by_rows(buffer: Ref) -> Ref:
    """A swizzled buffer that is one line wide, as TMA should see it.

    Such a buffer is row-major whether tiled or not. Copies through the tiled view must start
    on a multiple of 8 rows and need arrays that are whole lines wide; through this one, not.
    """
    return buffer if interpreting() else without_tiling(buffer)


def _transforms(dtype: DTypeLike) -> tuple[Any, Any]:
    tiling = plgpu.TilingTransform((8, line_width(dtype)))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]
