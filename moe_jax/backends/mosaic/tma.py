"""TMA loads in PTX: Pallas can neither give L2 a hint, nor let each warp issue copies."""

import math

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import WARP, WARPGROUP, WARPS, Boxes, Ref, Scalar, div, rem
from moe_jax.backends.mosaic.smem import LINE, SWIZZLE
from moe_jax.compat import barrier_address, interpreting

_BATCH = 4  # The rows whose numbers a warp reads at once.
_PASS = WARPS * _BATCH


def load(
    source_gmem: Ref,
    index: tuple[Scalar | int | pl.Slice, ...],
    place: Ref,
    barriers: Ref,
    slot: Scalar,
    *,
    swizzled: bool = True,
    once: bool = False,
) -> None:
    """Start copying `source_gmem[index]` to `place`, and arrive on `barriers[slot]`.

    What is read only `once` is the first to leave L2, so that the activations stay there.
    """
    if interpreting():
        plgpu.copy_gmem_to_smem(source_gmem.at[index], place, barriers.at[slot])
        return
    windows = [part if isinstance(part, pl.Slice) else pl.ds(part, 1) for part in index]
    shape = tuple(int(window.size) for window in windows)
    boxes = Boxes(source_gmem, shape, LINE if swizzled else None)
    share = math.prod(shape) * source_gmem.dtype.itemsize // WARPGROUP
    rank = len(windows)
    corner = ", ".join(f"${3 + axis}" for axis in reversed(range(rank)))
    hint, policy = (".L2::cache_hint", ", policy") if once else ("", "")
    text = f"""{{
        .reg .pred leads;
        .reg .b64 policy;
        createpolicy.fractional.L2::evict_first.b64 policy;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {share};
        elect.sync _|leads, -1;
        setp.eq.and.s32 leads, $2, 0, leads;
        @leads {_copy(rank)}{hint} [$0], [${3 + rank}, {{{corner}}}], [$1]{policy};
    }}"""
    target = lanes.shared_address(place, (SWIZZLE,) * swizzled)
    starts = (window.start for window in windows)
    lanes.ptx(text, target, barrier_address(barriers, slot), _warp(), *starts, address_of=boxes)


def load_rows(
    source_gmem: Ref,
    numbers_smem: Ref,
    count: Scalar,
    column: Scalar,
    place: Ref,
    barriers: Ref,
    slot: Scalar,
) -> None:
    """Start copying a line of each of the first `count` rows that `numbers_smem` names, to `place`.

    Each line is a copy of its own, which `barriers[slot]` awaits once the caller has arrived on it.
    Up to three lines after the last are overwritten. Any number is safe: TMA checks its bounds.
    """
    first, most = _BATCH * _warp(), numbers_smem.shape[0]
    passes = lanes.ceil_div(jnp.minimum(count, most) - first, _PASS)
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
    target = lanes.shared_address(place, (SWIZZLE,)) + first * LINE
    numbers = lanes.shared_address(numbers_smem) + 4 * first
    operands = target, numbers, barrier_address(barriers, slot), column, passes
    lines = Boxes(source_gmem, (1, place.shape[1]), LINE)
    lanes.ptx("\n".join([*text, "done: }"]), *operands, address_of=lines)


def _copy(rank: int) -> str:
    return f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"


def _warp() -> Scalar:
    return rem(div(lanes.thread_index(), WARP), WARPS)
