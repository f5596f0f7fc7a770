"""The mixed-input mainloop: quantised weights, and 16-bit rows.

A stage holds the codes, and the scales and zero points that they need. A consumer dequantises a
slab in its registers while the other one's wgmmas run, so the weights never exist unpacked in any
memory. A consumer must finish its wgmmas before the next K step.
"""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import ClassVar

from jax import lax
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives.ptx import Scalar
from moe_jax.backends.mosaic.schedule.config import ROW_MULTIPLE, TALLEST_TILE
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs, Mainloop
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc
from moe_jax.backends.mosaic.sm90.primitives.unpack import Recipe, recipe
from moe_jax.backends.mosaic.sm90.ring import Release

TMA_ALIGNMENT = 16  # bytes


@dataclasses.dataclass(frozen=True)
class MixedInputMainloop(Mainloop):
    row_multiple: ClassVar[int] = ROW_MULTIPLE
    heights: ClassVar[Sequence[int]] = range(32, TALLEST_TILE + 1, row_multiple)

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
        # A slab's operand keeps its registers while its wgmmas run. Large tiles can spare one set.
        running = int(self.slabs * self.config.height <= TALLEST_TILE)

        def issue(accs: list[Acc], step: Scalar, stage: Scalar, release: Release) -> list[Acc]:
            release()  # Its fence serves the gathered rows too.
            for line, slab in itertools.product(range(self.k_lines), range(self.slabs)):
                a = lax.optimization_barrier(self.dequantize(refs, work, stage, line, slab))
                if line or slab:
                    wgmma.wait(running)
                b = self.rows_operand(work, stage, line)
                accs[slab] = wgmma.start(accs[slab], a, b, step + line, extents[slab])
            wgmma.wait()
            return accs

        acc_of = self.accumulate(work, stage, issue, fence=True)
        *_, gain = self.recipe.gains(self.row_dtype)
        return acc_of if gain == 1 else lambda rows: [acc * gain for acc in acc_of(rows)]
