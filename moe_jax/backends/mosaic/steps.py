"""The backend protocol on our kernels. Each step prepares its operands and launches."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.base import HiddenGradient, Options, Order
from moe_jax.backends.mosaic import block_forward, forward
from moe_jax.backends.mosaic.block_scaled import BlockScaledProduct
from moe_jax.backends.mosaic.combine import weighted_sum
from moe_jax.backends.mosaic.formats import height_for, heights_of, make_product, rows_for
from moe_jax.backends.mosaic.hidden_gradient import TALLEST, hidden_gradient
from moe_jax.backends.mosaic.outer import outer
from moe_jax.backends.mosaic.prefetching import worth_prefetching
from moe_jax.backends.mosaic.presort import presorted_if_faster
from moe_jax.backends.mosaic.product import Product, Rows
from moe_jax.backends.mosaic.schedule import SlotSchedule, make_schedule
from moe_jax.backends.mosaic.sort import leave_unsorted, sort_slots
from moe_jax.backends.mosaic.tiles import outer_tiles
from moe_jax.device import device_of
from moe_jax.experts import Experts, Matrices, scheme_of
from moe_jax.plan import is_grouped, take_rows
from moe_jax.tiling import Tiling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Rounded:
    """Activations that the first kernel has quantised, and the dtype that they stand for."""

    rows: Rows
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class MosaicSteps:
    tiling: Tiling = dataclasses.field(default_factory=Tiling)

    combine = staticmethod(weighted_sum)

    def sort(self, ids: Int[Array, "T k"], experts: Experts) -> Order:
        height, heights = self.tiling.rows, heights_of(experts.scheme)
        if height not in (None, *heights):
            raise ValueError(
                f"The mosaic backend's tiles cannot have {height} rows here. Choose from {heights}."
            )
        if len(ids) == 1 and height in (None, SlotSchedule.height):
            return leave_unsorted(ids, len(experts.w2))
        height = height or height_for(ids.size, experts.w2)
        upcoming = worth_prefetching(experts.w13, ids.size, height)
        return sort_slots(ids, len(experts.w2), height, device_of(ids).sms, upcoming)

    def up(
        self,
        source: Array,
        order: Order,
        experts: Experts,
        activation: Activation,
        input_weights: Array | None,
        keep_hidden: bool,
    ) -> tuple[Array | _Rounded, Array | None]:
        rows = rows_for(source, experts.w13, order.is_routed.any(1), is_gathered=True)._replace(
            row_slots=order.row_slots,
            slot_weights=None if input_weights is None else input_weights.ravel(),
        )
        features = self.tiling.up_features
        if keep_hidden:  # Or XLA would keep a sorted copy for the backward pass.
            rows = jax.lax.optimization_barrier(rows)
        outputs = math.prod(experts.w13.shape[1:3])
        rows = presorted_if_faster(rows, order, outputs, has_tma=rows.suit_tma)
        product = make_product(
            rows, experts.w13, order.schedule, source.dtype, features, activates=True
        )
        upcoming = worth_prefetching(experts.w2, rows.size, order.schedule.height)
        starts_cold = upcoming is not None and isinstance(order.schedule, SlotSchedule)
        product = dataclasses.replace(product, upcoming=upcoming, starts_cold=starts_cold)
        if isinstance(product, BlockScaledProduct):
            return _Rounded(block_forward.up(product, experts.b13, activation), source.dtype), None
        return forward.up(product, experts.b13, activation, keep_hidden)

    def project(
        self,
        rows: Array | _Rounded,
        order: Order,
        matrices: Matrices,
        bias: Array | None,
        transpose: bool,
    ) -> Array:
        is_used = take_rows(order.is_routed.ravel(), order.row_slots)
        operand = rows.rows if isinstance(rows, _Rounded) else rows_for(rows, matrices, is_used)
        matrices, features = _oriented(matrices, transpose), self.tiling.down_features
        product = make_product(operand, matrices, order.schedule, rows.dtype, features)
        return _project(product, None if bias is None else bias[:, None])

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
        schedule = order.schedule
        if schedule.height > TALLEST:
            schedule = make_schedule(order.bounds, len(order.row_slots), TALLEST)
        rows = Rows(source, order.row_slots, slot_weights=weights.ravel())
        rows = presorted_if_faster(rows, order, w2.shape[2], has_tma=True)
        product = make_product(rows, w2, schedule, source.dtype)
        return hidden_gradient(product, hidden, options, keep_scaled)

    def outer(self, rows: Array, source: Array, order: Order, transpose: bool) -> Array:
        if isinstance(order.schedule, SlotSchedule):  # Only this step needs the groups.
            ids, experts = order.schedule.ids[None], len(order.bounds) - 1
            order = sort_slots(ids, experts, order.schedule.height, device_of(ids).sms)
            rows = take_rows(rows, order.row_slots)
        other = presorted_if_faster(
            Rows(source, order.row_slots), order, rows.shape[1], has_tma=False
        )
        return _outer(rows, other.source, other.row_slots, order.bounds, transpose)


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
    is_dense, is_used = scheme_of(rhs) is None, is_grouped(len(lhs), bounds)
    schedule = make_schedule(bounds, len(lhs), height_for(len(lhs), rhs), zeroes=is_dense)
    rows = rows_for(lhs, rhs, is_used)
    out = _project(make_product(rows, _oriented(rhs, transpose_rhs), schedule, dtype), None)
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


def _project(product: Product, bias: Array | None) -> Array:
    if isinstance(product, BlockScaledProduct):
        return block_forward.project(product, bias)
    return forward.project(product, bias)


def _oriented(matrices: Matrices, transpose: bool) -> Matrices:
    """[E, parts, N, K] if transposed, and otherwise [E, K, N] as it came."""
    needs_parts = transpose and matrices.ndim == 3
    return jax.tree.map(lambda leaf: leaf[:, None], matrices) if needs_parts else matrices


def _outer(
    rows: Array, source: Array, row_slots: Array | None, bounds: Array, transpose: bool
) -> Array:
    tiles = outer_tiles(rows.shape[1], source.shape[1], device_of(rows).sms)
    return outer(rows, source, row_slots, bounds, tiles, transpose)
