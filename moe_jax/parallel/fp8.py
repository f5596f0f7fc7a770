"""Tokens as fp8 on the wire, with a scale for every 128 columns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.parallel.rows import sum_rows
from moe_jax.parallel.transport import Route, send_back, send_tokens
from moe_jax.quant.codes import limit_of
from moe_jax.runner.sharding import vary_alike

_GROUP = 128
_FP8 = jnp.float8_e4m3fn
_LARGEST = limit_of(_FP8)
_SMALLEST_PEAK = 1e-4  # Keeps the scale of an all-zero group above zero.


class Fp8Rows(NamedTuple):
    """Rows as they travelled: column h stands for `values[..., h] * scales[..., h // 128]`."""

    values: Float[Array, "... H"]
    scales: Float[Array, "... ceil(H/128)"]


def send_as_fp8(x: Float[Array, "T H"], route: Route) -> tuple[Float[Array, "inbox H"], Fp8Rows]:
    """The inbox in x's dtype, and as it travelled.

    The gradient ignores the rounding, and travels back in x's dtype.
    """
    values, scales = _encode(jax.lax.stop_gradient(x))
    # As bytes, since not every collective library knows fp8.
    received = Fp8Rows(
        send_tokens(values.view(jnp.uint8), route).view(_FP8), send_tokens(scales, route)
    )
    rows = (received.values.astype(jnp.float32) * _per_column(received.scales, x)).astype(x.dtype)
    return _as_if_sent(*vary_alike((rows, x, route))), received


def _encode(x: Float[Array, "T H"]) -> Fp8Rows:
    tokens, hidden = x.shape
    magnitudes = jnp.pad(jnp.abs(x), ((0, 0), (0, -hidden % _GROUP)))
    peaks = magnitudes.reshape(tokens, -1, _GROUP).max(-1).astype(jnp.float32)
    scales = jnp.maximum(peaks, _SMALLEST_PEAK) / _LARGEST
    values = jnp.clip(x.astype(jnp.float32) / _per_column(scales, x), -_LARGEST, _LARGEST)
    return Fp8Rows(values.astype(_FP8), scales)


def _per_column(scales: Float[Array, "n groups"], x: Float[Array, "_ H"]) -> Float[Array, "n H"]:
    return jnp.repeat(scales, _GROUP, axis=1)[:, : x.shape[1]]


@jax.custom_vjp
def _as_if_sent(rows: Array, x: Array, route: Route) -> Array:
    """`rows`, with the gradient of `send_tokens(x, route)`."""
    return rows


_as_if_sent.defvjp(
    lambda rows, _, route: (rows, route),
    lambda route, drows: (None, sum_rows(send_back(drows, route), route.slot_rows), None),
)
