"""The way out of a GEMM: from a consumer's registers to a store stage, and from there by TMA.

Each consumer has an equal part of a store stage's lines, and writes a few pieces there, one below
the other. A piece is one line wide and `height` lines tall.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import ptx, tma
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, ceil_div, div, rem
from moe_jax.backends.mosaic.schedule.config import ROW_MULTIPLE
from moe_jax.backends.mosaic.schedule.work_tiles import WorkTile
from moe_jax.backends.mosaic.sm90.low_rank import operand_stages
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, Mainloop
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives.columns import Columns, find_columns
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc

Target = tuple[Ref, tuple[Any, ...]]  # An output [n, ...], and a piece's index on its other axes.

SLICE = 32  # The rows that are finished at a time. With more, the registers would not suffice.
_COPY_HEIGHTS = (32, 8, 1)  # Each has a tensor map of its own, and those are slow to compile.


class Pieces(NamedTuple):
    """How each consumer's results lie in a store stage.

    Attributes:
        halves: 2 if a piece is a transposed slab of float32, whose rows are two lines wide. Then it
            is stored as its left half above its right.
        is_interleaved: whether the slabs that are transposed are `interleaved` in the registers.
    """

    number: int
    height: int
    halves: int = 1
    is_interleaved: bool = False

    @property
    def lines(self) -> int:
        """For each consumer."""
        return self.number * self.height * self.halves

    def offset(self, piece: int) -> int:
        """Where a piece begins among a consumer's lines."""
        return piece * self.height * self.halves

    def first_line(self, consumer: Scalar | int, piece: int) -> Scalar | int:
        return consumer * self.lines + self.offset(piece)

    def window(self, work: Work, stage: Scalar, piece: int) -> Ref:
        """A piece, for the consumer's registers."""
        lines = pl.ds(self.first_line(work.consumer, piece), self.height)
        return work.pipe.lines.results_smem.at[stage, lines]

    def write(self, work: Work, stage: Scalar, pieces: Iterable[Array]) -> None:
        """Round each piece to the results' dtype, and write it as it is."""
        for piece, values in enumerate(pieces):
            window = self.window(work, stage, piece)
            window[...] = values.astype(window.dtype)

    def columns(self, work: Work, stage: Scalar, top: Scalar | int = 0) -> Columns:
        """For pieces that are transposed: the way to each one's lines from its `top`-th on."""
        first, gap = self.first_line(work.consumer, 0) + top, self.height * (self.halves - 1)
        return find_columns(work.pipe.lines, stage, first, self.is_interleaved, gap)

    def write_columns(self, columns: Columns, pieces: Iterable[Array], below: int = 0) -> None:
        for piece, values in enumerate(pieces):
            columns.store(values, self.offset(piece) + below)

    def read_columns(self, at: "Slice", piece: int) -> Float[Array, "64 rows"]:
        return at.columns.load(int(at.rows.size), self.offset(piece))

    def store(
        self,
        work: Work,
        stage: Scalar,
        piece: int,
        out_gmem: Ref,
        index: tuple[Any, ...],
        top: Any = 0,
        *,
        add: bool = False,
    ) -> None:
        """Start copying a piece's lines, from its `top`-th, to the window `out_gmem[index]`."""
        *leading, columns = index
        rows = next(entry for entry in leading if isinstance(entry, pl.Slice))
        width = columns.size // self.halves
        for half in range(self.halves):
            first = self.first_line(work.consumer, piece) + top + half * self.height
            source = work.pipe.lines.stores_smem.at[stage, pl.ds(first, rows.size)]
            tma.store(
                source, out_gmem, (*leading, pl.ds(columns.start + half * width, width)), add=add
            )

    def store_rows(
        self, work: Work, stage: Scalar, targets: Sequence[Target], first: Scalar, rows: Scalar
    ) -> None:
        """Copy the first `rows` lines of each piece to its target, from row `first` there.

        The rows after them are another group's, so the count is made up exactly, of a few sizes.
        """

        def copy(size: int, done: Scalar, index: Scalar) -> None:
            top = done + index * size
            for piece, (out_gmem, rest) in enumerate(targets):
                self.store(work, stage, piece, out_gmem, (pl.ds(first + top, size), *rest), top)

        left = rows
        for size in (size for size in _COPY_HEIGHTS if size <= self.height):
            pl.loop(0, div(left, size))(functools.partial(copy, size, rows - left))
            left = rem(left, size)


class Slice(NamedTuple):
    """Some of a tile's rows, as `Chunks.loop` comes to them."""

    rows: pl.Slice
    stage: Scalar  # Their store stage.
    line: Scalar | int  # Their first in each of its pieces.
    columns: Columns  # From that line on.
    acc_of: Callable[[int], Acc]  # Given a slab.


class Chunks(NamedTuple):
    """Results that leave transposed, a chunk of rows in each store stage and a piece for a slab."""

    mainloop: Mainloop
    pieces: Pieces

    def store_stages(self, tile: WorkTile) -> Scalar:
        return ceil_div(tile.rows, self.pieces.height)

    def write(
        self, work: Work, stage: Scalar, pieces_of: Callable[[slice], Iterable[Array]]
    ) -> None:
        """Write `pieces_of(rows)` for each slice of the chunks that the tile needs."""
        chunk, height = self.pieces.height, self.mainloop.config.height

        def one_chunk(index: int) -> None:
            with store_stage(work, stage, operand_stages(self.mainloop, work.tile) + index) as ours:
                start, stop = index * chunk, min((index + 1) * chunk, height)
                columns = self.pieces.columns(work, ours)
                for row in range(start, stop, SLICE):
                    values = pieces_of(slice(row, min(row + SLICE, stop)))
                    self.pieces.write_columns(columns, values, row - start)

        for index in range(pl.cdiv(height, chunk)):
            ptx.when(index * chunk < work.tile.rows)(functools.partial(one_chunk, index))

    def loop(
        self,
        work: Work,
        stage: Scalar,
        acc_of: AccOf,
        pieces_of: Callable[[Slice], Iterable[Array]],
    ) -> None:
        """As `write`, but a long epilogue is not compiled anew for each slice.

        All accumulators stay alive in a loop. So where they crowd it, the first chunk goes before.
        """
        config, chunk = self.mainloop.config, self.pieces.height
        size = min(SLICE // 2 if config.is_crowded else SLICE, config.height)
        first, before = operand_stages(self.mainloop, work.tile), int(config.is_crowded)
        looped = range(before * chunk, config.height, size)

        def one_slice(ours: Scalar, line: Any, row: Any) -> None:
            own = functools.partial(_rows_of_slab, acc_of, looped, row)
            at = Slice(pl.ds(row, size), ours, line, self.pieces.columns(work, ours, line), own)
            self.pieces.write_columns(at.columns, pieces_of(at))

        if before:
            with store_stage(work, stage, first) as ours:
                for line in range(0, chunk, size):
                    one_slice(ours, line, line)

        @pl.loop(before, self.store_stages(work.tile))
        def _one_chunk(index: Scalar) -> None:
            slices = ceil_div(self.span(work.tile, index)[1], size)
            with store_stage(work, stage, first + index) as ours:
                pl.loop(0, slices)(lambda i: one_slice(ours, i * size, index * chunk + i * size))

    def span(self, tile: WorkTile, index: Scalar) -> tuple[Scalar, Scalar]:
        """A chunk's first sorted row, and its number of rows."""
        top = index * self.pieces.height
        return tile.first_row + top, jnp.minimum(tile.rows - top, self.pieces.height)

    def store(self, work: Work, index: Scalar, stage: Scalar, targets: Sequence[Target]) -> None:
        self.pieces.store_rows(work, stage, targets, *self.span(work.tile, index))


def _rows_of_slab(acc_of: AccOf, looped: range, row: Scalar | int, slab: int) -> Acc:
    """Registers have no addresses, so in a loop a branch for each slice copies it out."""

    def at(top: int) -> Acc:
        return acc_of(slice(top, top + looped.step))[slab]

    if isinstance(row, int):
        return at(row)
    branches = [functools.partial(at, top) for top in looped]
    return lax.switch(div(row - looped.start, looped.step), branches)


def in_chunks(mainloop: Mainloop, pieces: int) -> Chunks:
    """As few chunks as the lines of a stage allow."""
    config, room = mainloop.config, mainloop.row_lines + mainloop.weight_lines
    units, halves = config.height // ROW_MULTIPLE, mainloop.dtype.itemsize // 2
    count = pl.cdiv(units, max(1, room // (config.consumers * pieces * halves * ROW_MULTIPLE)))
    height = pl.cdiv(units, count) * ROW_MULTIPLE
    return Chunks(mainloop, Pieces(pieces, height, halves, mainloop.is_interleaved))


def columns_of(out_gmem: Ref, *index: Any) -> Target:
    """The target `out_gmem[rows, *index]`."""
    return out_gmem, index


def for_kept(work: Work) -> Work:
    """For pieces in the epilogue's `kept` dtype."""
    return work._replace(pipe=work.pipe._replace(lines=work.pipe.lines.for_kept()))


@contextlib.contextmanager
def store_stage(work: Work, stage: Scalar, distance: Scalar | int) -> Iterator[Scalar]:
    """Wait for the stage so far after `stage`, let a consumer write there, and hand it over."""
    ring = work.pipe.ring
    stage = ring.after(stage, distance)
    ring.await_full(stage)
    yield stage
    ptx.fence_proxies()
    plgpu.barrier_arrive(work.pipe.written.at[stage])
