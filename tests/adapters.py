"""Random adapters as strong as the experts, and the answer that merged weights give."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from moe_jax import LoRA, Routing, dequantize, fused_moe
from moe_jax.experts import sizes_of
from moe_jax.lora import factors_of
from tests.layers import in_float32, normal


def random_lora(experts, rank, *, gated=True, own=False, adapters=None, dtype="float32"):
    """`rank` is one number, or up's and down's. With `own`, gate and up have an a each."""
    (count, hidden, inner), parts = sizes_of(experts), (2,) * gated
    up, down = rank if isinstance(rank, tuple) else (rank, rank)
    stack = (count,) if adapters is None else (adapters, count)
    sides = (*parts * own, up, hidden), (*parts, inner, up), (down, inner), (hidden, down)
    factors = (normal(20 + i, (*stack, *s), dtype, s[-1] ** -0.5) for i, s in enumerate(sides))
    return LoRA(*factors, scale=0.75)


def merged(experts, lora):
    """Float32 experts with one adapter added to their matrices."""
    experts, lora = in_float32((dequantize(experts), lora))
    product = functools.partial(jnp.matmul, precision="highest")
    up_a = lora.up_a if lora.up_a.ndim == lora.up_b.ndim else lora.up_a[:, None]
    w13 = experts.w13 + lora.scale * product(lora.up_b, up_a)
    w2 = experts.w2 + lora.scale * product(lora.down_b, lora.down_a)
    return dataclasses.replace(experts, w13=w13, w2=w2)


def by_merging(x, routing, experts, *, lora, adapter_ids=None, **options):
    """The reference's layer with no LoRA: each adapter's merged experts follow the plain ones."""
    options |= {"backend": "reference", "fuse": True}
    if adapter_ids is None:
        return fused_moe(x, routing, merged(experts, lora), **options)
    adapters, count = lora.down_a.shape[:2]
    stacks = jax.vmap(merged, (None, 0))(experts, lora)
    plain = in_float32(dequantize(experts))
    experts = jax.tree.map(lambda one, many: jnp.concatenate([one, *many]), plain, stacks)
    stack = jnp.where((adapter_ids >= 0) & (adapter_ids < adapters), adapter_ids + 1, 0)
    is_routed = (routing.ids >= 0) & (routing.ids < count)
    ids = jnp.where(is_routed, stack[..., None] * count + routing.ids, -1)
    return fused_moe(x, Routing(ids, routing.weights), experts, **options)


def with_lora_gradients(function, layer, lora, adapter_ids=None, **options):
    """The output, and the gradients of x, the routing weights and the factors, by name."""
    return _with_gradients(function, layer, lora, adapter_ids, tuple(options.items()))


@functools.partial(jax.jit, static_argnums=(0, 4))
def _with_gradients(function, layer, lora, adapter_ids, options):
    def run(x, weights, lora):
        routing = Routing(layer.routing.ids, weights)
        adapted = {"lora": lora, "adapter_ids": adapter_ids}
        return function(x, routing, layer.experts, **adapted, **dict(options))

    y, pull_back = jax.vjp(run, layer.x, layer.routing.weights, lora)
    cotangent = normal(7, y.shape, "bfloat16").astype(y.dtype)
    dx, dweights, dlora = pull_back(jnp.zeros_like(y) + cotangent)
    return {"y": y, "x": dx, "weights": dweights, **factors_of(dlora)}
