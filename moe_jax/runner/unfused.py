"""The unfused path: the layer built from nothing but a backend's grouped GEMM."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation, activate
from moe_jax.backends.base import Options, layer_precision
from moe_jax.backends.xla import XLA
from moe_jax.experts import Experts, members_of, scheme_of, sizes_of
from moe_jax.lora import LoRA, updates_of, virtual_ids
from moe_jax.plan import group_bounds, make_plan, permute, sum_dtype, take_rows, unpermute
from moe_jax.quant.schemes import is_per_tensor
from moe_jax.quant.trained import TrainedArray
from moe_jax.routing.record import Routing
from moe_jax.runner.low_rank import low_rank_product
from moe_jax.runner.matmul import differentiable_matmul
from moe_jax.runner.registry import Selected
from moe_jax.runner.trained_matmul import trained_matmul

_SMALLEST_AMAX = 2.0**-6  # Of a shrunk row, which then keeps 18 bits above float16's smallest step.


def unfused_layer(
    selected: Selected,
    x: Float[Array, "T H"],
    routing: Routing,
    experts: Experts,
    options: Options,
    lora: LoRA | None = None,
    adapter_ids: Int[Array, " T"] | None = None,
) -> Array:
    ids, groups = routing.ids, len(experts.w2)
    if lora is not None and adapter_ids is not None:
        adapters = len(lora.down_a)
        ids, groups = virtual_ids(ids, adapter_ids, groups, adapters), groups * (adapters + 1)
    plan = make_plan(ids, groups)
    on_input = options.weight_on_input
    row_weights = take_rows(routing.weights.ravel(), plan.row_slots) if on_input else None
    rows, bounds = permute(x, plan), group_bounds(plan.counts)
    answers = unfused_mlp(selected, rows, bounds, experts, options.activation, row_weights, lora)
    return unpermute(answers, plan, None if on_input else routing.weights, combine=options.combine)


def unfused_mlp(
    selected: Selected,
    rows: Float[Array, "M H"],
    groups: Int[Array, " G+1"],
    experts: Experts,
    activation: Activation,
    input_weights: Float[Array, " M"] | None,
    lora: LoRA | None = None,
) -> Float[Array, "M H"]:
    """Each expert's MLP on its own rows. Rows of no expert give zeros.

    The experts are as `in_parts` gives them. `groups` are the bounds of their rows or, if `lora`
    has several adapters, of the virtual experts'.
    """
    (count, hidden, _), is_out_in = sizes_of(experts), experts.layout == "out_in"
    wide, bounds = sum_dtype(rows.dtype), groups[:: (len(groups) - 1) // count]

    def gemm(rows: Array, matrices: Any) -> Array:
        if isinstance(matrices, TrainedArray):
            return trained_matmul(selected, rows, matrices, bounds).astype(wide)
        settings = is_out_in, rows.dtype, layer_precision(rows.dtype)
        return differentiable_matmul(selected, rows, matrices, bounds, *settings).astype(wide)

    def with_update(out: Array, rows: Array, which: int) -> Array:
        if lora is None:
            return out
        return out + low_rank_product(selected, rows, updates_of(lora)[which], groups, lora.scale)

    def with_bias(out: Array, bias: Array | None) -> Array:
        if bias is None:
            return out
        # As a product with ones, the bias gets its gradient without atomic additions.
        ones = jnp.ones_like(out, shape=(len(rows), 1))
        columns = bias.reshape(count, -1, 1).astype(wide)
        return out + differentiable_matmul(
            Selected(XLA), ones, columns, bounds, True, wide, layer_precision(wide)
        )

    w13, sides = experts.w13, (-1, hidden) if is_out_in else (hidden, -1)
    if not scheme_of(w13):
        w13 = jax.tree.map(lambda array: array.reshape(count, *sides), w13)
    shrink = None if input_weights is None else _shrink(rows, input_weights, scheme_of(w13))
    source = rows if shrink is None else rows * shrink.astype(rows.dtype)
    h = jnp.concatenate([gemm(source, matrices) for matrices in members_of(w13)], axis=1)
    h = with_update(h, source, 0)
    h = with_bias(h if shrink is None else h / shrink, experts.b13)
    if input_weights is not None:
        h *= input_weights[:, None].astype(wide)
    a = activate(activation, jnp.split(h, 1 + activation.gated, axis=1)).astype(rows.dtype)
    return with_bias(with_update(gemm(a, experts.w2), a, 1), experts.b2).astype(rows.dtype)


def _shrink(
    rows: Float[Array, "M H"], weights: Float[Array, " M"], scheme: str | None
) -> Float[Array, "M 1"] | None:
    """A power of two for each float16 row, which keeps h in range wherever weight·h is.

    The GEMM stores h before the weight is applied. A power of two changes no rounding, unless the
    row sinks towards the denormals or shares its 8-bit scale with other rows.
    """
    if rows.dtype != jnp.float16 or is_per_tensor(scheme):
        return None
    rows, weights = jax.lax.stop_gradient((rows, weights))
    least = _SMALLEST_AMAX / jnp.abs(rows).max(1).astype(jnp.float32)
    size = jnp.minimum(jnp.maximum(jnp.abs(weights), least), 1)
    return jnp.ldexp(jnp.float32(0.5), jnp.frexp(size)[1])[:, None]
