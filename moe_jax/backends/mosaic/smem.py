"""Tiles in shared memory, in the layout that the tensor cores read."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic.lanes import Ref
from moe_jax.compat import interpreting, without_tiling

# Elements in a 128-byte swizzled line. It is also the height of one wgmma, so weights are cut
# into square slabs of this size, and it is how far one step goes along the summed axis.
SLAB = 64


def tile_buffer(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    transforms = (plgpu.TilingTransform((8, SLAB)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def by_rows(buffer: Ref) -> Ref:
    """A buffer that is one slab wide, as TMA should see it.

    Such a buffer is row-major whether tiled or not. Copies through the tiled view must start
    on a multiple of 8 rows and need widths that are multiples of 64; through this one, not.
    """
    return buffer if interpreting() else without_tiling(buffer).reshape(buffer.shape)
