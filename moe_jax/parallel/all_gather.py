"""Every rank gathers all the tokens, and the ranks' answers are reduce-scattered."""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.fp8 import send_as_fp8
from moe_jax.parallel.layout import RankAxis, dispatched
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle
from moe_jax.routing.record import Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AllGatherOutput(DispatchOutput):
    """All ranks' tokens [R·T, H]. Answer each with Σ weight · expert(row) over its local slots.

    Attributes:
        routing: [R·T, k] with local ids; a slot of another rank has id -1 and weight 0.
    """

    format = "all_gather"

    routing: Routing

    def local_routing(self) -> Routing:
        return self.routing

    def _answer_axes(self, combine: bool) -> tuple[int, ...]:
        return self.rows.shape[:-1] if combine else self.routing.ids.shape


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class AllGather(Dispatcher[AllGatherOutput]):
    """For k near the number of ranks, where most tokens need most ranks. It packs nothing.

    The ranks' answers are summed on their way, in x's dtype. At most k of them are not zero, so a
    token's sum is rounded at most k - 1 times.

    Attributes:
        fp8: as `Normal`'s.
    """

    format = "all_gather"

    fp8: bool = False

    def _dispatch(self, x: Float[Array, "T H"], handle: Handle) -> AllGatherOutput:
        gather, scatter = (functools.partial(move, handle.axis) for move in (_gather, _scatter))
        rows, fp8 = send_as_fp8(x, gather, scatter, None) if self.fp8 else (gather(x), None)
        routing = handle.localize(jax.tree.map(gather, handle.routing))
        return AllGatherOutput(rows, fp8, handle, routing)

    def _combine(self, answers: CombineInput) -> Float[Array, "T *k H"]:
        return _scatter(answers.handle.axis, answers.rows)


def _gather(axis: RankAxis, rows: Array, route: Any = None) -> Array:
    return dispatched(jax.lax.all_gather(rows, axis, tiled=True))


def _scatter(axis: RankAxis, rows: Array, route: Any = None) -> Array:
    return jax.lax.psum_scatter(rows, axis, tiled=True)
