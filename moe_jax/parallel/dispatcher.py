"""What all dispatchers have in common."""

import abc
import dataclasses
import math
from typing import ClassVar, Generic, Self, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from moe_jax.parallel.fp8 import send_as_fp8
from moe_jax.parallel.layout import (
    RankAxis,
    check_positive,
    count_ranks,
    dispatched,
    experts_per_rank,
)
from moe_jax.parallel.records import CombineInput, DispatchOutput, Format, Handle
from moe_jax.parallel.transport import Route, Transport, send_tokens
from moe_jax.quant.rows import QuantizedRows
from moe_jax.routing.inputs import checked_routing
from moe_jax.routing.queues import place_in_queue
from moe_jax.routing.record import Routing, checked_ids

Output = TypeVar("Output", bound=DispatchOutput)

_HEADROOM = 2  # A round's buffers hold this many times the balanced load...
_FEWEST_SLOTS = 16  # ...but no fewer slots than this, or chance alone would overflow them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatcher(abc.ABC, Generic[Output]):
    """A way to bring tokens to their experts' ranks and the answers back.

    Its methods run on one rank's arrays, under `shard_map`, and all ranks must call them alike.

    Attributes:
        capacity: the most slots that one rank may send to any one rank. Later tokens lose theirs
            first, and a dropped slot adds zero. None drops nothing.
    """

    format: ClassVar[Format]

    capacity: int | None = None

    def __post_init__(self) -> None:
        if self.capacity is not None:
            check_positive("capacity", self.capacity)

    def dispatch(
        self,
        x: Float[Array, "T H"],
        routing: Routing,
        num_experts: int,
        *,
        axis: RankAxis = "expert",
        weight_on_input: bool = False,
    ) -> Output:
        """Send this rank's tokens to their experts, and receive the tokens for its own.

        Args:
            routing: [T, k], with ids that count all `num_experts` experts.
            weight_on_input: the experts will apply the weights, so `combine` must not.
        """
        routing = checked_routing(routing, num_experts, None, jnp.asarray(x))
        if routing.ids.ndim != 2 or routing.ids.size == 0:
            raise ValueError(
                f"The routing has shape {routing.ids.shape}; it must be a non-empty [T, k]. "
                "A rank with nothing to send gives its tokens the id -1."
            )
        ids, dropped = self._admit(checked_ids(routing.ids, num_experts), num_experts, axis)
        admitted = Routing(ids, routing.weights)
        handle = Handle(admitted, dropped, None, self, axis, num_experts, weight_on_input)
        return self.redispatch(x, self._plan(handle))

    def redispatch(self, x: Float[Array, "T H"], handle: Handle) -> Output:
        """Move other rows, of any width, as an earlier dispatch did, without laying it out anew."""
        self._check_handle(handle)
        x, tokens = jnp.asarray(x), len(handle.routing.ids)
        if x.ndim != 2 or len(x) != tokens or not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError(f"x is {x.dtype}{list(x.shape)}; it must be floats [{tokens}, H].")
        return dispatched(self._dispatch(x, handle))

    def combine(self, answers: CombineInput) -> Float[Array, "T *k H"]:
        """Return the answers to their tokens' ranks, and sum each token's in float32."""
        if not isinstance(answers, CombineInput):
            raise TypeError(
                f"combine takes the record that the dispatch output's reply(rows) makes, not "
                f"{type(answers).__name__}."
            )
        self._check_handle(answers.handle)
        return checkpoint_name(self._combine(answers), "moe_combine")

    def _admit(
        self, ids: Int[Array, "T k"], num_experts: int, axis: RankAxis
    ) -> tuple[Int[Array, "T k"], Int[Array, ""]]:
        """The ids with E in the slots beyond the capacity, and how many those are."""
        experts_per_rank(num_experts, count_ranks(axis))
        if self.capacity is None or self.capacity >= ids.size:
            return ids, jnp.zeros_like(ids, shape=())
        over = _place_at_rank(ids, num_experts, axis) >= self.capacity
        return jnp.where(over, num_experts, ids), over.sum(dtype=jnp.int32)

    def _schedule(
        self, ids: Int[Array, "T k"], num_experts: int, axis: RankAxis, weight_on_input: bool
    ) -> tuple[Self, Int[Array, "T k"] | None]:
        """A dispatcher with small buffers, and the round in which it has room for each slot.

        The rounds are None if one suffices whatever the ids.
        """
        room = max(_FEWEST_SLOTS, math.ceil(_HEADROOM * ids.size / count_ranks(axis)))
        if self.capacity is not None or room >= ids.size:
            return self, None
        rounds = _place_at_rank(ids, num_experts, axis) // room
        return dataclasses.replace(self, capacity=room), rounds

    def _plan(self, handle: Handle) -> Handle:
        """The handle with its route."""
        return handle

    @abc.abstractmethod
    def _dispatch(self, x: Float[Array, "T H"], handle: Handle) -> Output: ...

    @abc.abstractmethod
    def _combine(self, answers: CombineInput) -> Float[Array, "T *k H"]: ...

    def _check_handle(self, handle: Handle) -> None:
        if not isinstance(handle, Handle):
            raise TypeError(f"Expected a dispatch output's handle, not {type(handle).__name__}.")
        if handle.dispatcher != self:
            raise ValueError(f"This dispatch was made by {handle.dispatcher}, not by {self}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MovingDispatcher(Dispatcher[Output]):
    """A dispatcher whose tokens travel.

    Attributes:
        transport: "dense" sends whole buffers by `lax.all_to_all`. "ragged" sends only the rows
            in use, by `lax.ragged_all_to_all`, which does not run on a CPU.
        fp8: send the tokens as fp8 with a scale for every 128 columns. Answers and gradients
            still travel in x's dtype.
    """

    transport: Transport = "dense"
    fp8: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transport not in get_args(Transport):
            raise ValueError(f"transport={self.transport!r} must be 'dense' or 'ragged'.")

    def _send(
        self, x: Float[Array, "T H"], route: Route
    ) -> tuple[Float[Array, "inbox H"], QuantizedRows | None]:
        with jax.named_scope("dispatch"):
            return send_as_fp8(x, route) if self.fp8 else (send_tokens(x, route), None)


def route_of(handle: Handle) -> Route:
    assert handle.route is not None
    return handle.route


def _place_at_rank(ids: Int[Array, "T k"], num_experts: int, axis: RankAxis) -> Int[Array, "T k"]:
    """How many earlier slots go to the same rank; 0 for a skipped slot."""
    ranks = count_ranks(axis)
    places = place_in_queue(ids // (num_experts // ranks), ranks)
    return jnp.where(ids < num_experts, places, 0)
