"""First values for the layer's matrices and its hash table."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Float, Int, PRNGKeyArray

from moe_jax.routing.selection import largest


def matrices(
    init: Initializer, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Dtype
) -> Float[Array, "*stack outputs inputs"]:
    """Draw each matrix of a stack as `nnx.Linear` draws its kernel, so that fans are its own."""
    *stack, outputs, inputs = shape
    return _draw_each(init, key, tuple(stack), (inputs, outputs), dtype).mT


def vectors(
    init: Initializer, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Dtype
) -> Float[Array, "*stack outputs"]:
    """Draw each vector of a stack as `nnx.Linear` draws its bias."""
    return _draw_each(init, key, shape[:-1], shape[-1:], dtype)


def hash_table(key: PRNGKeyArray, vocab: int, num_experts: int, k: int) -> Int[Array, "vocab k"]:
    """k different experts for each token id, at random."""
    return largest(jax.random.uniform(key, (vocab, num_experts), jnp.float32), k)


def _draw_each(
    init: Initializer,
    key: PRNGKeyArray,
    stack: tuple[int, ...],
    shape: tuple[int, ...],
    dtype: Dtype,
) -> Float[Array, "..."]:
    def draw(key: PRNGKeyArray) -> Array:
        value = init(key, shape, dtype)
        if isinstance(value, nnx.VariableMetadata):
            raise TypeError(
                "An initialiser must return a plain array: metadata from nnx.with_partitioning "
                "cannot describe matrices of several shapes. Shard the layer's state instead."
            )
        return value

    return jax.vmap(draw)(jax.random.split(key, math.prod(stack))).reshape(*stack, *shape)
