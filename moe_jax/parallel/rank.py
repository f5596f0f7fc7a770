"""The whole layer as one rank sees it: dispatch, experts and combine, in chunks and rounds."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import Options
from moe_jax.compat import varying_axes
from moe_jax.experts import Experts
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layout import RankAxis, count_ranks
from moe_jax.parallel.local import run_experts
from moe_jax.parallel.records import Handle
from moe_jax.parallel.rounds import sum_rounds
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.runner.tuned import TileSettings
from moe_jax.runner.varying import vary_alike


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static part of an `expert_parallel` call."""

    dispatcher: Dispatcher
    axis: RankAxis
    chunks: int
    options: Options
    fuse: bool
    backend: str
    tiles: TileSettings = None


class _Chunk(NamedTuple):
    x: Float[Array, "t H"]
    routing: Routing
    rounds: Int[Array, "t k"] | None  # The round in which each slot travels.
    dispatcher: Dispatcher


def layer_on_rank(
    x: Float[Array, "T H"], routing: Routing, experts: Experts, settings: Settings
) -> tuple[Float[Array, "T *k H"], Int[Array, ""]]:
    """The answers for this rank's tokens, given its own experts; and its dropped slots."""
    axis, on_input = settings.axis, settings.options.weight_on_input
    count = experts.w2.shape[0] * count_ranks(axis)
    ids, dropped = settings.dispatcher._admit(checked_ids(routing.ids, count), count, axis)
    # Here, so that each gradient is summed over the mesh once and not in every round.
    x, weights, experts = vary_alike((x, routing.weights, experts))

    def make_chunk(x: Array, ids: Array, weights: Array) -> _Chunk:
        dispatcher, rounds = settings.dispatcher._schedule(ids, count, axis, on_input)
        return _Chunk(x, Routing(ids, weights), rounds, dispatcher)

    def one_round(index: Array, inputs: tuple[list[_Chunk], Experts]) -> Array:
        chunks, experts = inputs  # No chunk needs another, so XLA may overlap them.
        return jnp.concatenate([_serve(chunk, index, experts, settings) for chunk in chunks])

    pieces = min(settings.chunks, len(x))
    chunks = list(map(make_chunk, *(jnp.array_split(a, pieces) for a in (x, ids, weights))))
    last_rounds = [chunk.rounds.max() for chunk in chunks if chunk.rounds is not None]
    if not last_rounds:
        return one_round(jnp.int32(0), (chunks, experts)), dropped
    last = jnp.stack(last_rounds).max()
    # Every rank must join every exchange, even with nothing left to send.
    last = jax.lax.pmax(last, tuple(sorted(varying_axes(last))) or axis)
    last = checkpoint_name(last, "moe_dispatch")
    return sum_rounds(one_round, last + 1, (chunks, experts)), dropped


def _serve(chunk: _Chunk, index: Array, experts: Experts, settings: Settings) -> Array:
    """The answers to those of a chunk's slots that travel in round `index`."""
    x, routing, rounds, dispatcher = chunk
    axis, options = settings.axis, settings.options
    count = experts.w2.shape[0] * count_ranks(axis)
    if rounds is not None:
        routing = Routing(jnp.where(rounds == index, routing.ids, count), routing.weights)
    handle = Handle(routing, jnp.int32(0), None, dispatcher, axis, count, options.weight_on_input)
    answers = run_experts(
        dispatcher.redispatch(x, dispatcher._plan(handle)),
        experts,
        activation=options.activation,
        combine=options.combine,
        fuse=settings.fuse,
        backend=settings.backend,
        tiles=settings.tiles,
    )
    return dispatcher.combine(answers)
