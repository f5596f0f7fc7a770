"""Which work tile a CTA takes next: by a fixed stride, or from an atomic counter.

Neighbouring tiles share operands, and find them in L2 only if they run at about the same time.
CTAs that each take every n-th tile drift apart, since tiles differ in height: at Mixtral's shape
they read the operands from memory five times over, which a card at its power limit pays for in
clock speed. Drawing tickets from one counter starts the tiles in order, and evens out the load.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, ceil_div, div, rem


class Queue(NamedTuple):
    """The numbers of one CTA's work tiles.

    Attributes:
        start: a negative number that stands before the first.
        stop: the number from which there are no tiles for this CTA.
        after: given a number and a word of shared memory, finds the next.
    """

    start: Scalar
    stop: Scalar
    after: Callable[[Scalar, Ref], Scalar]


_DRAW = """{
    .reg .pred mine;
    setp.eq.s32 mine, $1, 0;
    mov.b32 $0, 0;
    @mine atom.relaxed.gpu.add.u32 $0, [$2], 1;
}"""


def in_even_rounds(count: Scalar, ctas: int) -> Queue:
    """Every n-th tile, with the fewest CTAs n that need no extra round.

    Half the CTAs can use all the memory's bandwidth, but the few of a short last round cannot.
    The idle CTAs lie evenly among the others: with all of them last, a call can take 7% longer.
    """
    rounds = jnp.maximum(ceil_div(count, ctas), 1)
    working, cta = jnp.maximum(ceil_div(count, rounds), 1), ptx.cta_index()
    first = div(cta * working, ctas)
    stop = jnp.where(div((cta + 1) * working, ctas) > first, count, 0)
    return Queue(first - working, stop, lambda last, _: last + working)


def by_ticket(count: Scalar, ctas: int, counter_gmem: Ref) -> Queue:
    """CTA c starts with tile c, and draws the others."""

    def draw(ticket_smem: Ref) -> Scalar:
        thread = rem(ptx.thread_index(), ptx.WARPGROUP)
        (ticket,) = ptx.asm(_DRAW, thread, address_of=counter_gmem, results=1, writes=True)

        @ptx.when(thread == 0)
        def _tell_the_others() -> None:
            ticket_smem[0] = ticket

        ptx.sync_warpgroup()
        return jnp.int32(ctas) + ticket_smem[0]

    def after(last: Scalar, ticket_smem: Ref) -> Scalar:
        first = ptx.cta_index()
        return ptx.cond(last < 0, lambda: first, lambda: draw(ticket_smem))

    return Queue(jnp.int32(-1), count, after)
