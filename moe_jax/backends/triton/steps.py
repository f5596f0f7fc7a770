"""The backend protocol on our kernels. Each step prepares its operands and launches."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.abilities import LowRank
from moe_jax.backends.base import Order, Problem, layer_precision
from moe_jax.backends.operands import (
    AdapterWeights,
    Rows,
    Weights,
    as_weights,
    quantize_with_xla,
    wgrad_type,
)
from moe_jax.backends.triton.dgrad import dgrad_act
from moe_jax.backends.triton.gemm import gemm
from moe_jax.backends.triton.sort import sort_slots
from moe_jax.backends.triton.spec import make_spec
from moe_jax.backends.triton.tiles import HEIGHTS, WIDTHS
from moe_jax.backends.triton.wgrad import wgrad
from moe_jax.experts import Experts, Matrices
from moe_jax.plan import is_grouped
from moe_jax.quant.activations import round_rows
from moe_jax.quant.rows import QuantizedRows
from moe_jax.tiling import Tiling


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Schedule:
    """A `Tiling` is for the forward pass. This says which way round that reads its matrices."""

    forward_transposes: bool


@dataclasses.dataclass(frozen=True)
class TritonSteps:
    tiling: Tiling = dataclasses.field(default_factory=Tiling)

    hidden_gradient = staticmethod(dgrad_act)

    def sort(self, ids: Int[Array, "T k"], experts: Experts) -> Order:
        order = sort_slots(ids, len(experts.w2))
        return order._replace(schedule=_Schedule(experts.layout == "out_in"))

    def up(
        self,
        source: Array,
        order: Order,
        experts: Experts,
        activation: Activation,
        input_weights: Array | None,
        keep_hidden: bool,
        low_rank: LowRank | None = None,
    ) -> tuple[Array, Array | None]:
        w13 = as_weights(experts.w13, transpose=experts.layout == "out_in")
        rows = Rows(_operand(source, w13, order.is_routed.any(1)), order.row_slots, input_weights)
        sizes = self.tiling.rows, self.tiling.up_features
        spec = make_spec(rows.values, rows.size, w13, layer_precision(source.dtype), sizes)
        spec = spec.with_activation(activation)
        return gemm(rows, order.bounds, w13, experts.b13, spec, source.dtype, keep_hidden, low_rank)

    def project(
        self,
        rows: Array,
        order: Order,
        matrices: Matrices,
        bias: Array | None,
        transpose: bool,
        low_rank: LowRank | None = None,
    ) -> Array:
        is_forward = transpose == order.schedule.forward_transposes
        sizes = (self.tiling.rows, self.tiling.down_features) if is_forward else (None, None)
        settings = transpose, rows.dtype, layer_precision(rows.dtype)
        return _plain_gemm(rows, matrices, order.bounds, bias, *settings, sizes, low_rank)

    def shrink(
        self, source: Array, order: Order, factor: Array, scale: float, is_sorted: bool
    ) -> Array:
        rows = Rows(source, None if is_sorted else order.row_slots)
        weights = AdapterWeights((factor,), "out_in")
        spec = make_spec(source, rows.size, weights, layer_precision(source.dtype))
        spec = dataclasses.replace(spec, scale=scale)
        return gemm(rows, order.bounds, weights, None, spec, source.dtype)[0]

    def shrinks_in_gemm(self, order: Order, matrices: Any, factor: Array, own: int) -> bool:
        return False

    def sorted_outer(self, rows: Array, others: Array, order: Order) -> Array:
        return weight_gradient(rows, others, order.bounds, precision=layer_precision(rows.dtype))

    def outer(self, rows: Array, source: Array, order: Order, transpose: bool) -> Array:
        out = wgrad_type(len(order.bounds) - 1, rows, source, transpose)
        return self.wgrad(rows, source, order, transpose, [out])[0]

    def wgrad(
        self, rows: Array, source: Array, order: Order, transpose: bool, outs: Sequence[Any]
    ) -> Sequence[Array]:
        sides = Rows(rows), Rows(source, row_slots=order.row_slots)
        left, right = reversed(sides) if transpose else sides
        return wgrad(left, right, order.bounds, layer_precision(rows.dtype), outs)


class TritonTuner:
    def candidates(self, problem: Problem, slots: int) -> list[Tiling]:
        """Heights near the mean group's, each with the widths that suit it."""
        mean = slots / problem.num_experts
        heights = [rows for rows in HEIGHTS if min(mean / 2, 64) <= rows <= max(4 * mean, 16)]
        return [
            Tiling(rows=rows, up_features=up, down_features=down)
            for rows in heights
            for up, down in itertools.product(WIDTHS[2:] if rows > 32 else WIDTHS[:3], repeat=2)
        ]

    def steps(self, tiling: Tiling) -> TritonSteps:
        return TritonSteps(tiling)


def matmul(
    lhs: Float[Array, "M K"],
    rhs: Matrices,
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    out = _plain_gemm(lhs, rhs, bounds, None, transpose_rhs, dtype, precision)
    return jnp.where(is_grouped(len(lhs), bounds)[:, None], out, 0)


def weight_gradient(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "M N"],
    bounds: Int[Array, " G+1"],
    *,
    precision: jax.lax.PrecisionLike,
    dtype: jnp.dtype | None = None,
) -> Float[Array, "G K N"]:
    out = wgrad_type(len(bounds) - 1, lhs, rhs, False, dtype)
    return wgrad(Rows(lhs), Rows(rhs), bounds, precision, [out])[0]


def _plain_gemm(
    source: Float[Array, "M K"],
    matrices: Matrices,
    bounds: Int[Array, " G+1"],
    bias: Float[Array, "G N"] | None,
    transpose: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
    tile_sizes: tuple[int | None, int | None] = (None, None),
    low_rank: LowRank | None = None,
) -> Float[Array, "M N"]:
    weights = as_weights(matrices, transpose=transpose, splits_k=True)
    rows = Rows(_operand(source, weights, is_grouped(len(source), bounds)))
    spec = make_spec(rows.values, rows.size, weights, precision, tile_sizes)
    return gemm(rows, bounds, weights, bias, spec, dtype, low_rank=low_rank)[0]


def _operand(
    source: Float[Array, "M K"], weights: Weights, is_used: Bool[Array, " M"]
) -> Array | QuantizedRows:
    """The forward pass rounds its rows as the scheme says. A gradient is never rounded."""
    if not weights.needs_8_bit_rows:
        return source
    if weights.quantized.is_packed:  # w4a8 has the kernels of w4a16.
        return round_rows(source, weights.quantized).astype(source.dtype)
    return quantize_with_xla(source, weights, is_used)
