"""`forward`'s two kernels for block-scaled products, whose consumers hold rows and not features.

Results leave a block of 128 features in each turn. A row of a block lies in four neighbouring
lanes, so `up` can find its largest activation and quantise it for `project` at little cost.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.activation import Activation
from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.block_scaled import SHARE, BlockScaledProduct
from moe_jax.backends.mosaic.epilogue import Epilogue, run_product
from moe_jax.backends.mosaic.forward import Bias, activate_slabs, add_biases, bias_input
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar, div, rem
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.product import Rows, spread
from moe_jax.backends.mosaic.smem import SLAB, Buffer
from moe_jax.backends.mosaic.staging import Staging, columns_of, lent_stage
from moe_jax.compat import store_despite_conflicts
from moe_jax.quant.codes import SMALLEST_AMAX, limit_of
from moe_jax.quant.schemes import BLOCK_SIDE

# Adding this leaves the nearest integer in the low bits, eight times as fast as a conversion.
_ROUNDER = 1.5 * 2**23


def up(product: BlockScaledProduct, bias: Bias, activation: Activation) -> Rows:
    """The activations, quantised like the product's rows."""
    staging, turns = Staging(1, SHARE), product.blocks // product.parts
    rows, blocks = product.rows.size, pl.cdiv(product.shape[2], BLOCK_SIDE)
    code_dtype = product.rows.source.dtype

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> None:
        hidden = _affine(product, refs, job, box, slot)
        if product.rows.slot_weights is not None:
            weights = spread(product.own_values(refs, refs.weights_smem.at[box]), (SHARE, SLAB), 0)
            hidden = [h * weights for h in hidden]
        slabs = activate_slabs(activation, hidden)
        for turn in range(turns):
            block = jnp.concatenate(slabs[2 * turn : 2 * turn + 2], axis=1)
            codes, scales = _quantize(block, code_dtype)
            with lent_stage(refs, slot, product.steps(job) + turn) as lent:
                store_despite_conflicts(staging.window(refs, lent, 0), codes)
                refs.out_scales_smem[lent, refs.consumer] = scales

    def send(refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
        block, (first, count) = job.column * turns + turn, product.span(refs, job)
        count = jnp.where(block < blocks, count, 0)
        target = columns_of(refs.out_gmem, pl.ds(block * BLOCK_SIDE, BLOCK_SIDE))
        staging.send_rows(refs, slot, [target], first, count)

        def store_scale(row: Scalar) -> None:
            refs.out_scales_gmem[block, first + row] = refs.out_scales_smem[
                slot, refs.consumer, row
            ]

        lanes.for_each(count, SHARE, store_scale)

    outputs = {
        "out": jax.ShapeDtypeStruct((rows, blocks * BLOCK_SIDE), code_dtype),
        "out_scales": jax.ShapeDtypeStruct((blocks, rows), jnp.float32),
    }
    stage = {"out_scales_smem": Buffer((product.tiles.consumers, SHARE), jnp.float32)}
    epilogue = Epilogue(
        bias_input(bias), outputs, staging, lambda _: turns, compute, send, stage=stage
    )
    arrays = run_product("up_in_blocks", product, epilogue)
    return Rows(arrays["out"], scales=arrays["out_scales"])


def project(product: BlockScaledProduct, bias: Bias) -> Float[Array, "n parts*N"]:
    staging, per_part = Staging(product.block_width // SLAB, SHARE), product.blocks // product.parts

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> None:
        slabs = _affine(product, refs, job, box, slot)
        for turn in range(product.blocks):
            with lent_stage(refs, slot, product.steps(job) + turn) as lent:
                pieces = slabs[turn * staging.pieces :][: staging.pieces]
                staging.write(refs, lent, pieces, transpose=False)

    def send(refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
        of_part = functools.partial(columns_of, refs.out_gmem, div(turn, per_part))
        first = (job.column * per_part + rem(turn, per_part)) * product.block_width
        targets = [of_part(pl.ds(first + piece * SLAB, SLAB)) for piece in range(staging.pieces)]
        staging.send_rows(refs, slot, targets, *product.span(refs, job))

    shape = (product.rows.size, *product.shape[1:3])
    outputs = {"out": jax.ShapeDtypeStruct(shape, product.dtype)}
    epilogue = Epilogue(bias_input(bias), outputs, staging, lambda _: product.blocks, compute, send)
    arrays = run_product("project_in_blocks", product, epilogue, follows=True)
    return arrays["out"].reshape(shape[0], -1)


def _affine(
    product: BlockScaledProduct, refs: Refs, job: Job, box: Scalar, slot: Scalar
) -> list[Float[Array, "64 64"]]:
    slabs = product.multiply(refs, job, box, slot)(slice(None))
    if refs.bias_gmem is None:
        return slabs
    # Only now are there registers for the biases.
    return add_biases(product, slabs, product.load_by_feature(refs, job, refs.bias_gmem))


def _quantize(block: Float[Array, "64 128"], dtype: jnp.dtype) -> tuple[Array, Float[Array, " 64"]]:
    scales = jnp.maximum(jnp.abs(block).max(axis=1), SMALLEST_AMAX) * (1 / limit_of(dtype))
    codes = block * spread(1 / scales, block.shape, 0)
    if dtype == jnp.int8:
        codes = lax.bitcast_convert_type(codes + _ROUNDER, jnp.int32)
    return codes.astype(dtype), scales
