"""The definition of the right answer: a float32 loop in which every expert sees every token.

It shares no code with the fast paths but the definition of the quantisation schemes. Whatever an
expert should not touch is selected away, going in and coming out: zero times NaN is NaN.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.base import Backend, Options
from moe_jax.experts import Experts, Matrices, as_dense, without_bare_fp8
from moe_jax.lora import LoRA
from moe_jax.quant.activations import quantize_rows, round_rows
from moe_jax.quant.array import QuantizedArray, with_input_scale
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.codes import amax, finite_part, limit_of, to_operand
from moe_jax.quant.gradients import straight_through
from moe_jax.quant.loop import as_bytes, from_bytes, map_stack
from moe_jax.quant.schemes import BLOCK_SIDE, SCHEMES, is_per_tensor
from moe_jax.quant.trained import FP8_BACKWARD, TrainedArray, in_blocks
from moe_jax.routing.record import Routing

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def reference_layer(
    x: Float[Array, "T H"],
    routing: Routing,
    experts: Experts,
    options: Options,
    lora: LoRA | None = None,
    adapter_ids: Int[Array, " T"] | None = None,
) -> Array:
    indices = jnp.arange(len(experts.w2), dtype=routing.ids.dtype)
    is_routed = (routing.ids[..., None] == indices[None, None]).any((1, 2))
    tokens = _rounded(_only(is_routed[:, None], x), experts.w13)

    def update(index: Array, rows: Float[Array, "T j K"], a: Array, b: Array) -> Array:
        """What one expert's factors add to the tokens that take them, as [parts, T, j, N]."""
        takes = (routing.ids == index).any(1)
        if adapter_ids is None:
            a, b = (_only(takes.any(), factor[index]) for factor in (a, b))
            a, b = (factor.reshape(1, -1, *factor.shape[-2:]) for factor in (a, b))
        else:
            takes &= (adapter_ids >= 0) & (adapter_ids < len(a))
            a, b = (factor[:, index].at[adapter_ids].get(mode="clip") for factor in (a, b))
            a, b = (factor.reshape(len(x), -1, *factor.shape[-2:]) for factor in (a, b))
            a, b = (_only(takes[:, None, None, None], factor) for factor in (a, b))
        narrow = _einsum("tjk,tprk->ptjr", _only(takes[:, None, None], rows), a)
        return _only(takes[None, :, None, None], _einsum("ptjr,tpnr->ptjn", narrow, b))

    def activations(index: Array, expert: Experts) -> Float[Array, "T #k I"]:
        chosen = routing.ids == index  # [T, k]
        is_mine = chosen.any(1)[:, None]
        # A token's slots differ only by their weight, so one row stands for them all.
        rounded, exact = (_only(is_mine, rows)[:, None] for rows in (tokens, x))
        h = _product(rounded, exact, expert.w13, chosen.any())
        if expert.b13 is not None:
            h += _only(chosen.any(), expert.b13)[:, None, None]
        if lora is not None:
            h += lora.scale * update(index, x[:, None], lora.up_a, lora.up_b)
        if not options.weight_on_input:
            return _only(is_mine[..., None], _activate(options.activation, h))
        weights = _only(chosen, routing.weights)[None, ..., None]
        return _only(chosen[..., None], _activate(options.activation, h * weights))

    @jax.checkpoint
    def answer(index: Array, expert: Experts) -> Array:
        chosen = routing.ids == index
        a = activations(index, expert)
        y = _product(_rounded(a, expert.w2), a, expert.w2, chosen.any())[0]
        if lora is not None:
            y += lora.scale * update(index, a, lora.down_a, lora.down_b)[0]
        if expert.b2 is not None:
            y += _only(chosen.any(), expert.b2)[None, None]
        if not options.weight_on_input:
            y *= _only(chosen, routing.weights)[..., None]
        y = _only(chosen[..., None], y)
        return y.sum(1) if options.combine else y

    w2 = experts.w2
    if isinstance(w2, QuantizedArray) and is_per_tensor(w2.scheme) and w2.input_scale is None:
        # One scale serves the activations of all experts, so it takes a pass of its own.
        peaks = map_stack(lambda step: amax(finite_part(activations(*step))), (indices, experts))
        scale = quantize_rows(jax.lax.stop_gradient(peaks)[None], w2)[1]
        experts = dataclasses.replace(experts, w2=with_input_scale(w2, scale))

    shape = x.shape if options.combine else (*routing.ids.shape, x.shape[1])
    return _sum_over(answer, (indices, experts), jnp.zeros_like(x, jnp.float32, shape)).astype(
        x.dtype
    )


def _product(
    rounded: Float[Array, "T j K"], exact: Float[Array, "T j K"], matrices: Matrices, is_used: Array
) -> Float[Array, "parts T j N"]:
    """The rounded rows times one expert's matrices. The exact ones give a master's gradient."""

    def times(rows: Array, matrices: Matrices) -> Array:
        dense = _only(is_used, matrices).reshape(-1, *matrices.shape[-2:])
        return _einsum("tjk,pnk->ptjn", rows, dense)

    out = times(rounded, matrices)
    if not isinstance(matrices, TrainedArray):
        return out
    if matrices.scheme in FP8_BACKWARD:
        out = straight_through(
            _with_fp8_gradient(times(rounded, in_blocks(matrices))), jax.lax.stop_gradient(out)
        )
    by_master = times(jax.lax.stop_gradient(exact), matrices.master)
    return out + straight_through(by_master, jnp.zeros_like(out))


@jax.custom_vjp
def _with_fp8_gradient(out: Float[Array, "parts T j N"]) -> Array:
    return out


def _round_gradient(_: None, g: Array) -> tuple[Array]:
    """With a scale for every 128 outputs of a part."""
    blocks = pad_to_blocks(g, (1, BLOCK_SIDE)).reshape(*g.shape[:3], -1, BLOCK_SIDE)
    peak, fp8 = jnp.abs(blocks).max(4, keepdims=True), jnp.float8_e4m3fn
    step = jnp.where(peak == 0, 1, peak / limit_of(fp8))
    rounded = to_operand(blocks / step, fp8).astype(jnp.float32) * step
    return (rounded.reshape(*g.shape[:3], -1)[..., : g.shape[3]],)


_with_fp8_gradient.defvjp(lambda out: (out, None), _round_gradient)


def _activate(activation: Activation, h: Float[Array, "parts ..."]) -> Array:
    functions: dict[str, Callable[[Array], Array]] = {
        "silu": jax.nn.silu,
        "gelu": functools.partial(jax.nn.gelu, approximate=False),
        "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
        "relu2": lambda h: jax.nn.relu(h) ** 2,
    }
    function = activation.name if callable(activation.name) else functions[activation.name]
    if not activation.gated:
        return function(h[0])
    gate, up, limit = h[0], h[1], activation.limit
    if activation.softcaps is not None:
        a, b = activation.softcaps
        return a * b * jnp.tanh(gate / a) * jnp.tanh(up / b) * jax.nn.sigmoid(gate)
    if limit is None:
        return function(gate) * up
    up = jnp.clip(up, -limit, limit)
    capped = jnp.minimum(gate, limit)
    if activation.alpha is not None:
        return capped * jax.nn.sigmoid(activation.alpha * capped) * (up + 1)
    if activation.clamp == "before":
        return function(capped) * up
    return jnp.minimum(function(gate), limit) * up


def _matmul(
    lhs: Float[Array, "M K"],
    rhs: Matrices,
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    del precision  # Nothing is more precise than what is done anyway.
    rhs, row = without_bare_fp8(rhs), jnp.arange(len(lhs), dtype=bounds.dtype)[:, None]
    rows = _rounded(_only((bounds[0] <= row) & (row < bounds[-1]), lhs), rhs)

    @jax.checkpoint
    def product(matrix: Matrices, start: Array, end: Array) -> Array:
        inside, dense = (start <= row) & (row < end), _only(start < end, matrix)
        dense = dense.reshape(-1, lhs.shape[1]).T if transpose_rhs else dense
        return _only(inside, _einsum("mk,kn->mn", _only(inside, rows), dense))

    zeros = jnp.zeros_like(rows, shape=(len(lhs), math.prod(rhs.shape[1:]) // lhs.shape[1]))
    return _sum_over(product, (rhs, bounds[:-1], bounds[1:]), zeros).astype(dtype)


def _sum_over(term: Callable[..., Array], stacks: tuple[Any, ...], zeros: Array) -> Array:
    def add(total: Array, step: tuple[Any, ...]) -> tuple[Array, None]:
        return total + term(*from_bytes(step, stacks)), None

    return jax.lax.scan(add, zeros, as_bytes(stacks))[0]


def _rounded(rows: Float[Array, "... K"], matrices: Matrices) -> Float[Array, "... K"]:
    if not isinstance(matrices, QuantizedArray):
        return rows
    return round_rows(rows.reshape(-1, rows.shape[-1]), matrices).reshape(rows.shape)


def _only(keep: Array, values: Matrices) -> Array:
    return jnp.where(keep, as_dense(values, jnp.dtype(jnp.float32)), 0)


REFERENCE = Backend("reference", _matmul, layer=reference_layer, schemes=tuple(SCHEMES))
