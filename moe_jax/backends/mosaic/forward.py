"""The two kernels of the forward pass, for every format of weights.

    up:       a[r] = act(x[token of r] · w13[e]ᵀ + b13[e])        e = the expert of row r
    project:  y[r] = a[r] · w2[e]ᵀ + b2[e]

A consumer of `up` holds the gate and the up half of the same 64 features, so the [rows, 2I]
product reaches global memory only when the backward pass asks for it.
"""

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.activation import Activation, Curves, activate
from moe_jax.backends.mosaic import requantize
from moe_jax.backends.mosaic.lanes import Scalar, div
from moe_jax.backends.mosaic.pipeline import Job, Refs
from moe_jax.backends.mosaic.product import (
    Product,
    Rows,
    SumsOf,
    for_each_chunk,
    in_whole_slabs,
    row_values,
    run_product,
    spread,
)
from moe_jax.backends.mosaic.smem import SLAB
from moe_jax.backends.mosaic.staging import Piece, columns_of, staged_chunk, store_rows
from moe_jax.quant.schemes import BLOCK_SIDE

# The hardware has tanh as one instruction, where exp and a division are two.
FAST_CURVES = Curves(sigmoid=lambda z: 0.5 * lax.tanh(0.5 * z) + 0.5)

Bias = Float[Array, "E parts N"] | None


def up(
    product: Product, bias: Bias, activation: Activation, keep_hidden: bool
) -> tuple[Rows, Float[Array, "parts n I"] | None]:
    tiles, parts, dtype = product.tiles, product.parts, product.dtype

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> Scalar:
        sums_of, slot = _affine(product, refs, job, box, slot)

        def finish(turn: int) -> None:
            hidden, pieces = sums_of(turn), []
            for slab, a in enumerate(_activations(product, activation, refs, box, turn, hidden)):
                features = pl.ds(product.feature(refs, job, slab), SLAB)
                pieces.append(Piece(a, columns_of(refs.out_gmem, features)))
            for slab, h in enumerate(hidden if keep_hidden else []):
                features = pl.ds(product.feature(refs, job, slab), SLAB)
                pieces.append(
                    Piece(h, columns_of(refs.hidden_gmem.at[product.part(slab)], features))
                )
            store_rows(refs, job, turn, pieces)

        for_each_chunk(tiles, job, finish)
        return slot

    shape = (_row_count(product), product.shape[2])
    arrays = run_product(
        "up",
        product,
        compute,
        inputs=_bias_input(bias),
        outputs={
            "out": jax.ShapeDtypeStruct(shape, dtype),
            "hidden": jax.ShapeDtypeStruct((parts, *shape), dtype) if keep_hidden else None,
        },
        staged=staged_chunk(tiles, tiles.slabs // parts + tiles.slabs * keep_hidden, dtype),
    )
    return Rows(arrays["out"]), arrays["hidden"]


def up_in_blocks(product: Product, bias: Bias, activation: Activation) -> Rows:
    """`up`, with the activations quantised like its rows."""
    tiles, code_dtype = product.tiles, product.rows.source.dtype
    assert tiles.consumers == requantize.CONSUMERS

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> Scalar:
        sums_of, slot = _affine(product, refs, job, box, slot)

        def finish(turn: int) -> None:
            results = _activations(product, activation, refs, box, turn, sums_of(turn))
            for slab, a in enumerate(results):
                block = div(product.feature(refs, job, slab), BLOCK_SIDE)
                requantize.store_block(refs, job, turn, a, block)

        for_each_chunk(tiles, job, finish)
        return slot

    arrays = run_product(
        "up_in_blocks",
        product,
        compute,
        inputs=_bias_input(bias),
        outputs=requantize.outputs(_row_count(product), product.shape[2], code_dtype),
        staged=requantize.staged_codes(tiles, code_dtype),
        scratch=requantize.scratch(tiles, product.dtype),
    )
    return Rows(arrays["out"], scales=arrays["out_scales"])


def project(product: Product, bias: Bias) -> Float[Array, "n parts*N"]:
    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> Scalar:
        sums_of, slot = _affine(product, refs, job, box, slot)

        def piece(slab: int, values: Array) -> Piece:
            features = pl.ds(product.feature(refs, job, slab), SLAB)
            return Piece(values, columns_of(refs.out_gmem, product.part(slab), features))

        def finish(turn: int) -> None:
            store_rows(refs, job, turn, [piece(*slab) for slab in enumerate(sums_of(turn))])

        for_each_chunk(product.tiles, job, finish)
        return slot

    shape = (_row_count(product), *product.shape[1:3])
    return run_product(
        "project",
        product,
        compute,
        inputs=_bias_input(bias),
        outputs={"out": jax.ShapeDtypeStruct(shape, product.dtype)},
        staged=staged_chunk(product.tiles, product.tiles.slabs, product.dtype),
    )["out"].reshape(shape[0], -1)


def _affine(
    product: Product, refs: Refs, job: Job, box: Scalar, slot: Scalar
) -> tuple[SumsOf, Scalar]:
    if refs.bias_gmem is None:
        return product.multiply(refs, job, box, slot)
    biases = product.load_by_feature(refs, job, refs.bias_gmem)
    sums_of, slot = product.multiply(refs, job, box, slot)

    def biased(turn: int) -> list[Array]:
        pairs = zip(sums_of(turn), biases, strict=True)
        return [total + spread(bias, total.shape, 0) for total, bias in pairs]

    return biased, slot


def _activations(
    product: Product,
    activation: Activation,
    refs: Refs,
    box: Scalar,
    turn: int,
    hidden: list[Array],
) -> list[Float[Array, "64 chunk"]]:
    if product.rows.slot_weights is not None:
        weights = row_values(refs.weights_smem, product.tiles, box, turn)
        hidden = [h * weights for h in hidden]
    count = len(hidden) // product.parts
    return [activate(activation, hidden[slab::count], FAST_CURVES) for slab in range(count)]


def _bias_input(bias: Bias) -> dict[str, Array | None]:
    return {"bias": None if bias is None else in_whole_slabs(bias)}


def _row_count(product: Product) -> int:
    rows = product.rows
    return len(rows.source if rows.row_slots is None else rows.row_slots)
