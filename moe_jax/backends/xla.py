"""The portable backend: a loop over blocks of rows, each with its one expert's weights.

A block is at most as tall as the mean group, so time and memory follow T·k and not E.
JAX differentiates the loop itself, in either mode and to any order.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import activate
from moe_jax.backends.base import Backend, Options, layer_precision
from moe_jax.experts import Experts
from moe_jax.plan import (
    Plan,
    balanced_block_size,
    group_of,
    make_plan,
    permute,
    take_rows,
    unpermute,
)
from moe_jax.routing.record import Routing

_TALLEST_BLOCK = 1024  # Taller ones multiply no faster, and pad more.

Rows = TypeVar("Rows")
Weights = TypeVar("Weights")


def _layer(x: Float[Array, "T H"], routing: Routing, experts: Experts, options: Options) -> Array:
    plan = _plan(routing.ids, len(experts.w2))
    precision = layer_precision(x.dtype)

    def affine(rows: Array, matrix: Array, bias: Array | None) -> Array:
        """[B, K] and [..., N, K] give [B, ..., N], in at least float32."""
        wide = jnp.promote_types(x.dtype, jnp.float32)
        out = jnp.inner(rows, matrix, precision=precision, preferred_element_type=wide)
        return out if bias is None else out + bias

    def expert_mlp(block: tuple[Array, Array | None], expert: Experts) -> Array:
        rows, weights = block
        h = affine(rows, expert.w13, expert.b13)  # [B, parts, I]
        if weights is not None:
            h *= weights[:, None, None]
        a = activate(options.activation, jnp.unstack(h, axis=1)).astype(x.dtype)
        return affine(a, expert.w2, expert.b2).astype(x.dtype)

    on_input = options.weight_on_input
    row_weights = take_rows(routing.weights.ravel(), plan.row_slots) if on_input else None
    answers = _map_blocks(expert_mlp, (permute(x, plan), row_weights), experts, plan)
    return unpermute(answers, plan, None if on_input else routing.weights, combine=options.combine)


def _matmul(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "G K N"],
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    def product(rows: Array, matrix: Array) -> Array:
        matrix = matrix.T if transpose_rhs else matrix
        wide = jnp.promote_types(lhs.dtype, jnp.float32)
        return jnp.dot(rows, matrix, precision=precision, preferred_element_type=wide).astype(dtype)

    plan = _plan(group_of(jnp.arange(len(lhs)), bounds)[:, None], len(rhs))
    products = _map_blocks(product, permute(lhs, plan), rhs, plan)
    return take_rows(products, plan.slot_rows[:, 0])


def _plan(ids: Int[Array, "T k"], num_experts: int) -> Plan:
    return make_plan(ids, num_experts, balanced_block_size(ids.size, num_experts, _TALLEST_BLOCK))


def _map_blocks(
    function: Callable[[Rows, Weights], Array], rows: Rows, weights: Weights, plan: Plan
) -> Float[Array, "P N"]:
    """Apply `function` to each block of `rows` [P, ...] and its expert of `weights` [E, ...]."""

    @jax.checkpoint  # Or the backward pass would keep a copy of the weights for each block.
    def one_block(step: tuple[Rows, Array]) -> Array:
        block, expert = step

        def pick(stack: Array) -> Array:  # An unused block must not see an idle expert's NaNs.
            mine = jax.lax.dynamic_index_in_dim(stack, expert, keepdims=False)
            return jnp.where(expert < len(stack), mine, 0)

        return function(block, jax.tree.map(pick, weights))

    blocks = jax.tree.map(lambda array: array.reshape(-1, plan.block_size, *array.shape[1:]), rows)
    return jnp.concatenate(jax.lax.map(one_block, (blocks, plan.block_experts)))


XLA = Backend("xla", _matmul, layer=_layer)
