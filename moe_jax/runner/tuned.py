"""From a call's `tiles` argument to the steps that run it."""

import warnings
from typing import cast

from moe_jax.backends.abilities import InboxSteps
from moe_jax.backends.base import Backend, Options, Steps
from moe_jax.runner.passes import Inputs
from moe_jax.tiling import Tiling
from moe_jax.tuning.entry import workload_of
from moe_jax.tuning.record import Tuning, tiling_for

TileSettings = Tiling | Tuning | None


def check_tiles(tiles: TileSettings, *, fuse: bool = True) -> None:
    if not isinstance(tiles, TileSettings):
        raise TypeError(
            f"tiles must be a Tiling or a Tuning, not {type(tiles).__name__}. For a file from "
            "`moe-jax tune`, pass Tuning.load(path)."
        )
    if tiles is not None and not fuse:
        raise ValueError("tiles set the fused kernels, so they have no use with fuse=False.")


def usable_tiles(tiles: TileSettings, backend: Backend, *, is_named: bool) -> TileSettings:
    """Under "auto" a backend without tiles only warns, so that a GPU's program runs on a CPU."""
    if tiles is None or backend.tuner is not None:
        return tiles
    if is_named:
        raise ValueError(
            f"The {backend.name} backend has no tiles to set. Leave out tiles, or use "
            "backend='auto'."
        )
    warnings.warn(
        f"tiles has no effect: this call runs on the {backend.name} backend, which has none to "
        "set. choose_backend says why.",
        stacklevel=3,
    )
    return None


def steps_for(
    backend: Backend, tiles: TileSettings, inputs: Inputs, options: Options
) -> Steps | None:
    """`inputs` are one device's, with x as [T, H]."""
    steps, load = backend.steps, options.load
    if tiles is not None and backend.tuner is not None:
        if isinstance(tiles, Tuning):
            x, routing, experts, *_ = inputs
            workload = workload_of(x, experts, backend.name, gated=options.activation.gated)
            tiles = tiling_for(tiles, workload, *((load.usual, 1) if load else routing.ids.shape))
        steps = backend.tuner.steps(tiles)
    return cast(InboxSteps, steps).for_load(load) if load else steps
