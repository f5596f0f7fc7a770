"""Inside a `shard_map`: arrays that vary over more axes, and weights gathered from their shards."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from moe_jax.compat import name_when_recomputed, varying_axes
from moe_jax.plan import sum_dtype
from moe_jax.routing.sharding import names_in

Tree = TypeVar("Tree")

# The floats behind a cast or rounded matrix, which are there only to be given its gradient.
_MASTER = jax.tree_util.GetAttrKey("master")
_REGATHERED = "moe_regathered"
# What a backward pass needs beside the weights, by the names that it is given where it is made.
_KEEP_ACTIVATIONS = jax.checkpoint_policies.save_only_these_names(
    "moe_plan", "moe_hidden", "moe_dispatch", "moe_combine", _REGATHERED
)


def all_varying_axes(tree: PyTree) -> frozenset[str]:
    return frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))


def vary_alike(tree: Tree) -> Tree:
    """Mark all arrays as varying over the same mapped axes; the gradient sums over those added."""
    axes = all_varying_axes(tree)
    return jax.tree.map(lambda array: vary_over(array, axes), tree)


def vary_over(array: Array, axes: frozenset[str]) -> Array:
    missing = tuple(sorted(axes - varying_axes(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def share_over(tree: Tree, axes: frozenset[str]) -> Tree:
    """`vary_over` for each array, with the gradients summed in float32."""
    return jax.tree.map(lambda array: _whole(axes, array, PartitionSpec()), tree)


def with_weights(
    function: Callable[[Any, Any], Any], per_token: PyTree, shards: PyTree, splits: PyTree
) -> Any:
    """`function(per_token, weights)`, gathering each shard as its `PartitionSpec` says (FSDP).

    The backward pass gathers the weights again, so none are kept for it. Their gradients are summed
    over the devices in float32, and scattered.
    """
    axes = all_varying_axes((per_token, shards))
    names = names_in(itertools.chain(*jax.tree.leaves(splits)))
    is_split = any(jax.lax.axis_size(name) > 1 for name in names)

    def whole(path: tuple[Any, ...], shard: Array, split: PartitionSpec) -> Array:
        if path[-1:] == (_MASTER,):
            return _whole(axes, shard, split, is_read=False)
        array = _whole(axes, shard, split)
        return _gathered_p.bind(array) if is_split else array

    def run(per_token: PyTree, shards: PyTree) -> Any:
        return function(per_token, jax.tree.map_with_path(whole, shards, splits))

    if is_split:
        return jax.checkpoint(run, policy=_KEEP_ACTIVATIONS)(per_token, shards)
    if all(axes <= varying_axes(shard) for shard in jax.tree.leaves(shards)):
        return function(per_token, shards)
    return jax.checkpoint(run, policy=_keep_all_but_casts, prevent_cse=False)(per_token, shards)


def _keep_all_but_casts(primitive: Primitive, *_: Any, **__: Any) -> bool:
    """Saved after its `pcast`, a weight is a new array, which a `scan` would stack again."""
    return primitive.name != "pvary"


def _whole(axes: frozenset[str], shard: Array, split: PartitionSpec, is_read: bool = True) -> Array:
    """The gathered array, varying over `axes`. Of one that is not read, only the tangent is."""

    def gather(shard: Array) -> Array:
        # In this order, the gradient is scattered before it is summed over the other axes.
        array = vary_over(shard, axes)
        for axis, names in enumerate(split):
            if names:
                array = jax.lax.all_gather(array, names, axis=axis, tiled=True)
        return array

    def value(shard: Array) -> Array:
        if is_read or not any(split):
            return gather(shard)
        return vary_over(jnp.zeros(jax.eval_shape(gather, shard).shape, shard.dtype), axes)

    def with_wide_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        wide = tangents[0].astype(sum_dtype(shard.dtype))
        return value(primals[0]), gather(wide).astype(shard.dtype)

    if not any(split) and axes <= varying_axes(shard):
        return shard
    if not jnp.issubdtype(shard.dtype, jnp.floating):
        return gather(shard)
    differentiable = jax.custom_jvp(value)
    differentiable.defjvp(with_wide_tangent)
    return differentiable(shard)


# The identity. Where a caller's `jax.checkpoint` repeats the forward pass, the backward pass comes
# next. So there it gives the weights a name by which they are kept, and not gathered a third time.
_gathered_p = Primitive("moe_jax_gathered")
_gathered_p.def_abstract_eval(lambda aval: aval)
_gathered_p.def_impl(lambda array: array)
mlir.register_lowering(_gathered_p, lambda _, array: [array])
ad.defjvp(_gathered_p, lambda tangent, _: tangent)
batching.defvectorized(_gathered_p)
name_when_recomputed(_gathered_p, _REGATHERED)
