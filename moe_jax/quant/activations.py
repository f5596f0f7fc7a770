"""How the w8a8 schemes round the rows that go into a product."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Shaped

from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.blocks import repeat_blocks
from moe_jax.quant.codes import SMALLEST_AMAX, limit_of, to_operand, to_scaled_operand
from moe_jax.quant.schemes import is_per_tensor


def quantize_rows(
    x: Float[Array, "M K"], weights: QuantizedArray
) -> tuple[Shaped[Array, "M K"], Float32[Array, "#M G"]]:
    """Codes of the weights' 8-bit type, and the scales that multiply them.

    Scales are [1, 1] for fp8_tensor, [M, 1] per channel, and [M, ⌈K/128⌉] in blocks.
    """
    if not weights.rounds_activations:
        raise ValueError(f"{weights.scheme} is weight-only: it does not quantise activations.")
    x, dtype = x.astype(jnp.float32), weights.data.dtype
    if not is_per_tensor(weights.scheme):
        return to_scaled_operand(x, (1, weights.block[1]), dtype)
    if weights.input_scale is None:
        scale = jnp.abs(x).max(initial=SMALLEST_AMAX) / limit_of(dtype)
    else:
        scale = weights.input_scale.max()
    return to_operand(x / scale, dtype), scale.reshape(1, 1)


def round_rows(x: Float[Array, "M K"], weights: QuantizedArray) -> Float[Array, "M K"]:
    """The float32 values that `quantize_rows` leaves, or x itself for a weight-only scheme.

    Rounding has no useful derivative, so the gradient passes straight through.
    """
    if not weights.rounds_activations:
        return x
    codes, scales = quantize_rows(*jax.lax.stop_gradient((x, weights)))
    per_value = repeat_blocks(
        scales, (1, weights.block[1]), x.shape
    )  # [M, K], or [1, K] per tensor
    return _straight_through(x.astype(jnp.float32), codes.astype(jnp.float32) * per_value)


@jax.custom_jvp
def _straight_through(exact: Array, rounded: Array) -> Array:
    return rounded


_straight_through.defjvps(lambda tangent, *_: tangent, None)
