"""Checks on the logits, masks and ids that callers pass, and the clearing of padding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe_jax.routing.record import Routing, as_routing, checked_ids, integer_ids, narrow_ids
from moe_jax.routing.sharding import reshard_like

Mask = Bool[Array, "..."] | None


def real_tokens(mask: Mask, tokens: Shaped[Array, "... n"]) -> Bool[Array, "..."]:
    """The mask as booleans, one for each row of `tokens`. None means no padding."""
    if mask is None:
        return reshard_like(jnp.ones_like(tokens[..., 0], dtype=bool), tokens, tokens.ndim - 1)
    mask = jnp.asarray(mask)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        # An additive attention mask is 0 on real tokens: the very opposite.
        raise TypeError(f"mask is {mask.dtype}; it must be boolean or integer, False on padding.")
    if mask.shape != tokens.shape[:-1]:
        raise ValueError(
            f"mask has shape {mask.shape}; it needs one entry per token: {tokens.shape[:-1]}."
        )
    return reshard_like(mask.astype(bool), tokens, mask.ndim)


def without_padding(tokens: Shaped[Array, "... n"], mask: Mask, fill: int = 0) -> Array:
    """Overwrite the rows of padding. A product would let their NaNs into sums and gradients."""
    return tokens if mask is None else jnp.where(real_tokens(mask, tokens)[..., None], tokens, fill)


def checked_logits(logits: Float[Array, "... E"], mask: Mask) -> Float[Array, "... E"]:
    """The logits in float32, with zeros on padding, and each token's on one device."""
    logits = jnp.asarray(logits)
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise TypeError(f"logits are {logits.dtype}; they must be floats.")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits have shape {logits.shape}; they must be [..., experts].")
    logits = reshard_like(logits, logits, logits.ndim - 1)
    return without_padding(rounded(logits).astype(jnp.float32), mask)


def rounded(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The same values, with no more precision than their dtype holds.

    XLA may skip the rounding to 16 bits between two fused operations, and may do so in the
    forward pass but not when `jax.checkpoint` repeats it. Near-ties would then change experts.
    """
    if values.dtype.itemsize != 2:
        return values
    # Float32's exponent range is kept, or float16's subnormals would be flushed to zero.
    wide = jax.lax.reduce_precision(values.astype(jnp.float32), 8, jnp.finfo(values.dtype).nmant)
    return wide.astype(values.dtype)


def slot_ids(
    ids: Int[Array, "... k"], tokens: Shaped[Array, "... n"], num_experts: int, mask: Mask
) -> Int[Array, "... k"]:
    """The ids as int32, with -1 in every slot that is skipped or belongs to padding.

    They lie as the tokens do.
    """
    ids, token_shape = integer_ids(ids), jnp.shape(tokens)[:-1]
    if ids.ndim == 0 or ids.shape[:-1] != token_shape:
        raise ValueError(
            f"ids have shape {ids.shape}; they must be the tokens' shape {token_shape} and then k."
        )
    ids = checked_ids(reshard_like(ids, tokens, ids.ndim - 1), num_experts)
    return without_padding(jnp.where(ids < num_experts, ids, -1), mask, fill=-1)


def overridden(
    usual: Int[Array, "... k"],
    ids: Int[Array, "... k"],
    tokens: Shaped[Array, "... n"],
    num_experts: int,
) -> Int[Array, "... k"]:
    """The caller's `ids`, but the `usual` ones for each token whose ids are all negative."""
    ids = narrow_ids(ids)
    checked = slot_ids(ids, tokens, num_experts, None)
    if ids.shape != usual.shape:
        raise ValueError(
            f"ids have {ids.shape[-1]} choices per token, but top_k={usual.shape[-1]}."
        )
    usual, ids = (reshard_like(each, tokens, ids.ndim - 1) for each in (usual, ids))
    return jnp.where((ids < 0).all(axis=-1, keepdims=True), usual, checked)


def checked_routing(
    routing: Routing, num_experts: int, mask: Mask, tokens: Shaped[Array, "... n"] | None = None
) -> Routing:
    """The routing with id -1 and weight 0 in every slot that is skipped or belongs to padding."""
    routing = as_routing(routing)
    shape = jnp.shape(routing.ids)
    if jnp.shape(routing.weights) != shape:
        raise ValueError(
            f"routing has ids of shape {shape} but weights of shape {jnp.shape(routing.weights)}."
        )
    ids = slot_ids(routing.ids, routing.ids if tokens is None else tokens, num_experts, mask)
    weights = reshard_like(jnp.asarray(routing.weights), ids, ids.ndim)
    return Routing(ids, jnp.where(ids >= 0, weights, 0).astype(jnp.float32))
