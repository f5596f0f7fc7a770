"""Where XLA takes the place of a whole kernel.

The router and the kernels in `permute/` are per-thread code throughout, which Pallas's interpreter
cannot run. So on a CPU they are not tested but replaced, here and nowhere else, by plain JAX with
the same result. The same code serves the calls that are past a kernel's limits.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.backends.base import Load, Order
from moe_jax.backends.mosaic.permute import combine, quantize_rows, scatter, sort, transpose_blocks
from moe_jax.backends.mosaic.router import kernel as router
from moe_jax.backends.mosaic.schedule.work_tiles import make_schedule
from moe_jax.backends.operands import Rows, Weights, quantize_with_xla
from moe_jax.compat import HAS_MOSAIC, interpreting
from moe_jax.device import device_of
from moe_jax.plan import collect, group_bounds, make_plan
from moe_jax.quant.blocks import cut, repeat_blocks
from moe_jax.quant.codes import finite_part, to_operand
from moe_jax.quant.packing import in_packed_order
from moe_jax.quant.rows import QuantizedRows, scale_for
from moe_jax.quant.schemes import BLOCK_SIDE
from moe_jax.quant.trained import normalized
from moe_jax.routing.selection import Selection


def can_route(num_experts: int, selection: Selection) -> bool:
    """If not, the runner routes with XLA."""
    return HAS_MOSAIC and not interpreting() and router.fits(num_experts, selection)


def sort_slots(
    ids: Int[Array, "T k"], num_experts: int, height: int, next_weights: Array | None = None
) -> Order:
    if interpreting():
        return sort_with_xla(ids, num_experts, height)
    return sort.sort_slots(ids, num_experts, height, device_of(ids).sms, next_weights)


def sort_with_xla(ids: Int[Array, "T k"], num_experts: int, height: int) -> Order:
    """It takes a dozen launches."""
    plan = make_plan(ids, num_experts)
    bounds = group_bounds(plan.counts)
    return Order(plan.row_slots, plan.slot_rows, bounds, make_schedule(bounds, ids.size, height))


def sorted_copy(rows: Rows, order: Order) -> Rows:
    """Rows that were to be gathered, with their scales and routing weights, in sorted order."""
    slots = order.row_slots

    def gather(array: Array) -> Array:
        return jnp.take(array, slots // (order.slot_rows.size // len(array)), 0, mode="clip")

    by_xla = interpreting() or not scatter.fits(rows.values)
    copy = functools.partial(scatter.scatter_rows, slot_rows=order.slot_rows, count=len(slots))
    values = gather(rows.values) if by_xla else copy(rows.values)
    return Rows(
        values if rows.scales is None else QuantizedRows(values, gather(rows.scales)),
        slot_weights=None if rows.slot_weights is None else gather(rows.slot_weights),
    )


def quantize(
    source: Float[Array, "M K"], weights: Weights, is_used: Bool[Array, " M"]
) -> QuantizedRows:
    if not interpreting() and quantize_rows.fits(weights):
        return quantize_rows.quantize_rows(source, weights)
    values, scales = quantize_with_xla(source, weights, is_used)
    return QuantizedRows(in_packed_order(values) if weights.quantized.is_packed else values, scales)


def quantize_gradient(
    source: Float[Array, "M K"], weights: Weights
) -> tuple[QuantizedRows, Float[Array, " M"]]:
    """Each row over its size, and the sizes."""
    if interpreting() or not quantize_rows.fits(weights):
        rows, sizes = normalized(source)
        return quantize_with_xla(rows, weights, jnp.ones(len(rows), bool)), sizes
    return quantize_rows.quantize_gradient(source, weights)


def transposed_blocks(
    source: Float[Array, "M N"], places: Int[Array, "B 128"], layout: transpose_blocks.Layout
) -> transpose_blocks.Transposed:
    """For wgrad: each block of rows is a matrix of its own."""
    if not interpreting():
        return transpose_blocks.transpose_blocks(source, places, source.shape[1], layout)
    rows = jnp.where(places[..., None] >= 0, source[places], 0).astype(jnp.float32).mT
    amax, span = jnp.abs(finite_part(rows)).max(2), BLOCK_SIDE if layout.span == "block" else 1
    amax = repeat_blocks(cut(amax, (1, span)).max((1, 3)), (1, span), amax.shape)
    scales = scale_for(amax, transpose_blocks.FP8, layout.floor)
    codes = to_operand(rows / scales[..., None], transpose_blocks.FP8)
    return transpose_blocks.Transposed(codes, scales)


def can_quantize_in_gemm(source: Float[Array, "M K"], weights: Weights) -> bool:
    is_one_token = len(source) == 1 and weights.needs_8_bit_rows
    return is_one_token and not interpreting() and quantize_rows.fits(weights, in_gemm=True)


def weighted_sum(
    answers: Float[Array, "n H"],
    order: Order,
    weights: Float[Array, "T k"] | None,
    load: Load | None,
) -> Float[Array, "T H"]:
    if interpreting() or not combine.fits(answers, *order.slot_rows.shape):
        return collect(answers, order.slot_rows, weights, combine=True)
    # One token's slots are left unsorted.
    if load is not None and load.usual < order.slot_rows.size and len(order.slot_rows) > 1:
        return combine.sparse_sum(answers, order, weights, load.clears)
    return combine.weighted_sum(answers, order, weights)
