"""When to ask L2 for weights ahead of time, and how many.

Between one kernel's last load and the next one's first, the memory idles for about 3 µs, which is
much of a small batch's time. A prefetch outlives its kernel, and so fills that gap. Any weights
that are needed soon will do, since those that a GEMM fetches itself leave L2 before them.
"""

from jaxtyping import Array

from moe_jax.backends.mosaic.primitives import tma
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, rem
from moe_jax.backends.mosaic.schedule.config import reads_weights_once
from moe_jax.backends.operands import data_of
from moe_jax.experts import Matrices

# In bytes. More would hold up the kernel's own loads and stores.
DURING_SORT = 8 * 2**20
BEFORE_GEMM = 2 * 2**20
AFTER_GEMM = 5 * 2**20


def worth_prefetching(matrices: Matrices, rows: int, height: int) -> Array | None:
    """The bulk of the weights, if their GEMM will wait for memory."""
    data = data_of(matrices)
    return data if reads_weights_once(rows, len(data), height) else None


def prefetch_chosen(matrices_gmem: Ref, ids_gmem: Ref, cta: Scalar, ctas: int, size: int) -> None:
    """This CTA's part of `size` bytes, from the experts of slots all over the batch."""
    slots = ids_gmem.shape[0]
    expert = ids_gmem[rem(cta * max(1, slots // ctas), slots)]
    tma.prefetch(matrices_gmem, expert, cta, size // ctas)
