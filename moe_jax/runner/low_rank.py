"""LoRA on the unfused path: each update is two grouped GEMMs, with the rank between them."""

import warnings

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import Problem, layer_precision
from moe_jax.backends.xla import XLA
from moe_jax.device import device_of
from moe_jax.lora import Update
from moe_jax.plan import sum_dtype
from moe_jax.runner.matmul import differentiable_matmul
from moe_jax.runner.registry import Selected

# The rank is padded with zeros to a multiple of the first of these that the backend takes.
_ALIGNMENTS = (8, 16, 32, 64, 128, 256)


def low_rank_product(
    selected: Selected,
    rows: Float[Array, "M K"],
    update: Update,
    bounds: Int[Array, " G+1"],
    scale: float,
) -> Float[Array, "M N"]:
    """scale·rows·aᵀ·bᵀ, each group of rows with its own factors, in at least float32."""
    selected, padding = _fitted(selected, rows, update)
    a = jnp.pad(update.a, ((0, 0), (0, padding), (0, 0)))
    b = jnp.pad(update.b, ((0, 0), (0, 0), (0, padding)))
    settings = bounds, True, rows.dtype, layer_precision(rows.dtype)
    narrow = differentiable_matmul(selected, rows, a, *settings)
    out = differentiable_matmul(selected, narrow, b, *settings)
    return scale * out.astype(sum_dtype(rows.dtype))


def _fitted(selected: Selected, rows: Array, update: Update) -> tuple[Selected, int]:
    """The backend for both GEMMs, and the padding that their rank needs on it."""
    backend, (groups, rank, inputs), outputs = selected.backend, update.a.shape, update.b.shape[1]

    def obstacle_to(k: int, n: int) -> str | None:
        problem = Problem(rows.dtype, rows.dtype, groups, (k, n), device=device_of(rows))
        return backend.obstacle(problem)

    for alignment in _ALIGNMENTS:
        padded = rank + -rank % alignment
        if not (obstacle := obstacle_to(inputs, padded) or obstacle_to(padded, outputs)):
            return selected, padded - rank
    reason = (
        f"The {backend.name} backend cannot do LoRA's products, for which each expert counts once "
        f"for each adapter, and once for none: {obstacle}."
    )
    if not selected.fallback:
        raise ValueError(f"{reason} Pass fewer adapters, or try backend='auto'.")
    warnings.warn(f"{reason} They run on the slow xla backend.", stacklevel=1)
    return Selected(XLA), 0
