"""Checks on the layer's arguments and input."""

import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any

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


def check_rngs(rngs: object) -> None:
    if not hasattr(rngs, "params"):
        raise TypeError(
            f"rngs is of type {type(rngs).__name__} and has no params stream. "
            "Pass nnx.Rngs(seed), where the seed is an int or a key."
        )


def check_keywords(
    method: Callable[..., Any], given: Iterable[str], *, passed_to: Callable[..., Any]
) -> None:
    """Python's own error would name `passed_to`, which the caller of `method` never called."""
    known = [
        parameter.name
        for function in (method, passed_to)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind == parameter.KEYWORD_ONLY or parameter.default is not parameter.empty
    ]
    for name in given:
        if name not in known:
            raise TypeError(
                f"MoE.{method.__name__} takes no {name}=. Its keywords are {', '.join(known)}."
            )


def checked_input(x: Float[Array, "... H"], hidden_size: int) -> Float[Array, "... H"]:
    x = jnp.asarray(x)
    check_float_dtype("x", x.dtype)
    if x.shape[-1:] != (hidden_size,):
        raise ValueError(f"x has shape {x.shape}; this layer needs [..., {hidden_size}].")
    return x
