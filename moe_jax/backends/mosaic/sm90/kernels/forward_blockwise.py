"""`forward`'s two kernels behind the blockwise mainloop, whose consumers hold rows, not features.

Each store stage takes a block of 128 features. A row of a block lies in four neighbouring lanes,
so `gemm_act` can find its amax and quantise it for the second GEMM at little cost.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.activation import Activation
from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.epilogue import Pieces, columns_of, for_kept, store_stage
from moe_jax.backends.mosaic.sm90.gemm import Epilogue, run_gemm
from moe_jax.backends.mosaic.sm90.kernels.forward import (
    Bias,
    activate_slabs,
    add_biases,
    padded_bias,
)
from moe_jax.backends.mosaic.sm90.low_rank import multiply, operand_stages
from moe_jax.backends.mosaic.sm90.mainloop import GemmRefs
from moe_jax.backends.mosaic.sm90.mainloops.blockwise import CONSUMER_ROWS, BlockwiseMainloop
from moe_jax.backends.mosaic.sm90.pipeline import PerStage, Work
from moe_jax.backends.mosaic.sm90.primitives.fragments import ROUNDER, broadcast
from moe_jax.compat import store_despite_conflicts
from moe_jax.quant.rows import QuantizedRows, scale_for
from moe_jax.quant.schemes import BLOCK_SIDE


class _Refs(NamedTuple):
    bias_gmem: Ref | None  # [E, parts, N]
    out_gmem: Ref  # 8-bit [n, I] with an activation, and otherwise [n, parts, N].
    out_scales_gmem: Ref = None  # [I/128, n]
    out_scales_smem: Ref = None  # [stages, consumers, 64]
    hidden_gmem: Ref = None  # [parts, n, I], if it is kept.
    unrounded_gmem: Ref = None  # [n, I] in 16 bits, if it is kept.


def gemm_act(
    mainloop: BlockwiseMainloop,
    bias: Bias,
    activation: Activation,
    keep_hidden: bool,
    next_weights: Array | None,
    keep_unrounded: bool,
) -> tuple[QuantizedRows, Float[Array, "n I"] | None, Float[Array, "parts n I"] | None]:
    """The activations, quantised like the GEMM's own rows; the same before that; and h."""
    per_part, rows = mainloop.blocks // mainloop.parts, mainloop.rows.size
    outs, blocks = mainloop.slabs // mainloop.parts, pl.cdiv(mainloop.outputs, BLOCK_SIDE)
    # What is kept in 16 bits leaves first, in a store stage for each slab of the activations.
    kept = mainloop.parts * keep_hidden + keep_unrounded
    pieces, kept_stages = Pieces(max(1, kept), CONSUMER_ROWS), outs if kept else 0
    mainloop = dataclasses.replace(mainloop, copies_results=bool(kept))

    def compute(refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar) -> None:
        hidden, slabs = _multiply_and_add_bias(mainloop, refs, work, stage), []
        first = operand_stages(mainloop, work.tile)
        for index in range(outs):
            inputs = hidden[index::outs]
            if mainloop.rows.slot_weights is not None:
                own = mainloop.own_values(work, refs.rows.slot_weights_smem.at[work.mailbox])
                inputs = [h * broadcast(own, h.shape, 0) for h in inputs]
            slabs += activate_slabs(activation, inputs)
            if kept:
                floats = hidden[index::outs] * keep_hidden + slabs[-1:] * keep_unrounded
                with store_stage(work, stage, first + index) as ours:
                    pieces.write(for_kept(work), ours, floats)
        for index in range(per_part):
            block = jnp.concatenate(slabs[2 * index : 2 * index + 2], axis=1)
            values, scales = quantize_block(block, mainloop.row_dtype)
            with store_stage(work, stage, first + kept_stages + index) as ours:
                store_despite_conflicts(pieces.window(work, ours, 0), values)
                refs.epilogue.out_scales_smem[ours, work.consumer] = scales

    def store_quantized(refs: _Refs, work: Work, index: Scalar, stage: Scalar) -> None:
        block, (first, count) = work.tile.column * per_part + index, mainloop.span(work)
        count = jnp.where(block < blocks, count, 0)
        target = columns_of(refs.out_gmem, pl.ds(block * BLOCK_SIDE, BLOCK_SIDE))
        pieces.store_rows(work, stage, [target], first, count)

        def store_scale(row: Scalar) -> None:
            refs.out_scales_gmem[block, first + row] = refs.out_scales_smem[
                stage, work.consumer, row
            ]

        ptx.for_each(count, CONSUMER_ROWS, store_scale)

    def store_kept(refs: _Refs, work: Work, index: Scalar, stage: Scalar) -> None:
        outs_gmem = [refs.hidden_gmem.at[part] for part in range(mainloop.parts * keep_hidden)]
        outs_gmem += [refs.unrounded_gmem] * keep_unrounded
        features = pl.ds((work.tile.column * outs + index) * SLAB, SLAB)
        targets = [columns_of(out_gmem, features) for out_gmem in outs_gmem]
        pieces.store_rows(for_kept(work), stage, targets, *mainloop.span(work))

    def store(refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar) -> None:
        def quantized() -> None:
            store_quantized(refs.epilogue, work, index - kept_stages, stage)

        if kept:
            ptx.cond(index < outs, lambda: store_kept(refs.epilogue, work, index, stage), quantized)
        else:
            quantized()

    floats = jax.ShapeDtypeStruct((rows, mainloop.outputs), mainloop.dtype)
    refs = _Refs(
        padded_bias(bias),
        out_gmem=jax.ShapeDtypeStruct((rows, blocks * BLOCK_SIDE), mainloop.row_dtype),
        out_scales_gmem=jax.ShapeDtypeStruct((blocks, rows), jnp.float32),
        out_scales_smem=PerStage(Buffer((mainloop.config.consumers, CONSUMER_ROWS), jnp.float32)),
        hidden_gmem=floats.update(shape=(mainloop.parts, *floats.shape)) if keep_hidden else None,
        unrounded_gmem=floats if keep_unrounded else None,
    )
    stages, kept_dtype = kept_stages + per_part, mainloop.dtype if kept else None
    epilogue = Epilogue(
        refs, mainloop.row_dtype, pieces, lambda _: stages, compute, store, kept=kept_dtype
    )
    out = run_gemm("gemm_act_blockwise", mainloop, epilogue, next_weights=next_weights)
    return QuantizedRows(out.out_gmem, out.out_scales_gmem.T), out.unrounded_gmem, out.hidden_gmem


def gemm(mainloop: BlockwiseMainloop, bias: Bias) -> Float[Array, "n parts*N"]:
    pieces = Pieces(mainloop.block_width // SLAB, CONSUMER_ROWS)
    per_part = mainloop.blocks // mainloop.parts

    def compute(refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar) -> None:
        slabs = _multiply_and_add_bias(mainloop, refs, work, stage)
        for index in range(mainloop.blocks):
            with store_stage(work, stage, operand_stages(mainloop, work.tile) + index) as ours:
                block = slabs[index * pieces.number :][: pieces.number]
                pieces.write(work, ours, block)

    def store(refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar) -> None:
        of_part = functools.partial(columns_of, refs.epilogue.out_gmem, div(index, per_part))
        first = (work.tile.column * per_part + rem(index, per_part)) * mainloop.block_width
        targets = [of_part(pl.ds(first + piece * SLAB, SLAB)) for piece in range(pieces.number)]
        pieces.store_rows(work, stage, targets, *mainloop.span(work))

    shape = (mainloop.rows.size, mainloop.parts, mainloop.outputs)
    refs = _Refs(padded_bias(bias), jax.ShapeDtypeStruct(shape, mainloop.dtype))
    epilogue = Epilogue(refs, mainloop.dtype, pieces, lambda _: mainloop.blocks, compute, store)
    out = run_gemm("gemm_blockwise", mainloop, epilogue, follows=True)
    return out.out_gmem.reshape(shape[0], -1)


def _multiply_and_add_bias(
    mainloop: BlockwiseMainloop, refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar
) -> list[Float[Array, "64 64"]]:
    slabs = multiply(mainloop, refs, work, stage)(slice(None))
    if refs.epilogue.bias_gmem is None:
        return slabs
    # Only now are there registers for the biases.
    return add_biases(mainloop, slabs, mainloop.load_by_feature(work, refs.epilogue.bias_gmem))


def quantize_block(
    block: Float[Array, "64 128"], dtype: jnp.dtype
) -> tuple[Array, Float[Array, " 64"]]:
    scales = scale_for(jnp.abs(block).max(axis=1), dtype)
    values = block * broadcast(1 / scales, block.shape, 0)
    if dtype == jnp.int8:
        values = lax.bitcast_convert_type(values + ROUNDER, jnp.int32)
    return values.astype(dtype), scales
