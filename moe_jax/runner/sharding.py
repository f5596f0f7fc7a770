"""Running a per-token function on each device's own tokens.

Left to itself, the compiler would gather all tokens to sort them by expert, or refuse. So the
function runs inside a `shard_map` over every mesh axis that the caller has not mapped already.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from moe_jax.compat import varying_axes

Tree = TypeVar("Tree")


def over_tokens(
    function: Callable[[Any, Any], Array],
    per_token: tuple[Any, ...],
    shared: Any,
    token_spec: PartitionSpec | None,
) -> Array:
    """`function(per_token, shared)`, with tokens split among the devices and `shared` whole.

    `per_token` begins with x [..., H]; its other arrays and the result have x's leading axes.
    """
    x = per_token[0]
    mesh = _mesh_of((per_token, shared))
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if mesh.manual_axes and token_spec is None and not mesh.explicit_axes:
        free = []  # JAX often cannot differentiate a map within a map, so none is added unasked.

    def local(per_token: Any, shared: Any) -> Array:
        return function(*vary_alike((per_token, shared)))

    if not free:
        if token_spec is not None and mesh.empty:
            raise ValueError(f"token_spec={token_spec} needs a mesh: use jax.set_mesh.")
        return local(per_token, shared)
    spec = _token_spec(x, mesh, token_spec)
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec, axis_names=set(free)
    )
    return mapped(reshard(per_token, mesh, spec), reshard(shared, mesh, PartitionSpec()))


def on_every_device(function: Callable[..., Array], *arguments: Any) -> Array:
    """`function(*arguments)` on whole arrays, whatever mesh they are on."""
    return over_tokens(lambda _, whole: function(*whole), (jax.numpy.zeros(1),), arguments, None)


def vary_alike(tree: Tree) -> Tree:
    """Mark all arrays as varying over the same mapped axes; the gradient sums over those added."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(lambda array: vary_over(array, axes), tree)


def vary_over(array: Array, axes: frozenset[str]) -> Array:
    missing = tuple(sorted(axes - varying_axes(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def _mesh_of(tree: Any) -> AbstractMesh:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree)]
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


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
    splits = [axis_names(entry) for entry in jax.typeof(x).sharding.spec[: len(leading)]]
    splits += [()] * (len(leading) - len(splits))
    wishes = itertools.product(mesh.auto_axes, range(len(leading)))
    return split_further(leading, splits, mesh, wishes)


def split_further(
    shape: Sequence[int],
    splits: Sequence[tuple[str, ...]],
    mesh: Mesh | AbstractMesh,
    wishes: Iterable[tuple[str, int]],
) -> PartitionSpec:
    """`splits`, and for each mesh axis the first of its wishes (name, array axis) that divides."""
    splits = list(splits)
    for name, axis in wishes:
        ways = math.prod(mesh.shape[other] for other in (*splits[axis], name))
        if not any(name in names for names in splits) and shape[axis] % ways == 0:
            splits[axis] += (name,)
    return PartitionSpec(*(names or None for names in splits))


def reshard(tree: Tree, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> Tree:
    """`shard_map` moves data along automatic axes itself, but not along explicit ones."""
    explicit = mesh.explicit_axes
    if not explicit:
        return tree
    entries = [tuple(name for name in axis_names(entry) if name in explicit) for entry in spec]
    return jax.reshard(tree, NamedSharding(mesh, PartitionSpec(*(e or None for e in entries))))


def axis_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())
