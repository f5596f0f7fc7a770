"""The two kernels of the forward pass.

    up:       a[r] = act(x[token of r] · w13[e]ᵀ + b13[e])        e = the expert of row r
    project:  y[r] = a[r] · w2[e]ᵀ + b2[e]

A consumer of `up` holds the gate and the up half of the same 64 features, so the [rows, 2I]
product reaches global memory only when the backward pass asks for it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.activation import Activation, Curves, activate
from moe_jax.backends.mosaic.lanes import Ref, Scalar
from moe_jax.backends.mosaic.pipeline import Job, Refs
from moe_jax.backends.mosaic.product import (
    Product,
    Sums,
    for_each_chunk,
    row_weights,
    run_product,
    spread,
    sum_products,
)
from moe_jax.backends.mosaic.smem import SLAB
from moe_jax.backends.mosaic.staging import Piece, staging_buffers, store_rows

# The hardware has tanh as one instruction, where exp and a division are two.
FAST_CURVES = Curves(sigmoid=lambda z: 0.5 * lax.tanh(0.5 * z) + 0.5)


def up(
    product: Product,
    bias: Float[Array, "E parts I"] | None,
    activation: Activation,
    keep_hidden: bool,
) -> tuple[Float[Array, "n I"], Float[Array, "parts n I"] | None]:
    tiles, parts = product.tiles, product.parts
    results = tiles.slabs // parts  # Slabs of activations for each consumer.

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> Scalar:
        biases = _load_biases(product, refs, job)
        sums, slot = sum_products(product, refs, job, slot)

        def finish(turn: int, sums: Sums) -> None:
            hidden, pieces = _add_biases(sums, biases), []
            for slab in range(results):
                h, features = hidden[slab::results], pl.ds(product.feature(refs, job, slab), SLAB)
                if keep_hidden:
                    pieces += [_piece(h[p], refs.hidden_gmem.at[p], features) for p in range(parts)]
                if product.slot_weights is not None:
                    h = [part * row_weights(refs, tiles, box, turn) for part in h]
                pieces.append(_piece(activate(activation, h, FAST_CURVES), refs.out_gmem, features))
            store_rows(refs, job, turn, pieces)

        for_each_chunk(tiles, job, sums, finish)
        return slot

    assert product.row_slots is not None
    shape, dtype = (len(product.row_slots), product.matrices.shape[2]), product.source.dtype
    arrays = run_product(
        "up",
        product,
        compute,
        inputs={"bias": _in_whole_slabs(bias)},
        outputs={
            "out": jax.ShapeDtypeStruct(shape, dtype),
            "hidden": jax.ShapeDtypeStruct((parts, *shape), dtype) if keep_hidden else None,
        },
        scratch=staging_buffers(tiles, results + tiles.slabs * keep_hidden, dtype),
    )
    return arrays["out"], arrays["hidden"]


def project(product: Product, bias: Float[Array, "E 1 N"] | None) -> Float[Array, "n N"]:
    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> Scalar:
        biases = _load_biases(product, refs, job)
        sums, slot = sum_products(product, refs, job, slot)

        def finish(turn: int, sums: Sums) -> None:
            pieces = [
                _piece(values, refs.out_gmem, pl.ds(product.feature(refs, job, slab), SLAB))
                for slab, values in enumerate(_add_biases(sums, biases))
            ]
            store_rows(refs, job, turn, pieces)

        for_each_chunk(product.tiles, job, sums, finish)
        return slot

    shape, dtype = (len(product.source), product.matrices.shape[2]), product.source.dtype
    return run_product(
        "project",
        product,
        compute,
        inputs={"bias": _in_whole_slabs(bias)},
        outputs={"out": jax.ShapeDtypeStruct(shape, dtype)},
        scratch=staging_buffers(product.tiles, product.tiles.slabs, dtype),
    )["out"]


def _piece(values: Array, out_gmem: Ref, features: pl.Slice) -> Piece:
    return Piece(values, lambda rows: out_gmem.at[rows, features])


def _in_whole_slabs(bias: Float[Array, "E parts N"] | None) -> Array | None:
    """Biases are read by plain loads, which unlike TMA do not stop at the edge."""
    return None if bias is None else jnp.pad(bias, ((0, 0), (0, 0), (0, -bias.shape[2] % SLAB)))


def _load_biases(product: Product, refs: Refs, job: Job) -> list[Float[Array, " 64"]] | None:
    """Each slab's biases, asked for before the products so that they are there after them."""
    if refs.bias_gmem is None:
        return None

    def one_slab(slab: int) -> Array:
        part = slab * product.parts // product.tiles.slabs
        first = jnp.minimum(product.feature(refs, job, slab), refs.bias_gmem.shape[2] - SLAB)
        window = refs.bias_gmem.at[job.expert, part, pl.ds(first, SLAB)]
        return plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

    return [one_slab(slab) for slab in range(product.tiles.slabs)]


def _add_biases(sums: Sums, biases: list[Array] | None) -> Sums:
    if biases is None:
        return sums
    pairs = zip(sums, biases, strict=True)
    return [total + spread(bias.astype(jnp.float32), total.shape, 0) for total, bias in pairs]
