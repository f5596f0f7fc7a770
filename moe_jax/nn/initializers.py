"""First values for the layer's state."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int, PRNGKeyArray

from moe_jax.nn.mesh import Parallelism, draw_shards, replicate
from moe_jax.nn.state import Entries, Entry, RouterState
from moe_jax.routing.selection import largest

# Entries take their keys in this order, and then any others. It fixes what a seed gives.
_DRAWN_FIRST = (
    *("router", "w13", "w2", "b13", "b2", "router_bias"),
    *("shared_w13", "shared_w2", "shared_gate", "hash_table"),
)


def first_state(
    entries: Entries,
    kernel_init: Initializer,
    bias_init: Initializer,
    dtype: Dtype,
    on_mesh: Parallelism | None,
    rngs: nnx.Rngs,
) -> dict[str, nnx.Variable | None]:
    """A variable for each entry in use."""

    def value(entry: Entry) -> Array:
        match entry.kind:
            case "matrices":
                return _matrices(kernel_init, rngs.params(), entry.shape, dtype, entry.sharding)
            case "biases":
                return _vectors(bias_init, rngs.params(), entry.shape, dtype, entry.sharding)
            case "gains":
                return jnp.ones(entry.shape, dtype)
            case "offsets":
                return jnp.zeros(entry.shape, jnp.float32)
            case "table":
                return _hash_table(rngs.params(), entry.shape, entry.choices)

    def variable(entry: Entry) -> nnx.Variable:
        placed = replicate(value(entry), on_mesh) if entry.sharding is None else value(entry)
        return RouterState(placed) if entry.kind in ("offsets", "table") else nnx.Param(placed)

    in_order = dict.fromkeys(_DRAWN_FIRST) | entries
    return {name: None if entry is None else variable(entry) for name, entry in in_order.items()}


def _matrices(
    init: Initializer,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    dtype: Dtype,
    sharding: NamedSharding | None,
) -> Float[Array, "*stack outputs inputs"]:
    """Draw each matrix of a stack as `nnx.Linear` draws its kernel, so that fans are its own."""
    *stack, outputs, inputs = shape
    return _stack(lambda key: _draw(init, key, (inputs, outputs), dtype).T, key, stack, sharding)


def _vectors(
    init: Initializer,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    dtype: Dtype,
    sharding: NamedSharding | None,
) -> Float[Array, "*stack outputs"]:
    """Draw each vector of a stack as `nnx.Linear` draws its bias."""
    *stack, outputs = shape
    return _stack(lambda key: _draw(init, key, (outputs,), dtype), key, stack, sharding)


def _hash_table(
    key: PRNGKeyArray, shape: tuple[int, ...], num_experts: int
) -> Int[Array, "vocab k"]:
    """k different experts for each token id, at random."""
    vocab, k = shape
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
