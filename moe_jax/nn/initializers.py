"""First values for the layer's matrices and its hash table."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int, PRNGKeyArray

from moe_jax.nn.mesh import draw_shards
from moe_jax.routing.selection import largest


def matrices(
    init: Initializer,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    dtype: Dtype,
    sharding: NamedSharding | None = None,
) -> Float[Array, "*stack outputs inputs"]:
    """Draw each matrix of a stack as `nnx.Linear` draws its kernel, so that fans are its own."""
    *stack, outputs, inputs = shape
    return _stack(lambda key: _draw(init, key, (inputs, outputs), dtype).T, key, stack, sharding)


def vectors(
    init: Initializer,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    dtype: Dtype,
    sharding: NamedSharding | None = None,
) -> Float[Array, "*stack outputs"]:
    """Draw each vector of a stack as `nnx.Linear` draws its bias."""
    *stack, outputs = shape
    return _stack(lambda key: _draw(init, key, (outputs,), dtype), key, stack, sharding)


def hash_table(key: PRNGKeyArray, vocab: int, num_experts: int, k: int) -> Int[Array, "vocab k"]:
    """k different experts for each token id, at random."""
    return largest(jax.random.uniform(key, (vocab, num_experts), jnp.float32), k)


def _stack(
    draw: Callable[[PRNGKeyArray], Array],
    key: PRNGKeyArray,
    stack: list[int],
    sharding: NamedSharding | None,
) -> Float[Array, "..."]:
    """A draw for each place in the stack. The sharding does not change the values."""
    keys = jax.random.split(key, math.prod(stack))
    keys = keys.reshape((*stack, *keys.shape[1:]))
    for _ in stack[1:]:
        draw = jax.vmap(draw)
    if sharding is not None:
        return draw_shards(draw, keys, sharding)
    return jax.vmap(draw)(keys) if stack else draw(keys)


def _draw(init: Initializer, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Dtype) -> Array:
    value = init(key, shape, dtype)
    if isinstance(value, nnx.VariableMetadata):
        raise TypeError(
            "An initialiser must return a plain array: metadata from nnx.with_partitioning "
            "cannot describe matrices of several shapes. Pass mesh=, or shard the layer's state."
        )
    return value
