"""The records that pass from `dispatch`, through the experts, to `combine`."""

import abc
import dataclasses
from typing import ClassVar, Literal, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.parallel.layout import RankAxis, count_ranks
from moe_jax.parallel.transport import Route
from moe_jax.quant.rows import QuantizedRows
from moe_jax.routing.record import Routing

Format = Literal["standard", "normal", "prefill", "low_latency", "all_gather", "unsorted"]


class Sender(Protocol):
    """What a handle needs of the `Dispatcher` that made it."""

    @property
    def capacity(self) -> int | None: ...

    def redispatch(self, x: Float[Array, "T H"], handle: "Handle") -> "DispatchOutput": ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Handle:
    """What a rank remembers of a dispatch: enough to combine, or to move other rows the same way.

    Attributes:
        routing: the sender's own, with id E in the slots that were skipped or dropped.
        dropped: how many of this rank's slots found no room.
        route: where the rows went; None if none moved.
    """

    routing: Routing
    dropped: Int[Array, ""]
    route: Route | None
    dispatcher: Sender = dataclasses.field(metadata={"static": True})
    axis: RankAxis = dataclasses.field(metadata={"static": True})
    num_experts: int = dataclasses.field(metadata={"static": True})
    weight_on_input: bool = dataclasses.field(metadata={"static": True})

    @property
    def ranks(self) -> int:
        return count_ranks(self.axis)

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.ranks

    @property
    def capacity(self) -> int:
        """The most slots that can go from this rank to any one rank."""
        slots = self.routing.ids.size
        return min(slots, self.dispatcher.capacity or slots)

    @property
    def dirties_gradients(self) -> bool:
        """Whether the gradient of an unused row's answer may hold anything, and not zeros."""
        return False

    def localize(self, routing: Routing) -> Routing:
        """Number this rank's experts from 0, and give other slots id -1 and weight 0."""
        ids = routing.ids - jax.lax.axis_index(self.axis) * self.local_experts
        mine = (ids >= 0) & (ids < self.local_experts)
        return Routing(jnp.where(mine, ids, -1), jnp.where(mine, routing.weights, 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoundHandle(Handle):
    """That of one of `expert_parallel`'s rounds, whose rows go to `run_experts` and nowhere else.

    Attributes:
        headroom: the buffers' room, if a slot that finds none can wait for the next round.
    """

    headroom: float | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def dirties_gradients(self) -> bool:
        return self.route is not None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CombineInput:
    """The experts' answers to a dispatch. Make it with the dispatch output's `reply`.

    Attributes:
        rows: an answer in the place of each row that arrived.
        combine: whether a token's slots are to be summed, or kept apart as [T, k, H].
    """

    rows: Float[Array, "... H"]
    handle: Handle
    format: Format = dataclasses.field(metadata={"static": True})
    combine: bool = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class DispatchOutput(abc.ABC):
    """What every format delivers. Its unused rows hold anything, even NaN: mask by selection.

    Attributes:
        rows: the tokens that arrived, in x's dtype.
        fp8: the same rows as they travelled, if as fp8. It has no gradient.
    """

    format: ClassVar[Format]
    # Whether `combine` sums the answers of rows that have no slot here, so that they must be zeros.
    _reads_unused_answers: ClassVar[bool] = True

    rows: Float[Array, "... H"]
    fp8: QuantizedRows | None
    handle: Handle

    @abc.abstractmethod
    def local_routing(self) -> Routing:
        """Ids and weights [rows, _] that make `fused_moe` answer the rows, flattened to 2-D."""

    @property
    def most_slots(self) -> int:
        """The most slots of `local_routing` that can name an expert."""
        return self.handle.ranks * self.handle.capacity

    @property
    def _usual_slots(self) -> int:
        """How many do under balanced routing."""
        return min(self.most_slots, self.handle.routing.ids.size)

    def reply(self, answers: Float[Array, "... H"], *, combine: bool = True) -> CombineInput:
        """Wrap the answers, one in the place of each row, for `combine`."""
        expected = self._answer_axes(combine)
        if answers.shape[:-1] != expected:
            raise ValueError(
                f"The answers have shape {answers.shape}, but this {self.format} dispatch needs "
                f"[{', '.join(map(str, expected))}, H]."
            )
        return CombineInput(answers, self.handle, self.format, combine)

    def _answer_axes(self, combine: bool) -> tuple[int, ...]:
        return self.rows.shape[:-1]
