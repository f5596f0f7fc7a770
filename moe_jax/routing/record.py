"""The record that the router hands to every later stage."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moe_jax.exporting import register_record

_LARGEST_ID = 2**31 - 1


@register_record
@dataclasses.dataclass(frozen=True)
class Routing:
    """Where each token goes, and how much each answer counts.

    Each of a token's k choices is a slot. A slot whose id is outside [0, E) is skipped:
    it adds exactly zero, whatever its weight.
    """

    ids: Int[Array, "... k"]
    weights: Float[Array, "... k"]


def as_routing(routing: Routing) -> Routing:
    """The routing with lists made into arrays, and its ids through `narrow_ids`."""
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a Routing(ids, weights), not {type(routing).__name__}.")
    weights = routing.weights if hasattr(routing.weights, "dtype") else jnp.asarray(routing.weights)
    return Routing(narrow_ids(routing.ids), weights)


def narrow_ids(ids: Any) -> Int[Array, "*slots"]:
    """`jnp.asarray` for a caller's ids, with -1 for any from the host that int32 cannot hold.

    Call it before `jit` or `jnp.asarray` sees them: those keep the low 32 bits, so 2³² becomes 0.
    """

    def narrow(part: Any) -> Any:
        if isinstance(part, int):
            return part if abs(part) <= _LARGEST_ID else -1
        if isinstance(part, np.ndarray | np.integer) and part.dtype in (np.int64, np.uint64):
            return np.where((part >= 0) & (part <= _LARGEST_ID), part.astype(np.int32), -1)
        return part

    return jnp.asarray(jax.tree.map(narrow, ids))


def integer_ids(ids: Any, name: str = "ids") -> Int[Array, "*slots"]:
    """`narrow_ids`, which must give integers."""
    ids = narrow_ids(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{name} are {ids.dtype}; they must be integers.")
    return ids


def is_routed(ids: Int[Array, "*slots"], num_experts: int) -> Bool[Array, "*slots"]:
    """Which slots name a real expert."""
    return checked_ids(ids, num_experts) < num_experts


def checked_ids(ids: Int[Array, "*slots"], num_experts: int) -> Int[Array, "*slots"]:
    """The ids as int32 in [0, E], with E for every skipped slot.

    JAX's indexing wraps a negative id round to a real expert, while E is simply dropped.
    """
    # Compare before narrowing, and with a bound that the ids' own type can hold.
    last = min(num_experts - 1, jnp.iinfo(ids.dtype).max)
    return jnp.where((ids >= 0) & (ids <= last), ids.astype(jnp.int32), num_experts)
