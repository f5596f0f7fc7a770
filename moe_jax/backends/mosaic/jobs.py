"""Which job a block takes next.

Neighbouring jobs share operands, and find them in L2 only if they run at about the same time.
Blocks that each take every n-th job drift apart, since tiles differ in height: at Mixtral's shape
they read the operands from memory five times over, which a card at its power limit pays for in
clock speed. Drawing tickets from one counter starts the jobs in order, and evens out the load.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Ref, Scalar, rem
from moe_jax.compat import interpreting

# Given the number of the block's last job, how many it has done before, and how many there are.
NextJob = Callable[[Scalar, Scalar, Scalar], Scalar]

# Every job draws one ticket, so a counter that wraps round at their number ends at zero again.
_DRAW = """{
    .reg .pred mine;
    setp.eq.s32 mine, $1, 0;
    mov.b32 $0, 0;
    @mine atom.relaxed.gpu.inc.u32 $0, [$3], $2;
}"""


def job_queue(blocks: int, tickets_smem: Ref | None) -> NextJob:
    """Block b starts with job b. With room for two tickets, it draws the rest from a counter."""
    if tickets_smem is None or interpreting():
        return lambda number, turn, count: number + blocks
    counter = pl.get_global(plgpu.SemaphoreType.REGULAR((1,)))

    def draw(_: Scalar, turn: Scalar, count: Scalar) -> Scalar:
        lane, place = rem(lanes.thread_index(), lanes.WARPGROUP), rem(turn, 2)
        (ticket,) = lanes.ptx(_DRAW, lane, count - 1, address_of=counter, results=1, writes=True)

        @pl.when(lane == 0)
        def _tell_the_others() -> None:
            tickets_smem[place] = ticket

        lanes.sync_warpgroup()
        return jnp.int32(blocks) + tickets_smem[place]

    return draw
