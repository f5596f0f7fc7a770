"""Fragments in which a warp's 16 rows hold its even features, and then its odd ones.

A thread's two rows are then neighbouring features, and share a word of a line. Putting them in
order in the mainloop takes an eighth of its time, and on the way to shared memory none.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.sm90.primitives.fragments import WARP_ROWS


def of(values: Float[Array, "... features n"]) -> Array:
    """From features in order."""
    return _swapped(values, WARP_ROWS // 2, 2)


def in_order(values: Float[Array, "... features n"]) -> Array:
    return _swapped(values, 2, WARP_ROWS // 2)


def _swapped(values: Array, outer: int, inner: int) -> Array:
    *stack, _, columns = values.shape
    split = jnp.reshape(values, (*stack, -1, outer, inner, columns))
    return split.swapaxes(-2, -3).reshape(values.shape)
