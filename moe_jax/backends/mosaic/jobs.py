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
from jax.experimental import pallas as pl

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Ref, Scalar, rem


class Job(NamedTuple):
    """One output tile: `rows` sorted rows from `first_row`, all of one expert."""

    expert: Scalar
    first_row: Scalar
    rows: Scalar
    column: Scalar  # Which of the tiles that share those rows.


# Given the number of the block's last job or -1, and a word of shared memory.
NextJob = Callable[[Scalar, Ref], Scalar]

_DRAW = """{
    .reg .pred mine;
    setp.eq.s32 mine, $1, 0;
    mov.b32 $0, 0;
    @mine atom.relaxed.gpu.add.u32 $0, [$2], 1;
}"""


def job_queue(blocks: int, counter: Ref | None) -> NextJob:
    """Block b starts with job b. Given a counter, it draws the rest from that."""
    if counter is None:
        return lambda last, _: jnp.where(last < 0, lax.axis_index("block"), last + blocks)

    def draw(ticket_smem: Ref) -> Scalar:
        lane = rem(lanes.thread_index(), lanes.WARPGROUP)
        (ticket,) = lanes.ptx(_DRAW, lane, address_of=counter, results=1, writes=True)

        @pl.when(lane == 0)
        def _tell_the_others() -> None:
            ticket_smem[0] = ticket

        lanes.sync_warpgroup()
        return jnp.int32(blocks) + ticket_smem[0]

    def next_job(last: Scalar, ticket_smem: Ref) -> Scalar:
        first = lax.axis_index("block")
        return lax.cond(last < 0, lambda: first, lambda: draw(ticket_smem))

    return next_job
