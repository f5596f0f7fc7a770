"""The backend for Hopper GPUs: Pallas kernels on Mosaic GPU, in bfloat16 and float16."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.base import Backend, HiddenGradient, Options, Order, Problem
from moe_jax.backends.mosaic import forward
from moe_jax.backends.mosaic.hidden_gradient import hidden_gradient
from moe_jax.backends.mosaic.outer import outer
from moe_jax.backends.mosaic.product import Product
from moe_jax.backends.mosaic.schedule import Schedule, make_schedule
from moe_jax.backends.mosaic.sort import sort_slots
from moe_jax.backends.mosaic.tiles import OVERRIDES, outer_tiles, product_tiles, row_height
from moe_jax.compat import HAS_MOSAIC
from moe_jax.device import device_of
from moe_jax.experts import Experts

MOST_EXPERTS = 4096  # The sort keeps two counters for each in shared memory.


class MosaicSteps:
    """`Steps` on our kernels. Each step chooses its tiles and launches."""

    def sort(self, ids: Int[Array, "T k"], experts: Experts) -> Order:
        count = len(experts.w2)
        return sort_slots(ids, count, row_height(ids.size, count), device_of(ids).sms)

    def up(
        self,
        source: Array,
        order: Order,
        experts: Experts,
        activation: Activation,
        input_weights: Array | None,
        keep_hidden: bool,
    ) -> tuple[Array, Array | None]:
        count, parts, inner, _ = experts.w13.shape
        tiles = product_tiles(
            len(order.row_slots),
            count,
            parts * inner,
            device_of(source).sms,
            height=order.schedule.height,
            parts=parts,
            outputs=2 // parts + 2 * keep_hidden,
            kind="up",
        )
        weights = None if input_weights is None else input_weights.ravel()
        product = Product(source, experts.w13, order.schedule, tiles, order.row_slots, weights)
        return forward.up(product, experts.b13, activation, keep_hidden)

    def project(
        self, rows: Array, order: Order, matrices: Array, bias: Array | None, transpose: bool
    ) -> Array:
        product = _on_sorted_rows(rows, matrices, order.schedule, transpose)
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
        parts, rows, inner = hidden.shape
        schedule = order.schedule
        height = OVERRIDES.get("hidden", {}).get("height", min(160, schedule.height))
        if schedule.height != height:
            schedule = make_schedule(order.bounds, rows, height)
        tiles = product_tiles(
            rows, len(w2), inner, device_of(source).sms, height=height,
            outputs=parts + keep_scaled, kind="hidden",
        )
        product = Product(source, w2, schedule, tiles, order.row_slots, weights.ravel())
        return hidden_gradient(product, hidden, options, keep_scaled)

    def outer(self, rows: Array, source: Array, order: Order, transpose: bool) -> Array:
        return _outer(rows, source, order.row_slots, order.bounds, transpose)


def _matmul(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "G K N"],
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    del dtype, precision  # `_obstacle` admits one dtype, and 16-bit products are exact.
    schedule = make_schedule(bounds, len(lhs), row_height(len(lhs), len(rhs)), zero_rest=True)
    product = _on_sorted_rows(lhs, rhs, schedule, transpose_rhs)
    return forward.project(dataclasses.replace(product, zero_rest=True), None)


def _weight_gradient(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "M N"],
    bounds: Int[Array, " G+1"],
    *,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "G K N"]:
    del precision
    return _outer(lhs, rhs, None, bounds, transpose=False)


def _on_sorted_rows(rows: Array, matrices: Array, schedule: Schedule, transpose: bool) -> Product:
    matrices = matrices[:, None] if transpose else matrices
    sizes = len(rows), len(matrices), matrices.shape[2], device_of(rows).sms
    return Product(rows, matrices, schedule, product_tiles(*sizes, height=schedule.height, kind="down" if transpose else "dx"))


def _outer(
    rows: Array, source: Array, row_slots: Array | None, bounds: Array, transpose: bool
) -> Array:
    sizes = len(rows), len(bounds) - 1, rows.shape[1], source.shape[1], device_of(rows).sms
    return outer(rows, source, row_slots, bounds, outer_tiles(*sizes), transpose)


def _obstacle(problem: Problem) -> str | None:
    if not HAS_MOSAIC:
        return f"it needs jax 0.11.2 or newer, not {jax.__version__}"
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {problem.dtype}"
    if problem.out_dtype != problem.dtype:
        return f"it gives {problem.dtype} for {problem.dtype} operands, not {problem.out_dtype}"
    if any(width % 8 for width in problem.widths):  # TMA moves 16 bytes at a time.
        return f"it needs matrices whose sides are multiples of 8, not {problem.widths}"
    if problem.num_experts > MOST_EXPERTS:
        return f"it takes at most {MOST_EXPERTS} experts, not {problem.num_experts}"
    return None


MOSAIC = Backend(
    "mosaic", _matmul, weight_gradient=_weight_gradient, steps=MosaicSteps(), obstacle=_obstacle
)
