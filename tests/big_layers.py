"""Layers of real sizes: made on the device, or only as shapes."""

import jax
import jax.numpy as jnp

from moe_jax import Experts, Routing
from tests.layers import Layer, random_layer

QWEN = (2048, 768, 128, 8)


def abstract_layer(
    tokens,
    hidden,
    inner,
    experts,
    k,
    *,
    dtype="bfloat16",
    parts=2,
    bias=False,
    form="",
    masters=False,
):
    def of(*shape):
        return jax.ShapeDtypeStruct((experts, *shape), "float32" if masters else dtype)

    if "in_out" in form:
        w13 = (of(hidden, inner),) * 2 if "pair" in form else of(hidden, parts * inner)
        w2 = of(inner, hidden)
    else:
        w13 = (of(inner, hidden),) * 2 if "pair" in form else of(parts, inner, hidden)
        w2 = of(hidden, inner)
    biases = [of(parts, inner), of(hidden)] * bias
    routing = (jax.ShapeDtypeStruct((tokens, k), kind) for kind in ("int32", "float32"))
    return Layer(
        jax.ShapeDtypeStruct((tokens, hidden), dtype),
        Routing(*routing),
        Experts(w13, w2, *biases, layout="in_out" if "in_out" in form else "out_in"),
    )


def device_normal(seed, shape, scale=1.0):
    """Normal-looking bfloat16 made in one pass, for arrays too big to draw in float32."""

    def make():
        code = jnp.uint32(seed + 1)
        for axis in range(len(shape)):
            code = (code + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)) * jnp.uint32(
                2654435761
            )
            code = (code ^ (code >> 15)) * jnp.uint32(2246822519)
            code ^= code >> 13
        return (((code >> 16) + (code & 65535) - 65535.0) * (scale / 26755)).astype(jnp.bfloat16)

    return jax.jit(make)()


def big_layer(tokens, hidden, inner, experts, k):
    routing = random_layer(tokens, 8, 8, experts, k).routing
    w13 = device_normal(1, (experts, 2, inner, hidden), hidden**-0.5)
    w2 = device_normal(2, (experts, hidden, inner), inner**-0.5)
    return Layer(device_normal(0, (tokens, hidden)), routing, Experts(w13, w2))
