"""The backward kernel that carries dY through w2, the routing weight w and the activation.

    dA[r] = dY[token of r] · w2[e]

                       a          dh                       dw         a′
    w on the output    act(h)     act′(w·dA)               ⟨dA, a⟩    w·a
    w on the input     act(w·h)   w·g, g = act′(dA)        ⟨g, h⟩     a

dA never leaves the registers. The saved h arrives in the stages that are lent for the results,
and dh takes its place. Each consumer sums dw over its own features only, and the partial
sums are added afterwards, so that no atomics are needed.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.activation import Curves, activate
from moe_jax.backends.base import HiddenGradient, Options
from moe_jax.backends.mosaic import lanes
from moe_jax.backends.mosaic.epilogue import SLICE, Chunks, Epilogue, run_product
from moe_jax.backends.mosaic.forward import FAST_CURVES
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Ref, Scalar
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.product import Product
from moe_jax.backends.mosaic.smem import SLAB, Buffer
from moe_jax.backends.mosaic.staging import Staging, Target, columns_of
from moe_jax.compat import allow_autodiff_in_kernels, interpreting

TALLEST = 128  # The epilogue spills beside taller sums.


@jax.custom_jvp
def _sigmoid(z: Array) -> Array:
    return FAST_CURVES.sigmoid(z)


@_sigmoid.defjvp
def _sigmoid_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Two instructions, where differentiating through tanh takes six."""
    value = FAST_CURVES.sigmoid(primals[0])
    return value, tangents[0] * (value - value * value)


@jax.custom_jvp
def _erf(z: Array) -> Array:
    return FAST_CURVES.erf(z)


@_erf.defjvp
def _erf_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """From jax 0.12, erf's own rule asks exp for an accuracy that kernels do not offer."""
    (z,) = primals
    return FAST_CURVES.erf(z), tangents[0] * (2 / math.sqrt(math.pi) * jnp.exp(-z * z))


def hidden_gradient(
    product: Product, hidden: Float[Array, "parts n I"], options: Options, keep_scaled: bool
) -> HiddenGradient:
    tiles, (parts, rows, inner) = product.tiles, hidden.shape
    per_slab = parts + keep_scaled
    chunks = Chunks(product, Staging(product.slabs * per_slab, min(SLICE, tiles.height)))

    def compute(refs: Refs, job: Job, box: Scalar, slot: Scalar) -> None:
        sums_of = product.multiply(refs, job, box, slot)

        def pieces(chunk: slice, lent: Scalar) -> Iterator[Array]:
            """A slab is stored before the next is read, or the registers would not suffice."""
            weights, shares = product.row_values(refs.weights_smem, box, chunk), []
            for slab, da in enumerate(sums_of(chunk)):
                h = [_read(chunks, refs, lent, slab * per_slab + part) for part in range(parts)]
                dh, share, scaled = _differentiate(options, h, weights, da)
                yield from [*dh, scaled][:per_slab]
                if inner % product.width:  # A slab past the last feature holds anything.
                    share = jnp.where(product.feature(refs, job, slab) < inner, share, 0)
                shares.append(share)
            lanes.store_warp_sums(_total(shares), refs.shares_smem.at[lent, refs.consumer])

        chunks.write(refs, job, slot, pieces)

    def send(refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
        targets: list[Target] = []
        for slab in range(product.slabs):
            features = pl.ds(product.feature(refs, job, slab), SLAB)
            targets += [columns_of(refs.dh_gmem, part, features) for part in range(parts)]
            targets += [columns_of(refs.scaled_gmem, features)] * keep_scaled
        chunks.send(refs, job, turn, slot, targets)
        _store_shares(chunks, refs, job, turn, slot)

    dtype, partial_sums = hidden.dtype, product.columns * tiles.consumers
    outputs = {
        "dh": jax.ShapeDtypeStruct((rows, parts, inner), dtype),
        "shares": jax.ShapeDtypeStruct((partial_sums, rows), jnp.float32),
        "scaled": jax.ShapeDtypeStruct((rows, inner), dtype) if keep_scaled else None,
    }
    shares = Buffer((tiles.consumers, lanes.WARPS, chunks.staging.height), jnp.float32)
    epilogue = Epilogue(
        {"hidden": hidden},
        outputs,
        chunks.staging,
        chunks.turns,
        compute,
        send,
        prepare=functools.partial(_load_hidden, chunks),
        stage={"shares_smem": shares},
    )
    arrays = run_product("hidden_gradient", product, epilogue)
    return HiddenGradient(arrays["dh"].reshape(rows, -1), arrays["shares"].sum(0), arrays["scaled"])


def _differentiate(
    options: Options, h: list[Array], weights: Array, da: Array
) -> tuple[list[Array], Array, Array]:
    """dh for each part, each feature's share of dw, and a′. All are [64, chunk]."""
    allow_autodiff_in_kernels()
    function = functools.partial(activate, options.activation, curves=Curves(_sigmoid, _erf))
    if not options.weight_on_input:
        a, pull_back = jax.vjp(function, h)
        return pull_back(weights * da)[0], da * a, weights * a
    a, pull_back = jax.vjp(function, [weights * part for part in h])
    (slopes,) = pull_back(da)
    share = _total(map(operator.mul, slopes, h))
    return [weights * slope for slope in slopes], share, a


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _load_hidden(chunks: Chunks, refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
    """One arrival for each slab and one more, as when the stage is filled with operands."""
    product, staging = chunks
    barrier, lines = refs.ring.full.at[slot], refs.hidden_gmem.shape[0] * staging.height
    for consumer, slab in itertools.product(range(product.tiles.consumers), range(product.slabs)):
        first = staging.place(consumer, slab * staging.pieces // product.slabs)
        feature = product.feature(Refs(consumer=consumer), job, slab)
        place = refs.lines_smem.at[slot, pl.ds(first, lines)]
        _copy_parts(refs, chunks.span(job, turn)[0], feature, place, barrier)
    plgpu.barrier_arrive(barrier)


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


def _read(chunks: Chunks, refs: Refs, slot: Scalar, piece: int) -> Float[Array, "64 chunk"]:
    window = chunks.staging.window(refs, slot, piece).transpose((1, 0))
    return plgpu.load(window, layout=plgpu.Layout.WGMMA).astype(jnp.float32)


def _store_shares(chunks: Chunks, refs: Refs, job: Job, turn: Scalar, slot: Scalar) -> None:
    partial_sum = job.column * chunks.product.tiles.consumers + refs.consumer
    first, count = chunks.span(job, turn)

    def one_row(row: Scalar) -> None:
        by_warp = (refs.shares_smem[slot, refs.consumer, warp, row] for warp in range(lanes.WARPS))
        refs.shares_gmem[partial_sum, first + row] = _total(by_warp)

    lanes.for_each(count, chunks.staging.height, one_row)
