"""DeepEP's normal format: a token goes once to each rank that owns any of its experts.

Given several axes, the first numbers the hosts and the others a host's ranks. A token then takes
two hops: once to each host that needs it, to the rank in its own place there; and from that one to
the host's ranks that need it. The answers return the same way, summed at each hop.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.parallel.dispatcher import MovingDispatcher, room_for, route_of
from moe_jax.parallel.layout import RankAxis, check_positive, count_ranks
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle, RoundHandle
from moe_jax.parallel.transport import (
    Route,
    Transport,
    is_used,
    plan_by_rank,
    plan_by_token,
    send_to_all,
    send_tokens,
    sum_back,
)
from moe_jax.routing.queues import earlier_equals, queue_lengths
from moe_jax.routing.record import Routing
from moe_jax.routing.sharding import axis_names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormalOutput(DispatchOutput):
    """Rows [R·n, H]: n for each source rank, of which the first are its tokens, in order.

    n is T, or the capacity if that is less. After two hops, the sources that have the same place
    in their hosts share one such part, host after host. Answer each row with Σ weight · expert(row)
    over its local slots.

    Attributes:
        routing: [R·n, k] with local ids. A slot of another rank, and every slot of an unused
            row, has id -1 and weight 0.
        counts: the slots of each local expert, rounded up to `expert_alignment`.
    """

    format = "normal"
    _reads_unused_answers = False

    routing: Routing
    counts: Int[Array, " L"]

    def local_routing(self) -> Routing:
        return self.routing

    def _answer_axes(self, combine: bool) -> tuple[int, ...]:
        if not combine:
            raise ValueError(
                "combine=False needs each slot's own answer, but the normal dispatcher sums them "
                "before sending. Use 'prefill', 'low_latency', 'all_gather' or 'standard'."
            )
        return self.rows.shape[:-1]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Normal(MovingDispatcher[NormalOutput]):
    """The fewest rows on the wire, for training and long prompts.

    Attributes:
        expert_alignment: rounds up the reported `counts`. It adds no rows.
    """

    format = "normal"

    expert_alignment: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("expert_alignment", self.expert_alignment)

    def _ragged_axes(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        return super()._ragged_axes(axes[1:] or axes)

    def _fits(self, handle: RoundHandle) -> Bool[Array, "T k"] | None:
        ids, hosts, masks = handle.routing.ids, _count_hosts(handle.axis), [super()._fits(handle)]
        for ways in sorted({handle.ranks, hosts} if hosts > 1 else {handle.ranks}):
            if (rows := _rows_to_each(handle, ways)) < _most_rows(handle, ways):
                masks.append(_tokens_before(ids // (handle.num_experts // ways), ways) < rows)
        limits = [mask for mask in masks if mask is not None]
        return functools.reduce(jnp.logical_and, limits) if limits else None

    def _plan(self, handle: Handle) -> Handle:
        owners, hosts = handle.routing.ids // handle.local_experts, _count_hosts(handle.axis)
        per_host, rows = handle.ranks // hosts, _rows_to_each(handle, handle.ranks)
        if self._has_a_row_for_each_token(handle):
            route = plan_by_token(_carriers(owners, handle.axis), handle.axis)
            return dataclasses.replace(handle, route=route)
        if 1 in (hosts, per_host):
            route = _hop(owners, rows, handle.axis, self.transport if hosts == 1 else "dense")
            return dataclasses.replace(handle, route=route)

        outer, inner = handle.axis[0], handle.axis[1:]
        first = _hop(owners // per_host, _rows_to_each(handle, hosts), outer, "dense")
        places = send_tokens(owners, first) - per_host * jax.lax.axis_index(outer)
        is_here = is_used(first)[:, None] & (places >= 0) & (places < per_host)
        second = _hop(jnp.where(is_here, places, per_host), hosts * rows, inner, self.transport)
        return dataclasses.replace(handle, route=dataclasses.replace(first, onward=second))

    def _dispatch(self, x: Float[Array, "T H"], handle: Handle) -> NormalOutput:
        route = route_of(handle)
        send = send_to_all if self._has_a_row_for_each_token(handle) else send_tokens
        ids, weights = (send(a, route) for a in (handle.routing.ids, handle.routing.weights))
        routing = handle.localize(Routing(jnp.where(is_used(route)[:, None], ids, -1), weights))
        counts = queue_lengths(routing.ids.ravel(), handle.local_experts)
        aligned = counts + -counts % self.expert_alignment
        return NormalOutput(*self._send(x, route), handle, routing, aligned)

    def _combine(self, answers: CombineInput) -> Float[Array, "T H"]:
        handle = answers.handle
        return sum_back(answers.rows, route_of(handle), clears=not handle.dirties_gradients)

    def _has_a_row_for_each_token(self, handle: Handle) -> bool:
        """Then the rows that travel need not come first, unless a caller will see them."""
        is_whole = _rows_to_each(handle, handle.ranks) == len(handle.routing.ids)
        is_plain = self.transport == "dense" and _count_hosts(handle.axis) == 1
        return isinstance(handle, RoundHandle) and is_whole and is_plain


def _hop(owners: Int[Array, "T k"], rows: int, axis: RankAxis, transport: Transport) -> Route:
    return plan_by_rank(_carriers(owners, axis), rows, axis, transport)


def _carriers(owners: Int[Array, "T k"], axis: RankAxis) -> Int[Array, "T k"]:
    """The first of a token's slots for each owner carries the token. The others stay behind."""
    return jnp.where(earlier_equals(owners) == 0, owners, count_ranks(axis))


def _count_hosts(axis: RankAxis) -> int:
    return count_ranks(axis[0]) if len(axis_names(axis)) > 1 else 1


def _most_rows(handle: Handle, ways: int) -> int:
    """The most tokens that can go to one of the `ways` ranks, or hosts, that share the experts."""
    return min(len(handle.routing.ids), handle.capacity * handle.ranks // ways)


def _rows_to_each(handle: Handle, ways: int) -> int:
    """How many of those there is room for."""
    if not isinstance(handle, RoundHandle) or handle.headroom is None:
        return _most_rows(handle, ways)
    (tokens, top_k), count = handle.routing.ids.shape, handle.num_experts
    others, top_k = count - count // ways, min(top_k, count)
    chance = 1 - math.comb(others, top_k) / math.comb(count, top_k)  # That a token goes there.
    return room_for(tokens * chance, handle.headroom, _most_rows(handle, ways))


def _tokens_before(owners: Int[Array, "T k"], ways: int) -> Int[Array, "T k"]:
    """How many earlier tokens need the slot's owner."""
    needs = jnp.minimum(queue_lengths(owners, ways), 1)
    return jnp.take_along_axis(jnp.cumsum(needs, axis=0) - needs, owners, axis=1, mode="clip")
