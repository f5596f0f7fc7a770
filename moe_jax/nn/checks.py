"""Checks on the layer's arguments and input."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from flax.typing import Dtype
from jaxtyping import Array, Float

from moe_jax.experts import is_plain_float
from moe_jax.quant.schemes import scheme_named
from moe_jax.routing.inputs import Mask, without_padding
from moe_jax.runner.registry import check_backend_name
from moe_jax.runner.tuned import TileSettings, check_tiles


def check_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{name}={size!r} must be an int.")
        if size < least:
            raise ValueError(f"{name}={size} must be at least {least}.")


def check_numbers(above: float, **values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name}={value!r} must be a number.")
        if not above < float(value) < math.inf:
            raise ValueError(f"{name}={value} must be finite and above {above}.")


def check_call_settings(
    dtype: Dtype | None, backend: str, tiles: TileSettings, scheme: str | None = None
) -> None:
    check_backend_name(backend)
    check_tiles(tiles)
    if scheme is not None:
        scheme_named(scheme)
    if dtype is not None:
        check_float_dtype("dtype", dtype)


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


def check_same_shape(x: Float[Array, "... H"], router_input: Float[Array, "... H"]) -> None:
    if (shape := jnp.asarray(router_input).shape) != x.shape:
        raise ValueError(f"router_input has shape {shape}; it must have x's, {x.shape}.")


def checked_input(
    name: str, x: Float[Array, "... H"], hidden_size: int, dtype: Dtype | None, mask: Mask
) -> Float[Array, "... H"]:
    """The tokens in `dtype` if there is one, with zeros on padding."""
    x = jnp.asarray(x)
    check_float_dtype(name, x.dtype)
    if x.shape[-1:] != (hidden_size,):
        raise ValueError(f"{name} has shape {x.shape}; this layer needs [..., {hidden_size}].")
    return without_padding(x if dtype is None else x.astype(dtype), mask)
