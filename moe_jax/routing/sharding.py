"""How arrays lie on a mesh, and the `out_sharding` that explicit axes demand."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from moe_jax.compat import vmapped_axes

Tree = TypeVar("Tree")
AxisNames = str | tuple[str, ...] | None


def like_leading(array: Array, axes: int) -> NamedSharding | None:
    """Split the first `axes` axes as `array`'s are, and no others. None off an explicit mesh."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:axes]))


def reshard_like(value: Array, array: Array, axes: int) -> Array:
    """Split `value`'s first `axes` axes as `array`'s are, and no others."""
    spec = PartitionSpec(*splits_of(array)[:axes])
    return reshard(value, mesh_of((value, array)), spec)


def replicated(array: Array) -> Array:
    """The array, whole on every device as far as explicit axes go."""
    return reshard(array, mesh_of(array), PartitionSpec()) if any(splits_of(array)) else array


def split_rows(rows: Array, like: Array) -> Array:
    """Split the first axis over the mesh axes that may split `like`, as far as they divide it."""
    if isinstance(like, jax.core.Tracer):
        mesh: Mesh | AbstractMesh = mesh_of(like)
        names = (*names_in(splits_of(like)), *(n for n in free_axes(mesh) if n in mesh.auto_axes))
    elif isinstance(like.sharding, NamedSharding):
        mesh, names = like.sharding.mesh, names_in(like.sharding.spec)
    else:
        return rows
    if not names or (mesh.manual_axes and not mesh.explicit_axes):
        return rows
    return constrain(rows, mesh, split_further(rows.shape, [()], mesh, [(n, 0) for n in names]))


def constrain(array: Array, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> Array:
    """Apply `spec` along explicit and automatic axes alike."""
    array = reshard(array, mesh, spec)
    if not mesh.auto_axes:
        return array
    return jax.jit(_identity, out_shardings=NamedSharding(mesh, spec))(array)


def _identity(array: Array) -> Array:
    return array


def reshard(tree: Tree, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> Tree:
    """Apply `spec` along the explicit axes. Along automatic ones the compiler moves the data."""
    explicit = mesh.explicit_axes
    if not explicit:
        return tree
    entries = [tuple(name for name in axis_names(entry) if name in explicit) for entry in spec]
    return jax.reshard(tree, NamedSharding(mesh, PartitionSpec(*entries)))


def mesh_of(tree: Any) -> AbstractMesh:
    """The current mesh, or else that of any array in the tree. It may be empty."""
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree)]
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def free_axes(mesh: Mesh | AbstractMesh) -> list[str]:
    """The axes that no `shard_map` or `vmap` around this call has taken."""
    return [name for name in mesh.axis_names if name not in {*mesh.manual_axes, *vmapped_axes()}]


def splits_of(array: Array) -> list[tuple[str, ...]]:
    """The explicit mesh axes that split each axis of the array."""
    aval = jax.typeof(array)
    return padded_splits(aval.sharding.spec, aval.ndim)


def padded_splits(spec: PartitionSpec, ndim: int) -> list[tuple[str, ...]]:
    return [axis_names(entry) for entry in spec] + [()] * (ndim - len(spec))


def split_further(
    shape: Sequence[int],
    splits: Sequence[tuple[str, ...]],
    mesh: Mesh | AbstractMesh,
    wishes: Iterable[tuple[str, int]],
) -> PartitionSpec:
    """`splits`, and for each mesh axis the first of its wishes (name, array axis) that divides."""
    splits = list(splits)
    for name, axis in wishes:
        ways = count_ways(mesh, (*splits[axis], name))
        if not any(name in names for names in splits) and shape[axis] % ways == 0:
            splits[axis] += (name,)
    return PartitionSpec(*splits)


def count_ways(mesh: Mesh | AbstractMesh, names: AxisNames) -> int:
    return math.prod(mesh.shape[name] for name in axis_names(names))


def names_in(spec: Iterable[AxisNames]) -> tuple[str, ...]:
    return tuple(name for entry in spec for name in axis_names(entry))


def axis_names(entry: AxisNames) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())
