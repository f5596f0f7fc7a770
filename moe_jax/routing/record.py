"""The record that the router hands to every later stage."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Where each token goes, and how much each answer counts.

    Each of a token's k choices is a slot. A slot whose id is outside [0, E) is skipped:
    it adds exactly zero, whatever its weight.
    """

    ids: Int[Array, "... k"]
    weights: Float[Array, "... k"]


def as_routing(routing: Routing) -> Routing:
    """The routing with lists made into arrays."""
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a Routing(ids, weights), not {type(routing).__name__}.")
    fields = routing.ids, routing.weights
    return Routing(*(field if hasattr(field, "dtype") else jnp.asarray(field) for field in fields))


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
