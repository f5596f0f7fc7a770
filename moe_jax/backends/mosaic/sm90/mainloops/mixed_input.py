"""The mixed-input mainloop: quantised weights, and 16-bit rows.

A stage holds the codes, and the scales and zero points that they need. A consumer dequantises one
slab in its registers while the wgmmas of the one before run, so the weights never exist unpacked
in any memory.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives.ptx import Scalar
from moe_jax.backends.mosaic.schedule.config import HEIGHTS, ROW_MULTIPLE
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs, Mainloop
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives import pingpong, wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc
from moe_jax.backends.mosaic.sm90.primitives.unpack import Recipe, recipe
from moe_jax.backends.mosaic.sm90.ring import Release

AHEAD = PIN = True
TMA_ALIGNMENT = 16  # bytes


@dataclasses.dataclass(frozen=True)
class MixedInputMainloop(Mainloop):
    row_multiple: ClassVar[int] = ROW_MULTIPLE
    heights: ClassVar[Sequence[int]] = range(32, HEIGHTS[-1] + 1, row_multiple)

    @abc.abstractmethod
    def dequantize(
        self, refs: GemmRefs, work: Work, stage: Scalar, line: int, slab: int
    ) -> Float[Array, "64 64"]:
        """A slab's weights for one line of K, short of the recipe's gain on the accumulators."""

    @property
    def weight_lines(self) -> int:
        return 0

    @property
    def recipe(self) -> Recipe:
        return recipe(self.weights.quantized.scheme, self.row_dtype)

    def multiply(self, refs: GemmRefs, work: Work, stage: Scalar) -> AccOf:
        extents = self.extents(work)

        def issue(accs: list[Acc], step: Scalar, stage: Scalar, release: Release) -> list[Acc]:
            release()  # Its fence serves the gathered rows too.
            for line, slab in itertools.product(range(self.k_lines), range(self.slabs)):
                a = lax.optimization_barrier(self.dequantize(refs, work, stage, line, slab))
                if line or slab:
                    if PIN:
                        pingpong.pin_arithmetic(jnp.minimum(work.tile.column, 0))
                    wgmma.wait()  # With two slabs in flight, ptxas runs out of registers.
                b = self.rows_operand(work, stage, line)
                accs[slab] = wgmma.start(accs[slab], a, b, step + line, extents[slab])
            wgmma.wait()
            return accs

        first, *rest = itertools.product(range(self.k_lines), range(self.slabs))

        def read(stage: Scalar, place: tuple[int, int] = first) -> Array:
            return lax.optimization_barrier(self.dequantize(refs, work, stage, *place))

        def issue_ahead(
            accs: list[Acc], a: Array, step: Scalar, stage: Scalar, read_ahead: Callable[[], Array]
        ) -> tuple[list[Acc], Array]:
            readers = [*(functools.partial(read, stage, place) for place in rest), read_ahead]
            for (line, slab), read_next in zip([first, *rest], readers, strict=True):
                b = self.rows_operand(work, stage, line)
                accs[slab] = wgmma.start(accs[slab], a, b, step + line, extents[slab])
                a = read_next()
                if PIN:
                    pingpong.pin_arithmetic(jnp.minimum(work.tile.column, 0))
                wgmma.wait()  # With two slabs in flight, ptxas runs out of registers.
            return accs, a

        if AHEAD:
            steps, ring = self.k_steps(work.tile), work.pipe.ring
            accs = ring.consume_ahead(steps, stage, read, issue_ahead, self.accumulators())
            acc_of = lambda rows: [acc[:, rows] for acc in accs]
        else:
            acc_of = self.accumulate(work, stage, issue, fence=True)
        *_, gain = self.recipe.gains(self.row_dtype)
        return acc_of if gain == 1 else lambda rows: [acc * gain for acc in acc_of(rows)]
