"""The forward pass: a grouped GEMM with SwiGLU or another activation fused, and a plain one.

    gemm_act:  a[r] = act(x[token of r] · w13[e]ᵀ + b13[e])        e = the expert of row r
    gemm:      y[r] = a[r] · w2[e]ᵀ + b2[e]

A consumer of `gemm_act` holds the gate and the up half of the same 64 features, so the [rows, 2I]
pre-activation h reaches global memory only when the backward pass asks for it. `gemm` also gives
that pass dx = dh · w13, and serves `grouped_matmul` and LoRA's first factor.
"""

from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.activation import Activation, activate
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.epilogue import columns_of, in_chunks
from moe_jax.backends.mosaic.sm90.gemm import Epilogue, run_gemm
from moe_jax.backends.mosaic.sm90.kernels.curves import FAST_CURVES
from moe_jax.backends.mosaic.sm90.low_rank import multiply
from moe_jax.backends.mosaic.sm90.mainloop import (
    AccOf,
    GemmRefs,
    Mainloop,
    in_whole_slabs,
    read_by_row,
)
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives.fragments import broadcast

Bias = Float[Array, "E parts N"] | None


class _Refs(NamedTuple):
    bias_gmem: Ref | None  # [E, parts, N]
    out_gmem: Ref  # [n, I] with an activation, and otherwise [n, parts, N].
    hidden_gmem: Ref = None  # [parts, n, I], if it is kept.


def gemm_act(
    mainloop: Mainloop,
    bias: Bias,
    activation: Activation,
    keep_hidden: bool,
    next_weights: Array | None,
) -> tuple[Float[Array, "n I"], Float[Array, "parts n I"] | None]:
    outs, kept = mainloop.slabs // mainloop.parts, mainloop.slabs * keep_hidden
    chunks = in_chunks(mainloop, kept + outs)

    def compute(refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar) -> None:
        acc_of = _multiply_and_add_bias(mainloop, refs, work, stage)

        def pieces_of(rows: slice) -> list[Array]:
            hidden = inputs = acc_of(rows)
            if mainloop.rows.slot_weights is not None:
                slot_weights = read_by_row(refs.rows.slot_weights_smem, work, rows)
                inputs = [h * slot_weights for h in hidden]
            return hidden[:kept] + activate_slabs(activation, inputs)

        chunks.write(work, stage, pieces_of)

    def store(refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar) -> None:
        _, out_gmem, hidden_gmem = refs.epilogue
        features = [pl.ds(mainloop.feature(work, slab), SLAB) for slab in range(mainloop.slabs)]
        targets = [
            columns_of(hidden_gmem.at[mainloop.part(slab)], features[slab]) for slab in range(kept)
        ]
        targets += [columns_of(out_gmem, features[slab]) for slab in range(outs)]
        chunks.store(work, index, stage, targets)

    shape, dtype = (mainloop.rows.size, mainloop.outputs), mainloop.dtype
    hidden = jax.ShapeDtypeStruct((mainloop.parts, *shape), dtype) if keep_hidden else None
    refs = _Refs(padded_bias(bias), jax.ShapeDtypeStruct(shape, dtype), hidden)
    epilogue = Epilogue(refs, mainloop.dtype, chunks.pieces, chunks.store_stages, compute, store)
    out = run_gemm("gemm_act", mainloop, epilogue, next_weights=next_weights)
    return out.out_gmem, out.hidden_gmem


def gemm(
    mainloop: Mainloop, bias: Bias, *, scale: float = 1, name: str = "gemm"
) -> Float[Array, "n parts*N"]:
    chunks = in_chunks(mainloop, mainloop.slabs)

    def compute(refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar) -> None:
        acc_of = _multiply_and_add_bias(mainloop, refs, work, stage)

        def pieces_of(rows: slice) -> list[Array]:
            return acc_of(rows) if scale == 1 else [scale * acc for acc in acc_of(rows)]

        chunks.write(work, stage, pieces_of)

    def store(refs: GemmRefs[Any, _Refs], work: Work, index: Scalar, stage: Scalar) -> None:
        out_gmem = refs.epilogue.out_gmem
        targets = [
            columns_of(out_gmem, mainloop.part(slab), pl.ds(mainloop.feature(work, slab), SLAB))
            for slab in range(mainloop.slabs)
        ]
        chunks.store(work, index, stage, targets)

    shape = (mainloop.rows.size, mainloop.parts, mainloop.outputs)
    refs = _Refs(padded_bias(bias), jax.ShapeDtypeStruct(shape, mainloop.dtype))
    epilogue = Epilogue(refs, mainloop.dtype, chunks.pieces, chunks.store_stages, compute, store)
    return run_gemm(name, mainloop, epilogue, follows=True).out_gmem.reshape(shape[0], -1)


def activate_slabs(activation: Activation, hidden: list[Array]) -> list[Array]:
    """`hidden` has all the slabs of the gate, if there is one, and then those of the rest."""
    count = len(hidden) // (1 + activation.gated)
    return [activate(activation, hidden[slab::count], FAST_CURVES) for slab in range(count)]


def add_biases(mainloop: Mainloop, accs: list[Array], biases: list[Array]) -> list[Array]:
    pairs = zip(accs, biases, strict=True)
    return [acc + broadcast(bias, acc.shape, mainloop.feature_axis) for acc, bias in pairs]


def padded_bias(bias: Bias) -> Bias:
    return None if bias is None else in_whole_slabs(bias)


def _multiply_and_add_bias(
    mainloop: Mainloop, refs: GemmRefs[Any, _Refs], work: Work, stage: Scalar
) -> AccOf:
    if refs.epilogue.bias_gmem is None:
        return multiply(mainloop, refs, work, stage)
    biases = mainloop.load_by_feature(work, refs.epilogue.bias_gmem)  # In flight meanwhile.
    acc_of = multiply(mainloop, refs, work, stage)
    return lambda rows: add_biases(mainloop, acc_of(rows), biases)
