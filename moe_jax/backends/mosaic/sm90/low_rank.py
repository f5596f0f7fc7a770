"""LoRA's term in a grouped GEMM: a few more stages after the mainloop, on the same accumulators.

    acc[f, r] += Σ factor[a, e, part, f, :] · inputs[r, a, :]        over the adapters a

A term is 16 of one adapter's ranks, which is the K of a single wgmma. Its operands are quarter
lines, the factor and then the inputs, so it fits the stage of any mainloop, and most fit several.
They are 16-bit floats whatever the weights are, so any scales must be in the accumulators by then.

The inputs are the rows times LoRA's first factor, and a kernel of their own computes them. In a
small batch its launch would cost more than all the rest. So there each tile shrinks its own rows:
that factor is one more slab of its mainloop, whose sums have the same order and the same bits.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.backends.abilities import Shrink
from moe_jax.backends.mosaic.primitives import ptx, tma
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import LINE, QUARTER, SLAB
from moe_jax.backends.mosaic.schedule.work_tiles import WorkTile
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs, Mainloop
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives import interleaved, wgmma
from moe_jax.backends.mosaic.sm90.primitives.columns import store_in_quarters
from moe_jax.backends.mosaic.sm90.primitives.fragments import WARP_ROWS, Acc
from moe_jax.backends.mosaic.sm90.primitives.wgmma import Operand
from moe_jax.backends.mosaic.sm90.ring import Release
from moe_jax.quant.blocks import pad_to_blocks

_RANKS = QUARTER // 2  # Of a term.


class _Refs(NamedTuple):
    factor_gmem: Ref  # [A, E, parts, N, r]
    inputs_gmem: Ref = None  # [n, A·own·r]. The rest are for a tile that shrinks its own rows.
    first_factor_gmem: Ref = None  # [A, E, own·r, K]
    adapter_gmem: Ref = None  # [1], if there is a choice.
    inputs_smem: Ref = None  # [consumers, 4 terms of 16 rows, 16]


@dataclasses.dataclass(frozen=True)
class _Terms:
    """How a tile's terms lie in its stages.

    Attributes:
        adapters: those that it sums over.
        own: the parts that have inputs of their own, or 1.
    """

    mainloop: Mainloop
    adapters: int
    own: int
    rank: int
    shrink: Shrink | None

    @property
    def per_adapter(self) -> int:
        return pl.cdiv(self.rank, _RANKS)

    @property
    def quarters(self) -> int:
        """Of each."""
        config = self.mainloop.config
        return config.features + (0 if self.shrink else self.own * config.height)

    @property
    def per_stage(self) -> int:
        room = (self.mainloop.row_lines + self.mainloop.weight_lines) * LINE // QUARTER
        count = self.adapters * self.per_adapter
        return max(n for n in range(1, max(1, room // self.quarters) + 1) if count % n == 0)

    def stages(self, tile: WorkTile) -> Scalar | int:
        """A tile of no expert has none."""
        count = self.adapters * self.per_adapter // self.per_stage
        k_steps = self.mainloop.k_steps(tile)
        return count if isinstance(k_steps, int) else jnp.where(k_steps > 0, count, 0)

    def inputs_at(self, place: Scalar, part: int) -> Scalar:
        config = self.mainloop.config
        return place * self.quarters + config.features + part % self.own * config.height


def can_shrink(height: int, factor: Float[Array, "A E own*r K"], own: int) -> bool:
    """Whether a dense mainloop's tiles can shrink their rows. Each warp holds one term of them."""
    ranks = factor.shape[2]
    return height == _RANKS and ranks <= SLAB and (own == 1 or ranks % (own * _RANKS) == 0)


def operand_stages(mainloop: Mainloop, tile: WorkTile) -> Scalar | int:
    """How many stages come before the tile's store stages."""
    terms = _terms_of(mainloop)
    return mainloop.k_steps(tile) if terms is None else mainloop.k_steps(tile) + terms.stages(tile)


def fewest_lines(mainloop: Mainloop) -> int:
    """That a stage needs for its terms. wgmma reads 64 rows of an A operand, however short."""
    if (terms := _terms_of(mainloop)) is None:
        return 0
    overrun = SLAB * (mainloop.feature_axis == 1 and mainloop.config.height < SLAB)
    lines = pl.cdiv((terms.per_stage * terms.quarters + overrun) * QUARTER, LINE)
    return lines + -lines % 8  # The swizzle repeats every eight.


def refs_for(mainloop: Mainloop) -> _Refs | None:
    if mainloop.low_rank is None:
        return None
    inputs, factor = mainloop.low_rank
    if mainloop.is_interleaved:
        factor = interleaved.of(pad_to_blocks(factor, (WARP_ROWS, 1)))
    if not isinstance(inputs, Shrink):
        return _Refs(factor, inputs.reshape(len(inputs), -1))
    buffer = Buffer((mainloop.config.consumers, SLAB, _RANKS), factor.dtype)
    return _Refs(factor, None, inputs.factor, inputs.adapter, buffer)


def load_shrinking(
    mainloop: Mainloop, refs: GemmRefs, work: Work, step: Scalar, stage: Scalar
) -> None:
    """A K step of the first factor, if the tile shrinks its rows. It arrives once for each line."""
    ranks, pipe = mainloop.shrink_lines, work.pipe
    for line in range(mainloop.k_lines if ranks else 0):
        inputs = pl.ds((step * mainloop.k_lines + line) * SLAB, SLAB)
        index = _adapter(refs), work.tile.expert, pl.ds(0, ranks), inputs
        target = pipe.lines.operands_smem.at[stage, pl.ds(_shrinking_line(mainloop, line), ranks)]
        tma.load(refs.low_rank.first_factor_gmem, index, target, pipe.ring.full, stage)


def load(mainloop: Mainloop, arrivals: int, refs: GemmRefs, work: Work, stage: Scalar) -> None:
    """The producer's work on the terms. Past the last rank or adapter, TMA gives zeros."""
    if (terms := _terms_of(mainloop)) is None:
        return
    tile, ring = work.tile, work.pipe.ring
    rows = pl.ds(tile.first_row, mainloop.config.height)
    features = pl.ds(0, mainloop.parts), pl.ds(tile.column * mainloop.width, mainloop.width)

    def fill(step: Scalar, stage: Scalar) -> None:
        def copy(source_gmem: Ref, index: tma.Index, first: Scalar) -> None:
            quarters_smem = work.pipe.lines.quarters_smem
            tma.load_quarters(source_gmem, index, quarters_smem, first, ring.full, stage)

        @pl.loop(0, terms.per_stage)
        def _one_term(place: Scalar) -> None:
            term = step * terms.per_stage + place
            adapter, rank = div(term, terms.per_adapter), rem(term, terms.per_adapter) * _RANKS
            index = _adapter(refs) + adapter, tile.expert, *features, pl.ds(rank, _RANKS)
            copy(refs.low_rank.factor_gmem, index, place * terms.quarters)
            for part in range(0 if terms.shrink else terms.own):
                ranks = pl.ds((adapter * terms.own + part) * terms.rank + rank, _RANKS)
                copy(refs.low_rank.inputs_gmem, (rows, ranks), terms.inputs_at(place, part))

        ring.arrive_idly(stage, arrivals)

    ring.produce(terms.stages(tile), stage, fill)


def multiply(mainloop: Mainloop, refs: GemmRefs, work: Work, stage: Scalar) -> AccOf:
    """A consumer's mainloop, and then any terms."""
    if (terms := _terms_of(mainloop)) is None:
        return mainloop.multiply(refs, work, stage)
    ring, has_rows_on_m = work.pipe.ring, mainloop.feature_axis == 1

    def operands(step: Scalar, stage: Scalar, place: Scalar, slab: int) -> tuple[Operand, Operand]:
        part, quarters_smem = mainloop.part(slab), work.pipe.lines.quarters_smem
        feature = part * mainloop.width + mainloop.offset(work, slab)
        factor = Operand(quarters_smem, stage, place * terms.quarters + feature)
        if terms.shrink:
            term = part % terms.own * terms.per_adapter + step * terms.per_stage + place
            return factor, Operand(refs.low_rank.inputs_smem, work.consumer, term * _RANKS)  # type: ignore[arg-type]
        first = terms.inputs_at(place, part) + work.consumer * SLAB * has_rows_on_m
        inputs = factor._replace(first=first)
        return (inputs, factor) if has_rows_on_m else (factor, inputs)

    def issue(accs: list[Acc], step: Scalar, stage: Scalar, release: Release) -> list[Acc]:
        def one_term(place: Scalar, accs: list[Acc]) -> list[Acc]:
            return [
                wgmma.start(acc, *operands(step, stage, place, i), 1) for i, acc in enumerate(accs)
            ]

        wgmma.wait()
        release()
        return lax.fori_loop(0, terms.per_stage, one_term, accs)

    if terms.shrink:
        accs = _multiply_and_shrink(mainloop, refs, work, stage, terms.shrink.scale)
    else:
        accs = mainloop.multiply(refs, work, stage)(slice(0, mainloop.config.height))
    after = ring.after(stage, mainloop.k_steps(work.tile))
    accs = ring.consume(terms.stages(work.tile), after, issue, lax.optimization_barrier(accs))
    return lambda rows: accs if has_rows_on_m else [acc[:, rows] for acc in accs]


def _multiply_and_shrink(
    mainloop: Any, refs: GemmRefs, work: Work, stage: Scalar, scale: float
) -> list[Acc]:
    """A dense mainloop that also leaves the terms' inputs in shared memory."""
    issue_own = mainloop.issuer(work)

    def issue(all_accs: list[Acc], step: Scalar, stage: Scalar, release: Release) -> list[Acc]:
        *accs, shrunk = all_accs
        accs = issue_own(accs, step, stage, release)
        for line in range(mainloop.k_lines):
            rows = mainloop.rows_operand(work, stage, line)
            factor = rows._replace(first=_shrinking_line(mainloop, line))
            shrunk = wgmma.start(shrunk, factor, rows, step + line)
        return [*accs, shrunk]

    start = [*mainloop.accumulators(), wgmma.zeros(mainloop.config.height)]
    *accs, shrunk = work.pipe.ring.consume(mainloop.k_steps(work.tile), stage, issue, start)
    inputs = (scale * shrunk).astype(mainloop.row_dtype)
    ptx.sync_warpgroup()  # Another warp may still be reading the last tile's.
    store_in_quarters(inputs, refs.low_rank.inputs_smem, work.consumer)  # type: ignore[arg-type]
    ptx.fence_proxies()
    ptx.sync_warpgroup()
    return accs


def _terms_of(mainloop: Mainloop) -> _Terms | None:
    if mainloop.low_rank is None:
        return None
    inputs, rank = mainloop.low_rank.inputs, mainloop.low_rank.factor.shape[-1]
    if isinstance(inputs, Shrink):
        return _Terms(mainloop, 1, inputs.factor.shape[2] // rank, rank, inputs)
    return _Terms(mainloop, inputs.shape[1], inputs.shape[2], rank, None)


def _adapter(refs: GemmRefs) -> Scalar | int:
    """The first that a tile sums over."""
    return 0 if refs.low_rank.adapter_gmem is None else refs.low_rank.adapter_gmem[0]


def _shrinking_line(mainloop: Mainloop, line: int) -> int:
    """A slab from there runs on into the weights, which give sums that nobody reads."""
    return mainloop.k_lines * mainloop.config.height + line * mainloop.shrink_lines
