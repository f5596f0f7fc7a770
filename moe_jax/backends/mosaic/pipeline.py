"""The persistent, warp-specialised pipeline that every matrix kernel runs.

One block stays on each multiprocessor and takes every `blocks`-th job. Its last warpgroup, the
producer, works out where each job lies, posts that in a mailbox, and feeds a ring of stages.
The others, the consumers, multiply the stages and finish the job while the producer is already
loading the next. A stage holds slabs of the wgmma's A operand and one tile of its B operand.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic import gather
from moe_jax.backends.mosaic.lanes import Ref, Scalar, ceil_div, rem
from moe_jax.backends.mosaic.launch import launch
from moe_jax.backends.mosaic.smem import SLAB, tile_buffer
from moe_jax.backends.mosaic.tiles import Tiles

MAILBOXES = 3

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
        count: the number of jobs.
        locate: finds the job with a given number.
        load: the producer's work on a job.
        compute: a consumer's work on a job, given the job's mailbox too.
        annotate: the producer's chance to put more with the job in its mailbox.
    """

    count: Callable[[Refs], Scalar]
    locate: Callable[[Refs, Scalar], Job]
    load: Callable[[Refs, Job, Scalar], Scalar]
    compute: Callable[[Refs, Job, Scalar, Scalar], Scalar]
    annotate: Callable[[Refs, Job, Scalar], None] = lambda refs, job, box: None


def run_pipeline(
    name: str,
    program: Program,
    tiles: Tiles,
    *,
    most_jobs: int,
    arrivals: int,
    b_shape: tuple[int, int],
    dtype: jnp.dtype,
    inputs: dict[str, Array | None],
    outputs: dict[str, jax.ShapeDtypeStruct | None],
    scratch: dict[str, Any],
) -> dict[str, Any]:
    """Launch `program`, whose producer arrives `arrivals` times to fill a stage."""
    blocks = min(tiles.blocks, most_jobs)

    def kernel(refs: Refs) -> None:
        refs.ring, refs.mail = Ring(*refs.ring), Ring(*refs.mail)
        refs.consumer = lax.axis_index("warpgroup")
        first = lax.axis_index("block")
        my_jobs = ceil_div(program.count(refs) - first, blocks)

        @pl.when(refs.consumer == tiles.consumers)
        def _producer() -> None:
            _share_registers(tiles, 40, "decrease")
            _produce(refs, program, my_jobs, lambda turn: first + turn * blocks)

        @pl.when(refs.consumer < tiles.consumers)
        def _consumer() -> None:
            _share_registers(tiles, 232, "increase")
            _consume(refs, program, my_jobs)

    def ring(size: int, arrivals: int) -> list[Any]:
        counts = (arrivals, tiles.consumers)
        return [plgpu.Barrier(num_arrivals=count, num_barriers=size) for count in counts]

    scratch = {
        "a_smem": tile_buffer((tiles.stages, tiles.features, SLAB), dtype),
        "b_smem": tile_buffer((tiles.stages, *b_shape), dtype),
        "jobs_smem": plgpu.SMEM((MAILBOXES, len(Job._fields)), jnp.int32),
        "ring": ring(tiles.stages, arrivals),
        "mail": ring(MAILBOXES, 1),
        **scratch,
    }
    return launch(name, kernel, blocks, tiles.consumers + 1, inputs, outputs, scratch)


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
    tiles: Tiles,
    steps: Scalar | int,
    slot: Scalar,
    operands: Callable[[Ref, Ref, int], tuple[Ref, Ref]],
    *,
    gathered: bool,
    heights: Sequence[int],
    choice: Scalar | int = 0,
) -> tuple[list[Float[Array, "64 height"]], Scalar]:
    """Sum the products of `steps` stages. Gives each slab's sum, and the next slot.

    Only the first `heights[choice]` columns are computed. A wgmma's shape is part of its
    instruction, so each height has its own loop. `operands(a, b, height)` turns a slab and a
    stage's B tile into the [64, 64] and [64, height] sides of the product.
    """
    ring = refs.ring

    def release(slot: Scalar) -> None:
        plgpu.barrier_arrive(ring.empty.at[slot], predicate=slot >= 0)

    def accumulate(height: int, sums: Sequence[Ref]) -> Scalar:
        def one_step(_: Scalar, slots: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            before, slot = slots
            ring.await_full(slot)
            if gathered:
                gather.show_to_tensor_cores()
            for slab, total in enumerate(sums):
                a = refs.a_smem.at[slot, pl.ds(slab_index(refs, tiles, slab) * SLAB, SLAB)]
                plgpu.wgmma(total.at[:, :height], *operands(a, refs.b_smem.at[slot], height))
            plgpu.wgmma_wait(len(sums))  # The step before has finished; this one goes on.
            release(before)
            return slot, ring.next(slot)

        last, after = lax.fori_loop(0, steps, one_step, (jnp.int32(-1), slot))
        plgpu.wgmma_wait(0)
        release(last)
        return after

    def with_accumulators(*sums: Ref) -> tuple[list[Array], Scalar]:
        loops = [functools.partial(accumulate, height, sums) for height in heights]
        after = lax.switch(choice, loops)
        return [total[...] for total in sums], after

    accumulator = plgpu.ACC((SLAB, tiles.height), jnp.float32)
    return pl.run_scoped(with_accumulators, *[accumulator] * tiles.slabs)


def _produce(
    refs: Refs, program: Program, my_jobs: Scalar, number: Callable[[Scalar], Scalar]
) -> None:
    def one_job(turn: Scalar, slot: Scalar) -> Scalar:
        job, box = program.locate(refs, number(turn)), rem(turn, MAILBOXES)
        refs.mail.await_empty(box)
        for field, value in enumerate(job):
            refs.jobs_smem[box, field] = value
        program.annotate(refs, job, box)
        plgpu.barrier_arrive(refs.mail.full.at[box])
        return program.load(refs, job, slot)

    lax.fori_loop(0, my_jobs, one_job, jnp.int32(0))
    for ring in (refs.ring, refs.mail):  # No barrier may be left with a phase that nobody saw.
        pl.loop(0, ring.size)(ring.await_empty)


def _consume(refs: Refs, program: Program, my_jobs: Scalar) -> None:
    def one_job(turn: Scalar, slot: Scalar) -> Scalar:
        box = rem(turn, MAILBOXES)
        refs.mail.await_full(box)
        job = Job(*(refs.jobs_smem[box, field] for field in range(len(Job._fields))))
        slot = program.compute(refs, job, box, slot)
        refs.mail.release(box)
        return slot

    for ring in (refs.ring, refs.mail):  # All slots start empty.
        pl.loop(0, ring.size)(ring.release)
    lax.fori_loop(0, my_jobs, one_job, jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)


def _share_registers(tiles: Tiles, count: int, action: Any) -> None:
    if tiles.consumers > 1:  # With one consumer there are enough for everybody.
        plgpu.set_max_registers(count, action=action)
