"""DeepEP's normal format: a token goes once to each rank that owns any of its experts."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.parallel.dispatcher import MovingDispatcher, route_of
from moe_jax.parallel.layout import check_positive
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle
from moe_jax.parallel.rows import sum_rows
from moe_jax.parallel.transport import Inbox, plan_route, send_back, send_tokens
from moe_jax.routing.queues import earlier_equals, queue_lengths
from moe_jax.routing.record import Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormalOutput(DispatchOutput):
    """Rows [R·n, H]: n for each source rank, of which the first are its tokens, in order.

    n is T, or the capacity if that is less. Answer each row with Σ weight · expert(row) over its
    local slots.

    Attributes:
        routing: [R·n, k] with local ids. A slot of another rank, and every slot of an unused
            row, has id -1 and weight 0.
        counts: the slots of each local expert, rounded up to `expert_alignment`.
    """

    format = "normal"

    routing: Routing
    counts: Int[Array, " L"]

    def local_routing(self) -> Routing:
        return self.routing

    def _answer_axes(self, combine: bool) -> tuple[int, ...]:
        if not combine:
            raise ValueError(
                "combine=False needs each slot's own answer, but the normal dispatcher sums them "
                "before sending. Use 'prefill', 'low_latency' or 'standard'."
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

    def _plan(self, handle: Handle) -> Handle:
        owners = handle.routing.ids // handle.local_experts
        # The first of a token's slots on each rank carries the token for the others.
        runs = jnp.where(earlier_equals(owners) == 0, owners, handle.ranks)
        per_source = min(len(runs), handle.capacity)
        inbox = Inbox(handle.ranks * per_source, 1, None)
        route = plan_route(runs, inbox, per_source, handle.axis, self.transport)
        return dataclasses.replace(handle, route=route)

    def _dispatch(self, x: Float[Array, "T H"], handle: Handle) -> NormalOutput:
        route = route_of(handle)
        ids, weights = (send_tokens(a, route) for a in (handle.routing.ids, handle.routing.weights))
        places = jnp.arange(route.inbox_rows // handle.ranks, dtype=jnp.int32)
        used = places[None] < route.received.sizes  # [R, n]
        routing = handle.localize(Routing(jnp.where(used.reshape(-1, 1), ids, -1), weights))
        counts = queue_lengths(routing.ids.ravel(), handle.local_experts)
        aligned = counts + -counts % self.expert_alignment
        return NormalOutput(*self._send(x, route), handle, routing, aligned)

    def _combine(self, answers: CombineInput) -> Float[Array, "T H"]:
        route = route_of(answers.handle)
        return sum_rows(send_back(answers.rows, route), route.slot_rows)
