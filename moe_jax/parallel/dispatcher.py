"""What all dispatchers have in common."""

import abc
import dataclasses
import math
import numbers
from typing import ClassVar, Generic, Self, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from moe_jax.parallel.fp8 import send_as_fp8
from moe_jax.parallel.layout import (
    RankAxis,
    check_positive,
    count_ranks,
    dispatched,
    experts_per_rank,
)
from moe_jax.parallel.records import CombineInput, DispatchOutput, Format, Handle, RoundHandle
from moe_jax.parallel.transport import Route, Transport, send_tokens, sum_back
from moe_jax.quant.rows import QuantizedRows
from moe_jax.routing.inputs import checked_routing
from moe_jax.routing.queues import place_in_queue
from moe_jax.routing.record import Routing, checked_ids

Output = TypeVar("Output", bound=DispatchOutput)

HEADROOM = 2.0
_LEAST_ROOM = 16  # Of a round's buffer, or chance alone would overflow it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatcher(abc.ABC, Generic[Output]):
    """A way to bring tokens to their experts' ranks and the answers back.

    Its methods run on one rank's arrays, under `shard_map`, and all ranks must call them alike.

    Attributes:
        capacity: the most slots that one rank may send to any one rank. Later tokens lose theirs
            first, and a dropped slot adds zero. None drops nothing.
        headroom: the room in a round of `expert_parallel`, as a multiple of the balanced load.
            More skew takes more rounds, and nothing is dropped.
    """

    format: ClassVar[Format]
    _shares_tokens: ClassVar[bool] = False  # Whether every rank must be given all the tokens.

    capacity: int | None = None
    headroom: float = HEADROOM

    def __post_init__(self) -> None:
        if self.capacity is not None:
            check_positive("capacity", self.capacity)
        if not isinstance(self.headroom, numbers.Real) or not self.headroom > 0:
            raise ValueError(f"headroom={self.headroom!r} must be a number above 0, such as 1.25.")
        if self.capacity is not None and self.headroom != HEADROOM:
            raise ValueError(
                "A capacity sizes the buffers and drops what does not fit, so there are no rounds "
                "for headroom to size. Give only one of the two."
            )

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

    def _with_small_buffers(self, handle: RoundHandle) -> tuple[Self, RoundHandle]:
        """The dispatcher and the handle for a round that takes only the slots that `_fits`."""
        if self.capacity is not None:
            return self, handle
        slots, small = handle.routing.ids.size, self
        if (room := room_for(slots / handle.ranks, self.headroom, slots)) < slots:
            small = dataclasses.replace(self, capacity=room, headroom=HEADROOM)
        return small, dataclasses.replace(handle, dispatcher=small, headroom=self.headroom)

    def _fits(self, handle: RoundHandle) -> Bool[Array, "T k"] | None:
        """The slots that this round has room for, always with the first. None if all must fit."""
        ids = handle.routing.ids
        if handle.headroom is None or handle.capacity >= ids.size:
            return None
        return _place_at_rank(ids, handle.num_experts, handle.axis) < handle.capacity

    def _ragged_axes(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Those of the ranks' axes along which it calls `lax.ragged_all_to_all`."""
        return ()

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
            in use, by `lax.ragged_all_to_all`, which is for the GPUs of one host.
        fp8: send the tokens as fp8 with a scale for every 128 columns. Answers and gradients
            still travel in x's dtype.
    """

    transport: Transport = "dense"
    fp8: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transport not in get_args(Transport):
            raise ValueError(f"transport={self.transport!r} must be 'dense' or 'ragged'.")

    def _ragged_axes(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        return axes if self.transport == "ragged" else ()

    def _send(
        self, x: Float[Array, "T H"], route: Route
    ) -> tuple[Float[Array, "inbox H"], QuantizedRows | None]:
        with jax.named_scope("dispatch"):
            if self.fp8:
                return send_as_fp8(x, send_tokens, sum_back, route)
            return send_tokens(x, route), None


def room_for(balanced: float, headroom: float, most: int) -> int:
    return math.ceil(min(most, max(_LEAST_ROOM, headroom * balanced)))


def route_of(handle: Handle) -> Route:
    assert handle.route is not None
    return handle.route


def _place_at_rank(ids: Int[Array, "T k"], num_experts: int, axis: RankAxis) -> Int[Array, "T k"]:
    """How many earlier slots go to the same rank; 0 for a skipped slot."""
    ranks = count_ranks(axis)
    places = place_in_queue(ids // (num_experts // ranks), ranks)
    return jnp.where(ids < num_experts, places, 0)
