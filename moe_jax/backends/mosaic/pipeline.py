"""The persistent, warp-specialised pipeline that every matrix kernel runs.

One block stays on each multiprocessor and takes one job after another. Its last warpgroup, the
producer, works out where each job lies, posts that in a mailbox, and feeds a ring of stages.
The others, the consumers, multiply the stages and finish the job while the producer is already
loading the next.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.backends.mosaic.jobs import NextJob, job_queue
from moe_jax.backends.mosaic.lanes import Ref, Scalar, rem
from moe_jax.backends.mosaic.launch import launch
from moe_jax.backends.mosaic.smem import Buffer
from moe_jax.backends.mosaic.tiles import Tiles

MAILBOXES = 3

_KIB = 1024
_SHARED_BYTES = (
    228 * _KIB
)  # Of a multiprocessor. The system and the barriers take 2 for each block.
_MOST_STAGES = 12
_NO_MORE = -1  # In place of a job.

Refs = SimpleNamespace  # A kernel's refs by name: `*_gmem` for arrays and `*_smem` for scratch.


class Job(NamedTuple):
    """One output tile: `rows` sorted rows from `first_row`, all of one expert."""

    expert: Scalar
    first_row: Scalar
    rows: Scalar
    column: Scalar  # Which of the tiles that share those rows.


class Ring(NamedTuple):
    """Slots that the producer fills in turn and every consumer then empties."""

    full: Ref
    empty: Ref

    @property
    def size(self) -> int:
        return self.full.shape[0]

    def next(self, slot: Scalar) -> Scalar:
        return jnp.where(slot == self.size - 1, 0, slot + 1)

    def await_empty(self, slot: Scalar) -> None:
        plgpu.barrier_wait(self.empty.at[slot])

    def await_full(self, slot: Scalar) -> None:
        plgpu.barrier_wait(self.full.at[slot])

    def release(self, slot: Scalar) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])


class Program(NamedTuple):
    """What sets one kernel apart. `load` and `compute` take a ring slot and give the next.

    Attributes:
        job_count: the number of jobs.
        locate: finds the job with a given number.
        load: the producer's work on a job.
        compute: a consumer's work on a job, given the job's mailbox too.
        annotate: the producer's chance to put more with the job in its mailbox.
    """

    job_count: Callable[[Refs], Scalar]
    locate: Callable[[Refs, Scalar], Job]
    load: Callable[[Refs, Job, Scalar], Scalar]
    compute: Callable[[Refs, Job, Scalar, Scalar], Scalar]
    annotate: Callable[[Refs, Job, Scalar], None] = lambda refs, job, box: None


class Memory(NamedTuple):
    """A kernel's arrays and shared memory, by the names they have in its refs.

    Attributes:
        stage: the buffers of one stage of the ring. There are as many stages as fit.
        arrivals: how often the producer arrives on a stage's barrier to fill it.
        staged: one consumer's buffer for a chunk on its way out, which becomes `out_smem`.
        scratch: any other buffers and barriers.
    """

    inputs: dict[str, Array | None]
    outputs: dict[str, jax.ShapeDtypeStruct | None]
    stage: dict[str, Buffer]
    arrivals: int
    staged: Buffer
    scratch: dict[str, Any]


def run_pipeline(
    name: str, program: Program, memory: Memory, tiles: Tiles, most_jobs: int
) -> dict[str, Any]:
    """Launch `program`, and give its outputs by name."""
    blocks = min(tiles.blocks, most_jobs)
    is_shared = tiles.shares_jobs and most_jobs > 2 * blocks

    def kernel(refs: Refs) -> None:
        refs.ring, refs.mail = Ring(*refs.ring), Ring(*refs.mail)
        refs.consumer = lax.axis_index("warpgroup")
        next_job = job_queue(blocks, refs.jobs_smem.at[MAILBOXES] if is_shared else None)

        @pl.when(refs.consumer == tiles.consumers)
        def _producer() -> None:
            _share_registers(tiles, 40, "decrease")
            _produce(refs, program, next_job)

        @pl.when(refs.consumer < tiles.consumers)
        def _consumer() -> None:
            _share_registers(tiles, 232, "increase")
            _consume(refs, program)

    scratch = _lay_out(memory, tiles)
    return launch(name, kernel, blocks, tiles.consumers + 1, memory.inputs, memory.outputs, scratch)


def feed(
    refs: Refs, steps: Scalar | int, slot: Scalar, fill: Callable[[Scalar, Scalar], None]
) -> Scalar:
    """Call `fill(step, slot)` for `steps` stages, each as soon as it is free."""

    def one_step(step: Scalar, slot: Scalar) -> Scalar:
        refs.ring.await_empty(slot)
        fill(step, slot)
        return refs.ring.next(slot)

    return lax.fori_loop(0, steps, one_step, slot)


def slab_index(refs: Refs, tiles: Tiles, slab: int) -> Scalar:
    """Where among a tile's slabs this consumer's `slab`-th lies."""
    return slab * tiles.consumers + refs.consumer


def multiply(
    refs: Refs,
    steps: Scalar | int,
    slot: Scalar,
    issue: Callable[[Sequence[Ref], Scalar, Callable[[], None]], None],
    accumulators: Sequence[Any],
) -> tuple[list[Array], Scalar]:
    """Sum the products of `steps` stages. Gives each accumulator's sum, and the next slot.

    `issue(sums, slot, release)` starts a stage's wgmmas, and calls `release` once it has waited
    for those of the stage before.
    """
    ring = refs.ring

    def release(slot: Scalar) -> None:  # A test of the step would make LLVM peel the first.
        plgpu.barrier_arrive(ring.empty.at[slot], predicate=slot >= 0)

    def accumulate(*sums: Ref) -> tuple[list[Array], Scalar]:
        def one_step(_: Scalar, slots: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            before, slot = slots
            ring.await_full(slot)
            issue(sums, slot, lambda: release(before))
            return slot, ring.next(slot)

        last, after = lax.fori_loop(0, steps, one_step, (jnp.int32(-1), slot))
        results = [total[...] for total in sums]
        release(last)
        return results, after

    return pl.run_scoped(accumulate, *accumulators)


def _lay_out(memory: Memory, tiles: Tiles) -> dict[str, Any]:
    """Share out the memory: the ring gets as many stages as fit, and the way out the rest."""

    def ring(size: int, arrivals: int) -> list[Any]:
        counts = (arrivals, tiles.consumers)
        return [plgpu.Barrier(num_arrivals=count, num_barriers=size) for count in counts]

    jobs = Buffer((MAILBOXES + 1, len(Job._fields)), jnp.int32)  # The last row is for tickets.
    scratch = memory.scratch | {"jobs_smem": jobs}
    # Every buffer starts on a KiB, so the small ones take more than their size.
    small = [part.nbytes for part in scratch.values() if isinstance(part, Buffer)]
    small += [0 for buffer in memory.stage.values() if buffer.nbytes % _KIB]
    spare = (
        _SHARED_BYTES // tiles.residents
        - 2 * _KIB
        - sum(_KIB * max(1, pl.cdiv(size, _KIB)) for size in small)
    )
    stage_bytes = sum(buffer.nbytes for buffer in memory.stage.values())
    chunk_bytes, chunks = tiles.consumers * memory.staged.nbytes, tiles.height // tiles.chunk
    stages = min(
        _MOST_STAGES, (spare - min(tiles.staged_chunks, chunks) * chunk_bytes) // stage_bytes
    )
    assert stages >= 2, "A stage is released only once the next has arrived."
    chunks = min(chunks, (spare - stages * stage_bytes) // chunk_bytes)

    scratch |= {name: buffer.repeated(stages) for name, buffer in memory.stage.items()}
    scratch["out_smem"] = memory.staged.repeated(tiles.consumers, chunks)
    scratch |= {"ring": ring(stages, memory.arrivals), "mail": ring(MAILBOXES, 1)}
    return {key: it.allocation() if isinstance(it, Buffer) else it for key, it in scratch.items()}


def _produce(refs: Refs, program: Program, next_job: NextJob) -> None:
    count = program.job_count(refs)

    def post(job: Job, turn: Scalar) -> Scalar:
        box = rem(turn, MAILBOXES)
        refs.mail.await_empty(box)
        for field, value in enumerate(job):
            refs.jobs_smem[box, field] = value
        return box

    def one_job(state: tuple[Scalar, Scalar, Scalar]) -> tuple[Scalar, Scalar, Scalar]:
        number, turn, slot = state
        job = program.locate(refs, number)
        box = post(job, turn)
        program.annotate(refs, job, box)
        plgpu.barrier_arrive(refs.mail.full.at[box])
        slot = program.load(refs, job, slot)
        return next_job(number, turn, count), turn + 1, slot

    start = lax.axis_index("block"), jnp.int32(0), jnp.int32(0)
    _, turns, _ = lax.while_loop(lambda state: state[0] < count, one_job, start)
    last = post(Job(*[jnp.int32(_NO_MORE)] * len(Job._fields)), turns)
    plgpu.barrier_arrive(refs.mail.full.at[last])
    for ring in (refs.ring, refs.mail):  # No barrier may be left with a phase that nobody saw.
        pl.loop(0, ring.size)(ring.await_empty)


def _consume(refs: Refs, program: Program) -> None:
    def has_job(box: Scalar) -> Scalar:
        refs.mail.await_full(box)
        return refs.jobs_smem[box, 0] != _NO_MORE

    def one_job(state: tuple[Scalar, Scalar, Scalar]) -> tuple[Scalar, Scalar, Scalar]:
        _, box, slot = state
        job = Job(*(refs.jobs_smem[box, field] for field in range(len(Job._fields))))
        slot = program.compute(refs, job, box, slot)
        refs.mail.release(box)
        box = refs.mail.next(box)
        return has_job(box), box, slot

    for ring in (refs.ring, refs.mail):  # All slots start empty.
        pl.loop(0, ring.size)(ring.release)
    first = jnp.int32(0)
    _, last, _ = lax.while_loop(lambda state: state[0], one_job, (has_job(first), first, first))
    refs.mail.release(last)
    plgpu.wait_smem_to_gmem(0)


def _share_registers(tiles: Tiles, count: int, action: Any) -> None:
    if tiles.consumers > 1 and tiles.height > 32:  # Otherwise there are enough for everybody.
        plgpu.set_max_registers(count, action=action)
