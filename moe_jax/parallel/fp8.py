"""Tokens as fp8 on the wire, rounded as `fp8_block` experts round their rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.quant.blocks import repeat_blocks
from moe_jax.quant.rows import QuantizedRows, quantize_in_groups
from moe_jax.quant.schemes import BLOCK_SIDE
from moe_jax.runner.varying import vary_alike

Move = Callable[[Array, Any], Array]  # Given rows and a route. It closes over no traced array.

_FP8 = jnp.float8_e4m3fn


def send_as_fp8(
    x: Float[Array, "T H"], send: Move, sum_back: Move, route: Any
) -> tuple[Float[Array, "inbox H"], QuantizedRows]:
    """`send(x, route)` in x's dtype, and as it travelled.

    The gradient ignores the rounding, and travels in x's dtype by `sum_back`, send's transpose.
    """
    values, scales = quantize_in_groups(jax.lax.stop_gradient(x), BLOCK_SIDE, _FP8)
    # As bytes, since not every collective library knows fp8.
    values, scales = send(values.view(jnp.uint8), route).view(_FP8), send(scales, route)
    rows = values.astype(jnp.float32) * repeat_blocks(scales, (1, BLOCK_SIDE), values.shape)
    rows = _as_if_sent(sum_back, *vary_alike((rows.astype(x.dtype), x, route)))
    return rows, QuantizedRows(values, scales)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _as_if_sent(sum_back: Move, rows: Array, x: Array, route: Any) -> Array:
    return rows


_as_if_sent.defvjp(
    lambda _, rows, __, route: (rows, route),
    lambda sum_back, route, drows: (None, sum_back(drows, route), None),
)
