"""Loading scattered rows into a swizzled tile.

Hopper's TMA cannot gather, so each lane of the producer copies 16-byte pieces with `cp.async`:
eight lanes to a 128-byte line, and so 16 rows to a pass. Whatever lies past the last row or
column is filled with zeros. In the interpreter, plain indexing stands in.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax import compat
from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.smem import LINE, address, line_width

_PASS = 16  # rows
_PIECE = 16  # bytes
_NO_ROW = -1

RowOf = Callable[[Scalar], Scalar]


def source_row(row_slots_gmem: Ref | None, source_gmem: Ref) -> RowOf:
    """Finds a sorted row in a source that has a row for each token or slot, or is sorted too."""
    if row_slots_gmem is None:
        return lambda row: row
    slots_per_row = row_slots_gmem.shape[0] // source_gmem.shape[0]
    return lambda row: div(row_slots_gmem[row], slots_per_row)


def find_rows(row_of: RowOf, first: Scalar, count: Scalar, height: int) -> list[Scalar]:
    """The source rows that this lane copies, when a tile begins with `count` rows from `first`."""
    if compat.interpreting():
        offsets = [jnp.int32(row) for row in range(height)]
    else:
        offsets = [div(_lane(), 8) + row for row in range(0, height, _PASS)]
    last = count - 1  # Loads that need no branch are in flight together.
    return [jnp.where(i < count, row_of(first + jnp.minimum(i, last)), _NO_ROW) for i in offsets]


def copy_rows(
    source_gmem: Ref, rows: list[Scalar], column: Scalar, buffer: Ref, slot: Scalar, top: int = 0
) -> None:
    """Start filling `buffer[slot, top:]` from `rows` of the source, beginning at `column`."""
    _, height, width = buffer.shape
    if compat.interpreting():
        picked = jnp.stack(rows)[:, None], column + jnp.arange(width)
        tile = (
            source_gmem[...].at[picked].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )
        buffer[slot, pl.ds(top, len(rows))] = tile
        return

    itemsize = buffer.dtype.itemsize
    slabs, source_bytes = width // line_width(buffer.dtype), itemsize * source_gmem.shape[1]
    piece, line, band = rem(_lane(), 8), rem(div(_lane(), 8), 8), div(_lane(), 64)
    # Tiles of 8 lines follow each other along a row of slabs. The swizzle permutes each line.
    target = address(buffer) + ((slot * height + top) * slabs) * LINE
    target += (band * 8 * slabs + line) * LINE + (piece ^ line) * _PIECE
    copy = f"""{{
        .reg .pred skip;
        .reg .u64 from;
        setp.lt.s32 skip, $1, 0;
        setp.ge.or.s32 skip, $2, {source_bytes}, skip;
        cvta.to.global.u64 from, $3;
        mad.wide.u32 from, $2, 1, from;
        mad.wide.u32 from, $1, {source_bytes}, from;
        cp.async.cg.shared.global.L2::256B [$0], [from], {_PIECE}, skip;
    }}"""
    for slab in range(slabs):
        byte = itemsize * column + slab * LINE + piece * _PIECE
        for index, row in enumerate(rows):
            offset = (index * _PASS * slabs + slab * 8) * LINE
            lanes.ptx(copy, target + offset, row, byte, address_of=source_gmem)


def find_words(index_of: Callable[[Scalar], Scalar], count: int) -> list[Scalar]:
    """Where this lane's word of `count` lies, for `copy_words`."""
    if compat.interpreting():
        return [index_of(jnp.int32(word)) for word in range(count)]
    return [index_of(jnp.minimum(_lane(), count - 1))]


def copy_words(
    source_gmem: Ref, words: list[Scalar], offset: Scalar, buffer: Ref, slot: Scalar
) -> None:
    """Start filling `buffer[slot]` with 4-byte `words` of the source, each `offset` further on."""
    if compat.interpreting():
        buffer[slot] = source_gmem[...].ravel()[jnp.stack(words) + offset]
        return
    count = buffer.shape[1]
    copy = f"""{{
        .reg .pred mine;
        .reg .u64 from;
        setp.lt.s32 mine, $2, {count};
        cvta.to.global.u64 from, $3;
        mad.wide.u32 from, $1, 4, from;
        @mine cp.async.ca.shared.global [$0], [from], 4;
    }}"""
    target = lanes.shared_address(buffer) + 4 * (slot * count + _lane())
    lanes.ptx(copy, target, words[0] + offset, _lane(), address_of=source_gmem)


def arrive_when_copied(barriers: Ref, slot: Scalar) -> None:
    """Arrive on `barriers[slot]` when the copies so far have landed, without waiting for them."""
    if compat.interpreting():
        plgpu.commit_smem()
        plgpu.barrier_arrive(barriers.at[slot])
    else:
        compat.arrive_after_copies(barriers, slot)


def show_to_tensor_cores() -> None:
    """`cp.async` writes through another proxy than wgmma reads, so a consumer must fence."""
    if not compat.interpreting():
        lanes.ptx("fence.proxy.async.shared::cta;")


def _lane() -> Scalar:
    return lax.bitwise_and(lanes.thread_index(), lanes.WARPGROUP - 1)
