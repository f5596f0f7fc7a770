"""The backend protocol on our kernels. Each step prepares its operands and launches."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.base import Order, Problem, layer_precision
from moe_jax.backends.triton.forward import Rows, product
from moe_jax.backends.triton.hidden_gradient import hidden_gradient
from moe_jax.backends.triton.outer import outer
from moe_jax.backends.triton.sort import sort_slots
from moe_jax.backends.triton.spec import make_spec
from moe_jax.backends.triton.tiles import HEIGHTS, WIDTHS
from moe_jax.experts import Experts, Matrices
from moe_jax.plan import is_grouped
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.tiling import Tiling


@dataclasses.dataclass(frozen=True)
class TritonSteps:
    tiling: Tiling = dataclasses.field(default_factory=Tiling)

    hidden_gradient = staticmethod(hidden_gradient)

    def sort(self, ids: Int[Array, "T k"], experts: Experts) -> Order:
        return sort_slots(ids, len(experts.w2))

    def up(
        self,
        source: Array,
        order: Order,
        experts: Experts,
        activation: Activation,
        input_weights: Array | None,
        keep_hidden: bool,
    ) -> tuple[Array, Array | None]:
        is_routed = order.is_routed.any(1)
        rows = Rows(*_operand(source, experts.w13, is_routed), order.row_slots, input_weights)
        sizes = self.tiling.rows, self.tiling.up_features
        spec = make_spec(rows.source, rows.size, experts.w13, layer_precision(source.dtype), sizes)
        spec = dataclasses.replace(spec, activation=activation)
        return product(
            rows, order.bounds, experts.w13, experts.b13, spec, source.dtype, keep_hidden
        )

    def project(
        self, rows: Array, order: Order, matrices: Matrices, bias: Array | None, transpose: bool
    ) -> Array:
        sizes = (self.tiling.rows, self.tiling.down_features) if transpose else (None, None)
        settings = transpose, rows.dtype, layer_precision(rows.dtype)
        return _project(rows, matrices, order.bounds, bias, *settings, sizes)

    def outer(self, rows: Array, source: Array, order: Order, transpose: bool) -> Array:
        sides = Rows(rows), Rows(source, row_slots=order.row_slots)
        left, right = reversed(sides) if transpose else sides
        return outer(left, right, order.bounds, layer_precision(rows.dtype))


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
    out = _project(lhs, rhs, bounds, None, transpose_rhs, dtype, precision)
    return jnp.where(is_grouped(len(lhs), bounds)[:, None], out, 0)


def weight_gradient(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "M N"],
    bounds: Int[Array, " G+1"],
    *,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "G K N"]:
    return outer(Rows(lhs), Rows(rhs), bounds, precision)


def _project(
    source: Float[Array, "M K"],
    matrices: Matrices,
    bounds: Int[Array, " G+1"],
    bias: Float[Array, "G N"] | None,
    transpose: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
    tile_sizes: tuple[int | None, int | None] = (None, None),
) -> Float[Array, "M N"]:
    if transpose and matrices.ndim == 3:
        matrices = jax.tree.map(lambda leaf: leaf[:, None], matrices)
    rows = Rows(*_operand(source, matrices, is_grouped(len(source), bounds)))
    spec = make_spec(rows.source, rows.size, matrices, precision, tile_sizes)
    return product(rows, bounds, matrices, bias, spec, dtype)[0]


def _operand(
    source: Float[Array, "M K"], matrices: Matrices, is_used: Bool[Array, " M"]
) -> tuple[Array, Array | None]:
    """The source as the product reads it: as 8-bit codes and scales, if the scheme says so."""
    if not isinstance(matrices, QuantizedArray) or not matrices.rounds_activations:
        return source, None
    # Unused rows must not sway a scale that all rows share.
    codes, scales = quantize_rows(jnp.where(is_used[:, None], source, 0), matrices)
    padded = pad_to_blocks(codes, (1, matrices.data.shape[-1]))
    return padded, jnp.broadcast_to(scales, (len(source), scales.shape[1]))
