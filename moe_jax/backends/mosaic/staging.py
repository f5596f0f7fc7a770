"""The way out of a kernel: from a consumer's registers to a stage, and from there by TMA.

In each turn a consumer has its share of a stage's lines, and writes a few pieces there, one
below the other. A piece is one line wide and `height` lines tall.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxtyping import Array, Float

from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.lanes import Ref, Scalar, div, fence_proxies, rem
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.smem import LINE, line_address
from moe_jax.compat import interpreting

Target = Callable[[pl.Slice], Ref]  # Given some of the sorted rows, their window of an output.

_COPY_HEIGHTS = (64, 16, 4, 1)  # A copy's size is fixed when compiling.


class Staging(NamedTuple):
    pieces: int
    height: int

    @property
    def lines(self) -> int:
        """For each consumer."""
        return self.pieces * self.height

    def place(self, consumer: Scalar | int, piece: int) -> Scalar | int:
        return consumer * self.lines + piece * self.height

    def window(self, refs: Refs, slot: Scalar, piece: int, top: int = 0, height: int = 0) -> Ref:
        """Where this consumer's registers go: a whole piece, or `height` lines from its `top`."""
        lines = pl.ds(self.place(refs.consumer, piece) + top, height or self.height)
        return refs.results_smem.at[slot, lines]

    def write(
        self, refs: Refs, slot: Scalar, pieces: Iterable[Array], top: int = 0, *, transpose: bool
    ) -> None:
        for piece, values in enumerate(pieces):
            values = values.astype(refs.results_smem.dtype)
            if transpose and not interpreting():
                line = self.place(refs.consumer, piece) + top
                _store_transposed(values, line_address(refs.leaving_smem, slot, line))
            else:
                window = self.window(refs, slot, piece, top, values.shape[transpose])
                window[...] = values.T if transpose else values

    def send(self, refs: Refs, slot: Scalar, piece: int, target: Ref, top: Any = 0) -> None:
        """Start copying as many of a piece's lines, from its `top`-th, as `target` has."""
        lines = pl.ds(self.place(refs.consumer, piece) + top, target.shape[0])
        plgpu.copy_smem_to_gmem(refs.leaving_smem.at[slot, lines], target, commit_group=False)

    def send_rows(
        self, refs: Refs, slot: Scalar, targets: Sequence[Target], first: Scalar, rows: Scalar
    ) -> None:
        """Send the first `rows` lines of each piece to its target, from row `first` there."""

        def copy(size: int, done: Scalar, index: Scalar) -> None:
            top = done + index * size
            for piece, target in enumerate(targets):
                self.send(refs, slot, piece, target(pl.ds(first + top, size)), top)

        left = rows
        for size in (size for size in _COPY_HEIGHTS if size <= self.height):
            pl.loop(0, div(left, size))(functools.partial(copy, size, rows - left))
            left = rem(left, size)


def columns_of(out_gmem: Ref, *index: Any) -> Target:
    """The target `out_gmem[rows, *index]`."""
    return lambda rows: out_gmem.at[(rows, *index)]


@contextlib.contextmanager
def lent_stage(refs: Refs, slot: Scalar, turn: Scalar | int) -> Iterator[Scalar]:
    """The slot of the stage `turn` places after `slot`, for a consumer to write results in."""
    slot = refs.ring.after(slot, turn)
    refs.ring.await_full(slot)
    yield slot
    fence_proxies()
    plgpu.barrier_arrive(refs.written.at[slot])


def _store_transposed(values: Float[Array, "64 n"], address: Scalar) -> None:
    """Write 16-bit values to the n swizzled lines at `address`, 16 lines at a time.

    Pallas finds the same instructions, but takes a second for each kernel to do so.
    """
    thread = lanes.thread_index()
    # An instruction moves four squares of 8×8. Each lane says where one row of a square goes.
    line, piece = (thread & 7) | ((thread >> 1) & 8), ((thread >> 3) & 1) | ((thread >> 4) & 6)
    target = address + line * LINE + (piece ^ (thread & 7)) * 16

    def emit(_: Any, values: Any, target: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        for index, squares in enumerate(values.registers.reshape(-1, 4)):
            store = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16"
            text = f"{store} [$0 + {16 * index * LINE}], {{$1, $2, $3, $4}};"
            words = (utils.bitcast(square, i32) for square in squares)
            utils.inline_ptx(
                text, target.registers.item(), *words, has_side_effects=True, convergent=True
            )

    plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA, lanes.SCALAR))(emit)(values, target)
