"""The way out of a kernel: from a consumer's registers to a stage, and from there by TMA.

In each turn a consumer has its share of a stage's lines, and writes a few pieces there, one
below the other. A piece is one line wide and `height` lines tall.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.backends.mosaic.lanes import Ref, Scalar, div, fence_proxies, rem
from moe_jax.backends.mosaic.launch import Refs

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
            window = self.window(refs, slot, piece, top, values.shape[transpose])
            (window.transpose((1, 0)) if transpose else window)[...] = values.astype(window.dtype)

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
