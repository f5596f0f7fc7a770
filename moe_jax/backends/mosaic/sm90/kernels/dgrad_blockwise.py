"""`dgrad`'s kernel for fp8 training: dY and w2 in fp8 blocks, and dh rounded for the next GEMM.

dY comes with each row divided by its size, so that no scale is near its floor. The rounded dh stays
in those units. The 16-bit dh, for wgrad, gets the size back.

A block of 128 features leaves in three store stages. The first two are preloaded with a slab of h
each, and take dh and a′ in its place. The third takes the block's dh in fp8.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from moe_jax.backends.base import HiddenGradient, Options
from moe_jax.backends.mosaic.primitives import ptx, tma
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.epilogue import Pieces, columns_of, for_kept, store_stage
from moe_jax.backends.mosaic.sm90.gemm import Epilogue, run_gemm
from moe_jax.backends.mosaic.sm90.kernels.dgrad import as_rounded, differentiate, post_scales
from moe_jax.backends.mosaic.sm90.kernels.forward_blockwise import quantize_block
from moe_jax.backends.mosaic.sm90.mainloop import GemmRefs, by_row_buffer, post_by_row
from moe_jax.backends.mosaic.sm90.mainloops.blockwise import CONSUMER_ROWS, BlockwiseMainloop
from moe_jax.backends.mosaic.sm90.pipeline import PerStage, Work
from moe_jax.backends.mosaic.sm90.primitives.fragments import broadcast
from moe_jax.compat import store_despite_conflicts
from moe_jax.quant.rows import QuantizedRows
from moe_jax.quant.schemes import BLOCK_SIDE

_SLABS = BLOCK_SIDE // SLAB  # Of a block.
_STAGES = _SLABS + 1

Slab = Float[Array, "64 64"]


class _Refs(NamedTuple):
    hidden_gmem: Ref  # [parts, n, I]
    sizes_gmem: Ref  # [n]
    sizes_smem: Ref  # [mailboxes, rows]
    a_scales_gmem: Ref  # [G, n]: those with which a was rounded, or None if dw needs none.
    a_scales_smem: tuple[Ref, ...]  # For each block, [mailboxes, rows].
    dh_gmem: Ref  # [n, parts, I]
    scaled_gmem: Ref | None  # [n, I]: a′, if it is kept.
    codes_gmem: Ref  # [n, parts, blocks·128]: dh in fp8.
    scales_gmem: Ref  # [parts, blocks, n]
    partial_dw_gmem: Ref  # [blocks, n]
    by_row_smem: Ref  # [stages, consumers, parts + 1, 64]: a block's scales, and its term of dw.


def dgrad_act(
    mainloop: BlockwiseMainloop,
    sizes: Float32[Array, " n"],
    hidden: Float[Array, "parts n I"],
    a_scales: Float32[Array, "n G"],
    options: Options,
    keep_scaled: bool,
) -> tuple[HiddenGradient, QuantizedRows]:
    """Also gives dh over `sizes` in fp8, with each part padded to whole blocks."""
    config, (parts, rows, inner) = mainloop.config, hidden.shape
    blocks, needs_scales = pl.cdiv(inner, BLOCK_SIDE), not options.weight_on_input
    mainloop = dataclasses.replace(mainloop, copies_results=True)
    pieces = Pieces(parts + keep_scaled, CONSUMER_ROWS)
    refs = _Refs(
        hidden,
        sizes,
        sizes_smem=by_row_buffer(config),
        a_scales_gmem=a_scales.T if needs_scales else None,
        a_scales_smem=(by_row_buffer(config),) * mainloop.blocks * needs_scales,
        dh_gmem=jax.ShapeDtypeStruct((rows, parts, inner), hidden.dtype),
        scaled_gmem=jax.ShapeDtypeStruct((rows, inner), hidden.dtype) if keep_scaled else None,
        codes_gmem=jax.ShapeDtypeStruct((rows, parts, blocks * BLOCK_SIDE), mainloop.row_dtype),
        scales_gmem=jax.ShapeDtypeStruct((parts, blocks, rows), jnp.float32),
        partial_dw_gmem=jax.ShapeDtypeStruct((blocks, rows), jnp.float32),
        by_row_smem=PerStage(Buffer((config.consumers, parts + 1, CONSUMER_ROWS), jnp.float32)),
    )
    steps = _Steps(mainloop, pieces, parts, options)
    epilogue = Epilogue(
        refs,
        hidden.dtype,
        pieces,
        lambda _: _STAGES * mainloop.blocks,
        steps.compute,
        steps.store,
        steps.preload,
        preload_arrivals=config.consumers,
        kept=mainloop.row_dtype,
        annotate=steps.annotate,
    )
    out = run_gemm("dgrad_act_blockwise", mainloop, epilogue)
    dweight = out.partial_dw_gmem.sum(0) * sizes
    rounded = QuantizedRows(out.codes_gmem.reshape(rows, -1), out.scales_gmem.reshape(-1, rows).T)
    return HiddenGradient(out.dh_gmem.reshape(rows, -1), dweight, out.scaled_gmem), rounded


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The epilogue's functions. A `block` or a `slab` is numbered within its tile."""

    mainloop: BlockwiseMainloop
    pieces: Pieces
    parts: int
    options: Options

    # The scheduler and the producer, before the mainloop ends.

    def annotate(self, refs: GemmRefs[Any, _Refs], work: Work) -> None:
        own = refs.epilogue
        post_by_row(own.sizes_smem, work, lambda row: own.sizes_gmem[row])
        post_scales(own.a_scales_gmem, own.a_scales_smem, work)

    def preload(self, refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar) -> None:
        ring, consumers = work.pipe.ring, self.mainloop.config.consumers

        def load_hidden() -> None:
            feature, barrier = self._feature(work, index), ring.full.at[stage]
            for consumer in range(consumers):
                lines = pl.ds(self.pieces.first_line(consumer, 0), self.parts * CONSUMER_ROWS)
                target = work.pipe.lines.stores_smem.at[stage, lines]
                row = work.tile.first_row + consumer * CONSUMER_ROWS
                tma.load_stacked(refs.epilogue.hidden_gmem, row, feature, target, barrier)

        is_slab = rem(index, _STAGES) < _SLABS
        ptx.cond(is_slab, load_hidden, lambda: ring.arrive_idly(stage, consumers))

    # A consumer.

    def compute(self, refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar) -> None:
        da = self.mainloop.multiply(refs, work, stage)(slice(None))
        first = self.mainloop.k_steps(work.tile)
        for block in range(self.mainloop.blocks):
            results = []
            for half in range(_SLABS):
                with store_stage(work, stage, first + block * _STAGES + half) as ours:
                    slab = block * _SLABS + half
                    results.append(self._write_slab(refs, work, ours, slab, da[slab]))
            with store_stage(work, stage, first + block * _STAGES + _SLABS) as ours:
                self._write_block(refs.epilogue, work, ours, *zip(*results, strict=True))

    def _write_slab(
        self, refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar, slab: int, da: Slab
    ) -> tuple[list[Slab], Float32[Array, " 64"]]:
        """Gives each part's dh, which waits in 16 bits to spare registers, and a term of dw."""

        def by_row(values_smem: Ref) -> Slab:
            values = self.mainloop.own_values(work, values_smem.at[work.mailbox])
            return broadcast(values, da.shape, 0)

        def as_read(a: Slab) -> Slab:
            scales = by_row(refs.epilogue.a_scales_smem[slab // _SLABS])
            return as_rounded(a, scales, self.mainloop.weights.quantized)

        windows = [self.pieces.window(work, stage, part) for part in range(self.parts)]
        h = [plgpu.load(it, layout=plgpu.Layout.WGMMA).astype(jnp.float32) for it in windows]
        slot_weights, sizes = by_row(refs.rows.slot_weights_smem), by_row(refs.epilogue.sizes_smem)
        dh, dw, scaled = differentiate(self.options, h, slot_weights, da, as_read)
        *dh, dw = self._inside(work, slab, [*dh, dw])
        results = [*(part * sizes for part in dh), scaled][: self.pieces.number]
        self.pieces.write(work, stage, results)
        waiting = [part.astype(self.mainloop.dtype) for part in dh]
        return lax.optimization_barrier(waiting), dw.sum(axis=1)

    def _inside(self, work: Work, slab: int, values: list[Slab]) -> list[Slab]:
        """Past the last feature h is zero, where an activation may have no slope."""
        if self.mainloop.outputs % BLOCK_SIDE == 0:
            return values
        iota = plgpu.broadcasted_iota(jnp.int32, values[0].shape, 1, layout=plgpu.Layout.WGMMA)
        is_inside = self.mainloop.feature(work, slab) + iota < self.mainloop.outputs
        return [jnp.where(is_inside, it, 0) for it in values]

    def _write_block(
        self, refs: _Refs, work: Work, stage: Scalar, dh: Sequence[Any], dw: Sequence[Array]
    ) -> None:
        for part, slabs in enumerate(zip(*dh, strict=True)):
            block = jnp.concatenate(slabs, axis=1).astype(jnp.float32)
            codes, scales = quantize_block(block, self.mainloop.row_dtype)
            store_despite_conflicts(self.pieces.window(for_kept(work), stage, part), codes)
            refs.by_row_smem[stage, work.consumer, part] = scales
        refs.by_row_smem[stage, work.consumer, self.parts] = functools.reduce(jnp.add, dw)

    # The scheduler, once a store stage is written.

    def store(self, refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar) -> None:
        arguments = refs.epilogue, work, index, stage
        is_slab = rem(index, _STAGES) < _SLABS
        ptx.cond(
            is_slab, lambda: self._store_slab(*arguments), lambda: self._store_block(*arguments)
        )

    def _store_slab(self, refs: _Refs, work: Work, index: Scalar, stage: Scalar) -> None:
        features = pl.ds(self._feature(work, index), SLAB)
        targets = [columns_of(refs.dh_gmem, part, features) for part in range(self.parts)]
        targets += [columns_of(refs.scaled_gmem, features)] * (refs.scaled_gmem is not None)
        self.pieces.store_rows(work, stage, targets, *self.mainloop.span(work))

    def _store_block(self, refs: _Refs, work: Work, index: Scalar, stage: Scalar) -> None:
        block, (first, count) = self._among_all(work, div(index, _STAGES)), self.mainloop.span(work)
        count = jnp.where(block < refs.partial_dw_gmem.shape[0], count, 0)
        features = pl.ds(block * BLOCK_SIDE, BLOCK_SIDE)
        targets = [columns_of(refs.codes_gmem, part, features) for part in range(self.parts)]
        self.pieces.store_rows(for_kept(work), stage, targets, first, count)

        def one_row(row: Scalar) -> None:
            *scales, dw = (
                refs.by_row_smem[stage, work.consumer, i, row] for i in range(self.parts + 1)
            )
            for part, scale in enumerate(scales):
                refs.scales_gmem[part, block, first + row] = scale
            refs.partial_dw_gmem[block, first + row] = dw

        ptx.for_each(count, CONSUMER_ROWS, one_row)

    def _among_all(self, work: Work, block: Scalar | int) -> Scalar:
        return work.tile.column * self.mainloop.blocks + block

    def _feature(self, work: Work, index: Scalar) -> Scalar:
        """The first of the slab that the tile's `index`-th store stage takes."""
        return self._among_all(work, div(index, _STAGES)) * BLOCK_SIDE + rem(index, _STAGES) * SLAB
