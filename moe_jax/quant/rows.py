"""Rows of activations in 8 bits: the one record and rule for every backend and for the wire."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped

from moe_jax.quant.codes import SMALLEST_AMAX, limit_of, to_scaled_operand


class QuantizedRows(NamedTuple):
    """Each of a row's G groups of columns stands for its `values` times its entry of `scales`."""

    values: Shaped[Array, "... K"]  # fp8 or int8
    scales: Float32[Array, "... G"]


def quantize_in_groups(x: Float[Array, "M K"], group_size: int, dtype: DTypeLike) -> QuantizedRows:
    """Round to the nearest, with a scale for every `group_size` columns of each row."""
    return QuantizedRows(*to_scaled_operand(x.astype(jnp.float32), (1, group_size), dtype))


def scale_for(
    amax: Float32[Array, "..."], dtype: DTypeLike, floor: float = SMALLEST_AMAX
) -> Float32[Array, "..."]:
    """The scale that `quantize_in_groups` gives a group, for a kernel that finds its own amax."""
    return jnp.maximum(amax, floor) * (1 / limit_of(dtype))
