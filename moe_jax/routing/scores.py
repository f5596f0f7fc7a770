"""From a router's logits to scores, and from scores to the weights of the chosen experts."""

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


def check_score(score: str) -> None:
    if score not in _LOG_SCORES:
        raise ValueError(f"Unknown score {score!r}. Known: {', '.join(_LOG_SCORES)}.")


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
    log_scores = _LOG_SCORES[score](_pick(logits, ids, routed))
    log_scores = jnp.where(routed, log_scores, jnp.finfo(jnp.float32).min)
    return jnp.where(routed, jax.nn.softmax(log_scores), 0)


def _pick(
    values: Float[Array, "... E"], ids: Int[Array, "... k"], routed: Bool[Array, "... k"]
) -> Float[Array, "... k"]:
    return jnp.where(routed, jnp.take_along_axis(values, ids, axis=-1, mode="clip"), 0)
