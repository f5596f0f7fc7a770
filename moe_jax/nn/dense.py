"""The parts of the layer that every token passes: the router's projection and the shared expert."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.activation import Activation, activate
from moe_jax.experts import Experts
from moe_jax.quant.array import QuantizedArray
from moe_jax.routing.inputs import rounded
from moe_jax.routing.record import Routing
from moe_jax.routing.sharding import like_leading


def router_logits(
    x: Float[Array, "... H"], weight: Float[Array, "E H"], bias: Float[Array, " E"] | None
) -> Float[Array, "... E"]:
    """Float32 logits. The weight is never narrowed to x's dtype: that would reorder near-ties."""
    logits = _project(rounded(x), weight)
    return logits if bias is None else logits + bias.astype(jnp.float32)


def shared_expert(
    x: Float[Array, "... H"],
    w13: Float[Array, "*parts I H"],
    w2: Float[Array, "H I"],
    gate: Float[Array, "1 H"] | None,
    activation: Activation,
) -> Float[Array, "... H"]:
    """An MLP computed in x's dtype, times σ(x·gate) if there is a gate. The result is float32."""
    parts = (w13[0], w13[1]) if activation.gated else (w13,)
    hidden = activate(activation, [_project(x, part.astype(x.dtype)) for part in parts])
    y = _project(hidden.astype(x.dtype), w2.astype(x.dtype))
    return _gated(y, x, gate)


def quantized_shared_expert(
    x: Float[Array, "... H"],
    w13: QuantizedArray,
    w2: QuantizedArray,
    gate: Float[Array, "1 H"] | None,
    run: Callable[[Array, Routing, Experts], Array],
) -> Float[Array, "... H"]:
    """As `shared_expert`, but through the backend's kernels: a layer of one expert, for `run`."""
    column = x[..., :1]
    routing = Routing(jnp.zeros_like(column, jnp.int32), jnp.ones_like(column, jnp.float32))
    experts = jax.tree.map(lambda leaf: leaf[None], Experts(w13, w2))
    return _gated(run(x, routing, experts).astype(jnp.float32), x, gate)


def _gated(
    y: Float[Array, "... H"], x: Float[Array, "... H"], gate: Float[Array, "1 H"] | None
) -> Float[Array, "... H"]:
    return y if gate is None else y * jax.nn.sigmoid(_project(x, gate.astype(x.dtype)))


def _project(x: Float[Array, "... K"], weight: Float[Array, "N K"]) -> Float[Array, "... N"]:
    """x·weightᵀ in float32, its tokens sharded as x's are."""
    dtype = jnp.promote_types(x.dtype, weight.dtype)
    return jax.lax.dot_general(
        x.astype(dtype),
        weight.astype(dtype),
        (((x.ndim - 1,), (1,)), ((), ())),
        # By default a GPU would round float32 operands to 10 bits.
        precision=jax.lax.Precision.HIGHEST if dtype.itemsize > 2 else None,
        preferred_element_type=jnp.float32,
        out_sharding=like_leading(x, x.ndim - 1),
    )
