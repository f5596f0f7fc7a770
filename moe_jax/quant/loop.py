"""A loop over a stack of matrices that touches one of them at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


def map_stack(function: Callable[[PyTree], PyTree], stack: PyTree) -> PyTree:
    """`lax.map`, with fp8 passing in and out of the loop as bytes.

    On a CPU, XLA would convert a whole stack of fp8 for every slice that is written to it.
    """
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack)
    results = jax.lax.map(lambda item: as_bytes(function(from_bytes(item, one))), as_bytes(stack))
    return from_bytes(results, jax.eval_shape(function, one))


def as_bytes(tree: PyTree) -> PyTree:
    def convert(leaf: Array) -> Array:
        return leaf.view(jnp.uint8) if leaf.dtype == jnp.float8_e4m3fn else leaf

    return jax.tree.map(convert, tree)


def from_bytes(tree: PyTree, like: PyTree) -> PyTree:
    def convert(leaf: Array, model: jax.ShapeDtypeStruct) -> Array:
        return leaf if leaf.dtype == model.dtype else leaf.view(model.dtype)

    return jax.tree.map(convert, tree, like)
