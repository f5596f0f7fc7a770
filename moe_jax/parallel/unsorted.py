"""A row for each slot, left where it arrives. `run_experts` gathers the rows as it multiplies.

So within `expert_parallel`, `Prefill` and `LowLatency` send the same rows as they do alone, and
spare the copies into and out of their formats.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.parallel.dispatcher import route_of
from moe_jax.parallel.records import DispatchOutput, Handle
from moe_jax.parallel.transport import Transport, is_used, plan_by_rank, send_slots
from moe_jax.routing.record import Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnsortedOutput(DispatchOutput):
    """Rows [R·n, H]: n for each source rank, of which the first are its slots, in order."""

    format = "unsorted"
    _reads_unused_answers = False

    routing: Routing

    def local_routing(self) -> Routing:
        return self.routing


def with_unsorted_route(
    handle: Handle, ids: Int[Array, "T k"], rows: int, transport: Transport
) -> Handle:
    """The slots that have an expert's id travel, at most so many `rows` to a rank."""
    route = plan_by_rank(ids // handle.local_experts, rows, handle.axis, transport)
    return dataclasses.replace(handle, route=route)


def unsorted_routing(handle: Handle, weights: Float[Array, " inbox"] | None) -> Routing:
    route = route_of(handle)
    ids = send_slots(handle.routing.ids, route)
    return handle.localize(one_slot_each(jnp.where(is_used(route), ids, -1), weights))


def one_slot_each(ids: Int[Array, "*rows"], weights: Float[Array, "*rows"] | None) -> Routing:
    """A routing [rows, 1], with weights of one unless they are given."""
    weights = jnp.ones_like(ids, jnp.float32) if weights is None else weights
    return Routing(ids.reshape(-1, 1), weights.reshape(-1, 1))
