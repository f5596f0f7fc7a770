"""Tile settings that a caller may put in place of a backend's own rule."""

import dataclasses
import numbers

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

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size is None:
                continue
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise TypeError(f"{name}={size!r} must be an int, or None for the backend's rule.")
            if size < 1:
                raise ValueError(f"{name}={size} must be at least 1.")
