"""Sorting the slots by expert, and scheduling their tiles.

A counting sort. Each block places a run of consecutive slots, once `counting` has told it how many
come before. The slots of an expert stay in order, so the result is `make_plan`'s on every run.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic import counting, lanes
from moe_jax.backends.mosaic.lanes import WARP, Scalar, ceil_div, div, ptx, ptx_value
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.backends.mosaic.prefetching import DURING_SORT, prefetch_chosen
from moe_jax.backends.mosaic.schedule import FIELDS, Schedule, SlotSchedule, make_schedule
from moe_jax.compat import interpreting
from moe_jax.plan import group_bounds, make_plan, most_blocks
from moe_jax.routing.record import is_routed

_HELPERS = 32  # The blocks that only prefetch.


def sort_slots(
    ids: Int[Array, "T k"], num_experts: int, height: int, sms: int, upcoming: Array | None = None
) -> Order:
    """Meanwhile, some of the next kernel's `upcoming` weights [E, ...] are prefetched."""
    if interpreting():
        return sort_slots_with_xla(ids, num_experts, height)
    slots = ids.size
    runs = counting.Runs(slots, WARP * pl.cdiv(slots, WARP * sms))

    def kernel(refs: Refs) -> None:
        helper = lax.axis_index("block") - runs.blocks
        lanes.when(helper < 0)(lambda: sort(refs))
        if upcoming is not None:
            share = refs.upcoming_gmem, refs.ids_gmem, helper, _HELPERS, DURING_SORT
            lanes.when(helper >= 0)(lambda: prefetch_chosen(*share))

    def sort(refs: Refs) -> None:
        counting.count(refs, runs)
        lanes.when(lanes.thread_index() < WARP)(lambda: _lay_out_groups(refs, height, runs.blocks))
        first, stop = runs.own()
        pl.loop(first, stop, step=runs.threads)(lambda i: _place(refs, i, stop, runs.threads))

    shapes = {
        "row_slots": (slots,),
        "slot_rows": (slots,),
        "bounds": (num_experts + 1,),
        "table": (most_blocks(slots, num_experts, height), FIELDS),
        **dict.fromkeys(("used", "leader", "follower"), (1,)),
    }
    outputs = {key: jax.ShapeDtypeStruct(shape, jnp.int32) for key, shape in shapes.items()}
    inputs = {
        "ids": ids.ravel(),
        "tallies": counting.tallies_if_faster(ids.ravel(), num_experts, runs),
        "upcoming": upcoming,
    }
    scratch = counting.counts_buffer(num_experts)
    blocks = runs.blocks + (0 if upcoming is None else _HELPERS)
    arrays = launch("sort", kernel, blocks, runs.warpgroups, inputs, outputs, scratch)
    counters = arrays["leader"], arrays["follower"]
    schedule = Schedule(arrays["table"], arrays["used"], counters, height)
    slot_rows = arrays["slot_rows"].reshape(ids.shape)
    return Order(arrays["row_slots"], slot_rows, arrays["bounds"], schedule)


def leave_unsorted(ids: Int[Array, "1 k"], num_experts: int) -> Order:
    """One token's slots seldom share an expert, so each can stay in its own row.

    There are no groups, and the bounds say only how many experts there are.
    """
    slots = jnp.arange(ids.size, dtype=jnp.int32)
    rows = jnp.where(is_routed(ids, num_experts), slots, ids.size)
    return Order(slots, rows, jnp.zeros(num_experts + 1, jnp.int32), SlotSchedule(ids[0]))


def sort_slots_with_xla(ids: Int[Array, "T k"], num_experts: int, height: int) -> Order:
    """The same result in a dozen launches, for the interpreter and to test the kernel."""
    plan = make_plan(ids, num_experts)
    bounds = group_bounds(plan.counts)
    return Order(plan.row_slots, plan.slot_rows, bounds, make_schedule(bounds, ids.size, height))


def _lay_out_groups(refs: Refs, height: int, blocks: int) -> None:
    """Turn the first row of counts into cursors, and write this block's share of the tiles."""
    experts, lane, block = (
        refs.counts_smem.shape[1] - 1,
        lanes.thread_index(),
        lax.axis_index("block"),
    )

    def scan(turn: Scalar, totals: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        expert = turn * WARP + lane
        bucket = jnp.minimum(expert, experts)
        before = refs.counts_smem[0, bucket]
        rows = jnp.where(expert < experts, before + refs.counts_smem[1, bucket], 0)
        tiles = ceil_div(rows, height)
        first_row, row_total = _running_sum(rows, totals[0])
        first_tile, tile_total = _running_sum(tiles, totals[1])

        @lanes.when(expert <= experts)
        def _set_cursor() -> None:
            refs.counts_smem[0, expert] = first_row + before

        @lanes.when((expert <= experts) & (block == 0))
        def _store_bound() -> None:
            refs.bounds_gmem[expert] = first_row

        def describe(tile: Scalar) -> None:
            for field, value in enumerate((expert, first_tile, first_row, rows)):
                refs.table_gmem[first_tile + tile, field] = value

        lanes.strided_loop(block, tiles, blocks, describe)
        return row_total, tile_total

    _, used = lax.fori_loop(0, pl.cdiv(experts + 1, WARP), scan, (jnp.int32(0), jnp.int32(0)))

    @lanes.when((lane == 0) & (block == 0))
    def _store_used() -> None:
        refs.used_gmem[0] = used
        refs.leader_gmem[0] = refs.follower_gmem[0] = jnp.int32(0)


def _place(refs: Refs, first: Scalar, stop: Scalar, threads: int) -> None:
    """Give a row to one slot in each thread. The warps take turns to move the cursors."""
    slots, skipped = refs.ids_gmem.shape[0], refs.counts_smem.shape[1] - 1
    slot = first + lanes.thread_index()
    bucket = counting.bucket_of(refs, slot)
    (peers,) = ptx("match.any.sync.b32 $0, $1, -1;", bucket, results=1)
    rank = _count_bits(peers & ptx_value("mov.u32 $0, %lanemask_lt;"))

    def take_row() -> Scalar:
        cursor = refs.counts_smem[0, bucket]
        ptx("bar.warp.sync -1;")
        refs.counts_smem[0, bucket] = cursor + _count_bits(peers)
        return cursor + rank

    def one_turn(warp: Scalar, row: Scalar) -> Scalar:
        lanes.sync_block()
        return lanes.cond(warp == div(lanes.thread_index(), WARP), take_row, lambda: row)

    row = lax.fori_loop(0, ceil_div(jnp.minimum(stop - first, threads), WARP), one_turn, rank)

    @lanes.when(slot < stop)
    def _store_rows() -> None:
        refs.row_slots_gmem[row] = jnp.where(bucket == skipped, slots, slot)
        refs.slot_rows_gmem[slot] = jnp.where(bucket == skipped, slots, row)


def _running_sum(value: Scalar, start: Scalar) -> tuple[Scalar, Scalar]:
    """`start` plus the values of the lanes below this one; and plus those of all lanes."""
    total, lane = value, lanes.thread_index()
    for distance in (1, 2, 4, 8, 16):
        (below,) = ptx(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", total, results=1)
        total += jnp.where(lane >= distance, below, 0)
    (whole,) = ptx("shfl.sync.idx.b32 $0, $1, 31, 31, -1;", total, results=1)
    return start + total - value, start + whole


def _count_bits(mask: Scalar) -> Scalar:
    return ptx_value("popc.b32 $0, $1;", mask)
