"""The persistent, warp-specialised pipeline that every matrix kernel runs.

One block stays on each multiprocessor and takes one job after another. Its warpgroups have three
roles, and share a ring of stages:

    producer     fills a stage with the operands of each step
    consumers    multiply the stages, and then write the results into further ones
    clerk        sends those to global memory, and posts the coming jobs in mailboxes

A job takes `steps` stages for its operands and then `turns` for its results. So all of shared
memory serves the loads while a job runs, and consumers never wait for a store. Finding a job takes
several dependent loads, and the ring would run dry if the producer had to wait for them.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.jobs import Job, Queue, by_ticket, in_even_rounds
from moe_jax.backends.mosaic.lanes import Scalar
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.backends.mosaic.ring import Ring, barriers, feed
from moe_jax.backends.mosaic.smem import LINE, Buffer, Lines, three_views
from moe_jax.backends.mosaic.tiles import Tiles
from moe_jax.compat import interpreting

NOTES = 8  # A mailbox begins with the job and a ticket. The notes start on a multiple of 16 bytes.

_KIB = 1024
_SHARED_BYTES = 228 * _KIB  # Of a multiprocessor.
_RESERVED_BYTES = 2 * _KIB  # Of each block, for the system and the barriers.
_MOST_STAGES = 12
_NO_MORE = -1  # In place of a job.
# The registers of a thread in each role. With two consumers, that is all that there are.
_PRODUCER, _CONSUMER, _CLERK = 40, 224, 24
_BESIDE_ONE_CONSUMER = 64  # Then there are some to spare.


class Program(NamedTuple):
    """What sets one kernel apart. `slot` is the place in the ring at which that work begins.

    Attributes:
        job_count: the number of jobs.
        locate: finds the job with a given number.
        steps, turns: how many stages a job's operands and its results take.
        load(refs, job, box, slot): the producer's work on all the steps. `box` is the mailbox.
        compute(refs, job, box, slot): a consumer's work.
        send(refs, job, turn, slot): starts the stores of what `refs.consumer` wrote in a turn.
        annotate(refs, job, box): the clerk's chance to put more with the job in its mailbox.
        prepare(refs, job, turn, slot): fills a turn's stage, if the consumers need it filled.
        begin(refs): what all the block's threads do before they take their roles.
        end(refs, job): a consumer's last act, given its last job: all -1 if it had none.
        rows: those of every job, if all have the same. The code for other counts then drops out,
            and a short kernel saves a third of a microsecond.
    """

    job_count: Callable[[Refs], Scalar]
    locate: Callable[[Refs, Scalar], Job]
    steps: Callable[[Job], Scalar | int]
    turns: Callable[[Job], Scalar | int]
    load: Callable[[Refs, Job, Scalar, Scalar], None]
    compute: Callable[[Refs, Job, Scalar, Scalar], None]
    send: Callable[[Refs, Job, Scalar, Scalar], None]
    annotate: Callable[[Refs, Job, Scalar], None] = lambda refs, job, box: None
    prepare: Callable[[Refs, Job, Scalar, Scalar], None] | None = None
    begin: Callable[[Refs], None] = lambda refs: None
    end: Callable[[Refs, Job], None] = lambda refs, job: None
    rows: int | None = None


class Memory(NamedTuple):
    """A kernel's arrays and shared memory, by the names they have in its refs.

    Attributes:
        lines: the bulk of a stage. Operands are loaded into `lines_smem`. Results are written to
            `results_smem` and sent from `leaving_smem`, which are the same bytes.
        stage: the other buffers of a stage. There are as many stages as fit.
        arrivals: how often the producer arrives on a stage's barrier to fill it.
        notes: how many more words each mailbox has, from `NOTES` on in `mail_smem`.
        scratch: any other buffers.
    """

    inputs: dict[str, Array | None]
    outputs: Mapping[str, jax.ShapeDtypeStruct | None]
    lines: Lines
    stage: dict[str, Buffer]
    arrivals: int
    notes: int
    scratch: dict[str, Buffer]


def run_pipeline(
    name: str,
    program: Program,
    memory: Memory,
    tiles: Tiles,
    most_jobs: int,
    counter: Int[Array, " 1"] | None,
) -> dict[str, Any]:
    """Launch `program`, and give its outputs by name. Shared jobs need a `counter` at zero."""
    blocks = tiles.blocks_for(most_jobs)
    if not tiles.shares_jobs or most_jobs <= 2 * blocks or interpreting():
        counter = None

    def kernel(refs: Refs) -> None:
        refs.lines_smem, refs.leaving_smem, refs.results_smem = three_views(refs.lines)
        refs.ring, refs.mail = Ring(*refs.ring), Ring(*refs.mail)
        refs.consumer = role = lax.axis_index("warpgroup")
        program.begin(refs)

        @lanes.when(role == tiles.consumers)
        def _producer() -> None:
            _share_registers(tiles, _PRODUCER)
            _follow(refs, program, functools.partial(_produce, refs, program, memory.arrivals))
            _await_all(refs.ring)

        @lanes.when(role > tiles.consumers)
        def _clerk() -> None:
            _share_registers(tiles, _CLERK)
            count, tickets = program.job_count(refs), refs.counter_gmem
            queue = (
                in_even_rounds(count, blocks)
                if tickets is None
                else by_ticket(count, blocks, tickets)
            )
            _follow(refs, program, functools.partial(_send, refs, program, tiles), queue)
            _await_all(refs.mail)

        @lanes.when(role < tiles.consumers)
        def _consumer() -> None:
            _share_registers(tiles, _CONSUMER)
            pl.loop(0, refs.ring.size)(refs.ring.release)  # All slots start empty.
            program.end(refs, _follow(refs, program, functools.partial(program.compute, refs)))

    warpgroups, scratch = tiles.consumers + 2, _lay_out(memory, tiles)
    return launch(name, kernel, blocks, warpgroups, memory.inputs, memory.outputs, scratch, counter)


def _lay_out(memory: Memory, tiles: Tiles) -> dict[str, Any]:
    """Give the ring as many stages as fit."""
    mail = Buffer((tiles.mailboxes, NOTES + memory.notes), jnp.int32)

    def buffers(stages: int) -> dict[str, Buffer]:
        repeated = {name: buffer.repeated(stages) for name, buffer in memory.stage.items()}
        return repeated | memory.scratch | {"mail_smem": mail}

    def fits(stages: int) -> bool:
        rest = sum(pl.cdiv(it.nbytes, _KIB) * _KIB for it in buffers(stages).values())
        needed = stages * memory.lines.height * LINE + rest + _RESERVED_BYTES
        return needed <= _SHARED_BYTES

    stages = max(filter(fits, range(_MOST_STAGES + 1)))
    assert stages >= 2, "A stage is released only once the next has arrived."
    return {
        "lines": memory.lines.allocation(stages),
        **{name: plgpu.SMEM(*buffer) for name, buffer in buffers(stages).items()},
        "ring": [barriers(stages, memory.arrivals), barriers(stages, tiles.consumers)],
        "written": barriers(stages, tiles.consumers),
        "mail": [barriers(tiles.mailboxes, count) for count in (1, tiles.consumers + 2)],
    }


def _follow(
    refs: Refs,
    program: Program,
    work: Callable[[Job, Scalar, Scalar], None],
    queue: Queue | None = None,
) -> Job:
    """Call `work(job, box, slot)` for each job in the mail, and give the last.

    Given a `queue`, post its next job in each emptied box.
    """

    def has_job(box: Scalar) -> Scalar:
        refs.mail.await_full(box)
        return refs.mail_smem[box, Job._fields.index("column")] != _NO_MORE

    def reopen(box: Scalar, number: Scalar) -> Scalar:
        refs.mail.release(box)
        return number if queue is None else _post(refs, program, queue, box, number)

    def one_job(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, box, slot, number, _ = state
        job = Job(*(refs.mail_smem[box, field] for field in range(len(Job._fields))))
        job = job if program.rows is None else job._replace(rows=jnp.int32(program.rows))
        after = refs.ring.after(slot, program.steps(job) + program.turns(job))
        work(job, box, slot)
        number, box = reopen(box, number), refs.mail.next(box)
        return has_job(box), box, after, number, job

    first = jnp.int32(0)
    number = lax.fori_loop(0, refs.mail.size, reopen, first if queue is None else queue.start)
    start: tuple[Any, ...] = has_job(first), first, first, number, _no_job()
    _, box, _, _, job = lax.while_loop(lambda state: state[0], one_job, start)
    refs.mail.release(box)
    return job


def _no_job() -> Job:
    return Job(*[jnp.int32(_NO_MORE)] * len(Job._fields))


def _post(refs: Refs, program: Program, queue: Queue, box: Scalar, last: Scalar) -> Scalar:
    """Post the job that follows the one numbered `last`, and give its number."""

    def write(job: Job) -> None:
        for field, value in enumerate(job):
            refs.mail_smem[box, field] = value

    def post_next() -> Scalar:
        refs.mail.await_empty(box)
        number = queue.after(last, refs.mail_smem.at[box, pl.ds(NOTES - 1, 1)])

        @lanes.when(number < queue.stop)
        def _job() -> None:
            job = program.locate(refs, number)
            write(job)
            program.annotate(refs, job, box)

        lanes.when(number >= queue.stop)(lambda: write(_no_job()))
        plgpu.barrier_arrive(refs.mail.full.at[box])
        return number

    return lanes.cond(last < queue.stop, post_next, lambda: last)


def _produce(
    refs: Refs, program: Program, arrivals: int, job: Job, box: Scalar, slot: Scalar
) -> None:
    def lend(refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
        for _ in range(arrivals):
            plgpu.barrier_arrive(refs.ring.full.at[slot])

    program.load(refs, job, box, slot)
    prepare = functools.partial(program.prepare or lend, refs, job)
    feed(refs.ring, program.turns(job), refs.ring.after(slot, program.steps(job)), prepare)


def _send(refs: Refs, program: Program, tiles: Tiles, job: Job, _: Scalar, slot: Scalar) -> None:
    def one_turn(turn: Scalar, slot: Scalar) -> Scalar:
        plgpu.barrier_wait(refs.written.at[slot])

        @pl.loop(0, tiles.consumers)
        def _for_each(consumer: Scalar) -> None:
            program.send(Refs(**vars(refs) | {"consumer": consumer}), job, turn, slot)

        plgpu.commit_smem_to_gmem_group()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for _ in range(tiles.consumers):  # In their place.
            refs.ring.release(slot)
        return refs.ring.next(slot)

    lax.fori_loop(0, program.turns(job), one_turn, refs.ring.after(slot, program.steps(job)))


def _await_all(ring: Ring) -> None:
    """No barrier may be left with a phase that nobody saw."""
    pl.loop(0, ring.size)(ring.await_empty)


def _share_registers(tiles: Tiles, count: int) -> None:
    if tiles.is_large:  # Otherwise there are enough for everybody.
        count = max(count, _BESIDE_ONE_CONSUMER) if tiles.consumers == 1 else count
        plgpu.set_max_registers(count, action="increase" if count == _CONSUMER else "decrease")
