"""The definition of the right answer: a float32 loop in which every expert sees every token.

It shares no code with the fast paths. Whatever an expert should not touch is selected away
going in and coming out, since a NaN survives multiplication by zero.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.base import Backend, Options
from moe_jax.experts import Experts
from moe_jax.routing.record import Routing

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def _layer(x: Float[Array, "T H"], routing: Routing, experts: Experts, options: Options) -> Array:
    @jax.checkpoint
    def answer(index: Array, expert: Experts) -> Array:
        chosen = routing.ids == index  # [T, k]
        expert = jax.tree.map(lambda array: _only(chosen.any(), array), expert)
        weights = _only(chosen, routing.weights)[..., None]
        h = _einsum("th,pih->pti", _only(chosen.any(1)[:, None], x), expert.w13)
        if expert.b13 is not None:
            h += expert.b13[:, None]
        h = h[:, :, None]  # [parts, T, 1, I]: a token's slots differ only by their weight.
        a = _activate(options.activation, h * weights if options.weight_on_input else h)
        y = _einsum("tki,hi->tkh", a, expert.w2)
        if expert.b2 is not None:
            y += expert.b2
        y = _only(chosen[..., None], y if options.weight_on_input else y * weights)
        return y.sum(1) if options.combine else y

    shape = x.shape if options.combine else (*routing.ids.shape, x.shape[1])
    total, _ = jax.lax.scan(
        lambda total, step: (total + answer(*step), None),
        jnp.zeros_like(x, jnp.float32, shape),
        (jnp.arange(len(experts.w2)), experts),
    )
    return total.astype(x.dtype)


def _activate(activation: Activation, h: Float[Array, "parts ..."]) -> Array:
    function = {
        "silu": jax.nn.silu,
        "gelu": functools.partial(jax.nn.gelu, approximate=False),
        "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
        "relu2": lambda h: jax.nn.relu(h) ** 2,
    }[activation.name]
    if not activation.gated:
        return function(h[0])
    gate, up, limit = h[0], h[1], activation.limit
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
    rhs: Float[Array, "G K N"],
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    del precision  # Nothing is more precise than what is done anyway.
    rhs = rhs.mT if transpose_rhs else rhs
    row = jnp.arange(len(lhs))[:, None]

    @jax.checkpoint
    def product(matrix: Array, start: Array, end: Array) -> Array:
        inside = (start <= row) & (row < end)
        return _only(inside, _einsum("mk,kn->mn", _only(inside, lhs), matrix))

    total, _ = jax.lax.scan(
        lambda total, step: (total + product(*step), None),
        jnp.zeros_like(lhs, jnp.float32, (len(lhs), rhs.shape[2])),
        (rhs, bounds[:-1], bounds[1:]),
    )
    return total.astype(dtype)


def _only(keep: Array, values: Array) -> Array:
    return jnp.where(keep, values.astype(jnp.float32), 0)


REFERENCE = Backend("reference", _matmul, layer=_layer)
