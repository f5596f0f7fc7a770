"""Asking L2 for weights ahead of time.

Between one kernel's last load and the next one's first, the memory idles for about 3 µs, which is
much of a small batch's time. A prefetch outlives its kernel, and so fills that gap. Any weights
that are needed soon will do, since those that a product fetches itself leave L2 before them.
"""

import math

from jaxtyping import Array

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Ref, Scalar
from moe_jax.backends.mosaic.smem import LINE
from moe_jax.backends.mosaic.tiles import reads_weights_once
from moe_jax.compat import interpreting
from moe_jax.experts import Matrices
from moe_jax.quant.array import QuantizedArray
from moe_jax.routing.record import is_routed

# In bytes. More would hold up the kernel's own loads and stores.
DURING_SORT = 8 * 2**20
BEFORE_PRODUCT = 2 * 2**20
AFTER_PRODUCT = 5 * 2**20


def worth_prefetching(matrices: Matrices, rows: int, height: int) -> Array | None:
    """The bulk of the matrices, if their product will wait for memory."""
    if interpreting() or not reads_weights_once(rows, len(matrices), height):
        return None
    return matrices.data if isinstance(matrices, QuantizedArray) else matrices


def prefetch_chosen(
    matrices_gmem: Ref, ids_gmem: Ref, block: Scalar, blocks: int, size: int
) -> None:
    """This block's share of `size` bytes, from the experts of slots all over the batch."""
    slots = ids_gmem.shape[0]
    expert = ids_gmem[lanes.rem(block * max(1, slots // blocks), slots)]
    prefetch(matrices_gmem, expert, block, size // blocks)


def prefetch(matrices_gmem: Ref, expert: Scalar, piece: Scalar, size: int) -> None:
    """Let the block's first thread ask for the expert's `piece`-th run of about `size` bytes."""
    count, *sides = matrices_gmem.shape
    whole = math.prod(sides) * matrices_gmem.dtype.itemsize
    size = min(whole, size // LINE * LINE)
    text = f"""{{
        .reg .pred wanted;
        .reg .u64 at, expert;
        setp.ne.s32 wanted, $0, 0;
        cvta.to.global.u64 at, $3;
        cvt.u64.u32 expert, $1;
        mad.lo.u64 at, expert, {whole}, at;
        mad.wide.u32 at, $2, {size}, at;
        @wanted cp.async.bulk.prefetch.L2.global [at], {size};
    }}"""
    wanted = is_routed(expert, count) & (lanes.thread_index() == 0)
    lanes.ptx(text, wanted, expert, lanes.rem(piece, whole // size), address_of=matrices_gmem)
