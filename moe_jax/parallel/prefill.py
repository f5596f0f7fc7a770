"""vllm-ascend's prefill format: a row for each slot, arriving grouped by expert."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.parallel.dispatcher import MovingDispatcher, route_of
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle, RoundHandle
from moe_jax.parallel.transport import Inbox, plan_route, send_back, send_slots, sum_back
from moe_jax.parallel.unsorted import (
    UnsortedOutput,
    one_slot_each,
    unsorted_routing,
    with_unsorted_route,
)
from moe_jax.plan import collect, group_bounds, group_of
from moe_jax.routing.record import Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PrefillOutput(DispatchOutput):
    """Rows [R·n, H] by local expert, source rank and token, with the unused ones last.

    n is T·k, or the capacity if that is less. Answer each row with expert(row), unweighted.

    Attributes:
        group_list: the rows of each local expert, as `grouped_mlp` takes them.
        weights: each row's routing weight under `weight_on_input`, else None.
    """

    format = "prefill"
    _reads_unused_answers = False

    group_list: Int[Array, " L"]
    weights: Float[Array, " R*n"] | None

    def local_routing(self) -> Routing:
        rows = jnp.arange(len(self.rows), dtype=jnp.int32)
        return one_slot_each(group_of(rows, group_bounds(self.group_list)), self.weights)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Prefill(MovingDispatcher[PrefillOutput]):
    """Rows arrive ready for a grouped matmul, at the price of sending a token once a slot."""

    format = "prefill"

    def _plan(self, handle: Handle) -> Handle:
        if isinstance(handle, RoundHandle):
            return with_unsorted_route(handle, handle.routing.ids, handle.capacity, self.transport)

        def starts(sizes: Int[Array, "R L"]) -> Int[Array, "R L"]:
            return group_bounds(sizes.T.ravel())[:-1].reshape(sizes.T.shape).T

        inbox = Inbox(handle.ranks * handle.capacity, handle.local_experts, starts)
        route = plan_route(handle.routing.ids, inbox, handle.capacity, handle.axis, self.transport)
        return dataclasses.replace(handle, route=route)

    def _dispatch(self, x: Float[Array, "T H"], handle: Handle) -> Any:
        route = route_of(handle)
        if isinstance(handle, RoundHandle):
            # The experts apply the weights, so that no answer is kept for their gradient.
            routing = unsorted_routing(handle, send_slots(handle.routing.weights, route))
            return UnsortedOutput(*self._send(x, route), handle, routing)
        group_list = route.received.sizes.sum(0, dtype=jnp.int32)
        return PrefillOutput(*self._send(x, route), handle, group_list, input_weights(handle))

    def _combine(self, answers: CombineInput) -> Float[Array, "T *k H"]:
        handle, route = answers.handle, route_of(answers.handle)
        is_weighted = handle.weight_on_input or isinstance(handle, RoundHandle)
        if is_weighted and answers.combine:
            return sum_back(answers.rows, route, clears=not handle.dirties_gradients)
        weights = None if is_weighted else handle.routing.weights
        returned = send_back(answers.rows, route)
        return collect(returned, route.slot_rows, weights, combine=answers.combine)


def input_weights(handle: Handle) -> Float[Array, " inbox"] | None:
    """The weight of each row that arrives, if the experts need them."""
    return send_slots(handle.routing.weights, route_of(handle)) if handle.weight_on_input else None
