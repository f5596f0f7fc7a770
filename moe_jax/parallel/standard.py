"""No token moves: every rank holds them all, runs its own experts, and the results are summed."""

import dataclasses
import math

import jax
from jaxtyping import Array, Float

from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layout import RankAxis
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle
from moe_jax.plan import sum_dtype
from moe_jax.routing.record import Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StandardOutput(DispatchOutput):
    """x itself [T, H]. Answer each row with Σ weight · expert(row) over its local slots.

    Attributes:
        routing: [T, k] with local ids; a slot of another rank has id -1 and weight 0.
    """

    format = "standard"

    routing: Routing

    def local_routing(self) -> Routing:
        return self.routing

    @property
    def most_slots(self) -> int:
        return self.handle.capacity

    @property
    def _usual_slots(self) -> int:
        return min(self.most_slots, math.ceil(self.routing.ids.size / self.handle.ranks))

    def _answer_axes(self, combine: bool) -> tuple[int, ...]:
        return self.rows.shape[:-1] if combine else self.routing.ids.shape


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Standard(Dispatcher[StandardOutput]):
    """For tokens and routing that are the same on every rank. `capacity` is slots a rank."""

    format = "standard"
    _shares_tokens = True

    def _dispatch(self, x: Float[Array, "T H"], handle: Handle) -> StandardOutput:
        return StandardOutput(x, None, handle, handle.localize(handle.routing))

    def _combine(self, answers: CombineInput) -> Float[Array, "T *k H"]:
        return sum_over(answers.rows, answers.handle.axis)


def sum_over(parts: Float[Array, "*shape"], axis: RankAxis) -> Float[Array, "*shape"]:
    """`psum` in at least float32, or 16-bit parts would be rounded once for each rank."""
    if not axis:
        return parts
    return jax.lax.psum(parts.astype(sum_dtype(parts.dtype)), axis).astype(parts.dtype)
