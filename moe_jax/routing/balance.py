"""Measures of expert load, and the losses and bias update that even it out."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.routing.inputs import Mask, checked_logits, checked_routing, real_tokens
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.routing.scores import Score, check_score, shares
from moe_jax.routing.sharding import like_leading, reshard_like


def count_slots(ids: Int[Array, "*slots"], num_experts: int) -> Int[Array, " E"]:
    """How many slots name each expert, as int32."""
    counters = jnp.zeros(num_experts, jnp.int32).at[checked_ids(ids, num_experts)]
    return counters.add(1, mode="drop", out_sharding=like_leading(ids, 0))


def load_balance_loss(
    logits: Float[Array, "... E"], routing: Routing, *, score: Score = "softmax", mask: Mask = None
) -> Float[Array, ""]:
    """The Switch loss E·Σ f·P over all real tokens: 1 at perfect balance, 0 with no tokens.

    f is each expert's share of the routed slots, and has no gradient. P is its mean share of a
    token's scores. Hugging Face's `load_balancing_loss_func` is k times this.
    """
    return _switch_loss(*_balance_inputs(logits, routing, score, mask))


def sequence_balance_loss(
    logits: Float[Array, "... S E"],
    routing: Routing,
    *,
    score: Score = "softmax",
    mask: Mask = None,
) -> Float[Array, ""]:
    """DeepSeek's loss: `load_balance_loss` of each sequence, averaged over those not all padding.

    The last axis before the experts is the sequence.
    """
    token_shares, ids, real = _balance_inputs(logits, routing, score, mask)
    if real.ndim == 0:
        raise ValueError(
            f"logits have shape {token_shares.shape}; they must be [..., sequence, experts]."
        )
    per_sequence = _switch_loss
    for _ in real.shape[:-1]:
        per_sequence = jax.vmap(per_sequence)
    return _mean_where(per_sequence(token_shares, ids, real), real.any(axis=-1))


def z_loss(logits: Float[Array, "... E"], *, mask: Mask = None) -> Float[Array, ""]:
    """The mean of logsumexp(logits)² over real tokens, which keeps the logits small."""
    logits = checked_logits(logits, mask)
    return _mean_where(jax.nn.logsumexp(logits, axis=-1) ** 2, real_tokens(mask, logits))


def update_selection_bias(
    bias: Float[Array, "... E"], counts: Int[Array, "... E"], *, rate: float | Array = 1e-3
) -> Float[Array, "... E"]:
    """DeepSeek's loss-free balancing: move each bias by `rate` towards the mean load.

    Call it once a step, with the counts of the whole batch. Leading axes are separate layers.
    The result is float32, since a step this small would be lost in 16 bits.
    """
    bias, counts = jnp.asarray(bias, jnp.float32), jnp.asarray(counts, jnp.float32)
    if bias.ndim == 0 or bias.shape != counts.shape:
        raise ValueError(
            f"bias has shape {bias.shape} and counts {counts.shape}; both must be [..., experts]."
        )
    counts = reshard_like(counts, bias, bias.ndim)
    # Multiplying rather than dividing leaves an expert exactly at the mean where it is.
    shortfall = counts.sum(axis=-1, keepdims=True) - counts.shape[-1] * counts
    return bias + jnp.asarray(rate, jnp.float32) * jnp.sign(shortfall)


def _balance_inputs(
    logits: Float[Array, "... E"], routing: Routing, score: Score, mask: Mask
) -> tuple[Float[Array, "... E"], Int[Array, "... k"], Bool[Array, "..."]]:
    check_score(score)
    logits = checked_logits(logits, mask)
    ids = checked_routing(routing, logits.shape[-1], mask, logits).ids
    return shares(logits, score), ids, real_tokens(mask, logits)


def _switch_loss(
    token_shares: Float[Array, "... E"], ids: Int[Array, "... k"], real: Bool[Array, "..."]
) -> Float[Array, ""]:
    num_experts = token_shares.shape[-1]
    counts = count_slots(ids, num_experts).astype(jnp.float32)
    # With the tokens summed last, XLA makes one slow kernel of that and the loss's derivative.
    totals = jnp.where(real[..., None], token_shares, 0).sum(axis=tuple(range(real.ndim)))
    pairs = jnp.maximum(counts.sum(), 1) * jnp.maximum(real.sum(dtype=jnp.float32), 1)
    return num_experts * (counts * totals).sum() / pairs


def _mean_where(values: Float[Array, "*shape"], counted: Bool[Array, "*shape"]) -> Array:
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(dtype=jnp.float32), 1)
