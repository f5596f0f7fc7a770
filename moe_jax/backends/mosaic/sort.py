"""Sorting the slots by expert, and scheduling their tiles, in one launch.

A counting sort. Each block places a run of consecutive slots. To know where they go without
waiting for the others, it first counts all the slots itself: those before its run, and the rest.
The slots of an expert stay in order, so the result is `make_plan`'s, and the same on every run.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import WARP, WARPGROUP, Scalar, ceil_div, ptx, ptx_value
from moe_jax.backends.mosaic.launch import Refs, launch
from moe_jax.backends.mosaic.schedule import FIELDS, Schedule, SlotSchedule, make_schedule
from moe_jax.compat import interpreting
from moe_jax.plan import group_bounds, make_plan, most_blocks
from moe_jax.routing.record import is_routed

_LOADS_IN_FLIGHT = 8
_MOST_WARPGROUPS = 8


def sort_slots(ids: Int[Array, "T k"], num_experts: int, height: int, sms: int) -> Order:
    if interpreting():
        return sort_slots_with_xla(ids, num_experts, height)
    slots = ids.size
    run = WARP * pl.cdiv(slots, WARP * sms)
    blocks = pl.cdiv(slots, run)
    warpgroups = min(_MOST_WARPGROUPS, pl.cdiv(slots, WARPGROUP * _LOADS_IN_FLIGHT))

    def kernel(refs: Refs) -> None:
        first = lax.axis_index("block") * run
        _count(refs, first, warpgroups * WARPGROUP)

        @pl.when(lanes.thread_index() < WARP)
        def _first_warp() -> None:
            _lay_out_groups(refs, height, blocks)
            pl.loop(first, jnp.minimum(first + run, slots), step=WARP)(lambda i: _place(refs, i))

    shapes = {
        "row_slots": (slots,),
        "slot_rows": (slots,),
        "bounds": (num_experts + 1,),
        "table": (most_blocks(slots, num_experts, height), FIELDS),
        "used": (1,),
    }
    outputs = {key: jax.ShapeDtypeStruct(shape, jnp.int32) for key, shape in shapes.items()}
    # Bucket E takes the skipped slots. Once read, the first row turns into each bucket's cursor.
    scratch = {"counts_smem": plgpu.SMEM((2, num_experts + 1), jnp.int32)}
    arrays = launch("sort", kernel, blocks, warpgroups, {"ids": ids.ravel()}, outputs, scratch)
    schedule = Schedule(arrays["table"], arrays["used"], height)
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


def _count(refs: Refs, first: Scalar, threads: int) -> None:
    """Count each bucket's slots before slot `first`, and from there on."""
    slots, buckets = refs.ids_gmem.shape[0], refs.counts_smem.shape[1]
    in_flight = min(_LOADS_IN_FLIGHT, pl.cdiv(slots, threads))
    counts = lanes.shared_address(refs.counts_smem)

    def clear(bucket: Scalar) -> None:
        refs.counts_smem[0, bucket] = refs.counts_smem[1, bucket] = jnp.int32(0)

    def tally(start: Scalar) -> None:
        batch = [start + load * threads for load in range(in_flight)]
        for slot, bucket in [(slot, _bucket(refs, slot)) for slot in batch]:
            address = counts + 4 * jnp.where(slot < first, bucket, buckets + bucket)
            ptx("red.shared.add.u32 [$0], 1;", address)

    lanes.strided_loop(lanes.thread_index(), buckets, threads, clear)
    lanes.sync_block()
    lanes.strided_loop(lanes.thread_index(), slots, threads * in_flight, tally)
    lanes.sync_block()


def _lay_out_groups(refs: Refs, height: int, blocks: int) -> None:
    """Turn counts into cursors, 32 buckets at a time, and write this block's share of tiles."""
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

        @pl.when(expert <= experts)
        def _set_cursor() -> None:
            refs.counts_smem[0, expert] = first_row + before

        @pl.when((expert <= experts) & (block == 0))
        def _store_bound() -> None:
            refs.bounds_gmem[expert] = first_row

        def describe(tile: Scalar) -> None:
            for field, value in enumerate((expert, first_tile, first_row, rows)):
                refs.table_gmem[first_tile + tile, field] = value

        lanes.strided_loop(block, tiles, blocks, describe)
        return row_total, tile_total

    _, used = lax.fori_loop(0, pl.cdiv(experts + 1, WARP), scan, (jnp.int32(0), jnp.int32(0)))

    @pl.when((lane == 0) & (block == 0))
    def _store_used() -> None:
        refs.used_gmem[0] = used


def _place(refs: Refs, first: Scalar) -> None:
    """Give rows to the 32 slots from `first`. Slots of one bucket take them in lane order."""
    slots, skipped = refs.ids_gmem.shape[0], refs.counts_smem.shape[1] - 1
    slot = first + lanes.thread_index()
    bucket = _bucket(refs, slot)
    (peers,) = ptx("match.any.sync.b32 $0, $1, -1;", bucket, results=1)
    rank = _count_bits(peers & ptx_value("mov.u32 $0, %lanemask_lt;"))
    _sync_warp()
    row = refs.counts_smem[0, bucket] + rank
    _sync_warp()

    @pl.when(rank == 0)
    def _move_cursor() -> None:
        refs.counts_smem[0, bucket] = row + _count_bits(peers)

    @pl.when(slot < slots)
    def _store_rows() -> None:
        refs.row_slots_gmem[row] = jnp.where(bucket == skipped, slots, slot)
        refs.slot_rows_gmem[slot] = jnp.where(bucket == skipped, slots, row)


def _bucket(refs: Refs, slot: Scalar) -> Scalar:
    """The slot's expert; or E if its id names none, or if it lies past the last slot."""
    slots, experts = refs.ids_gmem.shape[0], refs.counts_smem.shape[1] - 1
    expert = refs.ids_gmem[jnp.minimum(slot, slots - 1)]
    return jnp.where((slot < slots) & (expert >= 0) & (expert < experts), expert, experts)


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


def _sync_warp() -> None:
    ptx("bar.warp.sync -1;")
