"""The swizzled 128-byte lines of shared memory from which the tensor cores read."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from moe_jax.backends.mosaic.primitives.launch import Allocation
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, shared_address
from moe_jax.compat import interpreting

LINE = 128  # The bytes of a swizzled row.
QUARTER = 32  # The bytes that one wgmma takes from each row, and the least that TMA swizzles.
SLAB = 64  # The features of one MMA instruction, and the 16-bit elements of a line.

SWIZZLE = plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]


class LineViews(NamedTuple):
    """Views of the same bytes, each [stages, lines, a line's elements].

    Registers need a tiled view. Copies through that one would have to start on a multiple of
    8 rows, and would need arrays that are whole lines wide.
    """

    operands_smem: Ref  # For loads, and the tensor cores.
    stores_smem: Ref  # Results, for TMA.
    results_smem: Ref  # Results, for registers.
    kept_stores_smem: Ref = None  # Those two again, for results of a second dtype.
    kept_results_smem: Ref = None
    quarters_smem: Ref = None  # [stages, 4·lines, 16]: operands whose K is one wgmma's.

    def for_kept(self) -> "LineViews":
        return self._replace(stores_smem=self.kept_stores_smem, results_smem=self.kept_results_smem)


class Lines(NamedTuple):
    """The `height` lines of a stage, which hold now operands and now results."""

    height: int
    operands: DTypeLike
    results: DTypeLike
    kept: DTypeLike | None = None
    quarters: DTypeLike | None = None

    def allocate(self, stages: int) -> Any:
        """What becomes `LineViews` in a kernel."""

        def view(dtype: DTypeLike, tiled: bool) -> Any:
            tiling = [plgpu.TilingTransform((8, line_width(dtype)))] * tiled  # type: ignore[abstract]
            shape = (stages, self.height, line_width(dtype))
            return plgpu.SMEM(shape, dtype, transforms=(*tiling, SWIZZLE))

        def in_quarters(dtype: DTypeLike) -> Any:
            return plgpu.SMEM((stages, self.height * LINE // QUARTER, QUARTER // 2), dtype)

        dtypes = self.operands, self.results, self.results, self.kept, self.kept
        views = [
            None if dtype is None else view(dtype, tiled or interpreting())
            for dtype, tiled in zip(dtypes, (False, False, True, False, True), strict=True)
        ]
        views.append(None if self.quarters is None else in_quarters(self.quarters))
        # The interpreter cannot alias buffers, so there only equal views are the same memory.
        keys = [it and (repr(it) if interpreting() else place) for place, it in enumerate(views)]
        types = {key: it for key, it in zip(keys, views, strict=True) if it is not None}

        def wrap(refs: Any) -> LineViews:
            return LineViews(*map(dict(zip(types, refs, strict=True)).get, keys))

        members = list(types.values())
        return Allocation(members if interpreting() else plgpu.RefUnion(*members), wrap)


def line_width(dtype: DTypeLike) -> int:
    return LINE // jnp.dtype(dtype).itemsize


def line_bytes(lines_smem: Ref) -> int:
    return lines_smem.shape[-1] * lines_smem.dtype.itemsize


def line_address(lines_smem: Ref, stage: Scalar, line: Scalar | int) -> Scalar:
    """Of a whole line or a quarter. Only our own PTX reads those, so Pallas knows of no swizzle."""
    size = line_bytes(lines_smem)
    start = shared_address(lines_smem, (SWIZZLE,) * (size == LINE))
    return start + (stage * lines_smem.shape[1] + line) * size
