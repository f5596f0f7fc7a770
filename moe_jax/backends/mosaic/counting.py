"""The first half of the sort: how many slots each bucket has, before a block's run and in all.

A bucket is an expert, and bucket E takes the skipped slots. No block waits for another. With few
slots, each counts them all. With many, a launch beforehand tallies each run, and each block adds
up the tallies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import WARPGROUP, Scalar
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.routing.record import is_routed

_LOADS_IN_FLIGHT = 8
_MOST_WARPGROUPS = 8
_FEWEST_TALLIED = 2**15  # slots. Fewer are counted in less time than a launch takes.


class Runs(NamedTuple):
    """Each block takes `length` consecutive slots."""

    slots: int
    length: int

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.slots, self.length)

    @property
    def warpgroups(self) -> int:
        return min(_MOST_WARPGROUPS, pl.cdiv(self.slots, WARPGROUP * _LOADS_IN_FLIGHT))

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP

    def own(self) -> tuple[Scalar, Scalar]:
        """Where this block's run starts and stops."""
        first = lax.axis_index("block") * self.length
        return first, jnp.minimum(first + self.length, self.slots)


class _Entry(NamedTuple):
    bucket: Scalar
    is_before: Any
    amount: Scalar | int = 1


def counts_buffer(num_experts: int) -> dict[str, Any]:
    """The first row is for the slots before the block's run, and the second for the rest."""
    return {"counts_smem": plgpu.SMEM((2, num_experts + 1), jnp.int32)}


def tallies_if_faster(
    ids: Int[Array, " n"], num_experts: int, runs: Runs
) -> Int[Array, " blocks*(E+1)"] | None:
    """How many slots of each run fall into each bucket."""
    buckets = num_experts + 1
    size = runs.blocks * buckets
    if runs.slots < max(_FEWEST_TALLIED, 1.5 * size):
        return None

    def kernel(refs: Refs) -> None:
        def store(bucket: Scalar) -> None:
            refs.out_gmem[lax.axis_index("block") * buckets + bucket] = refs.counts_smem[0, bucket]

        first, stop = runs.own()
        _add_up(refs, runs, stop - first, lambda i: _Entry(bucket_of(refs, first + i), True))
        lanes.strided_loop(lanes.thread_index(), buckets, runs.threads, store)

    outputs, scratch = {"out": jax.ShapeDtypeStruct((size,), jnp.int32)}, counts_buffer(num_experts)
    arrays = launch("tally", kernel, runs.blocks, runs.warpgroups, {"ids": ids}, outputs, scratch)
    return arrays["out"]


def count(refs: Refs, runs: Runs) -> None:
    """Fill `counts_smem`, from `tallies_gmem` if there is one."""
    if refs.tallies_gmem is None:
        first, _ = runs.own()
        _add_up(refs, runs, runs.slots, lambda slot: _Entry(bucket_of(refs, slot), slot < first))
        return
    size, buckets = refs.tallies_gmem.shape[0], refs.counts_smem.shape[1]

    def read(place: Scalar) -> _Entry:
        is_before = place < lax.axis_index("block") * buckets
        amount = refs.tallies_gmem[jnp.minimum(place, size - 1)]
        return _Entry(lanes.rem(place, buckets), is_before, amount)

    _add_up(refs, runs, size, read)


def bucket_of(refs: Refs, slot: Scalar) -> Scalar:
    """The slot's expert; or E if its id names none, or if it lies past the last slot."""
    slots, experts = refs.ids_gmem.shape[0], refs.counts_smem.shape[1] - 1
    expert = refs.ids_gmem[jnp.minimum(slot, slots - 1)]
    return jnp.where((slot < slots) & is_routed(expert, experts), expert, experts)


def _add_up(
    refs: Refs, runs: Runs, entries: Scalar | int, read: Callable[[Scalar], _Entry]
) -> None:
    """Set the counts to the sums of so many entries. `read` is also asked for a few more."""
    buckets, threads = refs.counts_smem.shape[1], runs.threads
    most = entries if isinstance(entries, int) else runs.length
    in_flight = min(_LOADS_IN_FLIGHT, pl.cdiv(most, threads))
    counts = lanes.shared_address(refs.counts_smem)
    add = "{ .reg .pred p; setp.ne.s32 p, $0, 0; @p red.shared.add.u32 [$1], $2; }"

    def clear(bucket: Scalar) -> None:
        refs.counts_smem[0, bucket] = refs.counts_smem[1, bucket] = jnp.int32(0)

    def add_batch(start: Scalar) -> None:
        batch = [start + load * threads for load in range(in_flight)]
        for index, (bucket, is_before, amount) in [(index, read(index)) for index in batch]:
            address = counts + 4 * jnp.where(is_before, bucket, buckets + bucket)
            lanes.ptx(add, index < entries, address, amount)

    lanes.strided_loop(lanes.thread_index(), buckets, threads, clear)
    lanes.sync_block()
    lanes.strided_loop(lanes.thread_index(), entries, threads * in_flight, add_batch)
    lanes.sync_block()
