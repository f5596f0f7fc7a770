"""What a rank will send, and the exchange of counts that tells it what it will receive."""

import dataclasses
import numbers
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Int

from moe_jax.exporting import register_record
from moe_jax.routing.balance import count_slots
from moe_jax.routing.record import checked_ids, narrow_ids
from moe_jax.routing.sharding import reshard_like

Tree = TypeVar("Tree")
RankAxis = str | tuple[str, ...]  # The mesh axes whose devices, row by row, are the ranks.


@register_record
@dataclasses.dataclass(frozen=True)
class DispatchLayout:
    """Where one rank's T tokens go, among R ranks on N nodes.

    Attributes:
        tokens_per_rank: a token counts once for each rank that owns any of its experts.
        tokens_per_node: likewise for nodes; None if there is only one.
        tokens_per_expert: a token counts once for each slot.
        token_in_rank: whether the rank owns any of the token's experts.
    """

    tokens_per_rank: Int[Array, " R"]
    tokens_per_node: Int[Array, " N"] | None
    tokens_per_expert: Int[Array, " E"]
    token_in_rank: Bool[Array, "T R"]


def get_dispatch_layout(
    ids: Int[Array, "T k"], num_experts: int, num_ranks: int, *, ranks_per_node: int | None = None
) -> DispatchLayout:
    """Count where the tokens go, with no communication. An id outside [0, E) goes nowhere.

    Rank r owns the L = E / R experts from r·L on, and a node holds consecutive ranks.
    """
    ids = narrow_ids(ids)
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids is {ids.dtype}{list(ids.shape)}; it must be integers [T, k].")
    local_experts = experts_per_rank(num_experts, num_ranks)
    ids = checked_ids(reshard_like(ids, ids, 1), num_experts)
    owners, ranks = ids // local_experts, jnp.arange(num_ranks, dtype=jnp.int32)[None]
    in_rank = jnp.zeros_like(owners.sum(1, keepdims=True) == ranks)
    for choice in range(ids.shape[1]):  # One by one, so that no compiler stores [T, k, R].
        in_rank |= owners[:, choice, None] == ranks

    per_node = None
    if ranks_per_node is not None and ranks_per_node != num_ranks:
        check_positive("ranks_per_node", ranks_per_node)
        if num_ranks % ranks_per_node:
            raise ValueError(f"{num_ranks} ranks do not fill nodes of {ranks_per_node=}.")
        by_node = in_rank.reshape(len(ids), num_ranks // ranks_per_node, ranks_per_node)
        per_node = by_node.any(-1).sum(0, dtype=jnp.int32)
    per_expert = count_slots(ids, num_experts)
    return DispatchLayout(in_rank.sum(0, dtype=jnp.int32), per_node, per_expert, in_rank)


def notify(counts: Int[Array, " R*G"], axis: RankAxis = "expert") -> Int[Array, "R G"]:
    """Tell each rank its part of `counts`, and learn every rank's counts for this one.

    Call it under `shard_map`. Row s of the result is from rank s. Given a layout's
    `tokens_per_expert` it has a column for each local expert; given `tokens_per_rank`, one.
    """
    ranks = count_ranks(axis)
    if counts.size % ranks:
        raise ValueError(f"{counts.size} counts do not divide among the {ranks} ranks of {axis!r}.")
    return dispatched(jax.lax.all_to_all(counts.reshape(ranks, -1), axis, 0, 0, tiled=True))


def dispatched(arrivals: Tree) -> Tree:
    """Name what a dispatch brought, so that a policy of `jax.checkpoint` can spare a second one."""
    return jax.tree.map(lambda array: checkpoint_name(array, "moe_dispatch"), arrivals)


def count_ranks(axis: RankAxis) -> int:
    try:
        return jax.lax.axis_size(axis)
    except NameError:
        raise ValueError(
            f"No axis named {axis!r} is mapped here. Call this inside jax.shard_map over that "
            "axis, or use expert_parallel on whole arrays."
        ) from None


def experts_per_rank(num_experts: int, num_ranks: int) -> int:
    check_positive("num_experts", num_experts)
    check_positive("num_ranks", num_ranks)
    if num_experts % num_ranks:
        raise ValueError(
            f"{num_experts} experts do not divide among {num_ranks} ranks. Use a number of ranks "
            f"that divides them, or a placement with {-num_experts % num_ranks} spare experts."
        )
    return num_experts // num_ranks


def check_positive(name: str, value: int) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(
            f"{name}={value!r} must be a whole number of at least 1, static under jit."
        )
