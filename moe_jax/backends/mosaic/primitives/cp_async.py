"""Gathering rows into swizzled lines with `cp.async`.

Each thread of the producer copies 16-byte pieces: eight threads to a 128-byte line, and so 16 rows
to a pass. Whatever lies past the last column is filled with zeros. The copies go through the
generic proxy and the tensor cores read through the async one, so a consumer must fence. In the
interpreter, plain indexing stands in.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import LINE, line_address
from moe_jax.compat import barrier_address, interpreting

_PASS = 16  # rows
_PIECE = 16  # bytes
_NO_ROW = -1

RowOf = Callable[[Scalar], Scalar]


def find_rows(row_of: RowOf, first: Scalar | int, count: Scalar, height: int) -> list[Scalar]:
    """The source rows that this thread copies, of a tile with `count` rows from `first`."""
    if interpreting():
        offsets = [jnp.int32(row) for row in range(height)]
    else:
        offsets = [div(_thread(), 8) + row for row in range(0, height, _PASS)]
    last = count - 1  # Loads that need no branch are in flight together.
    return [jnp.where(i < count, row_of(first + jnp.minimum(i, last)), _NO_ROW) for i in offsets]


def copy_rows(
    source_gmem: Ref,
    rows: list[Scalar],
    column: Scalar,
    lines_smem: Ref,
    stage: Scalar,
    top: int,
    *,
    pad: bool,
) -> None:
    """Start filling `lines_smem[stage, top:]` from `rows` of the source, beginning at `column`.

    The lines after the last row become zeros if `pad`, and otherwise hold anything.
    """
    if interpreting():
        picked = jnp.stack(rows)[:, None], column + jnp.arange(lines_smem.shape[-1])
        tile = (
            source_gmem[...].at[picked].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )
        lines_smem[stage, pl.ds(top, len(rows))] = tile
        return

    itemsize, piece, line = lines_smem.dtype.itemsize, rem(_thread(), 8), div(_thread(), 8)
    source_bytes = itemsize * source_gmem.shape[1]
    # The swizzle permutes the pieces of each line.
    target = line_address(lines_smem, stage, top + line) + (piece ^ rem(line, 8)) * _PIECE
    locate = f"""
        .reg .pred no_row, zero;
        .reg .u64 from;
        setp.lt.s32 no_row, $1, 0;
        setp.ge.or.s32 zero, $2, {source_bytes}, no_row;
        cvta.to.global.u64 from, $3;
        mad.wide.u32 from, $2, 1, from;
        mad.wide.u32 from, $1, {source_bytes}, from;"""
    copy = f"{'' if pad else '@!no_row'} cp.async.cg.shared.global.L2::256B"
    byte = itemsize * column + piece * _PIECE
    for index, row in enumerate(rows):
        text = f"{{ {locate} {copy} [$0 + {index * _PASS * LINE}], [from], {_PIECE}, zero; }}"
        ptx.asm(text, target, row, byte, address_of=source_gmem)


def find_words(index_of: Callable[[Scalar], Scalar], count: int) -> list[Scalar]:
    """Where this thread's word of `count` lies, for `copy_words`."""
    if interpreting():
        return [index_of(jnp.int32(word)) for word in range(count)]
    return [index_of(jnp.minimum(_thread(), count - 1))]


def copy_words(
    source_gmem: Ref, words: list[Scalar], offset: Scalar, words_smem: Ref, stage: Scalar, line: int
) -> None:
    """Start filling `words_smem[stage, line]` with the 4-byte `words`, `offset` further on."""
    if interpreting():
        words_smem[stage, line] = source_gmem[...].ravel()[jnp.stack(words) + offset]
        return
    _, lines, count = words_smem.shape
    copy = f"""{{
        .reg .pred mine;
        .reg .u64 from;
        setp.lt.s32 mine, $2, {count};
        cvta.to.global.u64 from, $3;
        mad.wide.u32 from, $1, 4, from;
        @mine cp.async.ca.shared.global [$0], [from], 4;
    }}"""
    target = ptx.shared_address(words_smem) + 4 * ((stage * lines + line) * count + _thread())
    ptx.asm(copy, target, words[0] + offset, _thread(), address_of=source_gmem)


def arrive_when_copied(barriers: Ref, stage: Scalar) -> None:
    """Arrive on `barriers[stage]` when the copies so far have landed, without waiting for them."""
    if interpreting():
        plgpu.commit_smem()
        plgpu.barrier_arrive(barriers.at[stage])
    else:
        address = barrier_address(barriers, stage)
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", address)


def _thread() -> Scalar:
    """Within its warpgroup."""
    return lax.bitwise_and(ptx.thread_index(), ptx.WARPGROUP - 1)
