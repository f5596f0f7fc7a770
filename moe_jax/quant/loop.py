"""A loop over a stack of matrices in which a device touches one of them at a time."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


def map_stack(function: Callable[[PyTree], PyTree], stack: PyTree) -> PyTree:
    """`lax.map`, with fp8 passing in and out of the loop as bytes.

    On a CPU, XLA would convert a whole stack of fp8 for every slice that is written to it.
    """
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack)

    def step(item: PyTree) -> PyTree:
        return as_bytes(function(from_bytes(item, one)))

    return from_bytes(_map_by_shards(step, as_bytes(stack)), jax.eval_shape(function, one))


def _map_by_shards(step: Callable[[PyTree], PyTree], stack: PyTree) -> PyTree:
    """A loop along an axis that is split would gather it, so each step takes from every shard.

    Under jit, how automatic axes split the stack is unknown. Any split divides `shards`.
    """
    leaves = jax.tree.leaves(stack)
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in leaves]
    devices = max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)
    count = len(leaves[0])
    if (shards := math.gcd(count, devices)) == 1:
        return jax.lax.map(step, stack)
    steps = jax.tree.map(lambda a: a.reshape(shards, -1, *a.shape[1:]).swapaxes(0, 1), stack)
    results = jax.lax.map(jax.vmap(step), steps)
    return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(count, *a.shape[2:]), results)


def as_bytes(tree: PyTree) -> PyTree:
    def convert(leaf: Array) -> Array:
        return leaf.view(jnp.uint8) if leaf.dtype == jnp.float8_e4m3fn else leaf

    return jax.tree.map(convert, tree)


def from_bytes(tree: PyTree, like: PyTree) -> PyTree:
    def convert(leaf: Array, model: jax.ShapeDtypeStruct) -> Array:
        return leaf if leaf.dtype == model.dtype else leaf.view(model.dtype)

    return jax.tree.map(convert, tree, like)
