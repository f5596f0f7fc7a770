"""A grouped GEMM whose K axis is each expert's rows: its work tiles, and how results leave.

    out[e] = Σ rows[r]ᵀ · source[token of r]        over the rows r of expert e

A work tile is one tile of one expert's result, and walks down all of that expert's rows. So each
entry is written, or added to, exactly once, and the bits are the same on every run.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.primitives import ptx, tma
from moe_jax.backends.mosaic.primitives.launch import InOut
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import SLAB, Lines, line_width
from moe_jax.backends.mosaic.schedule.config import TileConfig
from moe_jax.backends.mosaic.schedule.work_tiles import WorkTile, in_bands
from moe_jax.backends.mosaic.sm90.epilogue import Pieces, store_stage
from moe_jax.backends.mosaic.sm90.pipeline import Program, Work, run_pipeline
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc

_BAND = 8  # Tiles that run together are this many along N and many along H, to hit L2.


class Corner(NamedTuple):
    """Where a work tile begins."""

    part: Scalar | int
    top: Scalar  # Along N, within the part.
    left: Scalar  # Along H.
    column: Scalar  # Among the rows' N columns.


class Operands(NamedTuple):
    """The rows [n, N] and the source [M, H] in one format, and the mainloop that reads them.

    Attributes:
        sides: N and H.
        bounds: of the groups, in any unit. A work tile's `first_row` and `rows` are in the same.
        arrivals: how often `load` arrives on a stage's barrier.
        load(refs, work, corner, stage): the producer's work on all the K steps.
        multiply(refs, work, corner, stage): gives a consumer's accumulator for each slab.
    """

    refs: Any
    sides: tuple[int, int]
    dtype: DTypeLike
    bounds: Int[Array, " E+1"]
    config: TileConfig
    arrivals: int
    k_steps: Callable[[WorkTile], Scalar]
    load: Callable[[Any, Work, Corner, Scalar], None]
    multiply: Callable[[Any, Work, Corner, Scalar], list[Acc]]


class _Refs(NamedTuple):
    operands: Any
    bounds_gmem: Ref  # [E + 1]
    outs_gmem: tuple[Ref, ...]  # Each [E, N/parts, H], or transposed.


def run_outer(
    name: str, operands: Operands, transpose: bool, outs: Sequence[Array | jax.ShapeDtypeStruct]
) -> tuple[Array, ...]:
    """Each expert's sum or its transpose, cut along N into as many parts as there are `outs`.

    Those give the shape and dtype. If they are arrays, TMA adds the sums to them in place.
    """
    experts, config, dtype = len(operands.bounds) - 1, operands.config, outs[0].dtype
    sides = operands.sides[0] // len(outs), operands.sides[1]
    per_part = pl.cdiv(sides[0], config.features)
    grid = len(outs) * per_part, pl.cdiv(sides[1], config.height)
    per_expert, adds = grid[0] * grid[1], not isinstance(outs[0], jax.ShapeDtypeStruct)

    # A slab leaves in strips of 64 lines. A store stage takes all of them, or half if float32.
    width, per_slab = line_width(dtype), dtype.itemsize // 2
    strips = config.height // SLAB
    pieces = Pieces(strips, width, per_slab) if transpose else Pieces(strips, SLAB)

    def locate(refs: _Refs, number: Scalar) -> WorkTile:
        expert = div(number, per_expert)
        start, end = refs.bounds_gmem[expert], refs.bounds_gmem[expert + 1]
        down, across = in_bands(rem(number, per_expert), *grid, _BAND)
        return WorkTile(expert, start, end - start, down * grid[1] + across)

    def corner_of(work: Work) -> Corner:
        down, left = div(work.tile.column, grid[1]), rem(work.tile.column, grid[1]) * config.height
        part, down = (0, down) if len(outs) == 1 else (div(down, per_part), rem(down, per_part))
        top = down * config.features
        return Corner(part, top, left, column=part * sides[0] + top)

    def index_of(work: Work, window: tuple[pl.Slice, pl.Slice]) -> tma.Index:
        return work.tile.expert, *(window[::-1] if transpose else window)

    def load(refs: _Refs, work: Work, stage: Scalar) -> None:
        corner = corner_of(work)

        def prefetch_from(out_gmem: Ref) -> None:
            for top in range(0, config.features, SLAB):
                window = pl.ds(corner.top + top, SLAB), pl.ds(corner.left, config.height)
                tma.prefetch_window(out_gmem, index_of(work, window))

        operands.load(refs.operands, work, corner, stage)
        if adds:  # The additions then find the sums in L2. Asked for sooner, they leave it again.
            prefetches = [functools.partial(prefetch_from, it) for it in refs.outs_gmem]
            ptx.when(work.tile.rows > 0)(lambda: lax.switch(corner.part, prefetches))

    def compute(refs: _Refs, work: Work, stage: Scalar) -> None:
        accs = operands.multiply(refs.operands, work, corner_of(work), stage)
        for index, (acc, half) in enumerate(itertools.product(accs, range(per_slab))):
            with store_stage(work, stage, operands.k_steps(work.tile) + index) as ours:
                starts = [(half * strips + strip) * width for strip in range(strips)]
                values = [acc[:, i : i + width] for i in starts]
                if transpose:
                    pieces.write_columns(pieces.columns(work, ours), values)
                else:
                    pieces.write(work, ours, values)

    def store(refs: _Refs, work: Work, index: Scalar, stage: Scalar) -> None:
        corner, slab, half = corner_of(work), div(index, per_slab), rem(index, per_slab)

        def store_in(out_gmem: Ref) -> None:
            for strip in range(strips):
                top = corner.top + slab_offset(config, work, slab)
                window = (
                    pl.ds(top, SLAB),
                    pl.ds(corner.left + (half * strips + strip) * width, width),
                )
                pieces.store(work, stage, strip, out_gmem, index_of(work, window), add=adds)

        stores = [functools.partial(store_in, out_gmem) for out_gmem in refs.outs_gmem]
        if adds:  # An idle expert's zeros need not be added.
            ptx.when(work.tile.rows > 0)(lambda: lax.switch(corner.part, stores))
        else:
            lax.switch(corner.part, stores)

    outs_gmem = tuple(map(InOut, outs) if adds else outs)  # type: ignore[arg-type]
    program = Program(
        refs=_Refs(operands.refs, operands.bounds, outs_gmem),
        lines=Lines(config.features + config.height, operands.dtype, dtype),
        arrivals=operands.arrivals,
        tile_count=lambda refs: jnp.int32(experts * per_expert),
        locate=locate,
        k_steps=operands.k_steps,
        store_stages=lambda tile: config.slabs * per_slab,
        load=load,
        compute=compute,
        store=store,
    )
    counter = jnp.zeros(1, jnp.int32)
    return run_pipeline(name, program, config, experts * per_expert, counter).outs_gmem


def slab_offset(config: TileConfig, work: Work, slab: Scalar | int) -> Scalar | int:
    """Where in the tile the consumer's `slab`-th slab begins."""
    return (slab * config.consumers + work.consumer) * SLAB
