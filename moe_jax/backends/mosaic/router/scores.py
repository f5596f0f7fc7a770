"""`routing.scores` for a token whose logits the lanes of a warp hold."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from moe_jax.backends.mosaic.primitives.ptx import WARP
from moe_jax.backends.mosaic.primitives.warp import Real, Warp, from_bits, to_bits
from moe_jax.backends.mosaic.router.top_k import from_key, to_key
from moe_jax.routing.scores import SOFTPLUS_IS_EXP, Score


def scorer(warp: Warp, logits: Sequence[Real], score: Score) -> Callable[[Real], Real]:
    """The function from any of a token's logits to its score. Absent logits are -inf."""
    if score == "softmax":
        return _softmax(warp, logits, WARP)
    if score == "sigmoid":
        return lambda logit: warp.reciprocal(1 + warp.exp(-logit))
    return lambda logit: warp.exp(_log_score(warp, logit, score))


def renormalized(warp: Warp, logit: Real, score: Score, k: int) -> Real:
    """In each of the first k lanes: its score, divided by the sum of theirs."""
    log_score = jnp.where(warp.lane < k, _log_score(warp, logit, score), -jnp.inf)
    return _softmax(warp, [log_score], k)(log_score)


def _softmax(warp: Warp, values: Sequence[Real], lanes: int) -> Callable[[Real], Real]:
    """Over the values of the first `lanes` lanes, and valid in those. The rest must be -inf."""
    largest = from_key(warp.max(to_key(functools.reduce(lax.max, values))))
    total = functools.reduce(lax.add, [warp.exp(value - largest) for value in values])
    for bit in range((lanes - 1).bit_length()):
        total += from_bits(warp.shuffle(to_bits(total), warp.lane ^ 2**bit))
    factor = warp.reciprocal(total)
    return lambda value: warp.exp(value - largest) * factor


def _log_score(warp: Warp, logit: Real, score: Score) -> Real:
    if score == "softmax":
        return logit
    if score == "sigmoid":
        return -_softplus(warp, -logit)
    return 0.5 * lax.select(logit < SOFTPLUS_IS_EXP, logit, warp.log(_softplus(warp, logit)))


def _softplus(warp: Warp, x: Real) -> Real:
    return jnp.maximum(x, 0) + warp.log1p(warp.exp(-abs(x)))
