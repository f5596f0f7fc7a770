"""The products and norms that every token passes, outside the routed experts."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from moe_jax.nn.split_product import can_split, split_product
from moe_jax.routing.inputs import rounded
from moe_jax.routing.sharding import like_leading, reshard_like

# With fewer tokens, the two launches that splitting adds cost more than the tensor cores save.
_FEWEST_TO_SPLIT = 256


def project(
    x: Float[Array, "... K"], weight: Float[Array, "N K"], bias: Float[Array, " N"] | None = None
) -> Float32[Array, "... N"]:
    """x·weightᵀ + bias, its tokens sharded as x's are. Neither operand is narrowed."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(x.dtype, weight.dtype)
    y = jax.lax.dot_general(
        x.astype(dtype),
        weight.astype(dtype),
        (((x.ndim - 1,), (1,)), ((), ())),
        # By default a GPU would round float32 operands to 10 bits.
        precision=jax.lax.Precision.HIGHEST if dtype.itemsize > 2 else None,
        preferred_element_type=jnp.float32,
        out_sharding=like_leading(x, x.ndim - 1),
    )
    return y if bias is None else y + _for_each_token(bias, y)


def project_precisely(
    x: Float[Array, "... K"], weight: Float[Array, "N K"], bias: Float[Array, " N"] | None = None
) -> Float32[Array, "... N"]:
    """`project` of `rounded(x)` by a small weight. Many 16-bit tokens run on the tensor cores."""
    tokens = math.prod(x.shape[:-1])
    is_many = not isinstance(tokens, int) or tokens >= _FEWEST_TO_SPLIT
    if not (is_many and x.dtype.itemsize == 2 and can_split(x, weight)):
        return project(rounded(x), weight, bias)
    y = split_product(x, weight)
    return y if bias is None else y + _for_each_token(bias, y)


def rms_norm(
    x: Float[Array, "... K"], gain: Float[Array, " K"], eps: float
) -> Float32[Array, "... K"]:
    x = x.astype(jnp.float32)
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + float(eps)) * _for_each_token(gain, x)


def _for_each_token(vector: Float[Array, " N"], tokens: Float[Array, "... N"]) -> Array:
    """The vector in float32, whole on every device, with as many axes as the tokens."""
    whole = reshard_like(vector.astype(jnp.float32), vector, 0)
    return jax.lax.broadcast_to_rank(whole, tokens.ndim)
