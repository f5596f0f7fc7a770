"""The router: logits in, experts and weights out."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from moe_jax.routing.inputs import Mask, checked_logits, slot_ids
from moe_jax.routing.record import Routing
from moe_jax.routing.scores import Score, check_score, weigh, weigh_among_rivals
from moe_jax.routing.selection import GroupScore, Selection, choose
from moe_jax.routing.sharding import replicated
from moe_jax.runner.registry import check_backend_name
from moe_jax.runner.route_kernel import Call, find_router, route_by_kernel


def route(
    logits: Float[Array, "... E"],
    top_k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = True,
    bias: Float[Array, " E"] | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore | None = None,
    scale: float = 1.0,
    mask: Mask = None,
    ids: Int[Array, "... k"] | None = None,
    sparsemixer: float | None = None,
    backend: str = "auto",
) -> Routing:
    """Send each token to its `top_k` best experts, best first; ties go to the lower expert.

    All arithmetic is float32. Gradients reach `logits` through the weights only. The ids are
    named "moe_ids" for the policies of `jax.checkpoint`.

    Args:
        logits: one for each token and expert.
        top_k: the number of experts per token.
        score: what turns logits into weights: "softmax", "sigmoid" or "sqrtsoftplus".
        renormalize: whether a token's weights are divided by their sum.
        bias: added to the scores when choosing. It never enters a weight.
        num_groups: the experts form this many contiguous groups of equal size.
        top_groups: each token chooses only among its best groups.
        group_score: ranks groups by their "max" score or the sum of their "top2".
            None means "top2" with a bias and "max" without.
        scale: multiplies the weights, after renormalising.
        mask: False on padding, whose slots get id -1 and weight 0.
        ids: a choice made elsewhere, which takes the place of bias and groups and is only
            weighed. An id outside [0, E) comes back as -1 with weight 0.
        sparsemixer: if given, SparseMixer's ε. Each slot then weighs its softmax score among the
            experts that no earlier slot took and whose logits trail by at most a relative 2ε.
        backend: a backend's name. "mosaic", and "auto" where that backend serves the device, route
            in one kernel if they can. Otherwise XLA routes, by the same rules.
    """
    check_backend_name(backend)
    check_score(score, sparsemixer)
    given = jnp.asarray(logits)
    logits = checked_logits(given, mask)
    num_experts = logits.shape[-1]
    selection = Selection(top_k, num_groups, top_groups, group_score)
    selection.check(num_experts)
    if bias is not None:
        bias = replicated(jnp.asarray(bias, jnp.float32))
        if bias.shape != (num_experts,):
            raise ValueError(
                f"bias has shape {bias.shape}; it needs one entry per expert: ({num_experts},)."
            )

    with jax.named_scope("route"):
        if (
            ids is None
            and sparsemixer is None
            and (found := find_router(backend, given, selection))
        ):
            # Only a plain number can be compiled into a kernel.
            is_static = type(scale) in (int, float)
            call = Call(*found, selection, score, bool(renormalize), scale if is_static else 1)
            routing = route_by_kernel(call, given, logits, bias, mask)
            return routing if is_static else _scaled(routing.ids, routing.weights, scale)
        if ids is None:
            ids = choose(jax.lax.stop_gradient(logits), selection, score, bias)
        ids = slot_ids(ids, logits, num_experts, mask)
        if ids.shape[-1] != top_k:
            raise ValueError(f"ids have {ids.shape[-1]} choices per token, but top_k={top_k}.")
        ids = checkpoint_name(ids, "moe_ids")
        if sparsemixer is None:
            weights = weigh(logits, ids, score, renormalize=renormalize)
        else:
            weights = weigh_among_rivals(logits, ids, float(sparsemixer), renormalize=renormalize)
        return _scaled(ids, weights, scale)


def _scaled(ids: Int[Array, "... k"], weights: Float[Array, "... k"], scale: float) -> Routing:
    return Routing(ids, jnp.asarray(scale, jnp.float32) * weights)
