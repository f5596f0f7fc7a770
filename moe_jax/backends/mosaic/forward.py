"""The two kernels of the forward pass.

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
from moe_jax.backends.mosaic.epilogue import Epilogue, in_chunks, run_product
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.product import Product, SumsOf, in_whole_slabs, spread
from moe_jax.backends.mosaic.smem import SLAB
from moe_jax.backends.mosaic.staging import columns_of

# The hardware has tanh as one instruction, where exp and a division are two.
FAST_CURVES = Curves(sigmoid=lambda z: 0.5 * lax.tanh(0.5 * z) + 0.5)

Bias = Float[Array, "E parts N"] | None


def up(
    product: Product, bias: Bias, activation: Activation, keep_hidden: bool
) -> tuple[Float[Array, "n I"], Float[Array, "parts n I"] | None]:
    outs, kept = product.slabs // product.parts, product.slabs * keep_hidden
    chunks = in_chunks(product, kept + outs)

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> None:
        sums_of = _affine(product, refs, job, box, slot)

        def pieces(rows: slice, _: Scalar) -> list[Array]:
            hidden = inputs = sums_of(rows)
            if product.rows.slot_weights is not None:
                weights = product.row_values(refs.weights_smem, box, rows)
                inputs = [h * weights for h in hidden]
            return hidden[:kept] + activate_slabs(activation, inputs)

        chunks.write(refs, job, slot, pieces)

    def send(refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
        features = [pl.ds(product.feature(refs, job, slab), SLAB) for slab in range(product.slabs)]
        targets = [
            columns_of(refs.hidden_gmem.at[product.part(slab)], features[slab])
            for slab in range(kept)
        ]
        targets += [columns_of(refs.out_gmem, features[slab]) for slab in range(outs)]
        chunks.send(refs, job, turn, slot, targets)

    shape, dtype = (product.rows.size, product.shape[2]), product.dtype
    outputs = {
        "out": jax.ShapeDtypeStruct(shape, dtype),
        "hidden": jax.ShapeDtypeStruct((product.parts, *shape), dtype) if keep_hidden else None,
    }
    epilogue = Epilogue(bias_input(bias), outputs, chunks.staging, chunks.turns, compute, send)
    arrays = run_product("up", product, epilogue)
    return arrays["out"], arrays["hidden"]


def project(product: Product, bias: Bias) -> Float[Array, "n parts*N"]:
    chunks = in_chunks(product, product.slabs)

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> None:
        sums_of = _affine(product, refs, job, box, slot)
        chunks.write(refs, job, slot, lambda rows, _: sums_of(rows))

    def send(refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
        targets = [
            columns_of(
                refs.out_gmem, product.part(slab), pl.ds(product.feature(refs, job, slab), SLAB)
            )
            for slab in range(product.slabs)
        ]
        chunks.send(refs, job, turn, slot, targets)

    shape = (product.rows.size, *product.shape[1:3])
    outputs = {"out": jax.ShapeDtypeStruct(shape, product.dtype)}
    epilogue = Epilogue(bias_input(bias), outputs, chunks.staging, chunks.turns, compute, send)
    return run_product("project", product, epilogue, follows=True)["out"].reshape(shape[0], -1)


def activate_slabs(activation: Activation, hidden: list[Array]) -> list[Array]:
    """`hidden` has all the slabs of the gate, if there is one, and then those of the rest."""
    count = len(hidden) // (1 + activation.gated)
    return [activate(activation, hidden[slab::count], FAST_CURVES) for slab in range(count)]


def add_biases(product: Product, sums: list[Array], biases: list[Array]) -> list[Array]:
    pairs = zip(sums, biases, strict=True)
    return [total + spread(bias, total.shape, product.feature_axis) for total, bias in pairs]


def bias_input(bias: Bias) -> dict[str, Array | None]:
    return {"bias": None if bias is None else in_whole_slabs(bias)}


def _affine(product: Product, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> SumsOf:
    if refs.bias_gmem is None:
        return product.multiply(refs, job, box, slot)
    biases = product.load_by_feature(refs, job, refs.bias_gmem)  # In flight during the product.
    sums_of = product.multiply(refs, job, box, slot)
    return lambda rows: add_biases(product, sums_of(rows), biases)
