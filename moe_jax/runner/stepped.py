"""The layer composed from a backend's fused steps, with a backward pass of the same steps.

The forward pass keeps x, the routing and the pre-activation h, never the [T·k, H] answers.
With dY gathered by slot and w the slot's weight, the backward pass is

    dh, dw, a′ = hidden_gradient(dY·w2, h, w)      a′ is the activation as w2's gradient needs it
    dw2 = dYᵀ·a′        dw13 = dhᵀ·x        dx = Σ over a token's slots of dh·w13
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from moe_jax.backends.base import Backend, Options, Order, Steps
from moe_jax.backends.xla import XLA
from moe_jax.experts import Experts
from moe_jax.plan import collect, take_rows
from moe_jax.routing.record import Routing, checked_ids
from moe_jax.runner.opaque import reverse_mode_only, run_opaque

_NARROWEST = 8  # The fewest columns that a step takes.


class _Inputs(NamedTuple):
    x: Float[Array, "T H"]
    routing: Routing
    experts: Experts


class _Saved(NamedTuple):
    order: Order
    hidden: Float[Array, "parts n I"] | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    """Which gradients the caller asked for."""

    x: bool
    weights: bool
    w13: bool
    w2: bool
    b13: bool
    b2: bool

    @classmethod
    def of(cls, inputs: Any) -> "_Wanted":
        x, routing, experts = inputs
        trees = (x, routing.weights, experts.w13, experts.w2, experts.b13, experts.b2)
        return cls(*(any(leaf.perturbed for leaf in jax.tree.leaves(tree)) for tree in trees))


def stepped_layer(
    steps: Steps,
    fallback: Backend | None,
    x: Float[Array, "T H"],
    routing: Routing,
    experts: Experts,
    options: Options,
) -> Array:
    is_quantised = experts.scheme is not None

    def spare(inputs: _Inputs) -> Array:
        assert XLA.layer is not None
        return XLA.layer(*inputs, options)

    def infer(inputs: _Inputs) -> Array:
        return run_opaque(
            lambda inputs: _forward(steps, options, False, inputs)[0], fallback and spare, inputs
        )

    def train(primals: Any) -> tuple[Array, tuple[_Wanted, _Inputs, _Saved]]:
        inputs = custom_vjp_primal_tree_values(primals)
        forward = functools.partial(_forward, steps, options, not is_quantised)

        def spare_forward(inputs: _Inputs) -> tuple[Array, _Saved]:
            unused = jax.eval_shape(forward, inputs)[1]
            return spare(inputs), jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), unused)

        y, (order, hidden) = run_opaque(forward, fallback and spare_forward, inputs)
        order = jax.tree.map(lambda array: checkpoint_name(array, "moe_plan"), order)
        saved = _Saved(order, None if is_quantised else checkpoint_name(hidden, "moe_hidden"))
        return y, (_Wanted.of(primals), inputs, saved)

    def pull_back(residuals: tuple[_Wanted, _Inputs, _Saved], dy: Array) -> tuple[_Inputs]:
        wanted, inputs, saved = residuals

        def spare_backward(inputs: _Inputs, _: _Saved, dy: Array) -> dict[str, Array]:
            dx, drouting, dexperts = jax.vjp(spare, inputs)[1](dy)[0]
            grads = {"x": dx, "weights": drouting.weights, **vars(dexperts)}
            return {name: grad for name, grad in grads.items() if getattr(wanted, name)}

        if is_quantised:  # Kernels read quantised matrices along one axis only.
            grad = spare_backward(inputs, saved, dy).get
        else:
            backward = functools.partial(_backward, steps, options, wanted)
            grad = run_opaque(backward, fallback and spare_backward, inputs, saved, dy).get
        dexperts = Experts(grad("w13"), grad("w2"), grad("b13"), grad("b2"))
        return (_Inputs(grad("x"), Routing(None, grad("weights")), dexperts),)  # type: ignore[arg-type]

    layer = jax.custom_vjp(lambda inputs: _merging_under_vmap(infer)(inputs))
    layer.defvjp(train, pull_back, symbolic_zeros=True)
    return layer(reverse_mode_only(_Inputs(x, routing, experts)))


def _merging_under_vmap(infer: Callable[[_Inputs], Array]) -> Callable[[_Inputs], Array]:
    """Examples that share their experts are simply more tokens."""
    wrapped = jax.custom_batching.custom_vmap(infer)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], inputs: _Inputs) -> tuple[Array, bool]:
        (flags,) = batched
        if any(jax.tree.leaves(flags.experts)):
            return jax.vmap(infer, [jax.tree.map(lambda flag: 0 if flag else None, flags)])(inputs), True

        def merged(array: Array, flag: bool) -> Array:
            return jnp.concatenate(array if flag else jax.lax.broadcast(array, (size,)))

        x, routing = jax.tree.map(merged, inputs[:2], flags[:2])
        y = wrapped(_Inputs(x, routing, inputs.experts))
        return y.reshape(size, -1, *y.shape[1:]), True

    return wrapped


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(
    steps: Steps, options: Options, keep_hidden: bool, inputs: _Inputs
) -> tuple[Array, _Saved]:
    x, routing, experts = inputs
    before, after = (routing.weights, None) if options.weight_on_input else (None, routing.weights)
    order = steps.sort(routing.ids, experts)
    a, hidden = steps.up(x, order, experts, options.activation, before, keep_hidden)
    answers = steps.project(a, order, experts.w2, experts.b2, transpose=True)
    return collect(answers, order.slot_rows, after, combine=options.combine), _Saved(order, hidden)


def _backward(
    steps: Steps,
    options: Options,
    wanted: _Wanted,
    inputs: _Inputs,
    saved: _Saved,
    dy: Float[Array, "T *k H"],
) -> dict[str, Array]:
    (x, routing, experts), (order, hidden) = inputs, saved
    count, parts, inner, width = experts.w13.shape
    source = dy.reshape(-1, width)
    assert hidden is not None
    dh, dweight, scaled = steps.hidden_gradient(
        source, order, experts.w2, hidden, routing.weights, options, wanted.w2
    )

    grads = {}
    if wanted.x:
        w13 = experts.w13.reshape(count, parts * inner, width)
        rows = steps.project(dh, order, w13, None, transpose=False)
        grads["x"] = collect(rows, order.slot_rows, None, combine=True)
    if wanted.weights:
        grads["weights"] = take_rows(dweight, order.slot_rows)
        if experts.b2 is not None and not options.weight_on_input:
            grads["weights"] += _bias_share(dy, routing, experts.b2)
    if wanted.w13:
        grads["w13"] = steps.outer(dh, x, order, transpose=False).reshape(experts.w13.shape)
    if scaled is not None:
        grads["w2"] = steps.outer(scaled, source, order, transpose=True)
    # A bias is the weight of an input that is always one, or w for a weighted b2.
    if wanted.b13 and experts.b13 is not None:
        sums = steps.outer(dh, jnp.ones_like(x, shape=(len(x), _NARROWEST)), order, transpose=False)
        grads["b13"] = sums[..., 0].reshape(experts.b13.shape).astype(experts.b13.dtype)
    if wanted.b2 and experts.b2 is not None:
        factors = jnp.ones_like(x, shape=(len(dh), _NARROWEST))
        if not options.weight_on_input:
            factors *= take_rows(routing.weights.ravel(), order.row_slots)[:, None].astype(x.dtype)
        sums = steps.outer(factors, source, order, transpose=False)
        grads["b2"] = sums[:, 0].astype(experts.b2.dtype)
    return grads


def _bias_share(
    dy: Float[Array, "T *k H"], routing: Routing, b2: Float[Array, "E H"]
) -> Float[Array, "T k"]:
    """⟨dY, b2[e]⟩ for each slot."""
    ids = checked_ids(routing.ids, len(b2))
    per_slot = dy.reshape(len(dy), -1, dy.shape[-1]).astype(jnp.float32)
    shares = (per_slot * b2.at[ids].get(mode="clip").astype(jnp.float32)).sum(-1)
    return jnp.where(ids < len(b2), shares, 0)
