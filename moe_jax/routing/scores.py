"""From a router's logits to scores, and from scores to the weights of the chosen experts."""

import math
import numbers
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.routing.record import is_routed

Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]

# Below this softplus is eᶻ to the last bit of a float32, and further down it underflows.
SOFTPLUS_IS_EXP = -20


def _log_sqrt_softplus(z: Array) -> Array:
    is_low = z < SOFTPLUS_IS_EXP
    return 0.5 * jnp.where(is_low, z, jnp.log(jax.nn.softplus(jnp.where(is_low, 0, z))))


# The logarithm of each score, up to a constant per token. Scores are normalised by a softmax
# of these, which keeps weights and gradients finite when the scores themselves underflow.
_LOG_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": lambda z: z,
    "sigmoid": jax.nn.log_sigmoid,
    "sqrtsoftplus": _log_sqrt_softplus,
}


def check_score(score: str, sparsemixer: float | None = None) -> None:
    if score not in _LOG_SCORES:
        raise ValueError(f"Unknown score {score!r}. Known: {', '.join(_LOG_SCORES)}.")
    if sparsemixer is None:
        return
    if isinstance(sparsemixer, bool) or not isinstance(sparsemixer, numbers.Real):
        raise TypeError(
            f"sparsemixer={sparsemixer!r} must be a number such as 0.01, and static under jit."
        )
    if not 0 <= sparsemixer < math.inf:
        raise ValueError(f"sparsemixer={sparsemixer} must be finite and not negative.")
    if score != "softmax":
        raise ValueError(f'sparsemixer weighs by a softmax: pass score="softmax", not {score!r}.')


def scores(logits: Float[Array, "... E"], score: Score) -> Float[Array, "... E"]:
    """Every expert's score. All three kinds rise with the logit."""
    if score == "softmax":
        return jax.nn.softmax(logits)
    if score == "sigmoid":
        return jax.nn.sigmoid(logits)
    return jnp.exp(_log_sqrt_softplus(logits))


def shares(logits: Float[Array, "... E"], score: Score) -> Float[Array, "... E"]:
    """The scores divided by their sum over the last axis."""
    return jax.nn.softmax(_LOG_SCORES[score](logits))


def weigh(
    logits: Float[Array, "... E"], ids: Int[Array, "... k"], score: Score, *, renormalize: bool
) -> Float[Array, "... k"]:
    """The scores at `ids`. A skipped slot weighs zero and takes no part in renormalising."""
    routed = is_routed(ids, logits.shape[-1])
    if not renormalize:
        return _pick(scores(logits, score), ids, routed)
    return _from_logs(_LOG_SCORES[score](_pick(logits, ids, routed)), routed, renormalize=True)


def weigh_among_rivals(
    logits: Float[Array, "... E"], ids: Int[Array, "... k"], eps: float, *, renormalize: bool
) -> Float[Array, "... k"]:
    """SparseMixer without its sampling: each slot's softmax score among its expert's rivals.

    A rival was not taken by an earlier slot, and its logit z trails the chosen c by no more than
    2·eps·max(|z|, c).
    """
    routed = is_routed(ids, logits.shape[-1])
    chosen, others = _pick(logits, ids, routed)[..., None], logits[..., None, :]
    is_own = ids[..., None] == last_indices(others)  # [..., k, E]
    is_taken = jnp.cumsum(is_own, axis=-2, dtype=jnp.int32) > 0
    is_far = chosen - others > 2 * eps * jnp.maximum(jnp.abs(others), chosen)
    is_rival = is_own | ~(is_taken | is_far)
    total = jax.nn.logsumexp(jnp.where(is_rival, others, jnp.finfo(jnp.float32).min), axis=-1)
    return _from_logs(chosen[..., 0] - total, routed, renormalize=renormalize)


def last_indices(array: Array) -> Int[Array, "*ones n"]:
    """0 to n - 1 along the last axis, with as many axes as `array`."""
    return jax.lax.broadcast_to_rank(jnp.arange(array.shape[-1], dtype=jnp.int32), array.ndim)


def _from_logs(
    log_scores: Float[Array, "... k"], routed: Bool[Array, "... k"], *, renormalize: bool
) -> Float[Array, "... k"]:
    log_scores = jnp.where(routed, log_scores, jnp.finfo(jnp.float32).min)
    return jnp.where(routed, jax.nn.softmax(log_scores) if renormalize else jnp.exp(log_scores), 0)


def _pick(
    values: Float[Array, "... E"], ids: Int[Array, "... k"], routed: Bool[Array, "... k"]
) -> Float[Array, "... k"]:
    return jnp.where(routed, jnp.take_along_axis(values, ids, axis=-1, mode="clip"), 0)
