"""The products and norms that every token passes, outside the routed experts."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Float32

from moe_jax.nn.batch_invariance import project_by_kernel
from moe_jax.nn.split_product import can_split, split_product
from moe_jax.quant.gradients import straight_through
from moe_jax.routing.inputs import rounded
from moe_jax.routing.sharding import like_leading, reshard_like

# With fewer tokens, the two launches that splitting adds cost more than the tensor cores save.
_FEWEST_TO_SPLIT = 256


@dataclasses.dataclass(frozen=True)
class Dense:
    """What the parts of `MoE` compute with: each field is the layer's attribute of that name.

    XLA orders a sum by the batch's shape, and fuses a product into a sum or skips a rounding by
    what surrounds them. So with `batch_invariant`, values come from the backend's GEMM and from
    single operations that are `settled`, and XLA's own sums give only the derivatives.
    """

    batch_invariant: bool
    token_spec: PartitionSpec | None
    backend: str

    def settled(self, values: Array) -> Array:
        """The same values. With `batch_invariant`, they share no kernel with their use."""
        return jax.lax.optimization_barrier(values) if self.batch_invariant else values

    def project(self, x: Float[Array, "... K"], weight: Float[Array, "N K"]) -> Array:
        return self._with_kernels_value(project(x, weight), x, weight)

    def project_precisely(self, x: Float[Array, "... K"], weight: Float[Array, "N K"]) -> Array:
        """`project` of `rounded(x)` by a small weight, with float32's precision in both passes."""
        y = split_product(x, weight) if splits(x, weight) else project(rounded(x), weight)
        return self._with_kernels_value(y, x, weight)

    def rms_norm(
        self, x: Float[Array, "... K"], gain: Float[Array, " K"], eps: float
    ) -> Float32[Array, "... K"]:
        unit = self.settled(x.astype(jnp.float32) * self.inverse_rms(x, eps))
        return self.settled(unit * for_each_token(gain, x))

    def inverse_rms(self, x: Float[Array, "... K"], eps: float) -> Float32[Array, "... 1"]:
        squares = jnp.square(x.astype(jnp.float32))
        total = squares.sum(axis=-1, keepdims=True)
        total = self._with_kernels_value(total, squares, jnp.ones((1, x.shape[-1]), jnp.bfloat16))
        return self.settled(jax.lax.rsqrt(self.settled(total / x.shape[-1]) + float(eps)))

    def sum_slots(self, weights: Float32[Array, "... k"]) -> Float32[Array, "... 1"]:
        if not self.batch_invariant:
            return weights.sum(axis=-1, keepdims=True)
        return self.settled(functools.reduce(jnp.add, jnp.split(weights, weights.shape[-1], -1)))

    def _with_kernels_value(self, y: Float32[Array, "... N"], x: Array, weight: Array) -> Array:
        if not self.batch_invariant or not y.size:
            return y
        operands = jax.lax.stop_gradient((self.settled(x), weight))
        value = project_by_kernel(*operands, self.token_spec, self.backend)
        return straight_through(y, self.settled(reshard_like(value, y, y.ndim)))


def splits(x: Float[Array, "... K"], weight: Float[Array, "N K"]) -> bool:
    """Whether `split_product` is the faster way to float32's precision."""
    tokens = math.prod(x.shape[:-1])
    is_many = not isinstance(tokens, int) or tokens >= _FEWEST_TO_SPLIT
    return is_many and x.dtype.itemsize == 2 and can_split(x, weight)


def project(x: Float[Array, "... K"], weight: Float[Array, "N K"]) -> Float32[Array, "... N"]:
    """x·weightᵀ, its tokens sharded as x's are. Neither operand is narrowed."""
    with jax.numpy_dtype_promotion("standard"):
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


def add_bias(y: Float32[Array, "... N"], bias: Float[Array, " N"] | None) -> Array:
    return y if bias is None else y + for_each_token(bias, y)


def for_each_token(vector: Float[Array, " N"], tokens: Float[Array, "... N"]) -> Array:
    """The vector in float32, whole on every device, with as many axes as the tokens."""
    whole = reshard_like(vector.astype(jnp.float32), vector, 0)
    return jax.lax.broadcast_to_rank(whole, tokens.ndim)
