"""A cap on the slots that one expert serves."""

import math
import numbers
from fractions import Fraction

import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.routing.balance import count_slots
from moe_jax.routing.inputs import Mask, checked_routing, real_tokens
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.routing.sharding import reshard_like


def apply_capacity(
    routing: Routing, num_experts: int, capacity_factor: float, *, mask: Mask = None
) -> tuple[Routing, Int[Array, ""]]:
    """Let each expert keep its first ⌈capacity_factor · T·k / E⌉ slots, T counting real tokens.

    Earlier tokens go first, so none loses its place to a later one. The slots that remain keep
    their weights.

    Returns:
        The routing with id -1 and weight 0 in the dropped slots, and their number as int32.
    """
    check_capacity_factor(capacity_factor)
    if num_experts < 1:
        raise ValueError(f"num_experts={num_experts} must be at least 1.")
    routing = checked_routing(routing, num_experts, mask)
    slots = real_tokens(mask, routing.ids).sum(dtype=jnp.float32) * routing.ids.shape[-1]
    place = _place_in_queue(routing.ids, num_experts).astype(jnp.float32)
    # Compared as whole numbers, so that 1.1 × 100 slots is 110 and not a hair more.
    factor = Fraction(float(capacity_factor)).limit_denominator()
    fits = place * float(num_experts * factor.denominator) < slots * float(factor.numerator)
    dropped = (routing.ids >= 0) & ~fits
    kept = Routing(jnp.where(dropped, -1, routing.ids), jnp.where(dropped, 0, routing.weights))
    return kept, dropped.sum(dtype=jnp.int32)


def check_capacity_factor(factor: float) -> None:
    if not isinstance(factor, numbers.Real):
        raise TypeError(f"capacity_factor={factor!r} must be a number, and static under jit.")
    if not 0 < factor < math.inf:
        raise ValueError(f"capacity_factor={factor} must be positive and finite.")


def _place_in_queue(ids: Int[Array, "*slots"], num_experts: int) -> Int[Array, "*slots"]:
    """How many earlier slots name the same expert. It means nothing for a skipped slot.

    It sorts, since `queues.place_in_queue` would hold a count for every token and expert.
    """
    # The queues span all devices, so each needs every id.
    queue = checked_ids(reshard_like(ids, ids, 0), num_experts).ravel()
    counts = count_slots(queue, num_experts)
    starts = jnp.cumsum(counts) - counts
    sorted_position = jnp.argsort(jnp.argsort(queue, stable=True))
    place = sorted_position - starts.at[queue].get(mode="clip")
    return reshard_like(place.reshape(ids.shape), ids, ids.ndim)
