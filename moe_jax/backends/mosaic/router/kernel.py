"""Choosing and weighing each token's experts in one launch.

A warp takes a token, and each of its lanes a run of consecutive experts, so that a lower lane
means a lower expert. A group of experts belongs to a team of neighbouring lanes; without groups
the team is the warp. Lane i ends up with the token's i-th slot, and weighs and stores it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.launch import launch
from moe_jax.backends.mosaic.primitives.ptx import WARP, WARPS, Ref, Scalar, div
from moe_jax.backends.mosaic.primitives.warp import WIDEN, WIDEST_LOAD, Real, Warp
from moe_jax.backends.mosaic.router.scores import renormalized, scorer
from moe_jax.backends.mosaic.router.top_k import (
    ABSENT,
    MOST_KEYS,
    descending,
    from_key,
    to_key,
    top_k,
    winner,
)
from moe_jax.routing.record import Routing
from moe_jax.routing.scores import Score
from moe_jax.routing.selection import Selection

_MOST_WARPGROUPS = 2


class _Refs(NamedTuple):
    logits_gmem: Ref  # [T, E]
    bias_gmem: Ref | None  # [1, E]
    ids_gmem: Ref  # [T, k]
    weights_gmem: Ref  # [T, k]


def fits(num_experts: int, selection: Selection) -> bool:
    """Up to 32 choices, 32 groups and 32 experts to a lane: 1024 experts at most."""
    if max(selection.top_k, _groups(selection)) > WARP:
        return False
    return _LaneMap(num_experts, _groups(selection)).run <= MOST_KEYS


def route(
    logits: Float[Array, "T E"],
    bias: Float[Array, " E"] | None,
    selection: Selection,
    score: Score,
    renormalize: bool,
    scale: float,
    ids: Int[Array, "T k"] | None = None,
) -> Routing:
    """With `ids`, which are int32 in [-1, E), it only weighs them."""
    tokens, k = len(logits), selection.top_k
    warpgroups = min(_MOST_WARPGROUPS, pl.cdiv(tokens, WARPS))
    warps = warpgroups * WARPS

    def kernel(refs: _Refs) -> None:
        warp, token = Warp(), ptx.cta_index() * warps + div(ptx.thread_index(), WARP)
        # Spare warps repeat the last token, so that no branch surrounds the warp's exchanges.
        row = jnp.minimum(token, tokens - 1)
        if ids is None:
            expert, weight = route_token(
                warp, refs.logits_gmem, row, refs.bias_gmem, selection, score, renormalize
            )
        else:
            expert = refs.ids_gmem[row, jnp.minimum(warp.lane, k - 1)]
            weight = weigh_token(warp, refs.logits_gmem, row, expert, k, score, renormalize)

        @ptx.when((token < tokens) & (warp.lane < k))
        def _store_slot() -> None:
            if ids is None:
                refs.ids_gmem[token, warp.lane] = expert
            refs.weights_gmem[token, warp.lane] = scale * weight

    refs = _Refs(
        logits_gmem=logits if logits.dtype.name in WIDEN else logits.astype(jnp.float32),
        bias_gmem=None if bias is None else bias[None],
        ids_gmem=jax.ShapeDtypeStruct((tokens, k), jnp.int32) if ids is None else ids,
        weights_gmem=jax.ShapeDtypeStruct((tokens, k), jnp.float32),
    )
    name = "route" if ids is None else "weigh"
    out = launch(name, kernel, pl.cdiv(tokens, warps), warpgroups, refs)
    return Routing(out.ids_gmem if ids is None else ids, out.weights_gmem)


def route_token(
    warp: Warp,
    logits_gmem: Ref,
    token: Scalar,
    bias_gmem: Ref | None,
    selection: Selection,
    score: Score,
    renormalize: bool,
) -> tuple[Scalar, Real]:
    """In lane i < k: the token's i-th expert and its weight. Logits are [T, E], a bias [1, E]."""
    lanes, k = _LaneMap(logits_gmem.shape[1], _groups(selection)), selection.top_k
    merits = logits = lanes.load(warp, logits_gmem, token)
    biases = None if bias_gmem is None else lanes.load(warp, bias_gmem, 0)
    # A softmax costs exchanges that the compiler cannot drop, so it is prepared only on demand.
    score_of = functools.cache(lambda: scorer(warp, lanes.pad(warp, logits, -jnp.inf), score))
    if biases is not None:
        merits = [score_of()(logit) + bias for logit, bias in zip(logits, biases, strict=True)]
    keys = lanes.keys(warp, merits)
    queue = descending(keys)

    if lanes.groups > 1:
        summands, ranked = selection.group_summands(biased=biases is not None), queue
        if summands == 2 and biases is None:
            ranked = descending(lanes.keys(warp, list(map(score_of(), logits))))
        group_key = _group_key(warp, lanes, ranked, summands)
        is_eligible = _in_best_groups(warp, lanes, group_key, selection.top_groups)
        queue = [lax.select(is_eligible, key, ABSENT) for key in queue[:k]]

    owner, place = top_k(warp, keys, queue, k)
    expert = lanes.first_expert(owner) + place
    (logit,) = warp.load(logits_gmem, token, expert, 1)
    return expert, renormalized(warp, logit, score, k) if renormalize else score_of()(logit)


def weigh_token(
    warp: Warp,
    logits_gmem: Ref,
    token: Scalar,
    expert: Scalar,
    k: int,
    score: Score,
    renormalize: bool,
) -> Real:
    """In lane i < k: the weight of the token's i-th `expert`, which is zero if that is -1."""
    (logit,) = warp.load(logits_gmem, token, jnp.maximum(expert, 0), 1)
    if renormalize:
        weight = renormalized(warp, jnp.where(expert >= 0, logit, -jnp.inf), score, k)
    else:
        lanes = _LaneMap(logits_gmem.shape[1], groups=1)
        logits = lanes.pad(warp, lanes.load(warp, logits_gmem, token), -jnp.inf)
        weight = scorer(warp, logits, score)(logit)
    return jnp.where(expert >= 0, weight, 0)


@dataclasses.dataclass(frozen=True)
class _LaneMap:
    """Which experts each lane holds. Places past the end of a group, or of all, are padding."""

    experts: int
    groups: int

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def team(self) -> int:
        """The lanes of one group."""
        return WARP // pl.next_power_of_2(self.groups)

    @property
    def run(self) -> int:
        """The places of one lane."""
        return pl.cdiv(self.group_size, self.team)

    def group(self, lane: Scalar) -> Scalar:
        return div(lane, self.team)

    def first_expert(self, lane: Scalar) -> Scalar:
        return self.group(lane) * self.group_size + self._offset_in_group(lane)

    def load(self, warp: Warp, ref: Ref, row: Scalar | int) -> list[Real]:
        """This lane's entries of a row. Padding gets some of the row's other entries."""
        count = math.gcd(WIDEST_LOAD, self.run, self.group_size)
        first = self.first_expert(warp.lane)
        columns = [jnp.minimum(first + i, self.experts - count) for i in range(0, self.run, count)]
        return [entry for column in columns for entry in warp.load(ref, row, column, count)]

    def pad(self, warp: Warp, values: Sequence[Array], fill: float) -> list[Array]:
        """The lane's values, with `fill` in the padding."""
        if self.run * WARP == self.experts:
            return list(values)
        left = self.group_size - self._offset_in_group(warp.lane)
        real = jnp.where(self.group(warp.lane) < self.groups, left, 0)
        return [jnp.where(place < real, value, fill) for place, value in enumerate(values)]

    def keys(self, warp: Warp, values: Sequence[Real]) -> list[Scalar]:
        return self.pad(warp, list(map(to_key, values)), int(ABSENT))

    def _offset_in_group(self, lane: Scalar) -> Scalar:
        return (lane & (self.team - 1)) * self.run


def _groups(selection: Selection) -> int:
    """Groups that are all kept are as good as none."""
    return 1 if selection.top_groups == selection.num_groups else int(selection.num_groups)


def _group_key(warp: Warp, lanes: _LaneMap, queue: Sequence[Scalar], summands: int) -> Scalar:
    """The key of the best value in this lane's group, or of the sum of its best two."""
    sums_two = summands == 2 and lanes.group_size > 1
    best, second, *_ = *queue, ABSENT
    for bit in range(lanes.team.bit_length() - 1):
        partner = warp.lane ^ 2**bit
        rival = warp.shuffle(best, partner)
        if sums_two:
            second = lax.max(lax.min(best, rival), lax.max(second, warp.shuffle(second, partner)))
        best = lax.max(best, rival)
    if not sums_two:
        return best
    return lax.select(best == ABSENT, ABSENT, to_key(from_key(best) + from_key(second)))


def _in_best_groups(warp: Warp, lanes: _LaneMap, key: Scalar, count: int) -> Bool[Array, ""]:
    """Whether this lane's group is one of the `count` best, or is all padding."""
    group = lanes.group(warp.lane)
    for _ in range(count):
        key = lax.select(group == winner(warp, key, group)[1], ABSENT, key)
    return key == ABSENT
