"""DeepEP's low-latency format: a fixed buffer for each local expert, and a count of rows in use."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.parallel.dispatcher import HEADROOM, MovingDispatcher, route_of
from moe_jax.parallel.layout import check_positive
from moe_jax.parallel.prefill import input_weights
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle, RoundHandle
from moe_jax.parallel.transport import Inbox, plan_route, send_back
from moe_jax.parallel.unsorted import (
    UnsortedOutput,
    one_slot_each,
    unsorted_routing,
    with_unsorted_route,
)
from moe_jax.plan import collect, sum_dtype
from moe_jax.routing.queues import earlier_equals, place_in_queue, starts_of, sum_last
from moe_jax.routing.record import Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowLatencyOutput(DispatchOutput):
    """Rows [L, R·C, H]. Answer each row in use with expert(row), unweighted.

    Attributes:
        masked_m: how many of each expert's rows are in use. They come first, by source and token.
        weights: each row's routing weight under `weight_on_input`, else None.
        expected_m: about what `masked_m` is under balanced routing; a hint for choosing tiles.
    """

    format = "low_latency"
    _reads_unused_answers = False

    masked_m: Int[Array, " L"]
    weights: Float[Array, "L R*C"] | None
    expected_m: int = dataclasses.field(metadata={"static": True})

    def local_routing(self) -> Routing:
        experts, rows = jnp.indices(self.rows.shape[:-1], jnp.int32)
        return one_slot_each(jnp.where(rows < self.masked_m[:, None], experts, -1), self.weights)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class LowLatency(MovingDispatcher[LowLatencyOutput]):
    """For decoding: an expert has room for every token of every rank, so one round is enough.

    A token that names an expert twice is sent once. Under `weight_on_input` the two answers
    differ, so it takes two rows. If that overfills the expert's C rows for this rank, `dispatch`
    counts the excess in `handle.dropped`, and `expert_parallel` runs another round.

    Attributes:
        max_tokens: C, the most tokens that a rank may hold. None means as many as it has.
    """

    format = "low_latency"

    headroom: float = dataclasses.field(default=HEADROOM, init=False, repr=False)  # It has no use.
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is not None:
            check_positive("max_tokens", self.max_tokens)

    def _with_small_buffers(self, handle: RoundHandle) -> tuple[Self, RoundHandle]:
        return self, handle

    def _fits(self, handle: Handle) -> Bool[Array, "T k"] | None:
        ids, count = handle.routing.ids, handle.num_experts
        room = self._room(len(ids))
        if not handle.weight_on_input or ids.size <= room:
            return None
        return (ids == count) | (place_in_queue(ids, count) < room)

    def _plan(self, handle: Handle) -> Handle:
        ids, count = handle.routing.ids, handle.num_experts
        if not isinstance(handle, RoundHandle) and (fits := self._fits(handle)) is not None:
            ids = jnp.where(fits, ids, count)
            dropped = handle.dropped + (~fits).sum(dtype=jnp.int32)
            routing = Routing(ids, handle.routing.weights)
            handle = dataclasses.replace(handle, routing=routing, dropped=dropped)
        runs = ids if handle.weight_on_input else jnp.where(earlier_equals(ids) == 0, ids, count)
        local, room = handle.local_experts, self._room(len(ids))
        capacity = min(handle.capacity, local * room)
        if isinstance(handle, RoundHandle):
            return with_unsorted_route(handle, runs, capacity, self.transport)

        def starts(sizes: Int[Array, "R L"]) -> Int[Array, "R L"]:
            firsts = handle.ranks * room * jnp.arange(local, dtype=jnp.int32)
            return firsts[None] + starts_of(sizes.T).T

        inbox = Inbox(count * room, local, starts)
        route = plan_route(runs, inbox, capacity, handle.axis, self.transport)
        return dataclasses.replace(handle, route=route)

    def _dispatch(self, x: Float[Array, "T H"], handle: Handle) -> Any:
        route = route_of(handle)
        if isinstance(handle, RoundHandle):
            routing = unsorted_routing(handle, input_weights(handle))
            return UnsortedOutput(*self._send(x, route), handle, routing)
        rows, fp8, weights = jax.tree.map(
            lambda inbox: inbox.reshape(handle.local_experts, -1, *inbox.shape[1:]),
            (*self._send(x, route), input_weights(handle)),
        )
        masked_m = route.received.sizes.sum(0, dtype=jnp.int32)
        expected_m = handle.routing.ids.size // handle.local_experts + 1
        return LowLatencyOutput(rows, fp8, handle, masked_m, weights, expected_m)

    def _combine(self, answers: CombineInput) -> Float[Array, "T *k H"]:
        handle, route = answers.handle, route_of(answers.handle)
        returned = send_back(answers.rows.reshape(route.inbox_rows, -1), route)
        if handle.weight_on_input:
            return collect(returned, route.slot_rows, None, combine=answers.combine)

        # Of a token's slots for one expert only the first has a row, which answers for them all.
        ids, weights = handle.routing.ids, handle.routing.weights
        twins = (ids[:, :, None] == ids[:, None]) & (ids[:, None] < handle.num_experts)
        if answers.combine:
            pooled = sum_last(jnp.where(twins, weights[:, None], 0))
            return collect(returned, route.slot_rows, pooled, combine=True)
        own = collect(returned, route.slot_rows, None, combine=False)  # [T, k, H]
        shared = jnp.where(twins[..., None], own[:, None], 0).sum(2).astype(sum_dtype(own.dtype))
        return (shared * jnp.where(twins.any(-1), weights, 0)[..., None]).astype(own.dtype)

    def _room(self, tokens: int) -> int:
        if self.max_tokens is not None and tokens > self.max_tokens:
            raise ValueError(
                f"A rank holds {tokens} tokens, but the low-latency buffers have room for "
                f"max_tokens={self.max_tokens}. Raise it, or use 'normal' for large batches."
            )
        return self.max_tokens or tokens
