"""Copying rows into sorted order beforehand, where that is faster than gathering in the kernel.

A gather slows a kernel by a tenth, however many tiles read the row, or by half as much where TMA
brings most rows. The copy is made once, so it pays when the product has many outputs.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic import lanes, vectors
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.backends.mosaic.product import Rows
from moe_jax.compat import interpreting

_FEWEST_OUTPUTS = 4096
_FEWEST_OUTPUTS_WITH_TMA = 6144
_FEWEST_ROWS = 256  # For each expert. With fewer, the kernel waits for the weights anyway.


def presorted_if_faster(rows: Rows, order: Order, outputs: int, *, has_tma: bool) -> Rows:
    """`rows`, which are to be gathered, as a product with so many `outputs` should have them."""
    slots, fewest = order.row_slots, _FEWEST_OUTPUTS_WITH_TMA if has_tma else _FEWEST_OUTPUTS
    has_few_rows = len(slots) < _FEWEST_ROWS * (len(order.bounds) - 1)
    if outputs < fewest or has_few_rows or rows.exact is not None:
        return rows

    def in_order(array: Array, axis: int) -> Array:
        return jnp.take(array, slots // (len(slots) // array.shape[axis]), axis, mode="clip")

    by_xla = interpreting() or rows.source.nbytes > vectors.MOST_BYTES
    source = in_order(rows.source, 0) if by_xla else _spread(rows.source, order.slot_rows)
    return Rows(
        source,
        scales=None if rows.scales is None else in_order(rows.scales, 1),
        slot_weights=None if rows.slot_weights is None else in_order(rows.slot_weights, 0),
    )


@jax.jit  # With one lowering, XLA can see that two steps want the same copy.
def _spread(source: Shaped[Array, "M K"], slot_rows: Int[Array, "T k"]) -> Shaped[Array, "n K"]:
    """Each lane reads a piece of the source once, and stores it in the rows of all its slots."""
    count, copies = slot_rows.size, slot_rows.size // len(source)
    grid = vectors.Grid(jax.ShapeDtypeStruct(source.shape, source.dtype), warpgroups=2)

    def kernel(refs: Refs) -> None:
        row, column = grid.place()

        @lanes.when(row < len(source))
        def _copy() -> None:
            targets = [refs.slot_rows_gmem[row * copies + copy] for copy in range(copies)]
            words = vectors.load(refs.source_gmem, row, column, True)
            for target in targets:
                vectors.store(refs.out_gmem, target, column, target < count, words)

    inputs = {"source": source, "slot_rows": slot_rows.ravel()}
    outputs = {"out": jax.ShapeDtypeStruct((count, source.shape[1]), source.dtype)}
    return launch("presort", kernel, grid.blocks, grid.warpgroups, inputs, outputs, {})["out"]
