"""The tile settings that are worth trying."""

import itertools

from moe_jax.backends.base import Problem
from moe_jax.backends.mosaic.formats import heights_of, widths_of
from moe_jax.backends.mosaic.steps import MosaicSteps
from moe_jax.backends.mosaic.tiles import row_height
from moe_jax.tiling import Tiling


class MosaicTuner:
    def candidates(self, problem: Problem, slots: int) -> list[Tiling]:
        """The rule's height and its neighbours, with every width that gated experts can have."""
        heights = heights_of(problem.scheme)
        usual = heights.index(row_height(slots, problem.num_experts, heights))
        settings = itertools.product(
            heights[max(0, usual - 1) : usual + 2],
            widths_of(problem.scheme, parts=2, activates=True),
            widths_of(problem.scheme, parts=1, activates=False),
        )
        return [Tiling(rows=n, up_features=up, down_features=down) for n, up, down in settings]

    def steps(self, tiling: Tiling) -> MosaicSteps:
        return MosaicSteps(tiling)
