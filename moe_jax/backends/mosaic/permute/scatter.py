"""Copying rows into sorted order beforehand, where that is faster than gathering in the GEMM.

A gather slows a GEMM by a tenth, however many tiles read the row, or by half as much where TMA
brings most rows. The copy is made once, so it pays when the GEMM has many outputs.
"""

import functools
from typing import NamedTuple

import jax
from jaxtyping import Array, Int, Shaped

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic.primitives import ptx, vectors
from moe_jax.backends.mosaic.primitives.launch import launch
from moe_jax.backends.mosaic.primitives.ptx import Ref

_FEWEST_OUTPUTS = 4096
_FEWEST_OUTPUTS_WITH_TMA = 6144
_FEWEST_ROWS = 256  # For each expert. With fewer, the GEMM waits for the weights anyway.


class _Refs(NamedTuple):
    source_gmem: Ref  # [M, K]
    slot_rows_gmem: Ref  # [n]
    out_gmem: Ref  # [n, K]


def pays(order: Order, outputs: int, *, gathers_by_tma: bool) -> bool:
    """Whether a GEMM with so many `outputs` is faster on a sorted copy."""
    fewest = _FEWEST_OUTPUTS_WITH_TMA if gathers_by_tma else _FEWEST_OUTPUTS
    return outputs >= fewest and len(order.row_slots) >= _FEWEST_ROWS * (len(order.bounds) - 1)


def fits(source: Shaped[Array, "M K"]) -> bool:
    return source.nbytes <= vectors.MOST_BYTES


# With one lowering, XLA can see that two steps want the same copy.
@functools.partial(jax.jit, static_argnums=2)
def scatter_rows(
    source: Shaped[Array, "M K"], slot_rows: Int[Array, "T k"], count: int
) -> Shaped[Array, "count K"]:
    """Each thread reads a piece of the source once, and stores it in the rows of all its slots."""
    copies = slot_rows.size // len(source)
    grid = vectors.Grid(jax.ShapeDtypeStruct(source.shape, source.dtype), warpgroups=2)

    def kernel(refs: _Refs) -> None:
        row, column = grid.place()

        @ptx.when(row < len(source))
        def _copy() -> None:
            targets = [refs.slot_rows_gmem[row * copies + copy] for copy in range(copies)]
            words = vectors.load(refs.source_gmem, row, column, True)
            for target in targets:
                vectors.store(refs.out_gmem, target, column, target < count, words)

    out = jax.ShapeDtypeStruct((count, source.shape[1]), source.dtype)
    refs = _Refs(source, slot_rows.ravel(), out)
    return launch("scatter_rows", kernel, grid.ctas, grid.warpgroups, refs).out_gmem
