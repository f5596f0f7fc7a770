"""Checks on the layer's sizes, dtypes and input."""

import numbers

import jax.numpy as jnp
from flax.typing import Dtype
from jaxtyping import Array, Float

from moe_jax.experts import is_plain_float


def check_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{name}={size!r} must be an int.")
        if size < least:
            raise ValueError(f"{name}={size} must be at least {least}.")


def check_float_dtype(name: str, dtype: Dtype) -> None:
    dtype = jnp.dtype(dtype)
    if not is_plain_float(dtype):
        raise TypeError(f"{name} is {dtype}; it must be bfloat16, float16 or float32.")


def checked_input(x: Float[Array, "... H"], hidden_size: int) -> Float[Array, "... H"]:
    x = jnp.asarray(x)
    check_float_dtype("x", x.dtype)
    if x.shape[-1:] != (hidden_size,):
        raise ValueError(f"x has shape {x.shape}; this layer needs [..., {hidden_size}].")
    return x
