"""Running a per-token function on each device's own tokens.

Left to itself, the compiler would gather all tokens to sort them by expert, or refuse. So the
function runs inside a `shard_map` over every mesh axis that the caller has not mapped already.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from moe_jax.experts import Prepared
from moe_jax.routing.sharding import (
    free_axes,
    mesh_of,
    names_in,
    padded_splits,
    reshard,
    split_further,
    splits_of,
)
from moe_jax.runner.pipelines import mesh_here, per_stage, retyped
from moe_jax.runner.varying import all_varying_axes, share_over, vary_alike, with_weights


def over_tokens(
    function: Callable[[Any, Any], Array],
    per_token: tuple[Any, ...],
    shared: Any,
    token_spec: PartitionSpec | None,
) -> Array:
    """`function(per_token, shared)`, with tokens split among the devices and `shared` whole.

    `per_token` begins with x [..., H]; its other arrays and the result have x's leading axes.
    """
    mesh = mesh_of((per_token, shared))
    if token_spec is not None and mesh.empty:
        raise ValueError(f"token_spec={token_spec} needs a mesh: use jax.set_mesh.")
    spec = _token_spec(per_token[0], mesh, token_spec)
    splits = jax.tree.map(lambda a: further_splits(a, PartitionSpec(), names_in(spec)), shared)

    def local(per_token: Any, shards: Any) -> Array:
        return with_weights(lambda *both: function(*vary_alike(both)), per_token, shards, splits)

    specs = jax.tree.map(lambda _: spec, per_token), splits
    return on_devices(local, mesh, specs, spec, per_token, shared)


def on_devices(
    function: Callable[..., Any],
    mesh: Mesh | AbstractMesh,
    in_specs: tuple[PyTree, ...],
    out_specs: PyTree,
    *arguments: Any,
) -> Any:
    """`function` under a `shard_map` over the axes still free, given a spec for every array.

    `function` must not close over traced arrays.
    """

    def run(*arguments: Any) -> Any:
        here = mesh_here(mesh)
        if not (names := {*free_axes(here), *here.auto_axes}):
            return function(*arguments)
        mapped = jax.shard_map(
            function, mesh=here, in_specs=in_specs, out_specs=out_specs, axis_names=names
        )
        move = functools.partial(_moved, here)
        arguments = jax.tree.map(
            move, arguments, in_specs, is_leaf=lambda it: isinstance(it, Prepared)
        )
        if not (outer := all_varying_axes(arguments)):
            return mapped(*arguments)
        return retyped(mapped(*retyped(share_over(arguments, outer), frozenset())), outer)

    return per_stage(run, mesh, *arguments)


def further_splits(array: Array, spec: PartitionSpec, axes: Collection[str]) -> PartitionSpec:
    """How the array's type splits it beyond `spec`, where that is along these mesh axes."""
    further = []
    for own, given in zip(splits_of(array), padded_splits(spec, jnp.ndim(array)), strict=True):
        rest = own[len(given) :]
        further.append(rest if own[: len(given)] == given and {*rest} <= {*axes} else ())
    return PartitionSpec(*further)


def _moved(mesh: Mesh | AbstractMesh, array: Any, spec: Any) -> Any:
    """`shard_map` moves data along automatic axes itself, but not along explicit ones.

    An array that need not move stays the caller's own, which a `scan` does not stack again.
    """
    if isinstance(array, Prepared):
        master, copy = _moved(mesh, array.master, spec.master), _moved(mesh, array.copy, spec.copy)
        if mesh.explicit_axes:
            return Prepared(master, copy)
        # This asks for nothing, but without it XLA gathers the cast's operand and not its result.
        anyhow = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * copy.ndim)
        return Prepared(master, jax.lax.with_sharding_constraint(copy, NamedSharding(mesh, anyhow)))
    wanted = [
        tuple(name for name in names if name in mesh.explicit_axes)
        for names in padded_splits(spec, jnp.ndim(array))
    ]
    is_there = splits_of(array) == wanted and not jax.typeof(array).sharding.mesh.empty
    return array if is_there else reshard(array, mesh, spec)


def _token_spec(x: Array, mesh: AbstractMesh, wanted: PartitionSpec | None) -> PartitionSpec:
    """How x's leading axes are split: as asked, or by its type and then every automatic axis."""
    leading = x.shape[:-1]
    if wanted is not None:
        if any(wanted[len(leading) :]):
            raise ValueError(
                f"token_spec={wanted} may split only the {len(leading)} leading axes of "
                f"x, whose shape is {x.shape}."
            )
        return PartitionSpec(*wanted[: len(leading)])
    automatic = [name for name in free_axes(mesh) if name in mesh.auto_axes]
    wishes = itertools.product(automatic, range(len(leading)))
    return split_further(leading, splits_of(x)[:-1], mesh, wishes)
