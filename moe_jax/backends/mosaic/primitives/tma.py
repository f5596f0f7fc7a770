"""TMA loads in PTX: Pallas can neither give L2 a hint, nor let each warp issue copies."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import (
    WARPGROUP,
    WARPS,
    Ref,
    Scalar,
    TensorMap,
    warp_index,
)
from moe_jax.backends.mosaic.primitives.smem import LINE, QUARTER, SLAB, SWIZZLE, line_address
from moe_jax.compat import barrier_address, interpreting
from moe_jax.routing.record import is_routed

_BATCH = 4  # The rows whose numbers a warp reads at once.
_PASS = WARPS * _BATCH
_RUN = 16  # rows

Index = tuple[Any, ...]  # An integer or a `pl.Slice` for each axis.


def load(
    source_gmem: Ref,
    index: Index,
    target_smem: Ref,
    barriers: Ref,
    stage: Scalar,
    *,
    swizzled: bool = True,
    once: bool = False,
) -> None:
    """Start copying `source_gmem[index]` to the target, and arrive on `barriers[stage]`.

    What is read only `once` is the first to leave L2, so that the activations stay there.
    """
    if interpreting():
        if source_gmem.at[index].shape == target_smem.shape:
            plgpu.copy_gmem_to_smem(source_gmem.at[index], target_smem, barriers.at[stage])
        else:
            _load_by_indexing(source_gmem, index, target_smem)
            plgpu.barrier_arrive(barriers.at[stage])
        return
    starts, box = _box(index)
    source = TensorMap(source_gmem, box, LINE if swizzled else None)
    bytes_per_thread = math.prod(box) * source_gmem.dtype.itemsize // WARPGROUP
    rank, corner = len(box), _corner(box, 3)
    hint, policy = (".L2::cache_hint", ", policy") if once else ("", "")
    text = f"""{{
        .reg .pred leads;
        .reg .b64 policy;
        createpolicy.fractional.L2::evict_first.b64 policy;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {bytes_per_thread};
        elect.sync _|leads, -1;
        setp.eq.and.s32 leads, $2, 0, leads;
        @leads {_copy(rank)}{hint} [$0], [${3 + rank}, {corner}], [$1]{policy};
    }}"""
    target = ptx.shared_address(target_smem, (SWIZZLE,) * swizzled)
    ptx.asm(
        text, target, barrier_address(barriers, stage), warp_index(), *starts, address_of=source
    )


def load_run(
    source_gmem: Ref,
    first: Scalar,
    count: Scalar,
    column: Scalar,
    target_smem: Ref,
    barriers: Ref,
    stage: Scalar,
) -> None:
    """As `load`, for a line of `count` rows from the `first`, or of up to 15 more.

    Each warp copies every fourth run of 16. The rest of the target holds anything.
    """
    most, width = target_smem.shape
    if interpreting():
        load(source_gmem, (pl.ds(first, most), pl.ds(column, width)), target_smem, barriers, stage)
        return
    text = ["{ .reg .pred leads, p; .reg .b32 row;", "elect.sync _|leads, -1;"]
    text += ["mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;"]
    for top in range(0, most, WARPS * _RUN):
        text += [f"setp.gt.and.s32 p, $3, {top}, leads; add.s32 row, $4, {top};"]
        text += [f"@p {_copy(2)} [$0 + {top * LINE}], [$6, {{$5, row}}], [$1];"]
    own = _RUN * warp_index()
    bytes_per_thread = ptx.ceil_div(count, _RUN) * (_RUN * LINE // WARPGROUP)
    target = ptx.shared_address(target_smem, (SWIZZLE,)) + own * LINE
    operands = target, barrier_address(barriers, stage), bytes_per_thread, count - own, first + own
    source = TensorMap(source_gmem, (_RUN, width), LINE)
    ptx.asm("\n".join([*text, "}"]), *operands, column, address_of=source)


def load_quarters(
    source_gmem: Ref, index: Index, quarters_smem: Ref, first: Scalar, barriers: Ref, stage: Scalar
) -> None:
    """Start copying a window 32 bytes wide to the stage's quarter lines, from the `first` on.

    `barriers[stage]` awaits it once the caller has arrived.
    """
    starts, box = _box(index)
    if interpreting():
        target_smem = quarters_smem.at[stage, pl.ds(first, math.prod(box[:-1]))]
        _load_by_indexing(source_gmem, index, target_smem)
        return
    text = f"""{{
        .reg .pred leads;
        elect.sync _|leads, -1;
        setp.eq.and.s32 leads, $2, 0, leads;
        @leads mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$1], {math.prod(box[:-1]) * QUARTER};
        @leads {_copy(len(box))} [$0], [${3 + len(box)}, {_corner(box, 3)}], [$1];
    }}"""
    operands = (
        line_address(quarters_smem, stage, first),
        barrier_address(barriers, stage),
        warp_index(),
    )
    ptx.asm(text, *operands, *starts, address_of=TensorMap(source_gmem, box, QUARTER))


def load_stacked(
    source_gmem: Ref, row: Scalar, column: Scalar, target_smem: Ref, barrier: Ref
) -> None:
    """Load the same window of each matrix of [parts, M, N], one below the other, arriving once."""
    parts = source_gmem.shape[0]
    box = (parts, target_smem.shape[0] // parts, SLAB)
    index = pl.ds(0, parts), pl.ds(row, box[1]), pl.ds(column, SLAB)
    if interpreting():
        _load_by_indexing(source_gmem, index, target_smem)
        plgpu.barrier_arrive(barrier)
    else:
        plgpu.copy_gmem_to_smem(source_gmem.at[index], target_smem.reshape(box), barrier)


def store(source_smem: Ref, target_gmem: Ref, index: Index, *, add: bool) -> None:
    """Start copying to `target_gmem[index]`, or adding there, in the caller's next commit group."""
    if add and interpreting():  # The interpreter has no reductions.
        *leading, rows, columns = index
        places = *leading, *jnp.ix_(*(it.start + jnp.arange(it.size) for it in (rows, columns)))
        target_gmem[...] = target_gmem[...].at[places].add(source_smem[...], mode="drop")
        ptx.fence_proxies()
        return
    target, reduction = target_gmem.at[index], "add" if add else None
    plgpu.copy_smem_to_gmem(source_smem, target, commit_group=False, reduction_op=reduction)  # type: ignore[arg-type]


def can_load_rows() -> bool:
    """`load_rows` has no twin. Where it cannot run, `cp_async` must bring every row."""
    return not interpreting()


def load_rows(
    source_gmem: Ref,
    numbers_smem: Ref,
    count: Scalar,
    column: Scalar,
    target_smem: Ref,
    barriers: Ref,
    stage: Scalar,
) -> None:
    """Start copying a line of each of the first `count` rows that `numbers_smem` names.

    Each line is a copy of its own, which `barriers[stage]` awaits once the caller has arrived.
    Up to three lines after the last are overwritten. Any number is safe: TMA checks its bounds.
    """
    first, most = _BATCH * warp_index(), numbers_smem.shape[0]
    passes = ptx.ceil_div(jnp.minimum(count, most) - first, _PASS)
    rows = ", ".join(f"row{i}" for i in range(_BATCH))
    text = ["{ .reg .pred p; .reg .b32 bytes, row<4>;", "elect.sync _|p, -1; @!p bra done;"]
    text += [f"mul.lo.s32 bytes, $4, {_BATCH * LINE};"]
    text += ["mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$2], bytes;"]
    for top in range(0, most, _PASS):
        text += [f"ld.shared.v4.b32 {{{rows}}}, [$1 + {4 * top}];"]
        text += [f"setp.le.s32 p, $4, {top // _PASS}; @p bra done;"]
        text += [
            f"{_copy(2)} [$0 + {(top + i) * LINE}], [$5, {{$3, row{i}}}], [$2];"
            for i in range(_BATCH)
        ]
    target = ptx.shared_address(target_smem, (SWIZZLE,)) + first * LINE
    numbers = ptx.shared_address(numbers_smem) + 4 * first
    operands = target, numbers, barrier_address(barriers, stage), column, passes
    source = TensorMap(source_gmem, (1, target_smem.shape[1]), LINE)
    ptx.asm("\n".join([*text, "done: }"]), *operands, address_of=source)


def prefetch(matrices_gmem: Ref, expert: Scalar, piece: Scalar, size: int) -> None:
    """Let the CTA's first thread ask L2 for the expert's `piece`-th run of about `size` bytes."""
    if interpreting():  # It changes nothing but the speed.
        return
    count, *sides = matrices_gmem.shape
    whole = math.prod(sides) * matrices_gmem.dtype.itemsize
    size = min(whole, size // LINE * LINE)
    text = f"""{{
        .reg .pred wanted;
        .reg .u64 at, expert;
        setp.ne.s32 wanted, $0, 0;
        cvta.to.global.u64 at, $3;
        cvt.u64.u32 expert, $1;
        mad.lo.u64 at, expert, {whole}, at;
        mad.wide.u32 at, $2, {size}, at;
        @wanted cp.async.bulk.prefetch.L2.global [at], {size};
    }}"""
    wanted = is_routed(expert, count) & (ptx.thread_index() == 0)
    ptx.asm(text, wanted, expert, ptx.rem(piece, whole // size), address_of=matrices_gmem)


def prefetch_window(source_gmem: Ref, index: Index) -> None:
    """Let the warpgroup's first thread ask L2 for `source_gmem[index]`."""
    if interpreting():
        return
    starts, box = _box(index)
    prefetch = f"cp.async.bulk.prefetch.tensor.{len(box)}d.L2.global.tile"
    text = f"""{{
        .reg .pred leads;
        setp.eq.s32 leads, $0, 0;
        @leads {prefetch} [${1 + len(box)}, {_corner(box, 1)}];
    }}"""
    thread = ptx.rem(ptx.thread_index(), WARPGROUP)
    ptx.asm(text, thread, *starts, address_of=TensorMap(source_gmem, box, None))


def _box(index: Index) -> tuple[list[Any], tuple[int, ...]]:
    """A window's start and size on every axis."""
    windows = [part if isinstance(part, pl.Slice) else pl.ds(part, 1) for part in index]
    return [window.start for window in windows], tuple(int(window.size) for window in windows)


def _corner(box: tuple[int, ...], first: int) -> str:
    """The coordinates of a copy, innermost first, from the operands that begin at $`first`."""
    return "{" + ", ".join(f"${first + axis}" for axis in reversed(range(len(box)))) + "}"


def _load_by_indexing(source_gmem: Ref, index: Index, target_smem: Ref) -> None:
    """For the interpreter, which cannot reshape a ref. As with TMA, all past an edge is zero."""
    starts, box = _box(index)
    padded = jnp.pad(source_gmem[...], [(0, size) for size in box])
    target_smem[...] = jax.lax.dynamic_slice(padded, starts, box).reshape(target_smem.shape)


def _copy(rank: int) -> str:
    return f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
