"""How the w8a8 and w4a8 schemes round the rows that go into a product."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.blocks import repeat_blocks
from moe_jax.quant.codes import finite_amax, limit_of, to_operand
from moe_jax.quant.gradients import straight_through
from moe_jax.quant.rows import QuantizedRows, quantize_in_groups
from moe_jax.quant.schemes import SCHEMES, is_per_tensor


def quantize_rows(x: Float[Array, "M K"], weights: QuantizedArray) -> QuantizedRows:
    """Codes of the scheme's 8-bit type, and the scales that multiply them.

    Scales are [1, 1] for fp8_tensor, [M, ⌈K/128⌉] in blocks, and otherwise [M, 1].
    """
    x, dtype = x.astype(jnp.float32), SCHEMES[weights.scheme].operand
    if dtype is None:
        raise ValueError(f"{weights.scheme} is weight-only: it does not quantise activations.")
    if not is_per_tensor(weights.scheme):
        return quantize_in_groups(x, _group_size(weights), dtype)
    if weights.input_scale is None:
        scale = finite_amax(x) / limit_of(dtype)
    else:
        scale = weights.input_scale.max()
    return QuantizedRows(to_operand(x / scale, dtype), scale.reshape(1, 1))


def round_rows(x: Float[Array, "M K"], weights: QuantizedArray) -> Float[Array, "M K"]:
    """The float32 values that `quantize_rows` leaves, or x itself for a weight-only scheme.

    Rounding has no useful derivative, so the gradient passes straight through.
    """
    if not weights.rounds_activations:
        return x
    codes, scales = quantize_rows(*jax.lax.stop_gradient((x, weights)))
    per_value = repeat_blocks(scales, (1, _group_size(weights)), x.shape)  # [1, K] per tensor
    return straight_through(x.astype(jnp.float32), codes.astype(jnp.float32) * per_value)


def _group_size(weights: QuantizedArray) -> int:
    """How many values of a row share a scale. With w4a8 that is all, whatever the groups."""
    return weights.matrix_shape[1] if weights.is_packed else weights.block[1]
