"""dgrad with the activation: carrying dY back through w2, the routing weight w and SwiGLU.

    dA[r] = dY[token of r] · w2[e]

                       a          dh                       dw         a′
    w on the output    act(h)     act′(w·dA)               ⟨dA, a⟩    w·a
    w on the input     act(w·h)   w·g, g = act′(dA)        ⟨g, h⟩     a

dA never leaves the registers. The saved h is preloaded into the store stages, and dh takes its
place there. Each consumer sums dw over its own features only, and the partial sums are added
afterwards, so that no atomics are needed. If the forward pass rounded a to 8 bits, so does dw.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.activation import activate
from moe_jax.backends.base import HiddenGradient, Options
from moe_jax.backends.mosaic.primitives import ptx, tma
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import WARPS, Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.epilogue import SLICE, Chunks, Pieces, Slice, Target, columns_of
from moe_jax.backends.mosaic.sm90.gemm import Epilogue, run_gemm
from moe_jax.backends.mosaic.sm90.kernels.curves import CURVES_WITH_SLOPES
from moe_jax.backends.mosaic.sm90.low_rank import multiply
from moe_jax.backends.mosaic.sm90.mainloop import (
    GemmRefs,
    Mainloop,
    by_row_buffer,
    post_by_row,
    read_by_row,
)
from moe_jax.backends.mosaic.sm90.pipeline import PerStage, Work
from moe_jax.backends.mosaic.sm90.primitives.fragments import ROUNDER, reciprocal, store_warp_sums
from moe_jax.compat import allow_autodiff_in_kernels
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.codes import limit_of
from moe_jax.quant.schemes import SCHEMES

_ROOMY = 128  # rows. Taller accumulators leave the epilogue few registers.


class _Refs(NamedTuple):
    hidden_gmem: Ref  # [parts, n, I]
    dh_gmem: Ref  # [n, parts, I]
    partial_dw_gmem: Ref  # [columns · consumers, n]
    scaled_gmem: Ref | None  # [n, I]: a′, if it is kept.
    partial_dw_smem: Ref  # [stages, consumers, warps, a chunk's rows]
    scales_gmem: Ref  # [G, n]: those with which a was rounded, or None if dw needs none.
    scales_smem: tuple[Ref, ...]  # For each slab, [mailboxes, rows].


def dgrad_act(
    mainloop: Mainloop,
    hidden: Float[Array, "parts n I"],
    scales: Float[Array, "n G"] | None,
    options: Options,
    keep_scaled: bool,
) -> HiddenGradient:
    if mainloop.config.height > _ROOMY:
        crowded = dataclasses.replace(mainloop.config, is_crowded=True)
        mainloop = dataclasses.replace(mainloop, config=crowded, copies_results=True)
    config, (parts, rows, inner) = mainloop.config, hidden.shape
    per_slab, scales = parts + keep_scaled, None if options.weight_on_input else scales
    pieces = Pieces(
        mainloop.slabs * per_slab, min(SLICE, config.height), 1, mainloop.is_interleaved
    )
    chunks = Chunks(mainloop, pieces)

    def compute(refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar) -> None:
        def pieces_of(at: Slice) -> Iterator[Array]:
            """A slab is written before the next is read, or the registers would not suffice."""
            slot_weights, terms = read_by_row(refs.rows.slot_weights_smem, work, at.rows), []
            for slab in range(mainloop.slabs):
                da, first = at.acc_of(slab), slab * per_slab
                h = [pieces.read_columns(at, first + i) for i in range(parts)]
                h = [part.astype(jnp.float32) for part in h]
                as_read = functools.partial(_as_read, mainloop, refs.epilogue, work, slab, at.rows)
                dh, dw, scaled = differentiate(options, h, slot_weights, da, as_read)
                yield from [*dh, scaled][:per_slab]
                if inner % mainloop.width:  # A slab past the last feature holds anything.
                    dw = jnp.where(mainloop.feature(work, slab) < inner, dw, 0)
                terms.append(dw)
            sums_smem = refs.epilogue.partial_dw_smem.at[at.stage, work.consumer]
            store_warp_sums(_total(terms), sums_smem, at.line)

        chunks.loop(work, stage, multiply(mainloop, refs, work, stage), pieces_of)

    def store(refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar) -> None:
        targets: list[Target] = []
        for slab in range(mainloop.slabs):
            features = pl.ds(mainloop.feature(work, slab), SLAB)
            targets += [columns_of(refs.epilogue.dh_gmem, part, features) for part in range(parts)]
            targets += [columns_of(refs.epilogue.scaled_gmem, features)] * keep_scaled
        chunks.store(work, index, stage, targets)
        _store_partial_dw(chunks, refs.epilogue, work, index, stage)

    dtype, partial_sums = hidden.dtype, mainloop.columns * config.consumers
    refs = _Refs(
        hidden,
        dh_gmem=jax.ShapeDtypeStruct((rows, parts, inner), dtype),
        partial_dw_gmem=jax.ShapeDtypeStruct((partial_sums, rows), jnp.float32),
        scaled_gmem=jax.ShapeDtypeStruct((rows, inner), dtype) if keep_scaled else None,
        partial_dw_smem=PerStage(
            Buffer((config.consumers, WARPS, chunks.pieces.height), jnp.float32)
        ),
        scales_gmem=None if scales is None else scales.T,
        scales_smem=() if scales is None else (by_row_buffer(config),) * mainloop.slabs,
    )
    preload = functools.partial(_load_hidden, chunks)
    stages, arrivals = chunks.store_stages, config.consumers * mainloop.slabs
    epilogue = Epilogue(
        refs,
        dtype,
        chunks.pieces,
        stages,
        compute,
        store,
        preload,
        arrivals,
        annotate=_annotate,
    )
    out = run_gemm("dgrad_act", mainloop, epilogue)
    dweight = out.partial_dw_gmem.sum(0)
    return HiddenGradient(out.dh_gmem.reshape(rows, -1), dweight, out.scaled_gmem)


def differentiate(
    options: Options,
    h: list[Array],
    slot_weights: Array,
    da: Array,
    as_read: Callable[[Array], Array],
) -> tuple[list[Array], Array, Array]:
    """dh for each part, each feature's term of dw, and a′. All are [64, rows]."""
    allow_autodiff_in_kernels()
    function = functools.partial(activate, options.activation, curves=CURVES_WITH_SLOPES)
    if not options.weight_on_input:
        a, pull_back = jax.vjp(function, h)
        return pull_back(slot_weights * da)[0], da * as_read(a), slot_weights * a
    a, pull_back = jax.vjp(function, [slot_weights * part for part in h])
    (slopes,) = pull_back(da)
    dw = _total(map(operator.mul, slopes, h))
    return [slot_weights * slope for slope in slopes], dw, a


def post_scales(scales_gmem: Ref, scales_smem: Sequence[Ref], work: Work) -> None:
    """The scales [G, n] with which a was rounded, for each of the tile's blocks of 128 features."""
    for block, values_smem in enumerate(scales_smem):
        group = jnp.minimum(work.tile.column * len(scales_smem) + block, scales_gmem.shape[0] - 1)
        post_by_row(values_smem, work, lambda row, group=group: scales_gmem[group, row])  # type: ignore[misc]


def _annotate(refs: GemmRefs[Any, _Refs], work: Work) -> None:
    """The two consumers' slabs of one number make up a block."""
    post_scales(refs.epilogue.scales_gmem, refs.epilogue.scales_smem, work)


def _as_read(
    mainloop: Mainloop, refs: _Refs, work: Work, slab: int, rows: pl.Slice, a: Array
) -> Float[Array, "64 rows"]:
    """The activations as the second GEMM read them."""
    if refs.scales_gmem is None:
        return a
    return as_rounded(
        a, read_by_row(refs.scales_smem[slab], work, rows), mainloop.weights.quantized
    )


def as_rounded(a: Array, scales: Array, matrices: QuantizedArray) -> Array:
    """a after its rounding to the matrices' 8 bits, with a scale for each value."""
    codes, dtype = a * reciprocal(scales), jnp.dtype(SCHEMES[matrices.scheme].operand)
    if matrices.input_scale is not None:  # Other scales leave nothing out of range.
        codes = jnp.clip(codes, -limit_of(dtype), limit_of(dtype))
    if dtype == jnp.int8:
        return (lax.optimization_barrier(codes + ROUNDER) - ROUNDER) * scales
    return codes.astype(dtype).astype(jnp.float32) * scales


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _load_hidden(
    chunks: Chunks, refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar
) -> None:
    """Fill a store stage with each slab's h, arriving once for each."""
    (mainloop, pieces), hidden_gmem = chunks, refs.epilogue.hidden_gmem
    barrier, lines = work.pipe.ring.full.at[stage], hidden_gmem.shape[0] * pieces.height
    consumers, slabs = range(mainloop.config.consumers), range(mainloop.slabs)
    for consumer, slab in itertools.product(consumers, slabs):
        first = pieces.first_line(consumer, slab * pieces.number // mainloop.slabs)
        feature = mainloop.feature(work._replace(consumer=consumer), slab)
        target = work.pipe.lines.operands_smem.at[stage, pl.ds(first, lines)]
        tma.load_stacked(hidden_gmem, chunks.span(work.tile, index)[0], feature, target, barrier)


def _store_partial_dw(
    chunks: Chunks, refs: _Refs, work: Work, index: Scalar, stage: Scalar
) -> None:
    partial_sum = work.tile.column * chunks.mainloop.config.consumers + work.consumer
    first, count = chunks.span(work.tile, index)

    def one_row(row: Scalar) -> None:
        by_warp = (refs.partial_dw_smem[stage, work.consumer, warp, row] for warp in range(WARPS))
        refs.partial_dw_gmem[partial_sum, first + row] = _total(by_warp)

    ptx.for_each(count, chunks.pieces.height, one_row)
