"""Which job a block takes next.

Neighbouring jobs share operands, and find them in L2 only if they run at about the same time.
Blocks that each take every n-th job drift apart, since tiles differ in height: at Mixtral's shape
they read the operands from memory five times over, which a card at its power limit pays for in
clock speed. Drawing tickets from one counter starts the jobs in order, and evens out the load.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Ref, Scalar, ceil_div, div, rem


class Job(NamedTuple):
    """One output tile: `rows` sorted rows from `first_row`, all of one expert."""

    expert: Scalar
    first_row: Scalar
    rows: Scalar
    column: Scalar  # Which of the tiles that share those rows.


class Queue(NamedTuple):
    """The numbers of one block's jobs.

    Attributes:
        start: a negative number that stands before the first.
        stop: the number from which there are no jobs for this block.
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


def in_even_rounds(count: Scalar, blocks: int) -> Queue:
    """Every n-th job, with the fewest blocks n that need no extra round.

    Half the blocks can use all the memory's bandwidth, but the few of a short last round cannot.
    The idle blocks lie evenly among the others: with all of them last, a call can take 7% longer.
    """
    rounds = jnp.maximum(ceil_div(count, blocks), 1)
    working, block = jnp.maximum(ceil_div(count, rounds), 1), lax.axis_index("block")
    first = div(block * working, blocks)
    stop = jnp.where(div((block + 1) * working, blocks) > first, count, 0)
    return Queue(first - working, stop, lambda last, _: last + working)


def by_ticket(count: Scalar, blocks: int, counter_gmem: Ref) -> Queue:
    """Block b starts with job b, and draws the others."""

    def draw(ticket_smem: Ref) -> Scalar:
        lane = rem(lanes.thread_index(), lanes.WARPGROUP)
        (ticket,) = lanes.ptx(_DRAW, lane, address_of=counter_gmem, results=1, writes=True)

        @lanes.when(lane == 0)
        def _tell_the_others() -> None:
            ticket_smem[0] = ticket

        lanes.sync_warpgroup()
        return jnp.int32(blocks) + ticket_smem[0]

    def after(last: Scalar, ticket_smem: Ref) -> Scalar:
        first = lax.axis_index("block")
        return lanes.cond(last < 0, lambda: first, lambda: draw(ticket_smem))

    return Queue(jnp.int32(-1), count, after)
