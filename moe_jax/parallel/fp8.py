"""Tokens as fp8 on the wire, rounded as `fp8_block` experts round their rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.parallel.rows import sum_rows
from moe_jax.parallel.transport import Route, send_back, send_tokens
from moe_jax.quant.blocks import repeat_blocks
from moe_jax.quant.rows import QuantizedRows, quantize_in_groups
from moe_jax.quant.schemes import BLOCK_SIDE
from moe_jax.runner.varying import vary_alike

_FP8 = jnp.float8_e4m3fn


def send_as_fp8(
    x: Float[Array, "T H"], route: Route
) -> tuple[Float[Array, "inbox H"], QuantizedRows]:
    """The inbox in x's dtype, and as it travelled.

    The gradient ignores the rounding, and travels back in x's dtype.
    """
    values, scales = quantize_in_groups(jax.lax.stop_gradient(x), BLOCK_SIDE, _FP8)
    # As bytes, since not every collective library knows fp8.
    values = send_tokens(values.view(jnp.uint8), route).view(_FP8)
    scales = send_tokens(scales, route)
    rows = values.astype(jnp.float32) * repeat_blocks(scales, (1, BLOCK_SIDE), values.shape)
    return _as_if_sent(*vary_alike((rows.astype(x.dtype), x, route))), QuantizedRows(values, scales)


@jax.custom_vjp
def _as_if_sent(rows: Array, x: Array, route: Route) -> Array:
    """`rows`, with the gradient of `send_tokens(x, route)`."""
    return rows


_as_if_sent.defvjp(
    lambda rows, _, route: (rows, route),
    lambda route, drows: (None, sum_rows(send_back(drows, route), route.slot_rows), None),
)
