"""Moving weights to a new placement, and keeping the copies of an expert alike.

Both work on any pytree whose arrays begin with the expert axis: `Experts`, their gradients, or
an optimiser's moments. No device ever holds all the experts.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Int, Shaped

from moe_jax.parallel.axes import EXPERT_AXIS, find_axes
from moe_jax.parallel.layout import experts_per_rank
from moe_jax.plan import sum_dtype
from moe_jax.routing.placement import Placement, check_placement
from moe_jax.routing.sharding import AxisNames, axis_names, count_ways, reshard, splits_of

Tree = TypeVar("Tree")


@functools.partial(jax.jit, static_argnames=("mesh", "axis"))
def move_experts(
    experts: Tree,
    old: Placement | None,
    new: Placement | None,
    *,
    mesh: Mesh,
    axis: AxisNames = EXPERT_AXIS,
) -> Tree:
    """The physical experts of `new`, from those of `old`. None means the logical experts in order.

    The shards pass once round the ring of ranks, and each rank keeps what it needs of them.
    """
    check_placement("old", old)
    check_placement("new", new)
    if old is None and new is None:
        return experts
    count = len((old or new).copies)  # type: ignore[union-attr]
    if new is not None and len(new.copies) != count:
        raise ValueError(f"The old placement is of {count} experts, the new of {len(new.copies)}.")
    _check_places(experts, count if old is None else len(old.physical_to_logical), mesh, axis)
    sources, ranks = sources_of(old, new, count), count_ways(mesh, axis)
    experts_per_rank(len(sources), ranks)
    ring = [(rank, (rank - 1) % ranks) for rank in range(ranks)]
    in_mesh_order = tuple(n for n in mesh.axis_names if n in axis_names(axis))  # As JAX demands.

    def fetch(shard: Shaped[Array, "L ..."], sources: Int[Array, " new_L"]) -> Array:
        if ranks == 1:
            return shard[sources]
        owners, rows = jnp.divmod(sources, len(shard))

        def step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            visitor, rank = jax.lax.ppermute(carry[:2], in_mesh_order, ring)
            return visitor, rank, _select(owners == rank, visitor[rows], carry[2])

        return jax.lax.fori_loop(1, ranks, step, (shard, jax.lax.axis_index(axis), shard[rows]))[2]

    return _on_ranks(fetch, experts, sources, mesh, axis)


@functools.partial(jax.jit, static_argnames=("mesh", "axis"))
def sum_copies(
    grads: Tree, placement: Placement | None, *, mesh: Mesh, axis: AxisNames = EXPERT_AXIS
) -> Tree:
    """Give every copy of an expert the sum of its copies' gradients, so that they stay equal.

    Only the experts that have copies travel, and there are at most P - E of them. None means the
    logical experts in order, which have no copies.
    """
    check_placement("placement", placement)
    if placement is None:
        return grads
    places, count = len(placement.physical_to_logical), len(placement.copies)
    _check_places(grads, places, mesh, axis)
    if places == count:
        return grads
    shared, is_shared = min(count, places - count), placement.copies > 1
    numbers = jnp.where(is_shared, jnp.cumsum(is_shared) - 1, -1)[placement.physical_to_logical]

    def pool(shard: Shaped[Array, "L ..."], numbers: Int[Array, " L"]) -> Array:
        def add(place: Array, sums: Array) -> Array:  # In turn, since atomic additions vary.
            number = jnp.maximum(numbers[place], 0)
            term = jnp.where(numbers[place] >= 0, shard[place], 0).astype(sums.dtype)
            return jax.lax.dynamic_update_index_in_dim(sums, sums[number] + term, number, 0)

        zeros = jnp.zeros_like(shard, sum_dtype(shard.dtype), (shared, *shard.shape[1:]))
        totals = jax.lax.psum(jax.lax.fori_loop(0, len(shard), add, zeros), axis_names(axis))
        return _select(numbers >= 0, totals[numbers].astype(shard.dtype), shard)

    return _on_ranks(pool, grads, numbers, mesh, axis)


def sources_of(old: Placement | None, new: Placement | None, count: int) -> Int[Array, " P"]:
    """For each place of `new`, one of `old` that holds its expert."""
    wanted = jnp.arange(count) if new is None else new.physical_to_logical
    return wanted if old is None else old.logical_to_physical[wanted, 0]


def _on_ranks(
    function: Callable[[Array, Array], Array], tree: Tree, table: Array, mesh: Mesh, axis: AxisNames
) -> Tree:
    """`function` of each rank's part of a leaf and of `table`. Other axes keep their splits."""

    names = axis_names(axis)

    def on_leaf(leaf: Array) -> Array:
        if not names and not mesh.explicit_axes:
            return function(leaf, table)
        others = (tuple(n for n in split if n not in names) for split in splits_of(leaf)[1:])
        spec, by_rank = PartitionSpec(names, *others), PartitionSpec(names)
        mapped = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(spec, by_rank),
            out_specs=spec,
            axis_names={*names, *mesh.explicit_axes},
        )
        return mapped(reshard(leaf, mesh, spec), reshard(table, mesh, by_rank))

    return jax.tree.map(on_leaf, tree)


def _select(chosen: Bool[Array, " L"], these: Shaped[Array, "L ..."], others: Array | int) -> Array:
    return jnp.where(chosen.reshape(-1, *[1] * (these.ndim - 1)), these, others)


def _check_places(tree: object, places: int, mesh: Mesh, axis: AxisNames) -> None:
    find_axes(mesh, axis, None, None)
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[:1] != (places,):
            raise ValueError(
                f"The array{jax.tree_util.keystr(path)} has shape {leaf.shape}; the placement "
                f"needs {places} experts on its first axis."
            )
    experts_per_rank(places, count_ways(mesh, axis))
