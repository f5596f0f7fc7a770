"""Sorting the slots by expert, and making the table of their row tiles.

A stable counting sort, so the result is `make_plan`'s on every run. A bucket is an expert, and
bucket E takes the skipped slots. Each CTA owns a run of consecutive slots, and in turn

    counts how many slots each bucket has before its run, and in all
    scans those counts into a cursor for each bucket
    gives each slot of its run the next row of its bucket

No CTA waits for another. With few slots, each counts them all. With many, a launch beforehand
makes a histogram of each run, and each CTA adds those up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.launch import Buffer, launch
from moe_jax.backends.mosaic.primitives.ptx import WARP, WARPGROUP, Ref, Scalar, ceil_div, div
from moe_jax.backends.mosaic.schedule.prefetch import DURING_SORT, prefetch_chosen
from moe_jax.backends.mosaic.schedule.work_tiles import FIELDS, Schedule, SlotSchedule
from moe_jax.plan import most_blocks
from moe_jax.routing.record import is_routed

_PREFETCHERS = 32  # CTAs that do nothing else.
_LOADS_IN_FLIGHT = 8
_MOST_WARPGROUPS = 8
_FEWEST_FOR_HISTOGRAMS = 2**15  # slots. Fewer are counted in less time than a launch takes.


class _CountRefs(NamedTuple):
    ids_gmem: Ref  # [n]
    histograms_gmem: Ref | None  # [CTAs · buckets]
    counts_smem: Ref  # [2, buckets]: of the slots before the CTA's run, and of the rest.


class _SortRefs(NamedTuple):
    counting: _CountRefs
    next_weights_gmem: Ref | None
    row_slots_gmem: Ref  # [n]
    slot_rows_gmem: Ref  # [n]
    bounds_gmem: Ref  # [E + 1]
    schedule: Schedule


class _Runs(NamedTuple):
    """Each CTA takes `length` consecutive slots."""

    slots: int
    length: int

    @property
    def ctas(self) -> int:
        return pl.cdiv(self.slots, self.length)

    @property
    def warpgroups(self) -> int:
        return min(_MOST_WARPGROUPS, pl.cdiv(self.slots, WARPGROUP * _LOADS_IN_FLIGHT))

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP

    def own(self) -> tuple[Scalar, Scalar]:
        """Where this CTA's run starts and stops."""
        first = ptx.cta_index() * self.length
        return first, jnp.minimum(first + self.length, self.slots)


class _Entry(NamedTuple):
    bucket: Scalar
    is_before: Any
    amount: Scalar | int = 1


def sort_slots(
    ids: Int[Array, "T k"],
    num_experts: int,
    height: int,
    sms: int,
    next_weights: Array | None = None,
) -> Order:
    """Meanwhile, some of the next kernel's weights [E, ...] are prefetched."""
    slots = ids.size
    runs = _Runs(slots, WARP * pl.cdiv(slots, WARP * sms))

    def kernel(refs: _SortRefs) -> None:
        prefetcher = ptx.cta_index() - runs.ctas
        ptx.when(prefetcher < 0)(lambda: sort(refs))
        if next_weights is not None:

            @ptx.when(prefetcher >= 0)
            def _prefetch() -> None:
                source = refs.next_weights_gmem, refs.counting.ids_gmem
                prefetch_chosen(*source, prefetcher, _PREFETCHERS, DURING_SORT)

    def sort(refs: _SortRefs) -> None:
        _count(refs.counting, runs)
        ptx.when(ptx.thread_index() < WARP)(lambda: _scan_counts(refs, runs.ctas))
        first, stop = runs.own()
        pl.loop(first, stop, step=runs.threads)(lambda i: _assign_rows(refs, i, stop, runs.threads))

    table = _integers(most_blocks(slots, num_experts, height), FIELDS)
    refs = _SortRefs(
        _with_histograms_if_faster(ids.ravel(), num_experts, runs),
        next_weights,
        row_slots_gmem=_integers(slots),
        slot_rows_gmem=_integers(slots),
        bounds_gmem=_integers(num_experts + 1),
        schedule=Schedule(table, _integers(1), (_integers(1), _integers(1)), height),
    )
    ctas = runs.ctas + (0 if next_weights is None else _PREFETCHERS)
    out = launch("sort", kernel, ctas, runs.warpgroups, refs)
    slot_rows = out.slot_rows_gmem.reshape(ids.shape)
    return Order(out.row_slots_gmem, slot_rows, out.bounds_gmem, out.schedule)


def leave_unsorted(ids: Int[Array, "1 k"], num_experts: int) -> Order:
    """One token's slots seldom share an expert, so each can stay in its own row.

    There are no groups, and the bounds say only how many experts there are.
    """
    slots = jnp.arange(ids.size, dtype=jnp.int32)
    rows = jnp.where(is_routed(ids, num_experts), slots[None], ids.size)
    return Order(slots, rows, jnp.zeros(num_experts + 1, jnp.int32), SlotSchedule(ids[0]))


def _integers(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _with_histograms_if_faster(ids: Int[Array, " n"], num_experts: int, runs: _Runs) -> _CountRefs:
    buckets = num_experts + 1
    size = runs.ctas * buckets
    plain = _CountRefs(ids, None, Buffer((2, buckets), jnp.int32))
    if runs.slots < max(_FEWEST_FOR_HISTOGRAMS, 1.5 * size):
        return plain

    def kernel(refs: _CountRefs) -> None:
        out_gmem: Ref = refs.histograms_gmem

        def store(bucket: Scalar) -> None:
            out_gmem[ptx.cta_index() * buckets + bucket] = refs.counts_smem[0, bucket]

        first, stop = runs.own()
        _add_up(refs, runs, stop - first, lambda i: _Entry(_bucket_of(refs, first + i), True))
        ptx.strided_loop(ptx.thread_index(), buckets, runs.threads, store)

    refs = plain._replace(histograms_gmem=_integers(size))
    return launch("histogram", kernel, runs.ctas, runs.warpgroups, refs)


def _count(refs: _CountRefs, runs: _Runs) -> None:
    """Fill `counts_smem`, from the histograms if there are any."""
    histograms_gmem = refs.histograms_gmem
    if histograms_gmem is None:
        first, _ = runs.own()
        _add_up(refs, runs, runs.slots, lambda slot: _Entry(_bucket_of(refs, slot), slot < first))
        return
    size, buckets = histograms_gmem.shape[0], refs.counts_smem.shape[1]

    def read(place: Scalar) -> _Entry:
        is_before = place < ptx.cta_index() * buckets
        amount = histograms_gmem[jnp.minimum(place, size - 1)]
        return _Entry(ptx.rem(place, buckets), is_before, amount)

    _add_up(refs, runs, size, read)


def _bucket_of(refs: _CountRefs, slot: Scalar) -> Scalar:
    """The slot's expert; or E if its id names none, or if it lies past the last slot."""
    slots, experts = refs.ids_gmem.shape[0], refs.counts_smem.shape[1] - 1
    expert = refs.ids_gmem[jnp.minimum(slot, slots - 1)]
    return jnp.where((slot < slots) & is_routed(expert, experts), expert, experts)


def _add_up(
    refs: _CountRefs, runs: _Runs, entries: Scalar | int, read: Callable[[Scalar], _Entry]
) -> None:
    """Set the counts to the sums of so many entries. `read` is also asked for a few more."""
    buckets, threads = refs.counts_smem.shape[1], runs.threads
    most = entries if isinstance(entries, int) else runs.length
    in_flight = min(_LOADS_IN_FLIGHT, pl.cdiv(most, threads))
    counts = ptx.shared_address(refs.counts_smem)
    add = "{ .reg .pred p; setp.ne.s32 p, $0, 0; @p red.shared.add.u32 [$1], $2; }"

    def clear(bucket: Scalar) -> None:
        refs.counts_smem[0, bucket] = refs.counts_smem[1, bucket] = jnp.int32(0)

    def add_batch(start: Scalar) -> None:
        batch = [start + load * threads for load in range(in_flight)]
        for index, (bucket, is_before, amount) in [(index, read(index)) for index in batch]:
            address = counts + 4 * jnp.where(is_before, bucket, buckets + bucket)
            ptx.asm(add, index < entries, address, amount)

    ptx.strided_loop(ptx.thread_index(), buckets, threads, clear)
    ptx.sync_cta()
    ptx.strided_loop(ptx.thread_index(), entries, threads * in_flight, add_batch)
    ptx.sync_cta()


def _scan_counts(refs: _SortRefs, ctas: int) -> None:
    """One warp makes cursors of the first row of counts, and writes the CTA's part of the table."""
    counts_smem = refs.counting.counts_smem
    schedule: Ref = refs.schedule
    experts, lane, cta = counts_smem.shape[1] - 1, ptx.thread_index(), ptx.cta_index()

    def scan(batch: Scalar, totals: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        expert = batch * WARP + lane
        bucket = jnp.minimum(expert, experts)
        before = counts_smem[0, bucket]
        rows = jnp.where(expert < experts, before + counts_smem[1, bucket], 0)
        tiles = ceil_div(rows, schedule.height)
        first_row, row_total = _running_sum(rows, totals[0])
        first_tile, tile_total = _running_sum(tiles, totals[1])

        @ptx.when(expert <= experts)
        def _set_cursor() -> None:
            counts_smem[0, expert] = first_row + before

        @ptx.when((expert <= experts) & (cta == 0))
        def _store_bound() -> None:
            refs.bounds_gmem[expert] = first_row

        def describe(tile: Scalar) -> None:
            for field, value in enumerate((expert, first_tile, first_row, rows)):
                schedule.table[first_tile + tile, field] = value

        ptx.strided_loop(cta, tiles, ctas, describe)
        return row_total, tile_total

    _, used = lax.fori_loop(0, pl.cdiv(experts + 1, WARP), scan, (jnp.int32(0), jnp.int32(0)))

    @ptx.when((lane == 0) & (cta == 0))
    def _store_used() -> None:
        schedule.used[0] = used
        for counter_gmem in schedule.counters:
            counter_gmem[0] = jnp.int32(0)


def _assign_rows(refs: _SortRefs, first: Scalar, stop: Scalar, threads: int) -> None:
    """Give a row to one slot in each thread. The warps move the cursors one after another."""
    ids_gmem, _, cursors_smem = refs.counting
    slots, skipped = ids_gmem.shape[0], cursors_smem.shape[1] - 1
    slot = first + ptx.thread_index()
    bucket = _bucket_of(refs.counting, slot)
    (peers,) = ptx.asm("match.any.sync.b32 $0, $1, -1;", bucket, results=1)
    rank = ptx.count_bits(peers & ptx.pure_asm("mov.u32 $0, %lanemask_lt;"))

    def take_row() -> Scalar:
        cursor = cursors_smem[0, bucket]
        ptx.asm("bar.warp.sync -1;")
        cursors_smem[0, bucket] = cursor + ptx.count_bits(peers)
        return cursor + rank

    def one_warp(warp: Scalar, row: Scalar) -> Scalar:
        ptx.sync_cta()
        return ptx.cond(warp == div(ptx.thread_index(), WARP), take_row, lambda: row)

    row = lax.fori_loop(0, ceil_div(jnp.minimum(stop - first, threads), WARP), one_warp, rank)

    @ptx.when(slot < stop)
    def _store_rows() -> None:
        refs.row_slots_gmem[row] = jnp.where(bucket == skipped, slots, slot)
        refs.slot_rows_gmem[slot] = jnp.where(bucket == skipped, slots, row)


def _running_sum(value: Scalar, start: Scalar) -> tuple[Scalar, Scalar]:
    """`start` plus the values of the lanes below this one; and plus those of all lanes."""
    total, lane = value, ptx.thread_index()
    for distance in (1, 2, 4, 8, 16):
        (below,) = ptx.asm(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", total, results=1)
        total += jnp.where(lane >= distance, below, 0)
    (whole,) = ptx.asm("shfl.sync.idx.b32 $0, $1, 31, 31, -1;", total, results=1)
    return start + total - value, start + whole
