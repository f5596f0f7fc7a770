"""Which experts a token picks: the best k, from the best groups if there are groups."""

import dataclasses
import operator
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.routing.scores import Score, last_indices, scores

GroupScore = Literal["max", "top2"]


@dataclasses.dataclass(frozen=True)
class Selection:
    """Pick `top_k` experts from the `top_groups` best of `num_groups` contiguous groups."""

    top_k: int
    num_groups: int
    top_groups: int
    group_score: GroupScore | None

    def check(self, num_experts: int) -> None:
        """Raise unless this choice can be made among `num_experts` experts."""
        for name in ("top_k", "num_groups", "top_groups"):
            try:
                operator.index(getattr(self, name))
            except TypeError:
                raise TypeError(
                    f"{name}={getattr(self, name)!r} must be an int, and static under jit."
                ) from None
        if not 1 <= self.top_k <= num_experts:
            raise ValueError(
                f"top_k={self.top_k} must be between 1 and the number of experts, {num_experts}."
            )
        if self.num_groups < 1 or num_experts % self.num_groups:
            raise ValueError(f"num_groups={self.num_groups} must divide the {num_experts} experts.")
        if not 1 <= self.top_groups <= self.num_groups:
            raise ValueError(
                f"top_groups={self.top_groups} must be between 1 and num_groups={self.num_groups}."
            )
        group_size = num_experts // self.num_groups
        if self.top_k > self.top_groups * group_size:
            raise ValueError(
                f"top_k={self.top_k} is more than the {self.top_groups * group_size} experts in "
                f"top_groups={self.top_groups} groups of {group_size}."
            )
        if self.group_score not in ("max", "top2", None):
            raise ValueError(f"Unknown group_score {self.group_score!r}. Known: max, top2.")

    def group_summands(self, *, biased: bool) -> int:
        """How many of a group's best experts count towards its rank."""
        return {"max": 1, "top2": 2, None: 2 if biased else 1}[self.group_score]


def choose(
    logits: Float[Array, "... E"],
    selection: Selection,
    score: Score,
    bias: Float[Array, " E"] | None,
) -> Int[Array, "... k"]:
    """Each token's experts, best first. Ties go to the lower expert, and the lower group."""
    # Scores saturate and tie where logits still differ, so only a bias is reason to rank by them.
    bias = None if bias is None else jax.lax.broadcast_to_rank(bias, logits.ndim)
    merit = ordered(logits if bias is None else scores(logits, score) + bias)
    if selection.top_groups == selection.num_groups:
        return largest(merit, selection.top_k)

    group_size = logits.shape[-1] // selection.num_groups
    in_groups = (*logits.shape[:-1], selection.num_groups, group_size)
    if selection.group_summands(biased=bias is not None) == 1:
        group_merit = merit.reshape(in_groups).max(axis=-1)
    else:
        summands = scores(logits, score) if bias is None else merit
        group_merit = ordered(_sum_of_top_two(summands.reshape(in_groups)))
    best_groups = largest(group_merit, selection.top_groups)
    group_of_expert = last_indices(logits) // group_size
    eligible = (best_groups[..., None] == group_of_expert[..., None, :]).any(axis=-2)
    return largest(jnp.where(eligible, merit, -jnp.inf), selection.top_k)


def largest(values: Float[Array, "... n"], k: int) -> Int[Array, "... k"]:
    """Where the k largest values lie, largest first, the lower index first among equals."""
    # Not lax.top_k: XLA cannot partition it, and would gather every token on every device.
    return jnp.argsort(-values, stable=True)[..., :k].astype(jnp.int32)


def ordered(merit: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Rank NaN first, so that it shows in the weights, and keep -inf for the dropped groups."""
    return jnp.where(jnp.isnan(merit), jnp.inf, jnp.maximum(merit, jnp.finfo(merit.dtype).min))


def _sum_of_top_two(values: Float[Array, "... n"]) -> Float[Array, "..."]:
    if values.shape[-1] == 1:
        return values[..., 0]
    is_best = last_indices(values) == values.argmax(axis=-1, keepdims=True).astype(jnp.int32)
    return values.max(axis=-1) + jnp.where(is_best, -jnp.inf, values).max(axis=-1)
