"""Copying rows into sorted order beforehand, where that is faster than gathering in the kernel.

Tall tiles keep shared memory fully busy, and a gathered line takes twice as long to write as one
that TMA brings. That slows a kernel by a tenth, however many tiles read the row. The copy is made
once, so it pays when the product has many outputs.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int, Shaped

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import WARPGROUP, div, rem
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.backends.mosaic.product import Rows
from moe_jax.compat import interpreting

_FEWEST_OUTPUTS = 4096
_FEWEST_ROWS = 256  # For each expert. With fewer, the kernel waits for the weights anyway.
_VECTOR = 16  # bytes
_WARPGROUPS = 2


def presorted_if_faster(rows: Rows, order: Order, outputs: int) -> Rows:
    """`rows`, which are to be gathered, as a product with so many `outputs` should have them."""
    slots = order.row_slots
    if outputs < _FEWEST_OUTPUTS or len(slots) < _FEWEST_ROWS * (len(order.bounds) - 1):
        return rows

    def in_order(array: Array, axis: int) -> Array:
        return jnp.take(array, slots // (len(slots) // array.shape[axis]), axis, mode="clip")

    source = in_order(rows.source, 0) if interpreting() else _spread(rows.source, order.slot_rows)
    return Rows(
        source,
        scales=None if rows.scales is None else in_order(rows.scales, 1),
        slot_weights=None if rows.slot_weights is None else in_order(rows.slot_weights, 0),
    )


@jax.jit  # With one lowering, XLA can see that two steps want the same copy.
def _spread(source: Shaped[Array, "M K"], slot_rows: Int[Array, "T k"]) -> Shaped[Array, "n K"]:
    """Each lane reads a piece of the source once, and stores it in the rows of all its slots."""
    count, width = slot_rows.size, source.shape[1] * source.dtype.itemsize
    copies, vectors, threads = count // len(source), width // _VECTOR, _WARPGROUPS * WARPGROUP

    def at(row: str, byte: str, array: str) -> str:
        return f""".reg .u64 at; cvta.to.global.u64 at, {array};
            mad.wide.u32 at, {row}, {width}, at; mad.wide.u32 at, {byte}, 1, at;"""

    load = f"{{ {at('$4', '$5', '$6')} ld.global.v4.b32 {{$0, $1, $2, $3}}, [at]; }}"
    store = f"""{{ {at("$4", "$5", "$6")} .reg .pred routed; setp.lt.s32 routed, $4, {count};
        @routed st.global.v4.b32 [at], {{$0, $1, $2, $3}}; }}"""

    def kernel(refs: Refs) -> None:
        index = lax.axis_index("block") * threads + lanes.thread_index()
        row, byte = div(index, vectors), rem(index, vectors) * _VECTOR

        @pl.when(row < len(source))
        def _copy() -> None:
            targets = [refs.slot_rows_gmem[row * copies + copy] for copy in range(copies)]
            words = lanes.ptx(load, row, byte, address_of=refs.source_gmem, results=4)
            for target in targets:
                lanes.ptx(store, *words, target, byte, address_of=refs.out_gmem, writes=True)

    inputs = {"source": source, "slot_rows": slot_rows.ravel()}
    outputs = {"out": jax.ShapeDtypeStruct((count, source.shape[1]), source.dtype)}
    blocks = pl.cdiv(len(source) * vectors, threads)
    return launch("presort", kernel, blocks, _WARPGROUPS, inputs, outputs, {})["out"]
