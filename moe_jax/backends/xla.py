"""The portable backend: a loop over blocks of rows, each with its one expert's weights.

A block is at most as tall as the mean group, so time and memory follow T·k and not E.
Quantised weights are expanded an expert at a time. JAX differentiates the loop itself, in
either mode and to any order.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import activate
from moe_jax.backends.base import Backend, Options, layer_precision
from moe_jax.device import device_of
from moe_jax.experts import Experts, Matrices, as_dense, is_pair, without_bare_fp8
from moe_jax.plan import (
    Plan,
    balanced_block_size,
    group_of,
    make_plan,
    permute,
    sum_dtype,
    take_rows,
    unpermute,
)
from moe_jax.quant.activations import round_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.loop import as_bytes, from_bytes
from moe_jax.quant.schemes import SCHEMES
from moe_jax.routing.record import Routing

_TALLEST_BLOCK = 1024  # Taller ones multiply no faster, and pad more.

Rows = TypeVar("Rows")
Weights = TypeVar("Weights")


def xla_layer(
    x: Float[Array, "T H"], routing: Routing, experts: Experts, options: Options
) -> Array:
    """The experts are as `in_parts` gives them. One at a time is brought to [outputs, inputs]."""
    plan, is_in_out = _plan(routing.ids, len(experts.w2)), experts.layout == "in_out"
    affine = functools.partial(_affine, dtype=x.dtype, precision=layer_precision(x.dtype))

    def up(block: tuple[Array, Array | None], expert: tuple[Any, Array | None]) -> Array:
        rows, weights = block
        w13, b13 = expert
        if is_pair(w13):
            w13 = jnp.stack(w13, axis=1 if is_in_out else 0)
        h = affine(rows, jnp.moveaxis(w13, 0, -1) if is_in_out else w13, b13)  # [B, parts, I]
        if weights is not None:
            h *= weights[:, None, None].astype(h.dtype)
        return activate(options.activation, jnp.unstack(h, axis=1)).astype(x.dtype)

    def down(rows: Array, expert: tuple[Any, Array | None]) -> Array:
        w2, b2 = expert
        return affine(rows, w2.T if is_in_out else w2, b2).astype(x.dtype)

    on_input = options.weight_on_input
    row_weights = take_rows(routing.weights.ravel(), plan.row_slots) if on_input else None
    rows = _rounded_for(experts.w13, permute(x, plan), plan)
    a = _map_blocks(up, (rows, row_weights), (experts.w13, experts.b13), plan)
    answers = _map_blocks(down, _rounded_for(experts.w2, a, plan), (experts.w2, experts.b2), plan)
    return unpermute(answers, plan, None if on_input else routing.weights, combine=options.combine)


def _matmul(
    lhs: Float[Array, "M K"],
    rhs: Matrices,
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    lhs, rhs = without_bare_fp8(lhs), without_bare_fp8(rhs)

    def product(rows: Array, matrix: Matrices) -> Array:
        matrix = matrix if transpose_rhs else as_dense(matrix, lhs.dtype).T
        return (
            _affine(rows, matrix, None, lhs.dtype, precision).reshape(len(rows), -1).astype(dtype)
        )

    plan = _plan(group_of(jnp.arange(len(lhs)), bounds)[:, None], len(rhs))
    products = _map_blocks(product, _rounded_for(rhs, permute(lhs, plan), plan), rhs, plan)
    return take_rows(products, plan.slot_rows[:, 0])


def _affine(
    rows: Float[Array, "B K"],
    matrix: Matrices,
    bias: Array | None,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "B ... N"]:
    """Rows times one expert's [..., N, K], summed in at least float32."""
    wide = sum_dtype(dtype)
    out = jnp.inner(rows, as_dense(matrix, dtype), precision=precision, preferred_element_type=wide)
    return out if bias is None else out + bias[None].astype(wide)


def _rounded_for(matrices: Matrices, rows: Float[Array, "P K"], plan: Plan) -> Float[Array, "P K"]:
    """The rows as a w8a8 product sees them. Padding must not sway a scale that all rows share."""
    if not isinstance(matrices, QuantizedArray) or not matrices.rounds_activations:
        return rows
    is_real = plan.row_slots[:, None] < plan.slot_rows.size
    return round_rows(jnp.where(is_real, rows, 0), matrices).astype(rows.dtype)


def _plan(ids: Int[Array, "T k"], num_experts: int) -> Plan:
    return make_plan(ids, num_experts, balanced_block_size(ids.size, num_experts, _TALLEST_BLOCK))


def _map_blocks(
    function: Callable[[Rows, Weights], Array], rows: Rows, weights: Weights, plan: Plan
) -> Float[Array, "P N"]:
    """Apply `function` to each block of `rows` [P, ...] and its expert of `weights` [E, ...]."""

    # On a CPU, XLA widens a whole stack of fp8 to slice it, and copies one that is viewed as bytes
    # ahead of the loop. So there the view is taken in the loop, where a barrier holds it.
    stacks = as_bytes(weights) if device_of(plan.block_experts).is_gpu else weights

    @jax.checkpoint  # Or the backward pass would keep a copy of the weights for each block.
    def one_block(step: tuple[Rows, Array]) -> Array:
        block, expert = step

        def pick(stack: Array) -> Array:  # An unused block must not see an idle expert's NaNs.
            index = expert
            if stack.dtype == jnp.float8_e4m3fn:
                stack, index = as_bytes(jax.lax.optimization_barrier((stack, expert)))
            mine = jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)
            return jnp.where(expert < len(stack), mine, 0)

        return function(block, from_bytes(jax.tree.map(pick, stacks), weights))

    blocks = jax.tree.map(lambda array: array.reshape(-1, plan.block_size, *array.shape[1:]), rows)
    return jnp.concatenate(jax.lax.map(one_block, (blocks, plan.block_experts)))


XLA = Backend("xla", _matmul, layer=xla_layer, schemes=tuple(SCHEMES))
