"""A cap on the slots that one expert serves."""

import itertools
import math
import numbers
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moe_jax.routing.balance import count_slots
from moe_jax.routing.inputs import Mask, checked_routing, real_tokens
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.routing.sharding import reshard_like

_LIMB = 2**24  # 31 of them add up within an int32.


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
    real, top_k = real_tokens(mask, routing.ids), routing.ids.shape[-1]
    share = min(_as_written(capacity_factor) / int(num_experts), Fraction(1))
    bits = real.size.bit_length() if isinstance(real.size, int) else 31  # Or it is symbolic.
    capacity = jnp.maximum(_ceil_product(real.sum(dtype=jnp.int32), share * top_k, bits), 1)
    dropped = (routing.ids >= 0) & (_place_in_queue(routing.ids, num_experts) >= capacity)
    kept = Routing(jnp.where(dropped, -1, routing.ids), jnp.where(dropped, 0, routing.weights))
    return kept, dropped.sum(dtype=jnp.int32)


def check_capacity_factor(factor: float) -> None:
    if not isinstance(factor, numbers.Real):
        raise TypeError(f"capacity_factor={factor!r} must be a number, and static under jit.")
    if not 0 < factor < math.inf:
        raise ValueError(f"capacity_factor={factor} must be positive and finite.")


def _as_written(factor: float) -> Fraction:
    """A short fraction that rounds to the float, so that 1.1 × 100 is 110 and not a hair more."""
    factor = factor if isinstance(factor, np.floating) else float(factor)
    nearest = (Fraction(float(factor)).limit_denominator(10**n) for n in itertools.count())
    return next(fraction for fraction in nearest if float(fraction) == factor)


def _ceil_product(count: Int[Array, ""], ratio: Fraction, bits: int) -> Int[Array, ""]:
    """⌈count · ratio⌉, which float32 gets wrong from a few thousand on, without 64-bit integers.

    It adds ratio · 2ⁱ for each set bit i < `bits`, in fixed point with two limbs after the point.
    The terms are rounded down, by too little to matter for a denominator below 2⁴³.
    """
    whole = high = low = jnp.zeros_like(count)
    for bit in range(bits):  # Written out, so that XLA fuses it with its neighbours.
        term, is_set = math.floor(ratio * 2**bit * _LIMB**2), (count >> bit) & 1
        whole += is_set * min(term // _LIMB**2, 2**31 - 1)
        high += is_set * (term // _LIMB % _LIMB)
        low += is_set * (term % _LIMB)
    high += (low + _LIMB - 1) // _LIMB
    return whole + (high + _LIMB - 1) // _LIMB


def _place_in_queue(ids: Int[Array, "*slots"], num_experts: int) -> Int[Array, "*slots"]:
    """How many earlier slots name the same expert. It means nothing for a skipped slot.

    It sorts, since `queues.place_in_queue` would hold a count for every token and expert.
    """
    # The queues span all devices, so each needs every id.
    queue = checked_ids(reshard_like(ids, ids, 0), num_experts).ravel()
    counts = count_slots(queue, num_experts)
    starts = jnp.cumsum(counts) - counts
    sorted_position = jnp.argsort(jnp.argsort(queue, stable=True)).astype(jnp.int32)
    place = sorted_position - starts.at[queue].get(mode="clip")
    return reshard_like(place.reshape(ids.shape), ids, ids.ndim)
