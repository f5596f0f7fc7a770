"""First values for the layer's matrices and its hash table."""

import math

import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Float, Int, PRNGKeyArray

from moe_jax.routing.selection import largest


def matrices(
    init: Initializer, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Dtype
) -> Float[Array, "*stack outputs inputs"]:
    """Draw each matrix of a stack as `nnx.Linear` draws its kernel, so that fans are its own."""
    *stack, outputs, inputs = shape
    keys = jax.random.split(key, math.prod(stack))
    return jax.vmap(lambda key: init(key, (inputs, outputs), dtype).T)(keys).reshape(shape)


def vectors(
    init: Initializer, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Dtype
) -> Float[Array, "*stack outputs"]:
    """Draw each vector of a stack as `nnx.Linear` draws its bias."""
    keys = jax.random.split(key, math.prod(shape[:-1]))
    return jax.vmap(lambda key: init(key, shape[-1:], dtype))(keys).reshape(shape)


def hash_table(key: PRNGKeyArray, vocab: int, num_experts: int, k: int) -> Int[Array, "vocab k"]:
    """k different experts for each token id, at random."""
    return largest(jax.random.uniform(key, (vocab, num_experts), jnp.float32), k)
