"""Tile settings that a caller may put in place of a backend's own rule."""

import dataclasses

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """How the forward kernels cut up their work. A setting left at None follows the rule.

    Attributes:
        rows: the most rows of one expert in a tile.
        up_features: the outputs of w13 in a tile, gate and up together.
        down_features: the outputs of w2 in a tile.
    """

    rows: int | None = None
    up_features: int | None = None
    down_features: int | None = None
