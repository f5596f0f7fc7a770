"""The persistent, warp-specialised pipeline that every GEMM kernel runs.

One CTA stays on each multiprocessor and takes one work tile after another. Its warpgroups have
three roles, and share a ring of stages:

    producer     fills a stage with the operands of each K step
    consumers    multiply the stages, and then write the results into further ones
    scheduler    stores those to global memory, and posts the coming tiles in mailboxes

A tile takes `k_steps` stages for its operands and then `store_stages` for its results. So all of
shared memory serves the loads during a mainloop, and consumers never wait for a store. Finding a
tile takes several dependent loads, and the ring would run dry if the producer had to wait for them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.launch import Allocation, Buffer, InOut, Refs, launch
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import LINE, Lines, LineViews
from moe_jax.backends.mosaic.schedule.config import TileConfig
from moe_jax.backends.mosaic.schedule.queue import Queue, by_ticket, in_even_rounds
from moe_jax.backends.mosaic.schedule.work_tiles import WorkTile
from moe_jax.backends.mosaic.sm90.ring import Ring

# The words at the start of a mailbox: the tile, and last a ticket. What follows is 16-byte aligned.
MAIL_HEADER = 8

_KIB = 1024
_SHARED_BYTES = 228 * _KIB  # Of a multiprocessor.
_RESERVED_BYTES = 2 * _KIB  # Of each CTA, for the system and the barriers.
_MOST_STAGES = 12
_NO_MORE = -1  # In every field of a tile.
# The registers of a thread in each role. With two consumers, that is all that there are.
_PRODUCER, _CONSUMER, _SCHEDULER = 40, 224, 24
_CROWDED = {_PRODUCER: 24, _CONSUMER: 232}  # In their place, if a tile `is_crowded`.
_BESIDE_ONE_CONSUMER = 64  # Then there are some to spare.


@dataclasses.dataclass(frozen=True)
class PerStage:
    """Among a program's refs: a buffer of which each stage has one, along a new first axis."""

    buffer: Buffer


class Pipe(NamedTuple):
    """The pipeline's own refs."""

    lines: LineViews
    ring: Ring
    written: Ref  # For each stage, a barrier at which the consumers hand their results over.
    mail: Ring
    mail_smem: Ref  # [mailboxes, MAIL_HEADER + mail_words]
    counter_gmem: Ref | None  # [1], if tiles are drawn.


class Work(NamedTuple):
    """A work tile, as one warpgroup has it.

    Attributes:
        consumer: whose part of the tile is meant: a consumer's own, or one that is being stored.
    """

    pipe: Pipe
    tile: WorkTile
    mailbox: Scalar
    consumer: Scalar | int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program(Generic[Refs]):
    """What sets one kernel apart. `stage` is the place in the ring at which that work begins.

    Attributes:
        refs: the kernel's own arrays and buffers, as `launch` takes them.
        lines: the bulk of a stage. There are as many stages as fit.
        arrivals: how often the producer arrives on a stage's barrier, whatever it fills it with.
        mail_words: how many words each mailbox has after its header.
        tile_count: the number of work tiles.
        locate: finds the tile with a given number.
        k_steps, store_stages: how many stages a tile's operands and its results take.
        load(refs, work, stage): the producer's work on all the K steps.
        compute(refs, work, stage): a consumer's mainloop and epilogue.
        store(refs, work, index, stage): starts storing a consumer's part of a store stage.
        annotate(refs, work): the scheduler's chance to put more with the tile in its mailbox.
        preload(refs, work, index, stage): fills a store stage, if the epilogue has inputs there.
        begin(refs): what all the CTA's threads do before they take their roles.
        end(refs, tile): a consumer's last act, given its last tile: all -1 if it had none.
        rows: those of every tile, if all have the same. The code for other counts then drops out,
            and a short kernel saves a third of a microsecond.
    """

    refs: Refs
    lines: Lines
    arrivals: int
    mail_words: int = 0
    tile_count: Callable[[Refs], Scalar]
    locate: Callable[[Refs, Scalar], WorkTile]
    k_steps: Callable[[WorkTile], Scalar | int]
    store_stages: Callable[[WorkTile], Scalar | int]
    load: Callable[[Refs, Work, Scalar], None]
    compute: Callable[[Refs, Work, Scalar], None]
    store: Callable[[Refs, Work, Scalar, Scalar], None]
    annotate: Callable[[Refs, Work], None] = lambda refs, work: None
    preload: Callable[[Refs, Work, Scalar, Scalar], None] | None = None
    begin: Callable[[Refs], None] = lambda refs: None
    end: Callable[[Refs, WorkTile], None] = lambda refs, tile: None
    rows: int | None = None


def run_pipeline(
    name: str,
    program: Program[Refs],
    config: TileConfig,
    most_tiles: int,
    counter: Int[Array, " 1"] | None,
) -> Refs:
    """Launch `program`, and give its refs with the outputs. To draw tiles, it needs a zero."""
    ctas = config.ctas_for(most_tiles)
    draws = config.schedules_dynamically and most_tiles > 2 * ctas and ptx.has_atomics()

    def kernel(all_refs: tuple[Refs, Pipe]) -> None:
        (refs, pipe), index = all_refs, lax.axis_index("warpgroup")
        warpgroup = _Warpgroup(program, refs, pipe, index)
        program.begin(refs)

        @ptx.when(index == config.consumers)
        def _producer() -> None:
            _reallocate_registers(config, _PRODUCER)
            warpgroup.for_each_tile(warpgroup.produce)
            _await_all(pipe.ring)

        @ptx.when(index > config.consumers)
        def _scheduler() -> None:
            _reallocate_registers(config, _SCHEDULER)
            count, tickets = program.tile_count(refs), pipe.counter_gmem
            queue = (
                in_even_rounds(count, ctas) if tickets is None else by_ticket(count, ctas, tickets)
            )
            warpgroup.schedule(config.consumers, queue)
            _await_all(pipe.mail)

        @ptx.when(index < config.consumers)
        def _consumer() -> None:
            _reallocate_registers(config, _CONSUMER)
            pl.loop(0, pipe.ring.size)(pipe.ring.release)  # All stages start empty.
            program.end(refs, warpgroup.for_each_tile(functools.partial(program.compute, refs)))

    all_refs = _allocate(program, config, counter if draws else None)
    return launch(name, kernel, ctas, config.consumers + 2, all_refs)[0]


def _allocate(
    program: Program[Refs], config: TileConfig, counter: Array | None
) -> tuple[Refs, Pipe]:
    """Give the ring as many stages as fit."""
    mail = Buffer((config.mailboxes, MAIL_HEADER + program.mail_words), jnp.int32)

    def refs_with(stages: int) -> Refs:
        def repeated(leaf: Any) -> Any:
            if not isinstance(leaf, PerStage):
                return leaf
            return dataclasses.replace(leaf.buffer, shape=(stages, *leaf.buffer.shape))

        return jax.tree.map(repeated, program.refs)

    def fits(stages: int) -> bool:
        buffers = [
            it for it in jax.tree.leaves((refs_with(stages), mail)) if isinstance(it, Buffer)
        ]
        rest = sum(pl.cdiv(buffer.nbytes, _KIB) * _KIB for buffer in buffers)
        return stages * program.lines.height * LINE + rest + _RESERVED_BYTES <= _SHARED_BYTES

    stages = max(filter(fits, range(_MOST_STAGES + 1)))
    assert stages >= 2, "A stage is released only once the next has arrived."
    return refs_with(stages), Pipe(
        lines=program.lines.allocate(stages),
        ring=Ring.allocate(stages, program.arrivals, readers=config.consumers),
        written=Allocation(plgpu.Barrier(num_arrivals=config.consumers, num_barriers=stages)),
        mail=Ring.allocate(config.mailboxes, 1, readers=config.consumers + 2),
        mail_smem=mail,
        counter_gmem=None if counter is None else InOut(counter),
    )


@dataclasses.dataclass(frozen=True)
class _Warpgroup(Generic[Refs]):
    """The loops over the mail, and the producer's and the scheduler's parts in them."""

    program: Program[Refs]
    refs: Refs
    pipe: Pipe
    index: Scalar

    def for_each_tile(self, do: Callable[[Work, Scalar], None]) -> WorkTile:
        """Call `do(work, stage)` for each tile in the mail, and give the last."""
        mail, first = self.pipe.mail, jnp.int32(0)

        def one_tile(state: tuple[Any, ...]) -> tuple[Any, ...]:
            _, mailbox, stage, _ = state
            tile, stage = self._work_on(mailbox, stage, do)
            mail.release(mailbox)
            mailbox = mail.next(mailbox)
            return self._has_tile(mailbox), mailbox, stage, tile

        pl.loop(0, mail.size)(mail.release)
        start: tuple[Any, ...] = self._has_tile(first), first, first, _no_tile()
        _, mailbox, _, tile = lax.while_loop(lambda state: state[0], one_tile, start)
        mail.release(mailbox)
        return tile

    def schedule(self, consumers: int, queue: Queue) -> None:
        """Store each tile in the mail, and post the queue's next one in its place.

        The first rounds only post. A loop of their own would compile the posting twice.
        """
        mail, first = self.pipe.mail, jnp.int32(0)
        store = functools.partial(self._store, consumers)

        def one_round(state: tuple[Any, ...]) -> tuple[Any, ...]:
            _, unposted, mailbox, stage, number = state
            stage = ptx.cond(
                unposted > 0, lambda: stage, lambda: self._work_on(mailbox, stage, store)[1]
            )
            mail.release(mailbox)
            number, mailbox = self._post(queue, mailbox, number), mail.next(mailbox)
            goes_on = ptx.cond(unposted > 1, lambda: unposted > 1, lambda: self._has_tile(mailbox))
            return goes_on, unposted - 1, mailbox, stage, number

        start: tuple[Any, ...] = first == 0, jnp.int32(mail.size), first, first, queue.start
        mail.release(lax.while_loop(lambda state: state[0], one_round, start)[2])

    def produce(self, work: Work, stage: Scalar) -> None:
        """Load the operands, and then hand over the store stages as they come free."""
        program, ring = self.program, self.pipe.ring

        def hand_over(refs: Refs, work: Work, index: Scalar, stage: Scalar) -> None:
            ring.arrive_idly(stage, program.arrivals)

        program.load(self.refs, work, stage)
        fill = functools.partial(program.preload or hand_over, self.refs, work)
        count = program.store_stages(work.tile)
        ring.produce(count, ring.after(stage, program.k_steps(work.tile)), fill)

    def _has_tile(self, mailbox: Scalar) -> Scalar:
        self.pipe.mail.await_full(mailbox)
        return self.pipe.mail_smem[mailbox, WorkTile._fields.index("column")] != _NO_MORE

    def _work_on(
        self, mailbox: Scalar, stage: Scalar, do: Callable[[Work, Scalar], None]
    ) -> tuple[WorkTile, Scalar]:
        """Gives the mailbox's tile, and the stage after its last."""
        program, pipe = self.program, self.pipe
        tile = WorkTile(*(pipe.mail_smem[mailbox, i] for i in range(len(WorkTile._fields))))
        tile = tile if program.rows is None else tile._replace(rows=jnp.int32(program.rows))
        after = pipe.ring.after(stage, program.k_steps(tile) + program.store_stages(tile))
        do(Work(pipe, tile, mailbox, self.index), stage)
        return tile, after

    def _store(self, consumers: int, work: Work, stage: Scalar) -> None:
        """Send each store stage to global memory once it is written, and then free it."""
        program, ring = self.program, self.pipe.ring

        def one_stage(index: Scalar, stage: Scalar) -> Scalar:
            plgpu.barrier_wait(self.pipe.written.at[stage])

            @pl.loop(0, consumers)
            def _for_each(consumer: Scalar) -> None:
                program.store(self.refs, work._replace(consumer=consumer), index, stage)

            plgpu.commit_smem_to_gmem_group()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for _ in range(consumers):  # In their place.
                ring.release(stage)
            return ring.next(stage)

        count = program.store_stages(work.tile)
        lax.fori_loop(0, count, one_stage, ring.after(stage, program.k_steps(work.tile)))

    def _post(self, queue: Queue, mailbox: Scalar, last: Scalar) -> Scalar:
        """Post the tile that follows the one numbered `last`, and give its number."""
        pipe = self.pipe

        def write(tile: WorkTile) -> None:
            for field, value in enumerate(tile):
                pipe.mail_smem[mailbox, field] = value

        def post_next() -> Scalar:
            pipe.mail.await_empty(mailbox)
            number = queue.after(last, pipe.mail_smem.at[mailbox, pl.ds(MAIL_HEADER - 1, 1)])

            def post_tile() -> None:
                tile = self.program.locate(self.refs, number)
                write(tile)
                self.program.annotate(self.refs, Work(pipe, tile, mailbox, self.index))

            ptx.cond(number < queue.stop, post_tile, lambda: write(_no_tile()))
            plgpu.barrier_arrive(pipe.mail.full.at[mailbox])
            return number

        return ptx.cond(last < queue.stop, post_next, lambda: last)


def _no_tile() -> WorkTile:
    return WorkTile(*[jnp.int32(_NO_MORE)] * len(WorkTile._fields))


def _await_all(ring: Ring) -> None:
    """No barrier may be left with a phase that nobody saw."""
    pl.loop(0, ring.size)(ring.await_empty)


def _reallocate_registers(config: TileConfig, count: int) -> None:
    if not config.reallocates_registers:  # There are enough for everybody.
        return
    action: Any = "increase" if count == _CONSUMER else "decrease"
    count = _CROWDED.get(count, count) if config.is_crowded else count
    count = max(count, _BESIDE_ONE_CONSUMER) if config.consumers == 1 else count
    plgpu.set_max_registers(count, action=action)
