"""The way out of a kernel: registers to shared memory, and from there by TMA.

Each consumer has a few buffers and uses them in turn, a chunk of a tile at a time, so that it
writes one chunk while the ones before are still leaving.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.lanes import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.pipeline import Job, Refs
from moe_jax.backends.mosaic.smem import Buffer, by_rows, lines
from moe_jax.backends.mosaic.tiles import Tiles

Target = Callable[[pl.Slice], Ref]  # Given some of the sorted rows, their window of an output.


class Piece(NamedTuple):
    """One slab of a chunk of results, and where it belongs."""

    values: Float[Array, "64 chunk"]  # Features by rows, as the accumulators hold them.
    target: Target


def columns_of(out_gmem: Ref, *index: Any) -> Target:
    """The target `out_gmem[rows, *index]`."""
    return lambda rows: out_gmem.at[(rows, *index)]


def staged_chunk(tiles: Tiles, pieces: int, dtype: jnp.dtype) -> Buffer:
    return lines(tiles.chunk, dtype).repeated(pieces)


def stage(refs: Refs, turn: int, values: Sequence[Array], *, transpose: bool) -> list[Ref]:
    """Put the `turn`-th chunk of a job in shared memory. The caller commits its copies."""
    depth = refs.out_smem.shape[1]
    if turn == 0 or turn >= depth:  # A short tile may have left off at any buffer.
        plgpu.wait_smem_to_gmem(0 if turn == 0 else depth - 1, wait_read_only=True)
    places = [(refs.consumer, turn % depth, output) for output in range(len(values))]
    for place, value in zip(places, values, strict=True):
        buffer = refs.out_smem.at[place]
        (buffer.transpose((1, 0)) if transpose else buffer)[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    return [by_rows(refs.out_smem).at[place] for place in places]


def store_rows(refs: Refs, job: Job, turn: int, pieces: Sequence[Piece]) -> None:
    """Store the `turn`-th chunk of a row tile, and no row beyond the tile's last."""
    buffers = stage(refs, turn, [piece.values for piece in pieces], transpose=True)
    top = turn * buffers[0].shape[0]
    copy_out(buffers, [piece.target for piece in pieces], job.first_row + top, job.rows - top)


def copy_out(
    buffers: Sequence[Ref], targets: Sequence[Target], first: Scalar, rows: Scalar
) -> None:
    """Start storing each buffer from row `first` of its target, but at most `rows` rows."""
    height = buffers[0].shape[0]

    def copy(start: Scalar | int, size: int) -> None:
        for buffer, target in zip(buffers, targets, strict=True):
            window = target(pl.ds(first + start, size))
            plgpu.copy_smem_to_gmem(buffer.at[pl.ds(start, size)], window, commit_group=False)

    pl.when(rows >= height)(lambda: copy(0, height))

    @pl.when((rows > 0) & (rows < height))
    def _ragged() -> None:  # A copy's size is fixed when compiling.
        pl.loop(0, div(rows, 8))(lambda eighth: copy(eighth * 8, 8))
        pl.loop(rows - rem(rows, 8), rows)(lambda row: copy(row, 1))

    plgpu.commit_smem_to_gmem_group()
