"""The whole layer as one rank sees it: dispatch, experts and combine, in chunks and rounds."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import Options
from moe_jax.compat import varying_axes
from moe_jax.experts import Experts
from moe_jax.lora import LoRA
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layout import RankAxis, count_ranks, dispatched
from moe_jax.parallel.local import run_experts
from moe_jax.parallel.records import RoundHandle
from moe_jax.parallel.rounds import Turn, sum_rounds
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
    """Some of the rank's tokens, but for their ids, which differ from round to round."""

    x: Float[Array, "t H"]
    weights: Float[Array, "t k"]
    adapter_ids: Int[Array, " t"] | None


def layer_on_rank(
    x: Float[Array, "T H"],
    routing: Routing,
    experts: Experts,
    settings: Settings,
    lora: LoRA | None = None,
    adapter_ids: Int[Array, " T"] | None = None,
) -> tuple[Float[Array, "T *k H"], Int[Array, ""]]:
    """The answers for this rank's tokens, given its own experts; and its dropped slots."""
    count = experts.w2.shape[0] * count_ranks(settings.axis)
    ids, dropped = settings.dispatcher._admit(checked_ids(routing.ids, count), count, settings.axis)
    # Here, so that each gradient is summed over the mesh once and not in every round.
    x, weights, experts, lora = vary_alike((x, routing.weights, experts, lora))

    pieces = min(settings.chunks, len(x))
    parts = jax.tree.map(lambda a: jnp.array_split(a, pieces), _Chunk(x, weights, adapter_ids))
    chunks = [_Chunk(*(part and part[i] for part in parts)) for i in range(pieces)]

    def one_round(ids: list[Array], inputs: tuple[list[_Chunk], Experts, LoRA | None]) -> Array:
        serve = functools.partial(_serve, settings, count, *inputs[1:])
        return jnp.concatenate(list(map(serve, inputs[0], ids)))  # XLA may overlap the chunks.

    take = functools.partial(_take, settings, count)
    first, inputs = take(jnp.array_split(ids, pieces)), (chunks, experts, lora)
    if first.left is None:
        return one_round(first.now, inputs), dropped
    return sum_rounds(one_round, take, first, inputs), dropped


def _take(settings: Settings, count: int, ids: list[Array]) -> Turn:
    """Of each chunk's slots, those that a round has room for. `left` is None if all always fit."""
    handles = [_handle(settings, count, Routing(part, jnp.zeros(part.shape))) for part in ids]
    fits = [dispatcher._fits(handle) for dispatcher, handle in handles]
    if all(mask is None for mask in fits):
        return Turn(ids, None, jnp.bool(False))
    pairs = [(True if mask is None else mask, part) for mask, part in zip(fits, ids, strict=True)]
    now = [jnp.where(mask, part, count) for mask, part in pairs]
    left = [jnp.where(mask, count, part) for mask, part in pairs]
    least = jnp.stack([part.min() for part in left]).min()
    # Every rank must join every exchange, even with nothing left to send.
    least = jax.lax.pmin(least, tuple(sorted(varying_axes(least))) or settings.axis)
    return Turn(now, left, dispatched(least) < count)


def _handle(settings: Settings, count: int, routing: Routing) -> tuple[Dispatcher, RoundHandle]:
    dispatcher, on_input = settings.dispatcher, settings.options.weight_on_input
    handle = RoundHandle(routing, jnp.int32(0), None, dispatcher, settings.axis, count, on_input)
    return dispatcher._with_small_buffers(handle)


def _serve(
    settings: Settings,
    count: int,
    experts: Experts,
    lora: LoRA | None,
    chunk: _Chunk,
    ids: Int[Array, "t k"],
) -> Float[Array, "t *k H"]:
    """The answers to those of a chunk's slots that have an expert's id."""
    dispatcher, handle = _handle(settings, count, Routing(ids, chunk.weights))
    answers = run_experts(
        dispatcher.redispatch(chunk.x, dispatcher._plan(handle)),
        experts,
        activation=settings.options.activation,
        combine=settings.options.combine,
        fuse=settings.fuse,
        backend=settings.backend,
        tiles=settings.tiles,
        lora=lora,
        adapter_ids=chunk.adapter_ids,
    )
    return dispatcher.combine(answers)
