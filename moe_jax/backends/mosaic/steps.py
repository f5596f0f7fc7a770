"""The backend protocol on our kernels. Each step prepares its operands and launches."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.base import HiddenGradient, Options, Order
from moe_jax.backends.mosaic import forward
from moe_jax.backends.mosaic.eight_bit import BlockScaledProduct
from moe_jax.backends.mosaic.formats import height_for, make_product, rows_for
from moe_jax.backends.mosaic.hidden_gradient import hidden_gradient, tallest_tile
from moe_jax.backends.mosaic.outer import outer
from moe_jax.backends.mosaic.product import Rows
from moe_jax.backends.mosaic.schedule import make_schedule
from moe_jax.backends.mosaic.sort import sort_slots
from moe_jax.backends.mosaic.tiles import outer_tiles
from moe_jax.device import device_of
from moe_jax.experts import Experts, Matrices, scheme_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Rounded:
    """Activations that the first kernel has quantised, and the dtype that they stand for."""

    rows: Rows
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})


class MosaicSteps:
    def sort(self, ids: Int[Array, "T k"], experts: Experts) -> Order:
        height = height_for(ids.size, experts.w2)
        return sort_slots(ids, len(experts.w2), height, device_of(ids).sms)

    def up(
        self,
        source: Array,
        order: Order,
        experts: Experts,
        activation: Activation,
        input_weights: Array | None,
        keep_hidden: bool,
    ) -> tuple[Array | _Rounded, Array | None]:
        is_routed = (order.slot_rows < order.slot_rows.size).any(1)
        rows = rows_for(source, experts.w13, is_routed)._replace(
            row_slots=order.row_slots,
            slot_weights=None if input_weights is None else input_weights.ravel(),
        )
        product = make_product(rows, experts.w13, order.schedule, source.dtype)
        if isinstance(product, BlockScaledProduct):
            codes = forward.up_in_blocks(product, experts.b13, activation)
            return _Rounded(codes, source.dtype), None
        result, hidden = forward.up(product, experts.b13, activation, keep_hidden)
        return result.source, hidden

    def project(
        self,
        rows: Array | _Rounded,
        order: Order,
        matrices: Matrices,
        bias: Array | None,
        transpose: bool,
    ) -> Array:
        is_used = _inside(order.bounds, len(order.row_slots))
        operand = rows.rows if isinstance(rows, _Rounded) else rows_for(rows, matrices, is_used)
        product = make_product(operand, _oriented(matrices, transpose), order.schedule, rows.dtype)
        return forward.project(product, None if bias is None else bias[:, None])

    def hidden_gradient(
        self,
        source: Array,
        order: Order,
        w2: Array,
        hidden: Array,
        weights: Array,
        options: Options,
        keep_scaled: bool,
    ) -> HiddenGradient:
        schedule, tallest = order.schedule, tallest_tile(source.shape[1])
        if schedule.height > tallest:
            schedule = make_schedule(order.bounds, len(order.row_slots), tallest)
        rows = Rows(source, order.row_slots, slot_weights=weights.ravel())
        product = make_product(rows, w2, schedule, source.dtype)
        return hidden_gradient(product, hidden, options, keep_scaled)

    def outer(self, rows: Array, source: Array, order: Order, transpose: bool) -> Array:
        return _outer(rows, source, order.row_slots, order.bounds, transpose)


def matmul(
    lhs: Float[Array, "M K"],
    rhs: Matrices,
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    del precision  # Products of 16-bit floats are exact.
    is_dense, is_used = scheme_of(rhs) is None, _inside(bounds, len(lhs))
    schedule = make_schedule(bounds, len(lhs), height_for(len(lhs), rhs), zeroes=is_dense)
    rows = rows_for(lhs, rhs, is_used)
    out = forward.project(make_product(rows, _oriented(rhs, transpose_rhs), schedule, dtype), None)
    return out if is_dense else jnp.where(is_used[:, None], out, 0)


def weight_gradient(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "M N"],
    bounds: Int[Array, " G+1"],
    *,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "G K N"]:
    del precision
    return _outer(lhs, rhs, None, bounds, transpose=False)


def _oriented(matrices: Matrices, transpose: bool) -> Matrices:
    """[E, parts, N, K] if transposed, and otherwise [E, K, N] as it came."""
    needs_parts = transpose and matrices.ndim == 3
    return jax.tree.map(lambda leaf: leaf[:, None], matrices) if needs_parts else matrices


def _inside(bounds: Int[Array, " G+1"], rows: int) -> Array:
    row = jnp.arange(rows)
    return (bounds[0] <= row) & (row < bounds[-1])


def _outer(
    rows: Array, source: Array, row_slots: Array | None, bounds: Array, transpose: bool
) -> Array:
    sizes = len(rows), len(bounds) - 1, rows.shape[1], source.shape[1], device_of(rows).sms
    return outer(rows, source, row_slots, bounds, outer_tiles(*sizes), transpose)
