"""Which experts live where (EPLB).

The router names E logical experts. The ranks hold P ≥ E physical ones, P / R each, and the spare
places go to copies of the busiest experts, which then share their slots.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from moe_jax.exporting import register_record
from moe_jax.routing.queues import place_in_queue
from moe_jax.routing.record import checked_ids, integer_ids
from moe_jax.routing.sharding import replicated


@register_record
@dataclasses.dataclass(frozen=True)
class Placement:
    """The map between logical and physical experts. A new one of the same size never recompiles.

    Attributes:
        physical_to_logical: the expert in each place.
        logical_to_physical: the places of each expert, padded with -1.
        copies: how many places each expert has.
    """

    physical_to_logical: Int[Array, " P"]
    logical_to_physical: Int[Array, "E P-E+1"]
    copies: Int[Array, " E"]

    @classmethod
    def of(cls, physical_to_logical: ArrayLike, num_experts: int) -> "Placement":
        """The placement with these experts in its places. Not for use under `jit`."""
        experts = np.asarray(physical_to_logical)
        if experts.ndim != 1 or not np.issubdtype(experts.dtype, np.integer):
            raise TypeError(
                f"The places are {experts.dtype}{list(experts.shape)}, not integers [P]."
            )
        if odd := set(experts.tolist()) ^ set(range(num_experts)):
            raise ValueError(
                f"The places must hold each of the {num_experts} experts and no other; "
                f"{sorted(odd)} are missing or unknown."
            )
        copies = np.bincount(experts)
        places = np.full((num_experts, len(experts) - num_experts + 1), -1)
        places[np.arange(places.shape[1]) < copies[:, None]] = np.argsort(experts, kind="stable")
        return cls(*(jnp.asarray(table, jnp.int32) for table in (experts, places, copies)))

    @classmethod
    def initial(cls, num_experts: int, spare: int = 0) -> "Placement":
        """Place p holds expert p mod E."""
        _check_spare(spare)
        return cls.of(np.arange(num_experts + spare) % num_experts, num_experts)

    def to_physical(self, ids: Int[Array, "... k"], first: ArrayLike = 0) -> Int[Array, "... k"]:
        """Deal each expert's slots to its copies in turn, from copy `first`; -1 if skipped."""
        count = len(self.copies)
        ids = checked_ids(integer_ids(ids), count)
        queues = replicated(ids)  # The turns span all devices.
        real = jnp.minimum(queues, count - 1)
        copy = (place_in_queue(queues, count) + first) % self.copies[real]
        return jnp.where(ids < count, self.logical_to_physical[real, copy], -1)

    def rank_loads(self, counts: Int[Array, " E"], num_ranks: int) -> Float[Array, " R"]:
        """The slots that each rank serves, if each expert's copies share its count evenly."""
        _check_ranks(len(self.physical_to_logical), num_ranks)
        loads = jnp.asarray(counts, jnp.float32)
        if loads.shape != self.copies.shape:
            raise ValueError(
                f"counts have shape {loads.shape}; they need one entry per logical expert: "
                f"{self.copies.shape}."
            )
        shares = replicated(loads) / self.copies.astype(jnp.float32)
        return shares[self.physical_to_logical].reshape(num_ranks, -1).sum(1)


def check_placement(name: str, placement: Placement | None) -> None:
    if not isinstance(placement, Placement | None):
        raise TypeError(
            f"{name} must be a Placement or None, not {type(placement).__name__}. "
            "Placement.of makes one from the experts in its places."
        )


def rebalance(
    counts: ArrayLike,
    num_ranks: int,
    spare: int = 0,
    *,
    ranks_per_node: int | None = None,
    num_groups: int | None = None,
) -> Placement:
    """A placement of E + `spare` experts that evens out the ranks' loads for these counts [E].

    No rank gets two copies of one expert, unless it has more places than its node has experts.
    It runs on the host, not under `jit`, and gives the same answer in every process.

    Args:
        ranks_per_node: how many consecutive ranks make a node (a host). By default all do.
        num_groups: of consecutive experts, as in `route`. A group and all its copies stay on one
            node, so a token that is limited to a few groups needs as few nodes. By default there
            is one for each node.
    """
    loads = np.asarray(counts, np.float64)
    if loads.ndim != 1 or not loads.size or not np.all(np.isfinite(loads) & (loads >= 0)):
        raise ValueError(f"counts must be [E], finite and not negative; they are {loads}.")
    _check_spare(spare)
    _check_ranks(len(loads) + spare, num_ranks)
    nodes, num_groups = _checked_nodes(len(loads), num_ranks, ranks_per_node, num_groups)

    groups = np.arange(len(loads)).reshape(num_groups, -1)
    by_node = groups[_spread(loads[groups].sum(1), nodes, 0)].reshape(nodes, -1)
    places = [own[_spread(loads[own], num_ranks // nodes, spare // nodes)] for own in by_node]
    return Placement.of(np.ravel(places), len(loads))


def _spread(loads: np.ndarray, bins: int, spare: int) -> np.ndarray:
    """Which items each bin holds [bins, L], with `spare` more copies of the heaviest."""
    copies = np.ones(len(loads), np.int64)
    # A second copy in a bin relieves nobody.
    most = bins if len(loads) + spare <= len(loads) * bins else np.inf
    for _ in range(spare):
        copies[np.argmax(np.where(copies < most, loads / copies, -1))] += 1
    shares = loads / copies
    held = _pack(np.repeat(np.arange(len(loads)), copies), shares, bins)
    while _swap_with_busiest(held, shares):
        pass
    return np.sort(held, axis=1)


def _pack(copies: np.ndarray, shares: np.ndarray, num_ranks: int) -> np.ndarray:
    """Experts [R, L], dealt in rounds: the heaviest copy left to the lightest rank without it.

    An expert's copies follow one another, so up to R of them always find different ranks.
    """
    held: list[list[int]] = [[] for _ in range(num_ranks)]
    for expert in sorted(copies, key=lambda expert: -shares[expert]):
        min(held, key=lambda rank: (len(rank), expert in rank, shares[rank].sum())).append(expert)
    return np.array(held)


def _swap_with_busiest(experts: np.ndarray, shares: np.ndarray) -> bool:
    """Make the swap that most relieves the busiest rank of `experts` [R, L], if any does."""
    loads = shares[experts].sum(1)
    busiest = loads.argmax()
    moved = shares[experts[busiest], None, None] - shares[experts]  # [L, R, L]
    peaks = np.maximum(loads[busiest] - moved, loads[:, None] + moved)
    same = experts[busiest, :, None, None] == experts
    peaks[same.any(2, keepdims=True) | same.any(0)] = np.inf  # Either rank has that expert already.
    mine, rank, theirs = np.unravel_index(peaks.argmin(), peaks.shape)
    if peaks.min() >= loads[busiest] * (1 - 1e-9):  # Rounding must not pass for progress.
        return False
    experts[busiest, mine], experts[rank, theirs] = experts[rank, theirs], experts[busiest, mine]
    return True


def _checked_nodes(
    experts: int, num_ranks: int, ranks_per_node: int | None, num_groups: int | None
) -> tuple[int, int]:
    """The number of nodes, and that of groups."""
    if ranks_per_node is None:
        if num_groups is not None:
            raise ValueError("num_groups keeps each group on one node, so it needs ranks_per_node.")
        return 1, 1
    if ranks_per_node < 1 or num_ranks % ranks_per_node:
        raise ValueError(f"{num_ranks} ranks do not fill nodes of {ranks_per_node=}.")
    nodes = num_ranks // ranks_per_node
    groups = nodes if num_groups is None else num_groups
    if groups < 1 or experts % groups or groups % nodes:
        raise ValueError(
            f"{experts} experts cannot be shared among {nodes} nodes in {groups} whole groups. "
            f"With num_groups={experts}, only an expert's copies stay together; and without "
            "ranks_per_node, nothing does."
        )
    return nodes, groups


def _check_spare(spare: int) -> None:
    if spare < 0:
        raise ValueError(f"spare={spare} must not be negative.")


def _check_ranks(places: int, num_ranks: int) -> None:
    if num_ranks < 1 or places % num_ranks:
        raise ValueError(
            f"{places} experts, spare ones included, do not divide among {num_ranks} ranks."
        )
