"""The backward kernel that carries dY through w2, the routing weight w and the activation.

    dA[r] = dY[token of r] · w2[e]

                       a          dh                       dw         a′
    w on the output    act(h)     act′(w·dA)               ⟨dA, a⟩    w·a
    w on the input     act(w·h)   w·g, g = act′(dA)        ⟨g, h⟩     a

dA never leaves the registers. The saved h reaches the epilogue through the same ring as the
operands, one chunk a stage. Each consumer sums dw over its own features only, and the partial
sums are added afterwards, so that no atomics are needed.
"""

import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.activation import Curves, activate
from moe_jax.backends.base import HiddenGradient, Options
from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.forward import FAST_CURVES
from moe_jax.backends.mosaic.lanes import Ref, Scalar, ceil_div, rem
from moe_jax.backends.mosaic.pipeline import Job, Refs, feed, slab_index
from moe_jax.backends.mosaic.product import Product, for_each_chunk, row_values, run_product
from moe_jax.backends.mosaic.smem import SLAB, Buffer, by_rows
from moe_jax.backends.mosaic.staging import Piece, columns_of, staged_chunk, store_rows
from moe_jax.compat import allow_autodiff_in_kernels, interpreting


def tallest_tile(depth: int) -> int:
    """The epilogue spills beside taller sums, which only a long product before it makes up for."""
    return 128 if depth <= 2048 else 160


@jax.custom_jvp
def _sigmoid(z: Array) -> Array:
    return FAST_CURVES.sigmoid(z)


@_sigmoid.defjvp
def _sigmoid_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Two instructions, where differentiating through tanh takes six."""
    value = FAST_CURVES.sigmoid(primals[0])
    return value, tangents[0] * (value - value * value)


def hidden_gradient(
    product: Product, hidden: Float[Array, "parts n I"], options: Options, keep_scaled: bool
) -> HiddenGradient:
    tiles, (parts, rows, inner) = product.tiles, hidden.shape
    assert parts * tiles.chunk <= SLAB, "A chunk of h must fit where a slab of weights goes."

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> Scalar:
        sums_of, slot = product.multiply(refs, job, box, slot)

        def finish(turn: int) -> None:
            stage = rem(slot + turn, refs.ring.size)
            refs.ring.await_full(stage)
            weights, pieces, shares = row_values(refs.weights_smem, tiles, box, turn), [], []
            for slab, da in enumerate(sums_of(turn)):
                h = _read_hidden(product, refs, stage, slab)
                dh, share, scaled = _differentiate(options, h, weights, da)
                features = pl.ds(product.feature(refs, job, slab), SLAB)
                pieces += [
                    Piece(dh[p], columns_of(refs.dh_gmem, p, features)) for p in range(parts)
                ]
                if keep_scaled:
                    pieces.append(Piece(scaled, columns_of(refs.scaled_gmem, features)))
                shares.append(share)
            chunk = pl.ds(turn * tiles.chunk, tiles.chunk)
            lanes.store_warp_sums(_total(shares), refs.shares_smem.at[refs.consumer, :, chunk])
            store_rows(refs, job, turn, pieces)
            refs.ring.release(stage)

        for_each_chunk(tiles, job, finish)
        _store_shares(product, refs, job)
        return rem(slot + ceil_div(job.rows, tiles.chunk), refs.ring.size)

    dtype, partial_sums = hidden.dtype, product.columns * tiles.consumers
    arrays = run_product(
        "hidden_gradient",
        product,
        compute,
        load_more=functools.partial(_load_hidden, product),
        inputs={"hidden": hidden},
        outputs={
            "dh": jax.ShapeDtypeStruct((rows, parts, inner), dtype),
            "shares": jax.ShapeDtypeStruct((partial_sums, rows), jnp.float32),
            "scaled": jax.ShapeDtypeStruct((rows, inner), dtype) if keep_scaled else None,
        },
        staged=staged_chunk(tiles, tiles.slabs * (parts + keep_scaled), dtype),
        scratch={"shares_smem": Buffer((tiles.consumers, lanes.WARPS, tiles.height), jnp.float32)},
    )
    return HiddenGradient(arrays["dh"].reshape(rows, -1), arrays["shares"].sum(0), arrays["scaled"])


def _differentiate(
    options: Options, h: list[Array], weights: Array, da: Array
) -> tuple[list[Array], Array, Array]:
    """dh for each part, each feature's share of dw, and a′. All are [64, chunk]."""
    allow_autodiff_in_kernels()
    function = functools.partial(activate, options.activation, curves=Curves(sigmoid=_sigmoid))
    if not options.weight_on_input:
        a, pull_back = jax.vjp(function, h)
        return pull_back(weights * da)[0], da * a, weights * a
    a, pull_back = jax.vjp(function, [weights * part for part in h])
    (slopes,) = pull_back(da)
    share = _total(map(operator.mul, slopes, h))
    return [weights * slope for slope in slopes], share, a


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _load_hidden(product: Product, refs: Refs, job: Job, slot: Scalar) -> Scalar:
    chunk, parts = product.tiles.chunk, refs.hidden_gmem.shape[0]

    def fill(turn: Scalar, slot: Scalar) -> None:
        first_row, barrier = job.first_row + turn * chunk, refs.ring.full.at[slot]
        for offset in range(0, product.width, SLAB):
            place = by_rows(refs.a_smem).at[slot, pl.ds(offset, parts * chunk)]
            _copy_parts(refs, first_row, job.column * product.width + offset, place, barrier)
        plgpu.barrier_arrive(barrier)  # In place of the rows' arrival.

    return feed(refs, ceil_div(job.rows, chunk), slot, fill)


def _copy_parts(refs: Refs, row: Scalar, feature: Scalar, place: Ref, barrier: Ref) -> None:
    """Load the same window of every part of h, one below the other, with one arrival."""
    parts = refs.hidden_gmem.shape[0]
    shape = (parts, place.shape[0] // parts, SLAB)
    if interpreting():  # The interpreter cannot reshape a ref.
        padded = jnp.pad(refs.hidden_gmem[...], [(0, size) for size in shape])
        place[...] = jax.lax.dynamic_slice(padded, (0, row, feature), shape).reshape(place.shape)
        plgpu.barrier_arrive(barrier)
    else:
        window = refs.hidden_gmem.at[:, pl.ds(row, shape[1]), pl.ds(feature, SLAB)]
        plgpu.copy_gmem_to_smem(window, place.reshape(shape), barrier)


def _read_hidden(product: Product, refs: Refs, stage: Scalar, slab: int) -> list[Array]:
    chunk, first = product.tiles.chunk, slab_index(refs, product.tiles, slab) * SLAB

    def one_part(part: int) -> Array:
        place = refs.a_smem.at[stage, pl.ds(first + part * chunk, chunk)].transpose((1, 0))
        return plgpu.load(place, layout=plgpu.Layout.WGMMA).astype(jnp.float32)

    return [one_part(part) for part in range(refs.hidden_gmem.shape[0])]


def _store_shares(product: Product, refs: Refs, job: Job) -> None:
    partial_sum = job.column * product.tiles.consumers + refs.consumer

    def one_row(row: Scalar) -> None:
        by_warp = (refs.shares_smem[refs.consumer, warp, row] for warp in range(lanes.WARPS))
        refs.shares_gmem[partial_sum, job.first_row + row] = _total(by_warp)

    lanes.for_each(job.rows, product.tiles.height, one_row)
    lanes.sync_warpgroup()
