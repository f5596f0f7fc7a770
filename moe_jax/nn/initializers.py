"""First values for the layer's state."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray

from moe_jax.nn.mesh import Parallelism, place
from moe_jax.nn.state import Entries, Entry
from moe_jax.nn.variables import RouterState, make_variable
from moe_jax.routing.selection import largest
from moe_jax.routing.sharding import AxisNames, count_ways
from moe_jax.runner.sharding import on_devices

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
                return matrices(kernel_init, rngs.params(), entry.shape, dtype, entry.sharding)
            case "biases":
                return vectors(bias_init, rngs.params(), entry.shape, dtype, entry.sharding)
            case "gains":
                return jnp.ones(entry.shape, dtype)
            case "offsets":
                return jnp.zeros(entry.shape, jnp.float32)
            case "table":
                return _hash_table(rngs.params(), entry.shape, entry.choices)

    def variable(entry: Entry) -> nnx.Variable:
        kind = RouterState if entry.kind in ("offsets", "table") else nnx.Param
        return make_variable(kind, value(entry), on_mesh, entry.sharding)

    in_order = dict.fromkeys(_DRAWN_FIRST) | entries
    return {name: None if entry is None else variable(entry) for name, entry in in_order.items()}


def matrices(
    init: Initializer,
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    dtype: Dtype,
    sharding: NamedSharding | None,
) -> Float[Array, "*stack outputs inputs"]:
    """Draw each matrix of a stack as `nnx.Linear` draws its kernel, so that fans are its own."""
    *stack, outputs, inputs = shape
    return _stack(lambda key: _draw(init, key, (inputs, outputs), dtype).T, key, stack, sharding)


def vectors(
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
        return _draw_shards(draw, keys, sharding)
    return jax.vmap(draw)(keys) if stack else draw(keys)


def _draw_shards(
    draw: Callable[[PRNGKeyArray], Array], keys: PRNGKeyArray, sharding: NamedSharding
) -> Array:
    """`vmap(draw)(keys)`, where a device draws its experts in turn and keeps its part of each."""
    mesh, (ranks, *splits) = sharding.mesh, sharding.spec

    def own_part(array: Array, axis: int, names: AxisNames) -> Array:
        if names is None:
            return array
        size = array.shape[axis] // count_ways(mesh, names)
        return jax.lax.dynamic_slice_in_dim(array, size * jax.lax.axis_index(names), size, axis)

    def draw_part(key: PRNGKeyArray) -> Array:
        value = draw(key)
        for axis, names in enumerate(splits):
            value = own_part(value, axis, names)
        return value

    def on_device(keys: PRNGKeyArray) -> Array:
        return jax.lax.map(draw_part, own_part(keys, 0, ranks))

    def run(keys: PRNGKeyArray) -> Array:
        return place(on_devices(on_device, mesh, (PartitionSpec(),), sharding.spec, keys), sharding)

    return jax.jit(run)(keys)


def _draw(init: Initializer, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Dtype) -> Array:
    value = init(key, shape, dtype)
    if isinstance(value, nnx.VariableMetadata):
        raise TypeError(
            "An initialiser must return a plain array: one spec from nnx.with_partitioning cannot "
            "describe matrices of several shapes. Leave it out, and pass mesh= with axis, "
            "tensor_axis and fsdp_axis, which may be logical names. The layer writes the metadata."
        )
    return value
